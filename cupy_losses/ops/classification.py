"""Losses over classes."""

from __future__ import annotations

from typing import NamedTuple

from ..engine import checks
from ..engine.labels import Labels, Reduction
from ..engine.softmax import (
    SoftmaxLoss,
    class_axis,
    cross_entropy_head,
    require_labels_shape,
    softmax_op,
)
from ..interop.dispatch import operation
from ..interop.op import Array, Call, Number
from ..interop.spec import FLOATS, NUMERIC, Spec


class _Inputs(NamedTuple):
    input: Spec
    target: Spec
    weight: Spec | None
    normalizer: Number | None


class _Options(NamedTuple):
    ignore_index: checks.Integer
    reduction: checks.ReductionName
    label_smoothing: checks.Share
    softcap: checks.Cap
    z_loss: checks.Factor
    class_dim: checks.Integer
    check: checks.CheckMode


@operation
def cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    normalizer: float | Array | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_dim: int = 1,
    inplace_backward: bool = False,
    check: str = "auto",
) -> Call:
    """Cross-entropy between logits and class labels or probabilities, as torch defines it.

    With q the one-hot label or the probabilities, C classes and smoothing e, a position's loss is

        z_loss * logsumexp(input)^2
        - sum over c of weight[c] * ((1 - e) * q[c] + e / C) * log_softmax(input)[c]

    Args:
        input: Logits of shape (C), (N, C) or (N, C, d1, ..., dk), in any float type and layout.
        target: Integer labels shaped like `input` without its class dimension, or float
            probabilities shaped like `input`, which get a gradient too.
        weight: A weight for each class, of shape (C).
        ignore_index: Positions with this label have zero loss and gradient, and are not counted.
        reduction: "none", "sum" or "mean". The mean divides by the summed weights of the kept
            labels or, for probabilities, by the number of positions.
        label_smoothing: The share of the target, from 0 to 1, that is spread over all classes.
        normalizer: Replaces the denominator of "mean": a number, or one on the input's device.
        softcap: Replaces each logit x with softcap * tanh(x / softcap). A -inf stays masked.
        z_loss: The factor of the squared logsumexp, after the cap and without class weights.
        class_dim: The dimension of the classes, such as -1 for (batch, time, vocabulary).
            1-D input ignores it.
        inplace_backward: Lets backward write the gradient over `input`, to save its memory.
        check: Who raises for a bad label. With "now" it is this call, which waits for the GPU. With
            "auto" too, unless a backward is recorded and the GPU is busy: then the loss is NaN, its
            gradient zero, and that backward raises. With "deferred" it is a later call.

    Returns:
        The loss in the kind of array given: float64 for float64 logits, and otherwise float32.

    Raises:
        IndexError: A label is neither a class nor `ignore_index`.

    >>> import numpy as np, cupy_losses as cl
    >>> round(float(cl.cross_entropy(np.array([[1.0, 2.0, 3.0]]), np.array([2]))), 4)
    0.4076
    """
    if normalizer is not None:
        normalizer = checks.normalizer(normalizer, reduction)
    overwrite = checks.flag("inplace_backward", inplace_backward)
    options = _Options(ignore_index, reduction, label_smoothing, softcap, z_loss, class_dim, check)
    return _CROSS_ENTROPY, (input, target, weight, normalizer), options, overwrite


def _loss(inputs: _Inputs, options: _Options) -> SoftmaxLoss:
    input, target, weight, normalizer = inputs
    axis, is_soft = class_axis(input, options.class_dim), target.dtype in FLOATS
    checks.require_dtype("target", target, NUMERIC, "integer labels or float probabilities")
    if not is_soft:
        require_labels_shape(target, input, options.class_dim)
    elif target.shape != input.shape:
        raise ValueError(
            f"target has dtype {target.dtype}, so it holds probabilities and needs input's shape "
            f"{input.shape}, but has {target.shape}; labels need an integer dtype"
        )
    elif options.ignore_index >= 0:
        raise ValueError("ignore_index needs class labels, but target holds probabilities")
    return SoftmaxLoss(
        input,
        axis,
        cross_entropy_head(options.label_smoothing, options.z_loss, is_soft),
        None if is_soft else Labels(target, input.shape[axis], options.ignore_index),
        Reduction(options.reduction, normalizer),
        options.check,
        target=target if is_soft else None,
        weight=weight,
        smoothing=options.label_smoothing,
        softcap=options.softcap,
    )


_CROSS_ENTROPY = softmax_op("cross_entropy", _Inputs, _Options, _loss)
