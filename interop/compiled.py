"""Every op under torch.compile, as one generic pair of custom operators, `forward` and `backward`.

A third, `call`, ties the two together for autograd. Tracing looks through it, so compiled code
calls the pair directly and pays for no autograd kernel written in Python.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from .autograd import check_differentiable, one_or_several, refuse_second_derivative, wanted_inputs
from .op import OPS, Array, Call, Op, Options, Outputs
from .prepare import check_not_an_array, prepare
from .rescaling import lend
from .spec import NUMBER, Spec
from .torch_backend import TORCH, spec_of

_library = torch.library.Library("cupy_losses", "DEF")
for _schema in (
    "call(str op, Tensor[] tensors) -> Tensor[]",
    # The results, the saved state, and the `early` gradients of an op that rescales them.
    "forward(str op, Tensor[] tensors, int[] early=[]) -> Tensor[]",
    # `upstream` has a tensor for each result, and then any early gradients.
    "backward(str op, Tensor[] tensors, Tensor state, Tensor[] upstream, int[] wanted) -> Tensor[]",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
operators = torch.ops.cupy_losses

# Torch keeps compiled graphs on disk, with the sizes that `describe` gave. Raising this number
# retires them, when a release changes the outputs or the saved state of a call.
_REVISION = 3


def apply(call: Call) -> Array:
    """Traced by Dynamo. The op's name and options travel as one constant string."""
    op, inputs, options, _ = call
    tensors, given, constants = [], [], []
    for index, value in enumerate(inputs):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, float | torch.SymFloat) and op.inputs[index] in op.numbers:
            if has_static_value(value):
                constants.append((index, guard_scalar(value)))
                continue
            # As a tensor, a number that has changed once needs no further compilation.
            tensors.append(tensors[0].new_ones((), dtype=torch.float64) * inputs[index])
        else:
            check_not_an_array(op, index, type(value), Tensor)
            continue
        given.append(index)
    options = tuple(guard_scalar(v) if isinstance(v, int | float) else v for v in options)
    text = _encode(op.name + op.identity, tuple(given), op.check(options), _REVISION, *constants)
    return one_or_several(operators.call(text, tensors))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode(name: str, given: object, options: object, revision: int, *constants: Any) -> str:
    return repr((name, given, options, revision, *((i, value.hex()) for i, value in constants)))


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Op, tuple[int, ...], Options, tuple[Any, ...]]:
    """The last are the inputs without the tensors."""
    name, given, options, _, *constants = ast.literal_eval(text)
    numbers = {index: float.fromhex(digits) for index, digits in constants}
    return OPS[name], given, options, tuple(map(numbers.get, range(len(OPS[name].inputs))))


def _decode(text: str, tensors: Sequence[Tensor]) -> tuple[Call, tuple[int, ...]]:
    """The call, and which input each tensor is."""
    op, given, options, template = _parse(text)
    inputs = list(template)
    for index, tensor in zip(given, tensors, strict=True):
        inputs[index] = tensor
    return (op, tuple(inputs), options, False), given


def _spec(value: Tensor | float | None) -> Spec | None:
    if isinstance(value, Tensor):
        return spec_of(value.shape, value.stride(), value.dtype)
    return None if value is None else NUMBER


def _describe(call: Call) -> Outputs:
    op, inputs, options, _ = call
    return op.describe(tuple(map(_spec, inputs)), options)


def _fake(like: Tensor, spec: Spec | None) -> Tensor:
    assert spec is not None
    return like.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))


def _forward(op: str, tensors: list[Tensor], early: Sequence[int] = ()) -> list[Array]:
    runner, inputs, addresses = prepare(TORCH, _decode(op, tensors)[0])
    result, state, (written,) = runner.forward(inputs, addresses, early)
    state.resize_(runner.outputs.saved_bytes)  # without the scratch
    outputs = [*result, state] if runner.several else [result, state]
    return outputs + [written[0][index] for index in early] if written else outputs


def _backward(
    op: str, tensors: list[Tensor], state: Tensor, upstream: list[Tensor], wanted: list[int]
) -> list[Array]:
    runner, inputs, addresses = prepare(TORCH, _decode(op, tensors)[0])
    results = 1 + len(runner.outputs.more)
    given, stride = runner.adopt_upstream(one_or_several(upstream[:results]))
    pending = lend(runner, wanted, upstream[results:]) if len(upstream) > results else []
    gradients = runner.backward(inputs, addresses, state, given, stride, wanted, pending)
    return [gradients[index] for index in wanted]


def _fake_forward(op: str, tensors: list[Tensor], early: Sequence[int] = ()) -> list[Tensor]:
    outputs, like = _describe(_decode(op, tensors)[0]), tensors[0]
    state = like.new_empty((outputs.saved_bytes,), dtype=torch.uint8)
    results = [_fake(like, spec) for spec in (outputs.result, *outputs.more)]
    return [*results, state, *(_fake(like, outputs.early[index]) for index in early)]


def _fake_backward(
    op: str, tensors: list[Tensor], state: Tensor, upstream: list[Tensor], wanted: list[int]
) -> list[Tensor]:
    gradients = _describe(_decode(op, tensors)[0]).gradients
    return [_fake(tensors[0], gradients[index]) for index in wanted]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, is_recorded: bool, *tensors: Tensor) -> Array:
        call, given = _decode(op, tensors)
        ctx.op, ctx.given = op, given
        ctx.wanted = [given[index] for index in wanted_inputs(ctx.needs_input_grad[2:])]
        specs = _describe(call).early if is_recorded and call[0].rescales else ()
        early = ctx.wanted if specs and all(specs[index] for index in ctx.wanted) else []
        outputs = operators.forward.default(op, tensors, early)
        results = len(outputs) - len(early) - 1
        ctx.save_for_backward(*outputs[results:], *tensors)
        return tuple(outputs[:results])

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        (state, *arrays), wanted, given = ctx.saved_tensors, ctx.wanted, ctx.given
        call, _ = _decode(ctx.op, arrays[-len(given) :])
        differentiable = [index for index, spec in enumerate(_describe(call).gradients) if spec]
        check_differentiable(call[0], differentiable, wanted)
        gradients = _Gradient.apply(ctx.op, wanted, len(given), state, *upstreams, *arrays)
        return None, None, *map(dict(zip(wanted, gradients, strict=True)).get, given)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: str, wanted: list[int], inputs: int, state: Tensor, *arrays: Tensor
    ) -> tuple[Tensor, ...]:
        upstreams, tensors = arrays[:-inputs], arrays[-inputs:]
        return tuple(operators.backward.default(op, tensors, state, upstreams, wanted))

    backward = staticmethod(refuse_second_derivative)


def _call(op: str, tensors: list[Tensor]) -> list[Tensor]:
    return list(_Call.apply(op, torch.is_grad_enabled(), *tensors))


_library.impl("call", _call, "CompositeImplicitAutograd")
for _name, _real, _abstract in (
    ("forward", _forward, _fake_forward),
    ("backward", _backward, _fake_backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cupy_losses::{_name}", _abstract, lib=_library)
