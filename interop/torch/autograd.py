"""The one bridge from an op to torch's autograd, in eager mode."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch._C import _are_functorch_transforms_active as _transforms_are_active
from torch._C._functorch import is_legacy_batchedtensor as _is_batched
from torch.autograd import forward_ad

from ..dynamo import hide
from ..mailbox import Ticket
from ..op import Array, Call, Op, Options
from ..prepare import prepare
from ..runner import Runner, Wanted
from .backend import TORCH
from .late_errors import raise_after_backward

# Hooks on saved tensors (checkpointing, offloading) drop and rebuild them to save memory, which a
# gradient held until backward would undo.
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


def apply(call: Call) -> Array:
    op, inputs, options, overwrite = call
    if _transforms_are_active():
        *results, _ = _Transformable.apply(_Template(op, inputs, options), *inputs)
        return one_or_several(results)
    if _len_torch_dispatch_stack() or _is_tracing():  # a tracer or fake mode must see an operator
        from . import compiled

        return compiled.apply(call)
    # Forward-mode AD must reach the Function too, which refuses it.
    if (is_grad_enabled() and _any_requires_grad(*inputs)) or forward_ad._current_level >= 0:
        for value in inputs:
            if isinstance(value, Tensor) and value.is_inference():
                return apply((op, tuple(map(_savable, inputs)), options, overwrite))
        return _apply_eager(call, *inputs)
    runner, inputs, addresses = prepare(TORCH, call)
    return runner.forward(inputs, addresses)[0]


def _savable(value: Any) -> Any:
    """Autograd refuses an inference tensor, since it could not tell whether that has changed."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def one_or_several(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def checked_upstream(runner: Runner, upstreams: Sequence[Array]) -> tuple[Array, Any]:
    """`Runner.adopt_upstream`, in less time since autograd has checked shape, type and device."""
    if runner.several:
        return runner.adopt_upstream(upstreams)
    upstream, strides = upstreams[0], runner.outputs.result.strides
    if upstream.stride() == strides and not upstream.is_neg() and TORCH.has_memory(upstream):
        return upstream, 1 if strides else 0
    return runner.adopt_upstream(upstream)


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


class _Template:
    """A call without its tensors, which autograd guards and frees."""

    def __init__(
        self, op: Op, inputs: Sequence[Any], options: Options, overwrite: bool = False
    ) -> None:
        self._op, self._options, self._overwrite = op, options, overwrite
        self._numbers = [value if type(value) is float else None for value in inputs]
        self.is_recorded = is_grad_enabled() and _any_requires_grad(*inputs)
        self.tickets: list[Ticket] = []  # of forward, one for each sample under vmap

    def prepare(self, tensors: Sequence[Array]) -> tuple[Runner, tuple[Array, ...], list[Any]]:
        pairs = zip(tensors, self._numbers, strict=True)
        inputs = tuple(number if tensor is None else tensor for tensor, number in pairs)
        return prepare(TORCH, (self._op, inputs, self._options, self._overwrite))


class _Eager(torch.autograd.Function):
    """Without `setup_context`, which makes every call several times as costly."""

    @staticmethod
    def forward(ctx: Any, call: Call, *given: Array) -> Array:
        runner, inputs, addresses = prepare(TORCH, call)
        wanted = wanted_inputs(ctx.needs_input_grad[1:])
        if not runner.differentiable.issuperset(wanted):
            check_differentiable(runner.op, runner.differentiable, wanted)
        stays = saved_tensor_hooks() is None
        result, state, pending, ticket = runner.forward(
            inputs, addresses, wanted if stays else (), None, True
        )
        if runner.several:
            ctx.set_materialize_grads(False)
        ctx.link = runner, addresses, wanted, pending, stays, ticket
        ctx.save_for_backward(state, *(_without_numbers(given) if runner.has_numbers else given))
        return result

    @staticmethod
    def backward(ctx: Any, *upstreams: Array) -> Any:
        runner, addresses, wanted, pending, stays, ticket = ctx.link
        if ticket:
            raise_after_backward(ticket)
        if not pending:
            runner.check_repeatable(wanted)
        state, *tensors = ctx.saved_tensors
        for index in runner.arrays:
            stays = stays and tensors[index].data_ptr() == addresses[index]
        is_recorded = is_grad_enabled() or _transforms_are_active()
        for upstream in upstreams:
            if upstream is not None and _is_batched(upstream):
                runner.check_repeatable(wanted)
                stays = False
        if stays and not is_recorded:
            upstream, stride = checked_upstream(runner, upstreams)
            return None, *runner.backward(
                tensors, addresses, state, upstream, stride, wanted, pending
            )

        pending.clear()
        template = _Template(runner.op, addresses, runner.options, runner.overwrites)
        method = _Gradient.apply if is_recorded else _Gradient.forward
        pull_back = partial(method, template, wanted, len(upstreams), state)
        return None, *_for_each_of_a_batch(pull_back, upstreams, tensors)


