"""Cross-entropy as language models use it, on logits with the vocabulary last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...engine import checks
from ...engine.softmax import Settings
from ...interop.arrays.compose import on_device_of
from ...interop.context import Context
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Op, Options, Outputs, Plan, Specs
from ...interop.spec import Spec, count, dense, is_laid_out_like
from ..classification import CROSS_ENTROPY, checked_normalizer


@operation
def token_log_probs(
    logits: Array,
    tokens: Array,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    check: str = "auto",
) -> Call:
    """log_softmax(logits / temperature) at each token, without the other log-probabilities.

    `logits` has shape (*, vocabulary), and `tokens` and the result (*). A token of `ignore_index`
    gives 0. The last two options are as in `cross_entropy`.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.token_log_probs(np.zeros((2, 4)), np.array([3, -100])).round(4)
    array([-1.3863,  0.    ])
    """
    overwrite = checks.flag("inplace_backward", inplace_backward)
    options = ignore_index, "none", 0.0, None, 0.0, -1, check, temperature
    return _LOG_PROBS, (logits, tokens, None, None), options, overwrite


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
    items = checked_normalizer(num_items_in_batch, reduction, "num_items_in_batch")
    # A model that is split over several GPUs leaves these on the first.
    inputs = logits, *[on_device_of(logits, each) for each in (target, weight, items)]
    overwrite = checks.flag("inplace_backward", inplace_backward)
    options = ignore_index, reduction, label_smoothing, softcap, z_loss, -1, check, vocab_size
    return op, inputs, options, overwrite


def _with_tokens(logits: Spec, labels: Spec, name: str, vocabulary: int | None = None) -> Spec:
    """The logits, with the shape of the labels and then the vocabulary."""
    checks.require_float("logits", logits)
    checks.require_integers(name, labels)
    if not logits.shape:
        raise ValueError("logits must have a last axis for the vocabulary, but has shape ()")
    shape = (*labels.shape, logits.shape[-1] if vocabulary is None else vocabulary)
    if logits.shape == shape:
        return logits
    is_dense = is_laid_out_like(logits, dense(logits.shape, logits.dtype))
    if vocabulary is None or not is_dense or count(logits.shape) != count(shape):
        raise ValueError(
            f"logits must have shape {shape}, which is that of {name} and then "
            f"{'the vocabulary' if vocabulary is None else 'vocab_size'}, but has {logits.shape}"
        )
    return dense(shape, logits.dtype)._replace(misalignment=logits.misalignment)


def _of_log_probs(logits: Spec, tokens: Spec, name: str, options: Options) -> tuple[Spec, Settings]:
    settings = Settings(*options[:-1])._replace(temperature=options[-1], sign=-1.0)
    return _with_tokens(logits, tokens, name), settings


def _of_model(logits: Spec, labels: Spec, name: str, options: Options) -> tuple[Spec, Settings]:
    return _with_tokens(logits, labels, name, options[-1]), Settings(*options[:-1])


def _of_unshifted(logits: Spec, labels: Spec, name: str, options: Options) -> tuple[Spec, Settings]:
    if not labels.shape:
        raise ValueError(f"{name} must have a last axis of steps, but has shape ()")
    logits, settings = _of_model(logits, labels, name, options)
    return logits, settings._replace(shifts=True)


def _op(
    name: str,
    argument: str,
    check_last: Callable[[Any], Any],
    view: Callable[[Spec, Spec, str, Options], tuple[Spec, Settings]],
) -> Op:
    """Its options are cross-entropy's, and one of its own."""

    def check(options: Options) -> Options:
        return *CROSS_ENTROPY.check(options[:-1]), check_last(options[-1])

    def as_entropy(specs: Specs, options: Options) -> tuple[Specs, Settings]:
        logits, labels, *rest = specs
        assert logits is not None
        assert labels is not None
        logits, settings = view(logits, labels, argument, options)
        return (logits, labels, *rest), settings._replace(argument=argument)

    def describe(specs: Specs, options: Options) -> Outputs:
        outputs = CROSS_ENTROPY.describe(*as_entropy(specs, options))
        (gradient, *rest), logits = outputs.gradients, specs[0]
        if logits and gradient and gradient.shape != logits.shape:
            gradient = dense(logits.shape, logits.dtype)
        return outputs._replace(gradients=(gradient, *rest))

    def plan(context: Context, specs: Specs, options: Options, outputs: Outputs) -> Plan:
        viewed, settings = as_entropy(specs, options)
        logits, (gradient, *rest) = viewed[0], outputs.gradients
        if logits and gradient and gradient.shape != logits.shape:  # contiguous, and so viewed too
            gradient = logits._replace(misalignment=gradient.misalignment)
            outputs = outputs._replace(gradients=(gradient, *rest))
        return CROSS_ENTROPY.plan(context, viewed, settings, outputs)

    inputs = "logits", argument, "weight", "num_items_in_batch"
    return Op(name, inputs, 2, inputs[-1:], check, describe, plan).registered()


def _vocabulary(size: Any) -> int | None:
    return None if size is None else checks.integer("vocab_size", size)


_LOG_PROBS = _op("token_log_probs", "tokens", checks.temperature, _of_log_probs)
_CAUSAL = _op("causal_lm_loss", "labels", _vocabulary, _of_unshifted)
_SHIFTED = _op("causal_lm_loss with shift_labels", "shift_labels", _vocabulary, _of_model)
