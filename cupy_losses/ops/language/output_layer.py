"""A model's output layer and its loss as one op, which never holds all the logits."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ...engine import checks
from ...engine.chunked import Chunk, Chunked, Projection
from ...engine.labels import LabelCheck, Labels, Reduction
from ...engine.positions import MAX_AXES
from ...engine.schedules.by_rows import choose_rows
from ...engine.softmax import MAX_CLASSES, SoftmaxLoss, cross_entropy_head, require_class_weights
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Number, Op, Outputs, Policy
from ...interop.plan import Plan
from ...interop.spec import Spec, Specs, count

MAX_ROWS = MAX_FEATURES = 2**30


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
    chunk_rows: Annotated[int | None, checks.none_or(checks.at_least(1))]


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
        check: "auto" waits as "now" does, to learn which rows to skip. "deferred" skips none.

    The other options are as in `cross_entropy`.

    >>> import numpy as np, cupy_losses as cl
    >>> x, w, bias = np.ones((1, 4)), np.zeros((3, 4)), np.array([1.0, 2.0, 3.0])
    >>> round(float(cl.linear_cross_entropy(x, w, np.array([2]), linear_bias=bias)), 4)
    0.4076
    """
    ignored = -100 if ignore_index is None else ignore_index
    options = _Options(ignored, reduction, label_smoothing, softcap, z_loss, check, chunk_rows)
    divisor = checks.normalizer(normalizer, reduction)
    inputs = input, linear_weight, target, linear_bias, weight, divisor
    return _OUTPUT_LAYER, inputs, options, False


def _chunked(inputs: _Inputs, options: _Options) -> Chunked:
    input, matrix, target, bias, weight, normalizer = inputs
    checks.require_float("input", input)
    checks.require_type_of(input, {"linear_weight": matrix, "linear_bias": bias})
    checks.require_integers("target", target)
    shape = input.shape
    if not 1 <= len(shape) <= MAX_AXES or count(shape[:-1]) > MAX_ROWS or shape[-1] > MAX_FEATURES:
        raise ValueError(
            f"input must have 1 to {MAX_AXES} dimensions, at most {MAX_ROWS} rows and at most "
            f"{MAX_FEATURES} features, but has shape {shape}"
        )
    if len(matrix.shape) != 2 or matrix.shape[1] != shape[-1] or matrix.shape[0] > MAX_CLASSES:
        raise ValueError(
            f"linear_weight must have shape (classes, {shape[-1]}), to match input's {shape}, with "
            f"at most {MAX_CLASSES} classes, but has {matrix.shape}"
        )
    if bias is not None and bias.shape != matrix.shape[:1]:
        raise ValueError(f"linear_bias must have shape {matrix.shape[:1]}, but has {bias.shape}")
    if target.shape != shape[:-1]:
        raise ValueError(
            f"target must have shape {shape[:-1]}, which is input's {shape} without its features, "
            f"but has {target.shape}"
        )
    require_class_weights(weight, matrix.shape[0])
    checks.require_one_value("normalizer", normalizer)
    labels = Labels(target, matrix.shape[0], options.ignore_index)

    def row_loss(plan: Plan, chunk: Chunk) -> None:
        loss = SoftmaxLoss(
            chunk.logits,
            1,
            cross_entropy_head(options.label_smoothing, options.z_loss),
            labels,
            weight=weight,
            smoothing=options.label_smoothing,
            softcap=options.softcap,
        )
        saved = {"header": chunk.header, "labels": chunk.labels}
        kernel = loss.kernel(plan, [chunk.gradient], saved, choose=choose_rows)
        kernel.launch(chunk.direction, reduced=False)

    reduction = Reduction(options.reduction, normalizer)
    kept_rows = LabelCheck(labels, checks.accumulator(input), reduction, weight)
    steepest = 2 * options.z_loss * 65536  # in float16 a logsumexp is below that
    return Chunked(
        Projection(input, matrix, bias), kept_rows, row_loss, options.chunk_rows, steepest
    )


def _of_products(specs: Specs) -> Specs:
    return specs and (*specs[:2], specs[3])


def _describe(inputs: _Inputs, options: _Options) -> Outputs:
    def of_inputs(specs: Specs) -> Specs:
        return specs and (*specs[:2], None, specs[2], None, None)

    outputs = _chunked(inputs, options).describe(options.check)
    return outputs._replace(gradients=of_inputs(outputs.gradients), early=of_inputs(outputs.early))


def _plan(plan: Plan, inputs: _Inputs, options: _Options) -> None:
    chunked, early = _chunked(inputs, options), _of_products(plan.early)
    if plan.is_backward:
        chunked.backward(plan, _of_products(plan.gradients), early)
    else:
        chunked.forward(plan, early)


_OUTPUT_LAYER = Op(
    "linear_cross_entropy",
    _Inputs,
    _Options,
    _describe,
    _plan,
    Policy.RESCALE,
    autocasts=("input", "linear_weight", "linear_bias"),
)
