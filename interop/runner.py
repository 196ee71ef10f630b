"""Runs a plan on one library's arrays: allocates the outputs, and hands over their addresses.

Every call passes through here, and on small inputs this code is what a call costs. So all that can
be is worked out in advance.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import nan
from typing import Any

from .arrays.backend import HOST, Backend, library_of, place_name
from .checking import Checking, raise_arrived
from .context import Context
from .guess import guess_for
from .mailbox import Ticket
from .op import Addresses, Array, Backward, Forward, Op, Options, Specs
from .replays import Replays, replayed
from .spec import ITEMSIZE, NUMBER, Spec, dense, is_laid_out_like

Wanted = Sequence[int]  # the inputs whose gradient is asked for
Gradients = list[Array | None]  # one for each input
Written = tuple[Gradients, Addresses, float]  # their addresses, and the upstream value they are for
Pending = list[Written | None]
"""What forward leaves for the first backward, which takes it out: whoever gets the buffers may
change them."""
Forwarded = tuple[Array, Array, Pending, Ticket | None]

_named = tuple.__new__  # makes a NamedTuple without its constructor, which is Python


class Runner:
    def __init__(
        self, context: Context, op: Op, specs: Specs, options: Options, overwrites: bool
    ) -> None:
        backend, place, device = self._context = context
        outputs = op.describe(specs, options)
        self._new_gradients: list[Any] = [
            spec and context.allocator(spec) for spec in outputs.gradients
        ]
        if overwrites:
            outputs = outputs._replace(gradients=(specs[0], *outputs.gradients[1:]))
        self.backend, self.op, self.specs, self.options = backend, op, specs, options
        self.outputs, self.overwrites = outputs, overwrites
        self.plan = plan = op.plan(context, specs, options, outputs)
        self.arrays = [i for i, spec in enumerate(specs) if spec and spec is not NUMBER]
        self.has_numbers = NUMBER in specs
        self.several = bool(outputs.more)
        self.differentiable = frozenset(i for i, spec in enumerate(outputs.gradients) if spec)
        self._one_pass = frozenset(() if overwrites else plan.one_pass)
        self.guess = guess_for(device, (op, plan.guess_key)) if self._one_pass else None
        self._checking = outputs.check and Checking(context, outputs.check)
        # Numbers tend to change from call to call, and -0.0 would pass for 0.0.
        replays = plan.only_launches and not self.has_numbers
        self._forwards = Replays() if replays else None
        self._backwards = Replays() if replays else None

        self._current_place = None if place == HOST else backend.place_getter()
        self._device, self._place, self._stream = device, place, backend.stream_getter(place)
        self._new_result = context.allocator(outputs.result)
        self._locate: Callable[[Any], Any] = backend.address  # the result, or its upstream gradient
        if self.several:
            allocators = list(map(context.allocator, (outputs.result, *outputs.more)))
            self._new_result = lambda: tuple([new() for new in allocators])
            self._locate = lambda each: [0 if a is None else backend.address(a) for a in each]
        # The saved state and the scratch share one allocation.
        self._scratch_offset = outputs.saved_bytes + -outputs.saved_bytes % 16
        state = Spec((max(self._scratch_offset + plan.scratch_bytes, 16),), (1,), "uint8")
        self._new_state = context.allocator(state)
        self._address, self._retain = backend.address, backend.retain

    def forward(
        self,
        inputs: Sequence[Array],
        addresses: Addresses,
        wanted: Wanted = (),
        assumed: float | None = None,
        is_recorded: bool = False,
    ) -> Forwarded:
        """The result, the saved state, perhaps the `wanted` gradients, and any unfinished check.

        They are written for an upstream value of `assumed` or, given None, for a guess of it.
        `is_recorded` promises that any backward will settle that check.
        """
        if self._current_place and self._current_place() != self._place:
            with self._context.made_current():
                return self.forward(inputs, addresses, wanted, assumed, is_recorded)
        stream, checking = self._stream(), self._checking
        capturing = stream != 0 and self._device.is_capturing(stream)
        ticket = checking.start(stream, capturing, is_recorded) if checking else None
        result, state = self._new_result(), self._new_state()
        # A graph's backward may be replayed alone, when its buffer no longer holds the guess.
        if wanted and assumed is None and self.guess and not capturing:
            assumed = self.guess.next()
        if assumed is None or not self._one_pass.issuperset(wanted):
            wanted, assumed = (), nan
        written = gradients, to, _ = self._allocate_gradients(inputs, wanted, assumed)
        at, saved, replays = self._locate(result), self._address(state), self._forwards
        key = stream, at, saved, assumed, ticket and ticket.address, *addresses, *to
        made = None
        if replays is None or not replayed(replays.get(key)):
            scratch = saved + self._scratch_offset
            values = stream, addresses, at, to, assumed, saved, scratch, ticket
            call, forward = _named(Forward, (*values, inputs, result, state)), self.plan.forward
            made = forward(call) if replays is None else replays.record(key, forward, call)
        if self._retain:
            results = result if self.several else (result,)
            self._retain(stream, capturing, inputs, (*results, state, *gradients, *(made or ())))
        if capturing:
            ticket = None
        elif checking and ticket:
            ticket = checking.finish(ticket, stream, is_recorded)
        else:
            raise_arrived(self._context, stream)
        return result, state, [written if wanted else None], ticket

    def backward(
        self,
        inputs: Sequence[Array],
        addresses: Addresses,
        state: Array,
        upstream: Array,
        stride: Any,
        wanted: Wanted,
        pending: Pending,
    ) -> Gradients:
        """`upstream` and `stride` are as `adopt_upstream` returns them."""
        if self._current_place and self._current_place() != self._place:
            with self._context.made_current():
                return self.backward(inputs, addresses, state, upstream, stride, wanted, pending)
        stream = self._stream()
        capturing = stream != 0 and self._device.is_capturing(stream)
        gradients, to, assumed = self._take_gradients(inputs, wanted, pending, capturing)
        at, saved, replays = self._locate(upstream), self._address(state), self._backwards
        key = stream, at, saved, assumed, stride, capturing, *addresses, *to
        made = None
        if replays is None or not replayed(replays.get(key)):
            hint = self.guess.address if self.guess and not capturing else 0
            values = stream, addresses, to, at, stride, assumed, saved, hint
            call = _named(Backward, (*values, inputs, upstream, gradients, state))
            backward = self.plan.backward
            made = backward(call) if replays is None else replays.record(key, backward, call)
        if self._retain:
            upstreams = upstream if self.several else (upstream,)
            self._retain(stream, capturing, (*inputs, state, *upstreams, *(made or ())), gradients)
        return gradients

    def _take_gradients(
        self, inputs: Sequence[Array], wanted: Wanted, pending: Pending, capturing: bool
    ) -> Written:
        written = pending.pop() if pending else None
        if written is None or capturing:
            return self._allocate_gradients(inputs, wanted, nan)
        return written

    def _allocate_gradients(
        self, inputs: Sequence[Array], wanted: Wanted, assumed: float
    ) -> Written:
        addresses = [0] * len(inputs)
        gradients: Gradients = [None] * len(inputs)
        for index in wanted:
            if self.overwrites and index == 0:
                gradients[index] = self.backend.overwritten(inputs[index])
            else:
                gradients[index] = self._new_gradients[index]()
            addresses[index] = self._address(gradients[index])
        return gradients, addresses, assumed

    def check_repeatable(self, wanted: Wanted) -> None:
        """Before a backward that is not the first."""
        if self.overwrites and 0 in wanted:
            raise RuntimeError(
                f"backward cannot run twice with inplace_backward=True: the first time replaced "
                f"{self.op.inputs[0]} with its gradient"
            )

    def adopt_upstream(self, given: Array) -> tuple[Array, Any]:
        """The upstream gradient as one value (stride 0) or laid out like the result (stride 1).

        For several results it takes one for each, or None, and returns tuples.
        """
        if not self.several:
            return self._adopt(given, self.outputs.result)
        pairs = zip(given, (self.outputs.result, *self.outputs.more), strict=True)
        adopted = [(None, 0) if each is None else self._adopt(each, spec) for each, spec in pairs]
        arrays, strides = zip(*adopted, strict=True)
        return arrays, strides

    def _adopt(self, given: Array, result: Spec) -> tuple[Array, int]:
        backend = self.backend
        if not isinstance(given, backend.array_type) and isinstance(given, numbers.Real):
            return self._context.filled(dense((), result.dtype), float(given)), 0
        (given,) = backend.adopt((given,))
        if not isinstance(given, backend.array_type):
            raise TypeError(
                f"upstream must be a number or a {library_of(backend.array_type)}, "
                f"but is {library_of(type(given))}"
            )
        stride = _upstream_stride(backend, backend.traits(given), result, self._place)
        if stride is not None and backend.has_memory(given):
            return given, stride
        return self._context.filled(result, given), 1 if result.shape else 0


@lru_cache(maxsize=1024)
def _upstream_stride(backend: Backend, traits: Hashable, result: Spec, place: int) -> int | None:
    """None if the upstream gradient must be copied first."""
    spec, its_place = backend.describe("upstream", traits)
    if spec.shape != result.shape:
        raise ValueError(f"upstream has shape {spec.shape}, but the result has {result.shape}")
    if spec.dtype not in ITEMSIZE:
        raise TypeError(f"upstream must hold integers or floats, but has dtype {spec.dtype}")
    if its_place != place:
        raise ValueError(
            f"upstream is on {place_name(its_place)}, but the result is on {place_name(place)}"
        )
    if spec.dtype == result.dtype and not any(spec.strides):
        return 0
    return 1 if spec.dtype == result.dtype and is_laid_out_like(spec, result) else None
