"""Every op under torch.compile, as one generic pair of custom operators, `forward` and `backward`.

A third, `call`, ties the two together for autograd. Tracing looks through it, so compiled code
calls the pair directly and pays for no autograd kernel written in Python.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.traceback import get_current_meta

from ..mailbox import open_tickets
from ..op import FORMER_OPTIONS, OPS, AnyOp, Array, Call, Options, Outputs, Policy
from ..prepare import check_not_an_array, prepare
from ..runner import Memo, Runner
from ..spec import NUMBER, Spec
from .autograd import (
    check_differentiable,
    checked_upstreams,
    refuse_second_derivative,
    wanted_inputs,
)
from .backend import TORCH, spec_of
from .examples_of_sizes import symbolic, with_examples
from .graph_trees import is_warming_up, watch_if_captured
from .late_errors import raise_after_backward
from .private import saved_tensor_hooks

_library = torch.library.Library("cupy_losses", "DEF")
for _schema in (
    "call(str op, Tensor[] tensors) -> Tensor[]",
    # The results and the saved state. It also writes the gradients listed in `ahead`: an op that
    # rescales them returns those too, and any other keeps them in a `_Link`.
    "forward(str op, Tensor[] tensors, int[] ahead=[], bool is_recorded=False) -> Tensor[]",
    # `upstream` has a tensor for each result, and then any early gradients.
    "backward(str op, Tensor[] tensors, Tensor state, Tensor[] upstream, int[] wanted) -> Tensor[]",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
operators = torch.ops.cupy_losses


@cache
def _code_digest() -> str:
    """Torch keeps compiled graphs on disk, with the sizes that `describe` gave. With this in each
    call, no graph outlives the code that laid out its arrays."""
    digest = hashlib.sha256()
    for package in ("cupy_losses", "cupy_losses.interop", "cupy_losses.kernels_cu"):
        for path in sorted(Path(str(files(package))).rglob("*")):
            digest.update(path.read_bytes() if path.suffix in (".py", ".cu", ".cuh") else b"")
    return digest.hexdigest()[:16]


def apply(call: Call) -> Array:
    """Traced by Dynamo. The op's name and options travel as one constant string."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value  # is slow

    op, inputs, options, _ = call
    tensors, given, constants = [], [], []
    for index, value in enumerate(inputs):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, float | torch.SymFloat) and op.names[index] in op.numbers:
            if has_static_value(value):
                constants.append((index, guard_scalar(value)))
                continue
            # As a tensor, a number that has changed once needs no further compilation.
            tensors.append(tensors[0].new_ones((), dtype=torch.float64) * inputs[index])
        else:
            check_not_an_array(op, index, type(value), Tensor)
            continue
        given.append(index)
    options = op.check([guard_scalar(v) if isinstance(v, int | float) else v for v in options])
    text = _encode(op.name + op.identity, tuple(given), options, *constants)
    return op.packed(operators.call(text, tensors))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode(name: str, given: object, options: Options, *constants: Any) -> str:
    named = dict(zip(OPS[name].options._fields, options, strict=True))
    return repr((name, given, named, _code_digest(), *((i, v.hex()) for i, v in constants)))


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[AnyOp, tuple[int, ...], Options, tuple[Any, ...]]:
    """The last are the inputs without the tensors."""
    name, given, named, _, *constants = ast.literal_eval(text)
    if name not in OPS:
        raise RuntimeError(
            f"this program calls your op {name}: define it before running the program"
        )
    op, numbers = OPS[name], {index: float.fromhex(digits) for index, digits in constants}
    if isinstance(named, tuple):  # version 0.4 stored them in order
        pairs = zip(FORMER_OPTIONS.get(name, op.options._fields), named, strict=False)
        named = {option: value for option, value in pairs if option != "_"}
    return op, given, op.options(**named), tuple(map(numbers.get, range(len(op.names))))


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
    specs = tuple(map(_spec, inputs))
    examples = with_examples(specs)
    outputs = op.describe(op.inputs(*examples or specs), options)
    # The types of the early gradients depend on the sizes.
    return outputs._replace(early=()) if examples else outputs


