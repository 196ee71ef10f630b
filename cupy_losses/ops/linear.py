"""Layers around the losses."""

from __future__ import annotations

from functools import cache
from math import gcd

from ..engine import checks
from ..engine.positions import MAX_AXES
from ..engine.schedules import ceil_div
from ..engine.sums import Sum
from ..interop.context import Context
from ..interop.dispatch import operation
from ..interop.op import Array, Backward, Call, Forward, Op, Options, Outputs, Specs, TwoPassPlan
from ..interop.spec import ITEMSIZE, Spec, count, dense
from ..kernels_cu.runtime.device import Device, Launch
from ..kernels_cu.runtime.sources import Program


@operation
def linear(input: Array, weight: Array, bias: Array | None = None) -> Call:
    """input @ weight.T + bias, with the products done by the caller's own library.

    Args:
        input: Shape (*, in_features).
        weight: Shape (out_features, in_features), or (in_features) to drop the last axis.
        bias: Shape (out_features), or () for a 1-D weight.

    All have one float type, which the result keeps. Under torch's autocast they take its type.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.linear(np.array([[1.0, 2.0]]), np.array([[3.0, 4.0]]), np.array([0.5]))
    array([[11.5]])
    """
    return _LINEAR, (input, weight, bias), (), False


def _describe(specs: Specs, options: Options) -> Outputs:
    input, weight, bias = specs
    assert input is not None
    assert weight is not None
    checks.require_float("input", input)
    checks.require_type_of(input, {"weight": weight, "bias": bias})
    if not 1 <= len(input.shape) <= MAX_AXES:
        raise ValueError(f"input must have 1 to {MAX_AXES} dimensions, but has {len(input.shape)}")
    if len(weight.shape) not in (1, 2) or weight.shape[-1] != input.shape[-1]:
        raise ValueError(
            f"weight must have shape (out_features, {input.shape[-1]}), to match input's "
            f"{input.shape}, but has {weight.shape}"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(f"bias must have shape {weight.shape[:-1]}, but has {bias.shape}")
    result = dense(input.shape[:-1] + weight.shape[:-1], input.dtype)
    return Outputs(result, 0, tuple(spec and dense(spec.shape, spec.dtype) for spec in specs))


def _bias_launcher(device: Device, bias: Spec, rows: int, columns: int) -> Launch:
    width = gcd(columns, 16 // ITEMSIZE[bias.dtype])
    settings = (("Real", bias.dtype), ("Acc", checks.accumulator(bias)), ("kWidth", width))
    program = Program("ops/add_bias.cu", settings)
    fixed = {"rows": rows, "vectors": columns // width, "bias_stride": sum(bias.strides)}
    threads = min(256, device.limits.max_threads_per_block)
    blocks = min(ceil_div(ceil_div(rows, 4) * fixed["vectors"], threads), device.limits.max_grid[0])
    return device.launcher(program, "add_bias", fixed, ("matrix", "bias"), blocks, threads)


class _LinearPlan(TwoPassPlan):
    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        input, weight, bias = specs
        assert input is not None
        assert weight is not None
        self._context, self._result = context, outputs.result
        rows, inner, columns = count(input.shape[:-1]), input.shape[-1], count(weight.shape[:-1])
        self._shapes = (rows, inner), (columns, inner), (rows, columns)
        to_bias = dense(weight.shape[:-1], weight.dtype)
        self._summer = cache(lambda source: Sum(context, source, to_bias))
        self._add_bias = None
        if bias and rows * columns and not context.backend.adds_bias:
            self._add_bias = _bias_launcher(context.device, bias, rows, columns)

    def _product(self, out: Array, left: Array, right: Array, bias: Array | None = None) -> None:
        if 0 in left.shape or 0 in right.shape:
            self._context.backend.fill(out, 0.0 if bias is None else bias)
        else:
            self._context.backend.matmul(out, left, right, bias)

    def forward(self, call: Forward) -> None:
        (input, weight, bias), out = call.input_arrays, call.result_array
        x, w, y = map(_as_matrix, (input, weight, out), self._shapes)
        self._product(y, x, w.T, None if self._add_bias else bias)
        if self._add_bias:
            self._add_bias(call.stream, call.result, call.inputs[2])

    def backward(self, call: Backward) -> list[Array]:
        upstream = call.upstream
        (input, weight, _), given = call.input_arrays, call.upstream_array
        to_input, to_weight, to_bias = call.gradient_arrays
        if not call.upstream_stride:
            given = self._context.filled(self._result, given)
            upstream = self._context.backend.address(given)
        x_shape, w_shape, y_shape = self._shapes
        g, made = _as_matrix(given, y_shape), [given]
        if to_bias is not None:
            source = self._result._replace(misalignment=upstream & 15)
            made += self._summer(source)(call.stream, upstream, call.gradients[2])
        if to_input is not None:
            self._product(_as_matrix(to_input, x_shape), g, _as_matrix(weight, w_shape))
        if to_weight is not None:
            self._product(_as_matrix(to_weight, w_shape), g.T, _as_matrix(input, x_shape))
        return made


def _as_matrix(array: Array, shape: tuple[int, int]) -> Array:
    return array if array.shape == shape else array.reshape(shape)


_LINEAR = Op(
    "linear",
    inputs=("input", "weight", "bias"),
    required=2,
    numbers=(),
    check=tuple,
    describe=_describe,
    plan=_LinearPlan,
    autocasts=("input", "weight", "bias"),
).registered()
