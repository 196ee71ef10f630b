"""Gradients without an autograd system: `vjp` and `value_and_grad`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .arrays.backend import Backend
from .dispatch import backend_for, binders
from .dynamo import untraced
from .op import AnyOp, Array, Call
from .prepare import prepare
from .runner import Gradients, Memo, Wanted

composites: dict[Callable[..., Any], Callable[..., Any]] = {}
"""For each public function that chains several ops, the function that is its `vjp`."""


def _binder(op: Callable[..., Array]) -> Callable[..., Call]:
    if not isinstance(op, Hashable) or op not in binders:
        if isinstance(op, Hashable) and op in composites:
            raise ValueError(f"value_and_grad needs a scalar, but {op.__name__} has none: use vjp")
        raise TypeError(
            f"op must be one cupy_losses op, such as cross_entropy, but is {op!r}. Compositions "
            f"are not differentiated: pass options as keywords, and chain pullbacks with vjp."
        )
    return binders[op]


@functools.lru_cache(maxsize=256)
def _inputs_at(
    bind: Callable[..., Call], op: AnyOp, given: int, positions: Sequence[int]
) -> tuple[tuple[int | None, ...], tuple[int, ...]]:
    """Which of the op's inputs each positional argument is (if any), and the set of them."""
    if not all(-given <= position < given for position in positions):
        raise ValueError(f"argnums is {positions}, but {given} positional arguments were given")
    parameters = list(inspect.signature(bind).parameters.values())
    takes_inputs = parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL
    names = (op.names if takes_inputs else [each.name for each in parameters])[:given]
    inputs = [op.names.index(name) if name in op.names else None for name in names]
    chosen = tuple(inputs[position] for position in positions)
    return chosen, tuple({index for index in chosen if index is not None})


def _select(gradients: Gradients, chosen: Sequence[int | None]) -> tuple[Array | None, ...]:
    return tuple([None if index is None else gradients[index] for index in chosen])


@untraced
def _pull_back(
    backend: Backend,
    call: Call,
    state: Array,
    memo: Memo,
    wanted: Wanted,
    chosen: Sequence[int | None],
    upstream: Array,
) -> tuple[Array | None, ...]:
    runner, inputs, addresses = prepare(backend, call)
    if memo.has_run:
        runner.check_repeatable(wanted)
    upstreams = runner.adopt_upstreams(runner.for_each_result(upstream))
    return _select(runner.backward(inputs, addresses, state, *upstreams, wanted, memo), chosen)


@untraced
def vjp(
    op: Callable[..., Array], *args: Any, **kwargs: Any
) -> tuple[Array, Callable[[Array], tuple[Array, ...]]]:
    """Calls `op`, and returns its result with the function that differentiates it.

    `pullback(upstream)` takes a number, or an array shaped like the result (of several results, a
    tuple with one or None for each), and returns a tuple
    with the gradient of each positional argument, or None for one that has none. It can be called
    again. It reads the arguments, so leave them unchanged until then.

    >>> import numpy as np, cupy_losses as cl
    >>> logits, labels = np.zeros((1, 2)), np.array([0])
    >>> losses, pullback = cl.vjp(cl.cross_entropy, logits, labels, reduction="none")
    >>> pullback(np.array([4.0]))
    (array([[-2.,  2.]]), None)
    """
    if isinstance(op, functools.partial):
        result, pullback = vjp(op.func, *op.args, *args, **op.keywords | kwargs)
        return result, lambda upstream: pullback(upstream)[len(op.args) :]
    if isinstance(op, Hashable) and op in composites:
        chained: tuple[Array, Any] = composites[op](*args, **kwargs)
        return chained
    bind = _binder(op)
    call = bind(*args, **kwargs)
    chosen, wanted = _inputs_at(bind, call[0], len(args), range(len(args)))
    (backend := backend_for(call)).refuse_tracers("vjp")
    runner, inputs, addresses = prepare(backend, call)
    wanted = tuple([index for index in wanted if index in runner.differentiable])
    results, state, memo = runner.forward(inputs, addresses, wanted)
    pullback = functools.partial(_pull_back, runner.backend, call, state, memo, wanted, chosen)
    return runner.op.packed(results), pullback


def value_and_grad(
    op: Callable[..., Array], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[Array, Any]]:
    """A function with `op`'s arguments that returns its scalar result and a gradient.

    The gradient is that of the positional argument `argnums`; a sequence of positions gives a
    tuple. An argument that has no gradient gives None.

    >>> import numpy as np, cupy_losses as cl
    >>> loss, gradient = cl.value_and_grad(cl.cross_entropy)(np.zeros((1, 2)), np.array([0]))
    >>> gradient
    array([[-0.5,  0.5]])
    """
    leading, keywords = (op.args, op.keywords) if isinstance(op, functools.partial) else ((), {})
    bind = _binder(op.func if isinstance(op, functools.partial) else op)
    several = isinstance(argnums, Sequence)
    positions = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not all(isinstance(position, int) for position in positions):
        raise TypeError(f"argnums must be an int or a sequence of ints, but is {argnums!r}")
    positions = tuple(position + len(leading) * (position >= 0) for position in positions)

    @untraced
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Array, Any]:
        args = leading + args
        call = bind(*args, **keywords | kwargs)
        chosen, wanted = _inputs_at(bind, call[0], len(args), positions)
        (backend := backend_for(call)).refuse_tracers("value_and_grad")
        runner, inputs, addresses = prepare(backend, call)
        wanted = tuple([index for index in wanted if index in runner.differentiable])
        if runner.result_strides != [()]:
            shapes = " and ".join(str(spec.shape) for spec in runner.outputs.results)
            raise ValueError(
                f"value_and_grad needs a scalar, but {runner.op.name} returns shape {shapes} here: "
                f"choose another reduction, or use vjp"
            )
        (result,), state, memo = runner.forward(inputs, addresses, wanted, 1.0)
        if memo.early and not runner.rescales:
            gradients: Gradients = [None] * len(inputs)
            for place, index in enumerate(wanted):
                gradients[index] = memo.early[place]
        else:
            one = runner.adopt_upstreams([1.0])
            gradients = runner.backward(inputs, addresses, state, *one, wanted, memo)
        selected = _select(gradients, chosen)
        return result, selected if several else selected[0]

    return with_gradient