def _fake(like: Tensor, spec: Spec | None) -> Tensor:
    assert spec is not None
    shape, strides = ([symbolic(size) for size in each] for each in (spec.shape, spec.strides))
    return like.new_empty_strided(shape, strides, dtype=getattr(torch, spec.dtype))


class _Link(NamedTuple):
    """What forward leaves for backward outside the graph, as an attribute of the saved state's
    storage. So it is freed with that, and where the state has been copied it is merely missing."""

    runner: Runner
    memo: Memo


def _forward(
    op: str, tensors: list[Tensor], ahead: Sequence[int] = (), is_recorded: bool = False
) -> list[Array]:
    runner, inputs, addresses = prepare(TORCH, _decode(op, tensors)[0])
    if ahead and not runner.rescales and (saved_tensor_hooks() or is_warming_up(tensors[0])):
        ahead = ()
    outputs, state, memo = runner.forward(inputs, addresses, tuple(ahead), None, is_recorded)
    outputs.append(state.resize_(runner.saved_bytes))  # without the temporaries
    if runner.rescales:
        outputs += memo.early
        memo.early = ()
    if is_recorded:
        state.untyped_storage().cupy_losses = _Link(runner, memo)
    return outputs


def _backward(
    op: str, tensors: list[Tensor], state: Tensor, upstream: list[Tensor], wanted: list[int]
) -> list[Array]:
    runner, inputs, addresses = prepare(TORCH, _decode(op, tensors)[0])
    link: _Link | None = getattr(state.untyped_storage(), "cupy_losses", None)
    if runner.outputs.check:
        for ticket in [link.memo.ticket] if link else list(open_tickets):
            if ticket and ticket.awaits_backward:
                raise_after_backward(ticket)
    results = len(runner.outputs.results)
    memo = link.memo if link and link.runner is runner else Memo()
    if len(upstream) > results:
        memo = Memo.lending(upstream[results:], memo.note)
    given = checked_upstreams(runner, upstream[:results])
    gradients = runner.backward(inputs, addresses, state, *given, tuple(wanted), memo)
    return [gradients[index] for index in wanted]


def _fake_forward(
    op: str, tensors: list[Tensor], ahead: Sequence[int] = (), is_recorded: bool = False
) -> list[Tensor]:
    call, like = _decode(op, tensors)[0], tensors[0]
    outputs = _describe(call)
    state = like.new_empty((symbolic(outputs.saved_bytes),), dtype=torch.uint8)
    results = [_fake(like, spec) for spec in outputs.results]
    early = [
        _fake(like, outputs.early[index]) for index in ahead if call[0].policy is Policy.RESCALE
    ]
    return [*results, state, *early]


def _fake_backward(
    op: str, tensors: list[Tensor], state: Tensor, upstream: list[Tensor], wanted: list[int]
) -> list[Tensor]:
    gradients = _describe(_decode(op, tensors)[0]).gradients
    return [_fake(tensors[0], gradients[index]) for index in wanted]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, is_grad_enabled: bool, *tensors: Tensor) -> Array:
        call, given = _decode(op, tensors)
        wanted = [given[index] for index in wanted_inputs(ctx.needs_input_grad[2:])]
        ctx.op, ctx.given, ctx.wanted = op, given, wanted
        described, is_recorded = _describe(call), is_grad_enabled and bool(wanted)
        if call[0].policy is Policy.RESCALE:
            is_ahead = described.early and all(described.early[index] for index in wanted)
        else:  # a checkpoint within the compiled code shows in one of these two ways
            is_ahead = not saved_tensor_hooks() and "recompute" not in get_current_meta()
        ahead = wanted if is_recorded and is_ahead else []
        outputs = operators.forward.default(op, tensors, ahead, is_recorded)
        results = len(described.results)
        if described.check:
            watch_if_captured(outputs[results])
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
