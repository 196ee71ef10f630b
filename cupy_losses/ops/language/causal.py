"""Cross-entropy as a causal language model takes it, on logits with the vocabulary last."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from ...engine import checks
from ...engine.labels import Labels, Reduction
from ...engine.softmax import SoftmaxLoss, class_axis, cross_entropy_head, softmax_op
from ...interop.arrays.compose import on_device_of
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Number
from ...interop.spec import Spec, count, dense, is_laid_out_like, reshaped


class _Inputs(NamedTuple):
    logits: Spec
    labels: Spec
    weight: Spec | None
    num_items_in_batch: Number | None


class _ShiftedInputs(NamedTuple):
    logits: Spec
    shift_labels: Spec
    weight: Spec | None
    num_items_in_batch: Number | None


class _Options(NamedTuple):
    ignore_index: checks.Integer
    reduction: checks.ReductionName
    label_smoothing: checks.Share
    softcap: checks.Cap
    z_loss: checks.Factor
    check: checks.CheckMode
    vocab_size: Annotated[int | None, checks.none_or(checks.integer)]


@operation
def causal_lm_loss(
    logits: Array,
    labels: Array,
    vocab_size: int | None = None,
    num_items_in_batch: float | Array | None = None,
    ignore_index: int = -100,
    shift_labels: Array | None = None,
    *,
    weight: Array | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    check: str = "auto",
    **unused: Any,
) -> Call:
    """The loss of a transformers causal model: set `model.loss_function = cl.causal_lm_loss`.

    Args:
        logits: Shape (*, steps, vocabulary), read where they lie and in their own type.
        labels: Shape (*, steps). Each position predicts the label of the next.
        vocab_size: Contiguous logits of another shape are read as rows of this many.
        num_items_in_batch: Replaces the count of kept labels as the denominator.
        ignore_index: Labels that add nothing.
        shift_labels: Labels that are already shifted, in place of `labels`.
        unused: Whatever else the model passes on.

    The other options are as in `cross_entropy`.

    >>> import numpy as np, cupy_losses as cl
    >>> logits = np.array([[[0.0, 1.0], [9.0, 9.0]]])
    >>> round(float(cl.causal_lm_loss(logits, np.array([[0, 1]]), vocab_size=2)), 4)
    0.3133
    """
    if "normalizer" in unused or "class_dim" in unused:
        raise TypeError(
            "causal_lm_loss takes neither normalizer nor class_dim: pass num_items_in_batch, and "
            "logits with the vocabulary last"
        )
    op, target = (_CAUSAL, labels) if shift_labels is None else (_SHIFTED, shift_labels)
    items = checks.normalizer(num_items_in_batch, reduction, "num_items_in_batch")
    # A model that is split over several GPUs leaves these on the first.
    inputs = logits, *[on_device_of(logits, each) for each in (target, weight, items)]
    overwrite = checks.flag("inplace_backward", inplace_backward)
    options = _Options(ignore_index, reduction, label_smoothing, softcap, z_loss, check, vocab_size)
    return op, inputs, options, overwrite


def _loss(inputs: _Inputs | _ShiftedInputs, options: _Options) -> SoftmaxLoss:
    (logits, labels, weight, items), name = inputs, inputs._fields[1]
    shifts, vocabulary = isinstance(inputs, _Inputs), options.vocab_size
    checks.require_float("logits", logits)
    checks.require_integers(name, labels)
    checks.require_one_value("num_items_in_batch", items)
    if shifts and not labels.shape:
        raise ValueError(f"{name} must have a last axis of steps, but has shape ()")
    if not logits.shape:
        raise ValueError("logits must have a last axis for the vocabulary, but has shape ()")
    shape = (*labels.shape, logits.shape[-1] if vocabulary is None else vocabulary)
    if logits.shape != shape:
        is_dense = is_laid_out_like(logits, dense(logits.shape, logits.dtype))
        if vocabulary is None or not is_dense or count(logits.shape) != count(shape):
            last = "the vocabulary" if vocabulary is None else "vocab_size"
            raise ValueError(
                f"logits must have shape {shape}, which is that of {name} and then {last}, "
                f"but has {logits.shape}"
            )
        logits = reshaped(logits, *shape)
    return SoftmaxLoss(
        logits,
        class_axis(logits, -1, "logits"),
        cross_entropy_head(options.label_smoothing, options.z_loss),
        Labels(labels, shape[-1], options.ignore_index, name, shifts=shifts),
        Reduction(options.reduction, items),
        options.check,
        weight=weight,
        smoothing=options.label_smoothing,
        softcap=options.softcap,
    )


_CAUSAL = softmax_op("causal_lm_loss", _Inputs, _Options, _loss)
_SHIFTED = softmax_op("causal_lm_loss with shift_labels", _ShiftedInputs, _Options, _loss)
