"""The steps of one direction of an op, for one set of shapes, options and wanted gradients.

An op's `plan` function runs once, on specs whose addresses are still slots. It declares its
temporary buffers, and binds each launch's fields by name. A call then only fills the slots.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from math import nan
from typing import Any, NamedTuple

from ..kernels_cu.runtime.arguments import Slot, Value
from ..kernels_cu.runtime.device import Launch, Start
from ..kernels_cu.runtime.sources import Program
from .arrays.backend import Array
from .context import Context
from .mailbox import Ticket
from .spec import Spec, Specs, dense, padded

Values = tuple[Any, ...]  # of a call's slots: the stream, these three, and then the arrays
ASSUMED, MAILBOX, HINT = Slot(1, is_float=True), Slot(2), Slot(2)

_MOST_REPLAYS = 8
_MOST_BESIDE_STATE = 2**20  # bytes of temporaries that share its allocation, and so its life


class Direction(NamedTuple):
    """What a loss's kernel is to do: with an upstream gradient it is backward."""

    result: Spec | None = None
    upstream: Spec | None = None  # laid out like the result, or one value with strides of 0
    assumed: Slot | float = nan  # the upstream value that gradients are, or were, written for
    hint: Slot | None = None  # a double in host memory, which gets a scalar upstream value
    is_guessed: bool = False  # in backward: forward has written the gradients


class Frame:
    """One call, for steps that run on the host."""

    blas: Any = None

    def __init__(self, values: Values, arrays: Sequence[Array], note: Any) -> None:
        self.values, self._arrays = values, arrays
        self.note = note  # what forward's steps tell backward's, unless that is lost
        self.ticket: Ticket | None = None
        self.made: list[Array] = []  # any arrays that steps make for launches

    def __getitem__(self, spec: Spec) -> int:
        at: Any = spec.at
        address: int = self.values[at.index] + at.offset
        return address

    def array(self, spec: Spec) -> Array:
        """The library's array of an input, a result, a gradient or a `Plan.array`. Of a saved or
        temporary buffer, all the bytes that it is among."""
        at: Any = spec.at
        return self._arrays[at.index]

    def bytes_of(self, spec: Spec) -> Array:
        at: Any = spec.at
        return self._arrays[at.index][at.offset : at.offset + spec.nbytes]


class Plan:
    # The runner sets these. Gradients that are not wanted have no address.
    is_backward = False
    direction = Direction()
    results: Sequence[Spec] = ()
    upstreams: Specs = ()
    gradients: Any = ()  # of the type of the op's inputs
    early: Specs = ()
    saved: Mapping[str, Spec] = {}
    mailbox: Slot | None = None

    def __init__(self, context: Context, first_slot: int = 3) -> None:
        self.context, self.device, self.limits = context, context.device, context.device.limits
        self._next_slot = first_slot
        self._made: list[Spec] = []
        self._pools: dict[bool, tuple[int, Slot]] = {}
        self._steps: list[Launch | Callable[[Frame], object]] = []
        self._replays: dict[Hashable, list[Start]] = {}
        self._numbers: list[int] = []  # their slots
        self.only_launches = True

    def given(self, spec: Spec) -> Spec:
        """The array or number in the next slot. All of them come before those that are made."""
        slot = Slot(self._next_slot, is_float=spec.is_number)
        self._next_slot += 1 if self._next_slot > 0 else -1
        if spec.is_number:
            self._numbers.append(slot.index)
        return spec._replace(at=slot)

    def array(self, spec: Spec) -> Spec:
        """A new array for each call."""
        self._made.append(spec._replace(at=None))
        return self.given(spec)

    def state(self, saved: Mapping[str, Spec]) -> dict[str, Spec]:
        """Makes the saved buffers, in one array."""
        self._in_pool(True, dense((0,), "uint8"))
        return {name: self._in_pool(True, spec) for name, spec in saved.items()}

    def temporary(self, spec: Spec) -> Spec:
        """A dense buffer that lasts for this call."""
        return self._in_pool(True in self._pools and spec.nbytes <= _MOST_BESIDE_STATE, spec)

    def temporaries(self, specs: Mapping[str, Spec]) -> dict[str, Spec]:
        return {name: self.temporary(spec) for name, spec in specs.items()}

    def _in_pool(self, is_state: bool, spec: Spec) -> Spec:
        if is_state not in self._pools:
            slot: Any = self.array(dense((0,), "uint8")).at
            self._pools[is_state] = len(self._made) - 1, slot
        place, slot = self._pools[is_state]
        used = self._made[place].shape[0]
        self._made[place] = dense((used + padded(spec.nbytes),), "uint8")
        return spec._replace(misalignment=0, at=slot + used)

    def bind(
        self, program: Program, kernel: str, blocks: int, threads: int, shared: int = 0, /,
        **fields: Value | Spec,
    ) -> Launch:  # fmt: skip
        """A validated launch. A field that is given a spec gets its address."""
        values = {name: v.at if isinstance(v, Spec) else v for name, v in fields.items()}
        return Launch(self.device.kernel(program, kernel), blocks, threads, shared, values)

    def launch(
        self, program: Program, kernel: str, blocks: int, threads: int, shared: int = 0, /,
        **fields: Value | Spec,
    ) -> None:  # fmt: skip
        self._steps.append(self.bind(program, kernel, blocks, threads, shared, **fields))

    def do(self, step: Callable[[Frame], object]) -> None:
        """A step on the host."""
        self._steps.append(step)
        self.only_launches = False

    def nested(self) -> Plan:
        """The body of a loop on the host. It can use this plan's slots, and counts its own from the
        end."""
        return Plan(self.context, first_slot=-1)

    def allocators(self) -> list[Callable[[], Array]]:
        """For the arrays that a call makes, in the order of their slots."""
        return [self.context.allocator(spec) for spec in self._made]

    def run(self, frame: Frame) -> None:
        for step in self._steps:
            step(frame.values) if type(step) is Launch else step(frame)  # type: ignore[arg-type]

    def run_within(self, frame: Frame, *own: Any) -> None:
        """A nested plan, with the values of its slots."""
        outer = frame.values
        frame.values = outer + own[::-1]
        self.run(frame)
        frame.values = outer

    def start(self, values: Values) -> None:
        """`run` for a plan that `only_launches`.

        In a training loop the allocator hands out the same blocks at every step, and the host's
        caches are cold. So launches are kept ready for values that have been seen before.
        """
        launches: list[Any] = self._steps
        key: Hashable = values
        if numbers := self._numbers:  # by their bytes, or -0.0 would pass for 0.0
            key = values, struct.pack("d" * len(numbers), *map(values.__getitem__, numbers))
        if (starts := self._replays.get(key)) is None:
            starts = [launch.ready(values) for launch in launches]
            if len(self._replays) >= _MOST_REPLAYS:
                self._replays.clear()
            self._replays[key] = starts
        for start in starts:
            if start():
                launches[starts.index(start)].retry(values)
