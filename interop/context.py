"""A device and an array library together: where a plan's work happens."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ..kernels_cu.runtime.device import Device
from .arrays.backend import HOST, Array, Backend
from .spec import Spec


class Context(NamedTuple):
    backend: Backend
    place: int
    device: Device

    def made_current(self) -> AbstractContextManager[object]:
        return nullcontext() if self.place == HOST else self.backend.made_current(self.place)

    def allocator(self, spec: Spec) -> Callable[[], Array]:
        return self.backend.allocator(spec, self.place)

    def empty(self, spec: Spec) -> Array:
        return self.allocator(spec)()

    def filled(self, spec: Spec, values: Array | float) -> Array:
        """A new array of a dense spec, with `values` broadcast and converted into it."""
        with self.made_current():
            array = self.empty(spec)
            self.backend.fill(array, values)
        return array


def context_of(backend: Backend, place: int, simulated: Device) -> Context:
    if place == HOST:
        return Context(backend, place, simulated)
    from ..kernels_cu.runtime.gpu import gpu

    return Context(backend, place, gpu(place))
