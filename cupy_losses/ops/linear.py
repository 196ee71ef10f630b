"""Layers around the losses."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

from ..engine import checks
from ..engine.positions import MAX_AXES
from ..engine.schedules.layout import ceil_div, grid_for
from ..engine.sums import sum_to
from ..interop.arrays.backend import Backend
from ..interop.dispatch import operation
from ..interop.op import Array, Call, NoOptions, Op, Outputs
from ..interop.plan import Frame, Plan
from ..interop.spec import ITEMSIZE, Spec, count, dense
from ..kernels_cu.runtime.sources import program_of


class _Inputs(NamedTuple):
    input: Spec
    weight: Spec
    bias: Spec | None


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


def _describe(inputs: _Inputs, _: NoOptions) -> Outputs:
    input, weight, bias = inputs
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
    return Outputs((result,), [spec and dense(spec.shape, spec.dtype) for spec in inputs])


def _product(backend: Backend, out: Array, left: Array, right: Array, bias: Array = None) -> None:
    if 0 in left.shape or 0 in right.shape:
        backend.fill(out, 0.0 if bias is None else bias)
    else:
        backend.matmul(out, left, right, bias)


def _as_matrix(frame: Frame, spec: Spec, shape: Sequence[int]) -> Array:
    array = frame.array(spec)
    return array if spec.shape == shape else array.reshape(shape)


def _plan(plan: Plan, inputs: _Inputs, _: NoOptions) -> None:
    (input, weight, bias), backend = inputs, plan.context.backend
    rows, inner, columns = count(input.shape[:-1]), input.shape[-1], count(weight.shape[:-1])
    x, w, y = (rows, inner), (columns, inner), (rows, columns)
    if not plan.is_backward:
        (out,), is_apart = plan.results, rows * columns and not backend.adds_bias

        def multiply(frame: Frame) -> None:
            left, right = _as_matrix(frame, input, x), _as_matrix(frame, weight, w).T
            added = frame.array(bias) if bias and not is_apart else None
            _product(backend, _as_matrix(frame, out, y), left, right, added)

        plan.do(multiply)
        if bias and is_apart:
            width, acc = gcd(columns, 16 // ITEMSIZE[bias.dtype]), checks.accumulator(bias)
            plan.launch(
                program_of("ops/add_bias.cu", Real=bias.dtype, Acc=acc, kWidth=width),
                "add_bias",
                *grid_for(plan.limits, ceil_div(rows, 4) * columns // width),
                rows=rows,
                vectors=columns // width,
                bias_stride=sum(bias.strides),
                matrix=out,
                bias=bias,
            )
        return

    upstream: Any = plan.upstreams[0]
    to_input, to_weight, to_bias = plan.gradients
    if not any(upstream.strides):
        one, upstream = upstream, plan.array(dense(upstream.shape, upstream.dtype))
        plan.do(lambda frame: backend.fill(frame.array(upstream), frame.array(one)))
    if to_bias and to_bias.at:
        sum_to(plan, upstream, to_bias)

    def pull_back(frame: Frame) -> None:
        g = _as_matrix(frame, upstream, y)
        if to_input.at:
            _product(backend, _as_matrix(frame, to_input, x), g, _as_matrix(frame, weight, w))
        if to_weight.at:
            _product(backend, _as_matrix(frame, to_weight, w), g.T, _as_matrix(frame, input, x))

    plan.do(pull_back)


_LINEAR = Op("linear", _Inputs, NoOptions, _describe, _plan, autocasts=_Inputs._fields)
