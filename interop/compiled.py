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
from .prepare import check_not_an_array
from .run import Run
from .spec import Spec
from .torch_backend import TORCH, spec_of


def apply(call: Call) -> Array:
    """Traced by Dynamo. The op's name and options travel as one constant string."""
    tensors, given = [], []
    for index, value in enumerate(call.inputs):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, float | torch.SymFloat) and call.op.inputs[index] in call.op.numbers:
            # As a tensor, a number can change without another compilation.
            tensors.append(tensors[0].new_ones((), dtype=torch.float64) * value)
        else:
            check_not_an_array(call.op, index, type(value), Tensor)
            continue
        given.append(index)
    options = [guard_scalar(v) if isinstance(v, int | float) else v for v in call.options]
    return forward(_encode(call.op.name, tuple(given), tuple(options)), tensors)[0]


@torch.compiler.assume_constant_result
def _encode(*parts: object) -> str:
    return repr(parts)


_parse = lru_cache(maxsize=1024)(ast.literal_eval)


def _decode(text: str, tensors: Sequence[Tensor]) -> tuple[Call, tuple[int, ...]]:
    """The call, and which input each tensor is."""
    name, given, options = _parse(text)
    inputs: list[Tensor | None] = [None] * len(OPS[name].inputs)
    for index, tensor in zip(given, tensors, strict=True):
        inputs[index] = tensor
    return Call(OPS[name], tuple(inputs), options), given


def _describe(call: Call) -> Outputs:
    specs = [None if t is None else spec_of(t.shape, t.stride(), t.dtype) for t in call.inputs]
    return call.op.describe(tuple(specs), call.options)


def _fake(like: Tensor, spec: Spec | None) -> Tensor:
    assert spec is not None
    return like.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))


@torch.library.custom_op("cupy_losses::forward", mutates_args=())
def forward(call: str, tensors: list[Tensor]) -> list[Tensor]:
    """The result, followed by the saved state."""
    with Run(TORCH, _decode(call, tensors)[0]) as run:
        result, saved, _ = run.forward()
    return [result, *saved]


@torch.library.custom_op("cupy_losses::backward", mutates_args=())
def backward(
    call: str, tensors: list[Tensor], saved: list[Tensor], upstream: Tensor, wanted: list[int]
) -> list[Tensor]:
    """The gradients of the inputs `wanted`."""
    with Run(TORCH, _decode(call, tensors)[0]) as run:
        gradients: list[Any] = run.backward(saved, upstream, wanted)
    return [gradients[index] for index in wanted]


@forward.register_fake
def _(call: str, tensors: list[Tensor]) -> list[Tensor]:
    outputs = _describe(_decode(call, tensors)[0])
    return [_fake(tensors[0], spec) for spec in (outputs.result, *outputs.saved)]


@backward.register_fake
def _(
    call: str, tensors: list[Tensor], saved: list[Tensor], upstream: Tensor, wanted: list[int]
) -> list[Tensor]:
    gradients = _describe(_decode(call, tensors)[0]).gradients
    return [_fake(tensors[0], gradients[index]) for index in wanted]


def _setup_context(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    ctx.call, tensors = inputs
    call, ctx.given = _decode(ctx.call, tensors)
    ctx.wanted = wanted_inputs([t is not None and t.requires_grad for t in call.inputs])
    check_differentiable(call, _describe(call).gradients, ctx.wanted)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output[1:])


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[None, list[Tensor | None]]:
    values, count = list(ctx.saved_tensors), len(ctx.given)
    if upstream[0] is None:
        return None, [None] * count
    gradients = backward(ctx.call, values[:count], values[count:], upstream[0], ctx.wanted)
    by_input = dict(zip(ctx.wanted, gradients, strict=True))
    return None, [by_input.get(index) for index in ctx.given]


forward.register_autograd(_backward, setup_context=_setup_context)
backward.register_autograd(refuse_second_derivative)
