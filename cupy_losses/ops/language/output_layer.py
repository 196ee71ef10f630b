"""A model's output layer and its loss as one op, which never holds all the logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...engine import checks
from ...engine.chunked import projection
from ...engine.chunked_loss import (
    OUTPUT_LAYER,
    Bound,
    ChunkedLoss,
    chunked_op,
    on_chunks,
    require_one_for_each_row,
)
from ...engine.labels import Labels, Reduction
from ...engine.softmax import SoftmaxLoss, cross_entropy_head
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Number
from ...interop.spec import Spec, constant


class _Inputs(NamedTuple):
    input: Spec
    linear_weight: Spec
    target: Spec
    linear_bias: Spec | None
    weight: Spec | None
    normalizer: Number | None


class _Options(NamedTuple):
    ignore_index: checks.Integer
    reduction: checks.ReductionName
    label_smoothing: checks.Share
    softcap: checks.Cap
    z_loss: checks.Factor
    check: checks.CheckMode
    chunk_rows: checks.ChunkRows
    temperature: checks.Temperature = 1.0


@operation
def linear_cross_entropy(
    input: Array,
    linear_weight: Array,
    target: Array,
    linear_bias: Array | None = None,
    *,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    chunk_rows: int | None = None,
    normalizer: float | Array | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
    check: str = "auto",
) -> Call:
    """cross_entropy(linear(input, linear_weight, linear_bias), target), a chunk of rows at a time.

    Args:
        input: Shape (*, in_features).
        linear_weight: Shape (classes, in_features), of the same float type. Under torch's autocast
            both take its type, as does the bias.
        target: Integer labels of shape (*).
        linear_bias: Shape (classes). Given by position, it gets a gradient from `vjp`.
        ignore_index: None means -100. Ignored rows cost no matrix work.
        chunk_rows: The most rows whose logits exist at once. By default that is 2048 to 4096, or
            more while they take under 128 MiB. Fewer save memory, and are slower.
        temperature: Divides the logits, after `softcap` and before `z_loss`.
        check: "auto" waits as "now" does, to learn which rows to skip. "deferred" skips none.

    The other options are as in `cross_entropy`.

    >>> import numpy as np, cupy_losses as cl
    >>> x, w, bias = np.ones((1, 4)), np.zeros((3, 4)), np.array([1.0, 2.0, 3.0])
    >>> round(float(cl.linear_cross_entropy(x, w, np.array([2]), linear_bias=bias)), 4)
    0.4076
    """
    ignored = -100 if ignore_index is None else ignore_index
    options = _Options(
        ignored, reduction, label_smoothing, softcap, z_loss, check, chunk_rows, temperature
    )
    divisor = checks.normalizer(normalizer, reduction)
    inputs = input, linear_weight, target, linear_bias, weight, divisor
    return _OUTPUT_LAYER, inputs, options, False


def check_options(given: Mapping[str, Any]) -> None:
    """Those of its keywords that are given, and are no arrays."""
    options = _Options(-100, "mean", 0.0, None, 0.0, "auto", None)
    plain = {k: v for k, v in given.items() if k in _Options._fields and v is not None}
    _OUTPUT_LAYER.check(options._replace(**plain))


def _loss(inputs: _Inputs, options: _Options) -> ChunkedLoss:
    products, target = projection(inputs, OUTPUT_LAYER), inputs.target
    checks.require_integers("target", target)
    require_one_for_each_row("target", target, products.input)
    loss = SoftmaxLoss(
        products.logits,
        len(target.shape),
        cross_entropy_head(options.label_smoothing, options.z_loss),
        Labels(target, products.weights.shape[0], options.ignore_index),
        Reduction(options.reduction, inputs.normalizer),
        options.check,
        weight=inputs.weight,
        smoothing=options.label_smoothing,
        softcap=options.softcap,
        temperature=options.temperature,
    )
    largest_logsumexp = 65536 / min(options.temperature, 1)  # of float16 logits
    bound = Bound(
        inputs.weight, 2 * options.z_loss * largest_logsumexp, constant(options.temperature)
    )
    return on_chunks(products, loss, options.chunk_rows, bound)


_OUTPUT_LAYER = chunked_op("linear_cross_entropy", _Inputs, _Options, _loss)
