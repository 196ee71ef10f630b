"""The one bridge from an op to torch's autograd, in eager mode."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch._C import _any_requires_grad, _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch._C import _are_functorch_transforms_active as _transforms_are_active
from torch._C._autograd import _top_saved_tensors_default_hooks as _saved_tensor_hooks
from torch.autograd import forward_ad

from .op import Array, Call, Op
from .prepare import prepare
from .runner import Wanted
from .tape import Tape
from .torch_backend import TORCH


def apply(call: Call) -> Array:
    if _transforms_are_active():
        return _Transformable.apply(call._replace(inputs=(), overwrite=False), *call.inputs)[0]
    if _len_torch_dispatch_stack():  # a tracer or a fake mode, which must see an operator
        from . import compiled

        return compiled.apply(call)
    if (
        (is_grad_enabled() and _any_requires_grad(*call.inputs))
        # These two must not be bypassed: one refuses the op, and the other records it.
        or forward_ad._current_level >= 0
        or _is_tracing()
    ):
        return _apply_eager(call, *call.inputs)
    runner, inputs, addresses = prepare(TORCH, call)
    return runner.forward(inputs, addresses)[0]


@cache
def wanted_inputs(needs_grad: tuple[bool, ...]) -> tuple[int, ...]:
    return tuple(index for index, needed in enumerate(needs_grad) if needed)


def check_differentiable(op: Op, differentiable: Collection[int], wanted: Wanted) -> None:
    """Autograd would read a missing gradient as zero."""
    for index in wanted:
        if index not in differentiable:
            name = op.inputs[index]
            raise ValueError(
                f"{name} requires grad, but {op.name} is not differentiable with respect to it: "
                f"pass {name}.detach()"
            )


def refuse_second_derivative(ctx: Any, *_: Any) -> Any:
    raise RuntimeError(
        "cupy_losses ops have no second derivative: their gradient cannot be differentiated again"
    )


def _without_numbers(inputs: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(None if type(value) is float else value for value in inputs)


class _Eager(torch.autograd.Function):
    """Without `setup_context`, which makes every call several times as costly."""

    @staticmethod
    def forward(ctx: Any, call: Call, *given: Array) -> Array:
        runner, inputs, addresses = prepare(TORCH, call)
        wanted = wanted_inputs(ctx.needs_input_grad[1:])
        check_differentiable(call.op, runner.differentiable, wanted)
        ctx.tape = tape = Tape()
        moves = _saved_tensor_hooks(True) is not None
        result, state = tape.forward(runner, call, inputs, addresses, wanted, moves)
        ctx.save_for_backward(state, *(_without_numbers(given) if runner.has_numbers else given))
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Array) -> Any:
        tape = ctx.tape
        if tape.spent:
            raise tape.spent_error()
        state, *inputs = ctx.saved_tensors
        if is_grad_enabled() or _transforms_are_active():
            return None, *_Gradient.apply(tape.backward, state, upstream, *inputs)
        return None, *tape.backward(inputs, state, upstream)


# Function.apply only adds checks for torch.func, which `apply` above has made.
_apply_eager = super(torch.autograd.Function, _Eager).apply  # type: ignore[misc]


class _Looped(torch.autograd.Function):
    """Supports `torch.vmap` with a call for each sample."""

    @classmethod
    def vmap(cls, info: Any, dims: Sequence[Any], *values: Any) -> Any:  # type: ignore[override]
        def sample(i: int) -> list[Any]:
            pairs = zip(values, dims, strict=True)
            return [value.select(dim, i) if type(dim) is int else value for value, dim in pairs]

        results = zip(*(cls.apply(*sample(i)) for i in range(info.batch_size)), strict=True)
        stacked = tuple(None if each[0] is None else torch.stack(each) for each in results)
        return stacked, tuple(None if each is None else 0 for each in stacked)


class _Transformable(_Looped):
    """The form that `torch.func` needs, where the saved state is an output."""

    @staticmethod
    def forward(call: Call, *given: Array) -> tuple[Array, ...]:
        runner, inputs, addresses = prepare(TORCH, call._replace(inputs=given))
        return runner.forward(inputs, addresses)[:2]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        call, *given = inputs
        ctx.call = call._replace(inputs=[v if type(v) is float else None for v in given])
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1], *_without_numbers(given))

    @staticmethod
    def backward(ctx: Any, upstream: Array, _: Array) -> Any:
        call, wanted = ctx.call, wanted_inputs(ctx.needs_input_grad[1:])

        def gradients(tensors: Sequence[Array], state: Array, upstream: Array) -> Sequence[Array]:
            given = [n if t is None else t for t, n in zip(tensors, call.inputs, strict=True)]
            runner, inputs, addresses = prepare(TORCH, call._replace(inputs=tuple(given)))
            check_differentiable(call.op, runner.differentiable, wanted)
            # Under vmap the state is a row of a stack, and only a copy is aligned.
            return runner.backward(inputs, addresses, state.clone(), upstream, wanted)

        state, *tensors = ctx.saved_tensors
        return None, *_Gradient.apply(gradients, state, upstream, *tensors)


class _Gradient(_Looped):
    """Backward as a node of the graph, which depends on the inputs and refuses to go further.

    `once_differentiable` looks at the upstream gradient alone, and so lets a gradient penalty
    through with a wrong result.
    """

    @staticmethod
    def forward(
        gradients: Callable[..., Sequence[Array]], state: Array, upstream: Array, *inputs: Array
    ) -> tuple[Array, ...]:
        return tuple(gradients(inputs, state, upstream))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    backward = staticmethod(refuse_second_derivative)
