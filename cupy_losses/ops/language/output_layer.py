"""A model's output layer and its loss as one op, which never holds all the logits."""

from __future__ import annotations

from ...engine import checks
from ...engine.chunked import OutputLayerPlan, early_specs, saved_offsets
from ...engine.positions import MAX_AXES
from ...engine.softmax import MAX_CLASSES, Settings
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Check, Op, Options, Outputs, Specs
from ...interop.spec import count, dense
from ..classification import CROSS_ENTROPY, checked_normalizer

MAX_ROWS = MAX_FEATURES = 2**30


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
    options = ignored, reduction, label_smoothing, softcap, z_loss, -1, check, chunk_rows
    divisor = checked_normalizer(normalizer, reduction)
    return (
        _OUTPUT_LAYER,
        (input, linear_weight, target, linear_bias, weight, divisor),
        options,
        False,
    )


def _check_options(options: Options) -> Options:
    rows = options[-1]
    if rows is not None and (rows := checks.integer("chunk_rows", rows)) < 1:
        raise ValueError(f"chunk_rows must be positive, but is {rows}")
    return *CROSS_ENTROPY.check(options[:-1]), rows


def _describe(specs: Specs, options: Options) -> Outputs:
    input, matrix, target, bias, weight, normalizer = specs
    assert input is not None
    assert matrix is not None
    assert target is not None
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

    logits = dense((*shape[:-1], matrix.shape[0]), input.dtype)
    result = CROSS_ENTROPY.describe((logits, target, weight, normalizer), options[:-1]).result
    gradients = tuple(
        spec and dense(spec.shape, spec.dtype) for spec in (input, matrix, None, bias, None, None)
    )
    early = () if options[1] == "none" else early_specs(gradients, options[-1])
    # Waiting lets it skip the ignored rows, and the products soon fill the stream again.
    check = Check("deferred" if Settings(*options[:-1]).check == "deferred" else "now")
    return Outputs(result, saved_offsets(count(target.shape))[-1], gradients, (), early, check)


_OUTPUT_LAYER = Op(
    "linear_cross_entropy",
    inputs=("input", "linear_weight", "target", "linear_bias", "weight", "normalizer"),
    required=3,
    numbers=("normalizer",),
    check=_check_options,
    describe=_describe,
    plan=OutputLayerPlan,
    autocasts=("input", "linear_weight", "linear_bias"),
    rescales=True,
).registered()