# Function.apply only adds checks for torch.func, which `apply` above has made.
_apply_eager = super(torch.autograd.Function, _Eager).apply
# Likewise the node's own `apply` only looks for a `vjp` in place of `backward`.
_Eager._backward_cls.apply = _Eager.backward  # type: ignore[attr-defined]
hide(apply)
hide(_Eager.backward)


def _for_each_of_a_batch(
    pull_back: Callable[..., Any], upstreams: Sequence[Array], inputs: Sequence[Array]
) -> Any:
    """`is_grads_batched` and vectorized Jacobians hide a batch in each upstream gradient, with
    torch's older vmap."""
    batched = [each for each in upstreams if each is not None and _is_batched(each)]
    if not batched:
        return pull_back(*upstreams, *inputs)
    # At a level that a tensor does not have, its batch is of the size asked for.
    sizes = ((n, len(torch._remove_batch_dim(batched[0], n, 0, 0))) for n in range(1, 64))
    level, size = next((level, size) for level, size in sizes if size)
    batches = [
        [None] * size if u is None else torch._remove_batch_dim(u, level, size, 0)
        for u in upstreams
    ]
    samples = [_for_each_of_a_batch(pull_back, each, inputs) for each in zip(*batches, strict=True)]
    return [
        None if each[0] is None else torch._add_batch_dim(torch.stack(each), 0, level)
        for each in zip(*samples, strict=True)
    ]


class _Looped(torch.autograd.Function):
    """Supports `torch.vmap` with a call for each sample."""

    @classmethod
    def vmap(cls, info: Any, dims: Sequence[Any], *values: Any) -> Any:
        def sample(i: int) -> list[Any]:
            pairs = zip(values, dims, strict=True)
            return [value.select(dim, i) if type(dim) is int else value for value, dim in pairs]

        results = zip(*(cls.apply(*sample(i)) for i in range(info.batch_size)), strict=True)
        stacked = tuple(None if each[0] is None else torch.stack(each) for each in results)
        return stacked, tuple(None if each is None else 0 for each in stacked)


class _Transformable(_Looped):
    """The form that `torch.func` needs, where the saved state is an output."""

    @staticmethod
    def forward(template: _Template, *given: Array) -> tuple[Array, ...]:
        runner, inputs, addresses = template.prepare(given)
        result, state, _, ticket = runner.forward(inputs, addresses, (), None, template.is_recorded)
        template.tickets += [ticket] if ticket else []
        return (*result, state) if runner.several else (result, state)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        ctx.template, *given = inputs
        ctx.save_for_backward(output[-1], *_without_numbers(given))

    @staticmethod
    def backward(ctx: Any, *upstreams: Array) -> Any:
        for ticket in ctx.template.tickets:
            raise_after_backward(ticket)
        state, *tensors = ctx.saved_tensors
        wanted = wanted_inputs(ctx.needs_input_grad[1:])
        upstreams = upstreams[:-1]  # the last is the state's
        return None, *_Gradient.apply(
            ctx.template, wanted, len(upstreams), state, *upstreams, *tensors
        )


class _Gradient(_Looped):
    """Backward as a node of the graph, which depends on the inputs and refuses to go further.

    `once_differentiable` looks at the upstream gradient alone, and so lets a gradient penalty
    through with a wrong result.
    """

    @staticmethod
    def forward(
        template: _Template, wanted: Wanted, results: int, state: Array, *arrays: Array
    ) -> tuple[Array, ...]:
        """`arrays` are an upstream gradient for each of the `results`, then the inputs."""
        runner, inputs, addresses = template.prepare(arrays[results:])
        check_differentiable(runner.op, runner.differentiable, wanted)
        upstream, stride = runner.adopt_upstream(one_or_several(arrays[:results]))
        if state.data_ptr() % 16:  # a row of a stack, under vmap
            state = state.clone()
        return tuple(runner.backward(inputs, addresses, state, upstream, stride, wanted, []))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    backward = staticmethod(refuse_second_derivative)
