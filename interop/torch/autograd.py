"""The one bridge from an op to torch's autograd, in eager mode."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import is_grad_enabled

from ..op import AnyOp, Array, Call, Options
from ..prepare import prepare
from ..runner import Memo, Runner, Upstreams, Wanted
from . import private
from .backend import TORCH
from .late_errors import raise_after_backward
from .private import is_batched, saved_tensor_hooks, transforms_are_active


def checked_upstreams(runner: Runner, upstreams: Sequence[Array]) -> Upstreams:
    """`Runner.adopt_upstreams`, in less time since autograd has checked shape, type and device."""
    for index, strides in enumerate(runner.result_strides):
        each = upstreams[index]
        if each is None or each.stride() != strides or each.is_neg() or not TORCH.has_memory(each):
            return runner.adopt_upstreams(upstreams)
    return upstreams, runner.dense_upstreams


@cache
def wanted_inputs(needs_grad: tuple[bool, ...]) -> tuple[int, ...]:
    return tuple(index for index, needed in enumerate(needs_grad) if needed)


def check_differentiable(op: AnyOp, differentiable: Collection[int], wanted: Wanted) -> None:
    """Autograd would read a missing gradient as zero."""
    for index in wanted:
        if index not in differentiable:
            name = op.names[index]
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
        self, op: AnyOp, inputs: Sequence[Any], options: Options, overwrite: bool = False
    ) -> None:
        self._op, self._options, self._overwrite = op, options, overwrite
        self._numbers = [value if type(value) is float else None for value in inputs]
        self.is_recorded = is_grad_enabled() and private.any_requires_grad(*inputs)
        self.memos: list[Memo] = []  # of forward, one for each sample under vmap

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
        results, state, memo = runner.forward(
            inputs, addresses, wanted if stays else (), None, True
        )
        ctx.link = runner, addresses, wanted, memo, stays
        ctx.save_for_backward(state, *(_without_numbers(given) if runner.has_numbers else given))
        if len(results) == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Array) -> Any:
        runner, addresses, wanted, memo, stays = ctx.link
        if memo.ticket:
            raise_after_backward(memo.ticket)
        if memo.has_run:
            runner.check_repeatable(wanted)
        state, *tensors = ctx.saved_tensors
        for index in runner.arrays:
            stays = stays and tensors[index].data_ptr() == addresses[index]
        is_recorded = is_grad_enabled() or transforms_are_active()
        for upstream in upstreams:
            if upstream is not None and is_batched(upstream):
                runner.check_repeatable(wanted)
                stays = False
        if stays and not is_recorded:
            given, strides = checked_upstreams(runner, upstreams)
            return None, *runner.backward(tensors, addresses, state, given, strides, wanted, memo)

        memo.early, memo.has_run = (), True
        template = _Template(runner.op, addresses, runner.options, runner.overwrites)
        template.memos.append(memo)
        method = _Gradient.apply if is_recorded else _Gradient.forward
        pull_back = partial(method, template, wanted, len(upstreams), state)
        return None, *_for_each_of_a_batch(pull_back, upstreams, tensors)


apply_eager = private.without_checks_for_transforms(_Eager)
private.hide(_Eager.backward)


def apply_transformed(call: Call) -> list[Array]:
    op, inputs, options, _ = call
    return list(_Transformable.apply(_Template(op, inputs, options), *inputs)[:-1])


def _for_each_of_a_batch(
    pull_back: Callable[..., Any], upstreams: Sequence[Array], inputs: Sequence[Array]
) -> Any:
    """`is_grads_batched` and vectorized Jacobians hide a batch in each upstream gradient, with
    torch's older vmap."""
    batched = [each for each in upstreams if each is not None and is_batched(each)]
    if not batched:
        return pull_back(*upstreams, *inputs)
    # At a level that a tensor does not have, its batch is of the size asked for.
    sizes = ((n, len(private.remove_batch_dim(batched[0], n, 0, 0))) for n in range(1, 64))
    level, size = next((level, size) for level, size in sizes if size)
    batches = [
        [None] * size if u is None else private.remove_batch_dim(u, level, size, 0)
        for u in upstreams
    ]
    samples = [_for_each_of_a_batch(pull_back, each, inputs) for each in zip(*batches, strict=True)]
    return [
        None if each[0] is None else private.add_batch_dim(torch.stack(each), 0, level)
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
        results, state, memo = runner.forward(inputs, addresses, (), None, template.is_recorded)
        template.memos.append(memo)
        return *results, state

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        ctx.template, *given = inputs
        ctx.save_for_backward(output[-1], *_without_numbers(given))

    @staticmethod
    def backward(ctx: Any, *upstreams: Array) -> Any:
        for memo in ctx.template.memos:
            if memo.ticket:
                raise_after_backward(memo.ticket)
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
        upstreams = runner.adopt_upstreams(arrays[:results])
        if state.data_ptr() % 16:  # a row of a stack, under vmap
            state = state.clone()
        memo = template.memos[0] if len(template.memos) == 1 else Memo()
        return tuple(runner.backward(inputs, addresses, state, *upstreams, wanted, memo))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    backward = staticmethod(refuse_second_derivative)
