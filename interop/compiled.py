"""Every op under torch.compile, as one generic pair of custom operators."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .autograd import check_differentiable, refuse_second_derivative, wanted_inputs
from .op import OPS, Array, Call, Outputs
from .prepare import check_not_an_array, prepare
from .spec import Spec
from .torch_backend import TORCH, spec_of


def apply(call: Call) -> Array:
    """Traced by Dynamo. The op's name and options travel as one constant string."""
    op, inputs, options, _ = call
    tensors, given = [], []
    for index, value in enumerate(inputs):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, float | torch.SymFloat) and op.inputs[index] in op.numbers:
            # As a tensor, a number can change without another compilation.
            tensors.append(tensors[0].new_ones((), dtype=torch.float64) * inputs[index])
        else:
            check_not_an_array(op, index, type(value), Tensor)
            continue
        given.append(index)
    options = tuple(guard_scalar(v) if isinstance(v, int | float) else v for v in options)
    return forward(_encode(op.name, tuple(given), op.check(options)), tensors)[0]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode(*parts: object) -> str:
    return repr(parts)


_parse = lru_cache(maxsize=1024)(ast.literal_eval)


def _decode(text: str, tensors: Sequence[Tensor]) -> tuple[Call, tuple[int, ...]]:
    """The call, and which input each tensor is."""
    name, given, options = _parse(text)
    inputs: list[Tensor | None] = [None] * len(OPS[name].inputs)
    for index, tensor in zip(given, tensors, strict=True):
        inputs[index] = tensor
    return (OPS[name], tuple(inputs), options, False), given


def _describe(call: Call) -> Outputs:
    op, inputs, options, _ = call
    specs = [None if t is None else spec_of(t.shape, t.stride(), t.dtype) for t in inputs]
    return op.describe(tuple(specs), options)


def _fake(like: Tensor, spec: Spec | None) -> Tensor:
    assert spec is not None
    return like.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))


@torch.library.custom_op("cupy_losses::forward", mutates_args=())
def forward(call: str, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The result and the saved state."""
    runner, inputs, addresses = prepare(TORCH, _decode(call, tensors)[0])
    result, state, _ = runner.forward(inputs, addresses)
    return result, state.resize_(runner.outputs.saved_bytes)  # without the scratch


@torch.library.custom_op("cupy_losses::backward", mutates_args=())
def backward(
    call: str, tensors: list[Tensor], state: Tensor, upstream: Tensor, wanted: list[int]
) -> list[Tensor]:
    """The gradients of the inputs `wanted`."""
    runner, inputs, addresses = prepare(TORCH, _decode(call, tensors)[0])
    upstream, stride = runner.adopt_upstream(upstream)
    gradients: list[Any] = runner.backward(inputs, addresses, state, upstream, stride, wanted, [])
    return [gradients[index] for index in wanted]


@forward.register_fake
def _(call: str, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    outputs = _describe(_decode(call, tensors)[0])
    state = tensors[0].new_empty((outputs.saved_bytes,), dtype=torch.uint8)
    return _fake(tensors[0], outputs.result), state


@backward.register_fake
def _(
    call: str, tensors: list[Tensor], state: Tensor, upstream: Tensor, wanted: list[int]
) -> list[Tensor]:
    gradients = _describe(_decode(call, tensors)[0]).gradients
    return [_fake(tensors[0], gradients[index]) for index in wanted]


def _setup_context(ctx: Any, inputs: tuple[str, list[Tensor]], output: Sequence[Tensor]) -> None:
    ctx.call, tensors = inputs
    call, ctx.given = _decode(ctx.call, tensors)
    ctx.wanted = wanted_inputs(tuple(t is not None and t.requires_grad for t in call[1]))
    differentiable = [index for index, spec in enumerate(_describe(call).gradients) if spec]
    check_differentiable(call[0], differentiable, ctx.wanted)
    ctx.save_for_backward(output[1], *tensors)


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[None, list[Tensor | None]]:
    state, *tensors = ctx.saved_tensors
    gradients = backward(ctx.call, tensors, state, upstream, list(ctx.wanted))
    by_input = dict(zip(ctx.wanted, gradients, strict=True))
    return None, [by_input.get(index) for index in ctx.given]


forward.register_autograd(_backward, setup_context=_setup_context)
backward.register_autograd(refuse_second_derivative)
