"""Losses over classes."""

from __future__ import annotations

from typing import Any

from ..engine import checks
from ..engine.positions import MAX_AXES
from ..engine.softmax import MAX_CLASSES, Settings, class_axis
from ..engine.softmax_plan import CrossEntropyPlan, saved_offsets
from ..interop.dispatch import operation
from ..interop.op import Array, Call, Check, Op, Options, Outputs, Specs
from ..interop.spec import NUMBER, NUMERIC, Spec, count, dense, memory_order

_LARGEST_OPTION = 1e30  # leaves room in float32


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
        normalizer = checked_normalizer(normalizer, reduction)
    overwrite = checks.flag("inplace_backward", inplace_backward)
    options = (ignore_index, reduction, label_smoothing, softcap, z_loss, class_dim, check)
    return CROSS_ENTROPY, (input, target, weight, normalizer), options, overwrite


def checked_normalizer(value: Any, reduction: str, name: str = "normalizer") -> Any:
    if value is not None and reduction != "mean":
        raise ValueError(f"{name} needs reduction='mean', but reduction is {reduction!r}")
    return checks.number(name, value, 0, _LARGEST_OPTION) if checks.is_number(value) else value


def _check_options(options: Options) -> Options:
    ignore_index, reduction, label_smoothing, softcap, z_loss, class_dim, check = options
    return (
        checks.integer("ignore_index", ignore_index),
        checks.one_of("reduction", reduction, checks.REDUCTIONS),
        checks.number("label_smoothing", label_smoothing, 0, 1),
        None if softcap is None else checks.number("softcap", softcap, 1e-30, _LARGEST_OPTION),
        checks.number("z_loss", z_loss, 0, _LARGEST_OPTION),
        checks.integer("class_dim", class_dim),
        checks.one_of("check", check, checks.CHECKS),
    )


def _check_input(input: Spec, class_dim: int) -> None:
    checks.require_float("input", input)
    rank = len(input.shape)
    if not 1 <= rank <= MAX_AXES + 1:
        raise ValueError(f"input must have 1 to {MAX_AXES + 1} dimensions, but has {rank}")
    if rank > 1 and not -rank <= class_dim < rank:
        raise ValueError(f"class_dim is {class_dim}, but input has {rank} dimensions")
    if (classes := input.shape[class_axis(input, class_dim)]) > MAX_CLASSES:
        raise ValueError(f"input has {classes} classes, over the limit of {MAX_CLASSES}")


def _check_target(
    target: Spec, input: Spec, positions: tuple[int, ...], settings: Settings
) -> None:
    if not settings.is_label_map:
        checks.require_dtype("target", target, NUMERIC, "integer labels or float probabilities")
    if settings.is_soft(target):
        if target.shape != input.shape:
            raise ValueError(
                f"target has dtype {target.dtype}, so it holds probabilities and needs input's "
                f"shape {input.shape}, but has {target.shape}; labels need an integer dtype"
            )
        if settings.ignore_index >= 0:
            raise ValueError("ignore_index needs class labels, but target holds probabilities")
    elif target.shape != positions and not (positions == () and target.shape == (1,)):
        raise ValueError(
            f"target must have shape {positions}, which is input's {input.shape} without its class "
            f"dimension (class_dim={settings.class_dim}), but has {target.shape}"
        )


def _describe(specs: Specs, options: Options) -> Outputs:
    input, target, weight, normalizer = specs
    assert input is not None
    assert target is not None
    settings = Settings(*options)
    _check_input(input, settings.class_dim)
    axis = class_axis(input, settings.class_dim)
    classes, positions = input.shape[axis], input.shape[:axis] + input.shape[axis + 1 :]
    _check_target(target, input, positions, settings)
    if weight is not None:
        checks.require_float("weight", weight)
        if weight.shape != (classes,):
            raise ValueError(f"weight must have shape {(classes,)}, but has {weight.shape}")
    if normalizer is not None and normalizer is not NUMBER:
        checks.require_dtype("normalizer", normalizer, NUMERIC, "an integer or a float")
        if count(normalizer.shape) != 1:
            raise ValueError(f"normalizer must be one value, but has shape {normalizer.shape}")

    dtype, order = checks.accumulator(input), memory_order(input)
    return Outputs(
        result=dense(positions if settings.reduction == "none" else (), dtype),
        saved_bytes=saved_offsets(input, settings.labels_in(target), classes, count(positions))[1],
        gradients=(
            dense(input.shape, input.dtype, order),
            dense(input.shape, target.dtype, order) if settings.is_soft(target) else None,
            None,
            None,
        ),
        check=None if settings.is_soft(target) else Check(settings.check),
    )


CROSS_ENTROPY = Op(
    "cross_entropy",
    inputs=("input", "target", "weight", "normalizer"),
    required=2,
    numbers=("normalizer",),
    check=_check_options,
    describe=_describe,
    plan=CrossEntropyPlan,
).registered()
