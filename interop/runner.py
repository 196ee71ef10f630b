"""Runs an op on one library's arrays: picks the plan, allocates its arrays and fills its slots.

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
from .op import AnyOp, Array, Options, Policy
from .plan import ASSUMED, HINT, MAILBOX, Direction, Frame, Plan
from .spec import FLOATS, ITEMSIZE, Spec, Specs, dense, is_laid_out_like, padded

Wanted = tuple[int, ...]  # the inputs whose gradient is asked for
Gradients = list[Array | None]  # one for each input
Upstreams = tuple[Sequence[Array], tuple[int | None, ...]]
"""Those that are given, and for each result None, or the stride: 0 for one value, and 1 if it is
laid out like the result."""
# A plan, its allocators, and in forward how many gradients it writes, or in backward their places.
_Planned = tuple[Plan, list[Callable[[], Array]], Any]


class Memo:
    """What forward leaves for backward on the host. Backward is right with an empty one too."""

    early: Sequence[Array] = ()  # the wanted gradients, if forward has written them
    assumed: float | None = None  # for this upstream value
    is_lent = False  # they belong to a graph, and must stay as they are
    ticket: Ticket | None = None  # of a check that backward is to settle
    note: Any = None  # see Frame
    has_run = False

    @classmethod
    def lending(cls, early: Sequence[Array], note: Any) -> Memo:
        memo = cls()
        memo.early, memo.is_lent, memo.note = early, True, note
        return memo


class Runner:
    def __init__(
        self, context: Context, op: AnyOp, specs: Specs, options: Options, overwrites: bool
    ) -> None:
        backend, place, device = self._context = context
        self.backend, self.op, self.specs, self.options = backend, op, specs, options
        self.outputs = outputs = op.describe(specs, options)
        self.overwrites, self.rescales = overwrites, op.policy is Policy.RESCALE
        self.arrays = [i for i, spec in enumerate(specs) if spec and not spec.is_number]
        self.has_numbers = any(spec and spec.is_number for spec in specs)
        self.differentiable = frozenset(i for i, spec in enumerate(outputs.gradients) if spec)
        self.result_strides = [spec.strides for spec in outputs.results]
        self.dense_upstreams = tuple(int(bool(spec.shape)) for spec in outputs.results)
        self.saved_bytes = outputs.saved_bytes

        is_late = overwrites or op.policy is Policy.RECOMPUTE
        self._early = {} if is_late else {i: spec for i, spec in enumerate(outputs.early) if spec}
        self.guess = None
        if self._early and not self.rescales:
            dtypes = tuple(spec and spec.dtype for spec in specs)
            self.guess = guess_for(device, (op, options, dtypes, outputs.guess_key))
        self._checking = outputs.check and Checking(context, outputs.check)
        self._plans: dict[Hashable, _Planned] = {}

        self._current_place = None if place == HOST else backend.place_getter()
        self._device, self._place, self._stream = device, place, backend.stream_getter(place)
        self._address, self._retain = backend.address, backend.retain
        self._after_results = 1 + len(outputs.results)

    def forward(
        self,
        inputs: Sequence[Array],
        addresses: Sequence[Any],
        wanted: Wanted = (),
        assumed: float | None = None,
        is_recorded: bool = False,
    ) -> tuple[list[Array], Array, Memo]:
        """The results, the saved state, and a memo that may hold the `wanted` gradients.

        They are written for an upstream value of `assumed` or, given None, for a guess of it.
        `is_recorded` promises that any backward will settle an unfinished check.
        """
        if self._current_place and self._current_place() != self._place:
            with self._context.made_current():
                return self.forward(inputs, addresses, wanted, assumed, is_recorded)
        stream, checking, memo = self._stream(), self._checking, Memo()
        capturing = stream != 0 and self._device.is_capturing(stream)
        if self.rescales:
            assumed, memo.is_lent = 1.0, capturing
        # A graph's backward may be replayed alone, when its buffer no longer holds the guess.
        elif wanted and assumed is None and self.guess and not capturing:
            assumed = self.guess.next()
        if assumed is None:
            wanted = ()
        plan, allocators, written = self._plans.get(wanted) or self._plan_forward(wanted)
        ticket = checking.start(stream, capturing, is_recorded) if checking else None
        made = [new() for new in allocators]
        values = stream, assumed, ticket and ticket.address, *addresses, *map(self._address, made)
        if plan.only_launches:
            plan.start(values)
        else:
            frame = Frame(values, (None, None, None, *inputs, *made), None)
            frame.ticket = ticket
            plan.run(frame)
            memo.note = frame.note
            made += frame.made
        if self._retain:
            self._retain(stream, capturing, inputs, made)
        end = self._after_results
        if written:
            memo.early, memo.assumed = made[end : end + written], assumed
        if checking and ticket and not capturing:
            memo.ticket = checking.finish(ticket, stream, is_recorded)
        elif not capturing:
            raise_arrived(self._context, stream)
        return made[1:end], made[0], memo

    def backward(
        self,
        inputs: Sequence[Array],
        addresses: Sequence[Any],
        state: Array,
        upstreams: Sequence[Array],
        strides: tuple[int | None, ...],
        wanted: Wanted,
        memo: Memo,
    ) -> Gradients:
        """Whoever gets the gradients may change them, so only the first backward uses forward's."""
        if self._current_place and self._current_place() != self._place:
            with self._context.made_current():
                return self.backward(inputs, addresses, state, upstreams, strides, wanted, memo)
        stream = self._stream()
        capturing = stream != 0 and self._device.is_capturing(stream)
        early, may_change, memo.has_run = memo.early, not (capturing or memo.is_lent), True
        if may_change:
            memo.early = ()
        elif not self.rescales:
            early = ()
        arrays = [state, *upstreams, *early]
        if self.overwrites and 0 in wanted:
            arrays.append(self.backend.overwritten(inputs[0]))
        given, bits = list(map(self._address, arrays)), 0
        for address in given:
            bits |= address
        key = wanted, strides, bits & 15, bool(early), may_change
        plan, allocators, places = self._plans.get(key) or self._plan_backward(*key)
        for new in allocators:
            arrays.append(array := new())
            given.append(self._address(array))
        hint = self.guess.address if self.guess and not capturing else 0
        values = stream, memo.assumed, hint, *addresses, *given
        if plan.only_launches:
            plan.start(values)
        else:
            plan.run(frame := Frame(values, (None, None, None, *inputs, *arrays), memo.note))
            arrays += frame.made
        if self._retain:
            self._retain(stream, capturing, (*inputs, *arrays), ())
        return [arrays[place] if place else None for place in places]

    def _new_plan(self) -> tuple[Plan, Any]:
        plan = Plan(self._context)
        # An input that is left out has a slot too.
        placed = [(spec, plan.given(spec or dense((), "uint8"))) for spec in self.specs]
        return plan, self.op.inputs(*(spec and at for spec, at in placed))

    def _gradient_specs(self) -> list[Spec | None]:
        first, *others = self.outputs.gradients
        return [self.specs[0] if self.overwrites else first, *others]

    def _plan_forward(self, wanted: Wanted) -> _Planned:
        written = wanted if all(index in self._early for index in wanted) else ()
        if written != wanted:
            planned = self._plans.get(written) or self._plan_forward(written)
            return self._plans.setdefault(wanted, planned)
        (plan, inputs), outputs = self._new_plan(), self.outputs
        plan.saved = plan.state(outputs.saved)
        plan.results = [plan.array(spec) for spec in outputs.results]
        early = {index: plan.array(self._early[index]) for index in written}
        plan.early = [early.get(index, spec) for index, spec in enumerate(outputs.early)]
        placed = {} if self.rescales else early
        specs = enumerate(self._gradient_specs())
        plan.gradients = self.op.inputs(*(placed.get(index, spec) for index, spec in specs))
        plan.direction = Direction(plan.results[0], assumed=ASSUMED if written else nan)
        plan.mailbox = MAILBOX if outputs.check else None
        self.op.plan(plan, inputs, self.options)
        return self._plans.setdefault(wanted, (plan, plan.allocators(), len(written)))

    def _plan_backward(self, *key: Any) -> _Planned:
        wanted, strides, misalignment, has_early, may_change = key
        (plan, inputs), outputs = self._new_plan(), self.outputs
        state, offset, saved = plan.given(dense((0,), "uint8")), 0, {}
        for name, spec in outputs.saved.items():
            saved[name] = spec._replace(at=state.moved(offset).at)
            offset += padded(spec.nbytes)

        def upstream(spec: Spec, stride: int) -> Spec:
            strides = tuple(each * stride for each in spec.strides)
            return plan.given(spec._replace(strides=strides, misalignment=misalignment))

        pairs = zip(outputs.results, strides, strict=True)
        plan.upstreams = [
            None if stride is None else upstream(spec, stride) for spec, stride in pairs
        ]
        early = {index: plan.given(self._early[index]) for index in wanted if has_early}
        gradients: list[Any] = self._gradient_specs()
        if self.overwrites and 0 in wanted:
            gradients[0] = plan.given(gradients[0])
        for index in wanted:
            if has_early and may_change and self._early[index] == gradients[index]:
                gradients[index] = early[index]
            elif gradients[index].at is None:
                gradients[index] = plan.array(gradients[index])
        plan.is_backward, plan.saved, plan.gradients = True, saved, self.op.inputs(*gradients)
        plan.early = [early.get(index, spec) for index, spec in enumerate(outputs.early)]
        is_guessed = has_early and not self.rescales
        assumed = ASSUMED if is_guessed else nan
        plan.direction = Direction(None, plan.upstreams[0], assumed, HINT, is_guessed)
        if wanted:
            self.op.plan(plan, inputs, self.options)
        first: Any = state.at
        places = [spec.at.index - first.index if spec and spec.at else 0 for spec in gradients]
        return self._plans.setdefault(key, (plan, plan.allocators(), places))

    def check_repeatable(self, wanted: Wanted) -> None:
        """Before a backward that is not the first."""
        if self.overwrites and 0 in wanted:
            raise RuntimeError(
                f"backward cannot run twice with inplace_backward=True: the first time replaced "
                f"{self.op.names[0]} with its gradient"
            )

    def for_each_result(self, upstream: Any) -> Sequence[Any]:
        """An upstream gradient as a caller gives it."""
        count = len(self.outputs.results)
        if count == 1 and upstream is None:
            raise TypeError("upstream must be a number or an array, but is None")
        if count == 1 or isinstance(upstream, numbers.Real):
            return [upstream] * count
        if not isinstance(upstream, tuple | list) or len(upstream) != count:
            raise TypeError(f"upstream must be a number, or a tuple of {count} arrays or Nones")
        return upstream

    def adopt_upstreams(self, given: Sequence[Array]) -> Upstreams:
        arrays, strides = [], []
        for each, result in zip(given, self.outputs.results, strict=True):
            stride = None
            if each is not None and result.dtype in FLOATS:
                each, stride = self._adopt(each, result)
                arrays.append(each)
            strides.append(stride)
        return arrays, tuple(strides)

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
