"""The one bridge from an op to torch's autograd, in eager mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .op import Array, Call
from .run import Run, Wanted
from .tape import Tape
from .torch_backend import TORCH

_transforms_are_active = torch._C._are_functorch_transforms_active
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def apply(call: Call) -> Array:
    if _transforms_are_active():
        return _Transformable.apply(call._replace(inputs=(), overwrite=False), *call.inputs)[0]
    if torch._C._len_torch_dispatch_stack():  # a tracer or a fake mode, which must see an operator
        from . import compiled

        return compiled.apply(call)
    if (
        (torch.is_grad_enabled() and torch._C._any_requires_grad(*call.inputs))
        # These two must not be bypassed: one refuses the op, and the other records it.
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    ):
        return _Eager.apply(call, *call.inputs)
    with Run(TORCH, call) as run:
        return run.forward()[0]


def wanted_inputs(needs_grad: Sequence[bool]) -> list[int]:
    return [index for index, needed in enumerate(needs_grad) if needed]


def check_differentiable(call: Call, gradients: Sequence[object], wanted: Wanted) -> None:
    """Autograd would read a missing gradient as zero."""
    for index in wanted:
        if gradients[index] is None:
            name = call.op.inputs[index]
            raise ValueError(
                f"{name} requires grad, but {call.op.name} is not differentiable with respect to "
                f"it: pass {name}.detach()"
            )


def refuse_second_derivative(ctx: Any, *_: Any) -> Any:
    raise RuntimeError(
        "cupy_losses ops have no second derivative: their gradient cannot be differentiated again"
    )


def _save(ctx: Any, inputs: Sequence[Array], saved: Sequence[Array]) -> None:
    ctx.numbers = [value if type(value) is float else None for value in inputs]
    ctx.save_for_backward(*[None if type(value) is float else value for value in inputs], *saved)


def _restore(ctx: Any) -> tuple[Array, ...]:
    """The inputs, followed by the saved state."""
    values = list(ctx.saved_tensors)
    for index, number in enumerate(ctx.numbers):
        if number is not None:
            values[index] = number
    return tuple(values)


class _Eager(torch.autograd.Function):
    """Without `setup_context`, which makes every call several times as costly."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Array) -> Array:
        wanted = wanted_inputs(ctx.needs_input_grad[1:])
        ctx.tape = tape = Tape(TORCH, call, wanted)
        # Hooks on saved tensors (checkpointing, offloading) are there to save memory, which a
        # gradient held until backward would undo.
        result, saved = tape.forward(call, may_guess=_saved_tensor_hooks(True) is None)
        check_differentiable(call, tape.gradient_specs, wanted)
        _save(ctx, inputs, saved)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Array) -> Any:
        tape, count = ctx.tape, len(ctx.numbers)
        tape.check_not_spent()

        def gradients(upstream: Array, *values: Array) -> Sequence[Array]:
            return tape.backward(values[:count], values[count:], upstream)  # type: ignore[no-any-return]

        if torch.is_grad_enabled() or _transforms_are_active():
            return None, *_Gradient.apply(gradients, upstream, *_restore(ctx))
        return None, *gradients(upstream, *_restore(ctx))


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
    def forward(call: Call, *inputs: Array) -> tuple[Array, ...]:
        with Run(TORCH, call._replace(inputs=inputs)) as run:
            result, saved, _ = run.forward()
        return result, *saved

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        ctx.call = inputs[0]
        ctx.mark_non_differentiable(*output[1:])
        _save(ctx, inputs[1:], output[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Array, *_: Array) -> Any:
        call, count = ctx.call, len(ctx.numbers)
        wanted = wanted_inputs(ctx.needs_input_grad[1:])

        def gradients(upstream: Array, *values: Array) -> Sequence[Array]:
            with Run(TORCH, call._replace(inputs=values[:count])) as run:
                check_differentiable(call, run.prepared.outputs.gradients, wanted)
                return run.backward([v.contiguous() for v in values[count:]], upstream, wanted)

        return None, *_Gradient.apply(gradients, upstream, *_restore(ctx))


class _Gradient(_Looped):
    """Backward as a node of the graph, which depends on the inputs and refuses to go further.

    `once_differentiable` looks at the upstream gradient alone, and so lets a gradient penalty
    through with a wrong result.
    """

    @staticmethod
    def forward(gradients: Callable[..., Sequence[Array]], *values: Array) -> tuple[Array, ...]:
        return tuple(gradients(*values))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    backward = staticmethod(refuse_second_derivative)
