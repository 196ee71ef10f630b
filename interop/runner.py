"""Runs a plan on one library's arrays: allocates the outputs, and hands over their addresses.

Every call passes through here, and on small inputs this code is what a call costs. So all that can
be is worked out in advance.
"""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from functools import lru_cache
from math import nan
from typing import Any

from ..kernels_cu.device import Device
from .backend import Backend, library_of, place_name
from .guess import guess_for
from .mailbox import raise_arrived
from .op import Addresses, Array, Op, Options, Specs
from .spec import ITEMSIZE, NUMBER, Spec, dense

Wanted = Sequence[int]  # the inputs whose gradient is asked for
Gradients = list[Array | None]  # one for each input


class Runner:
    def __init__(
        self,
        backend: Backend,
        device: Device,
        place: int,
        op: Op,
        specs: Specs,
        options: Options,
        overwrites: bool,
    ) -> None:
        outputs = op.describe(specs, options)
        self._new_gradients: list[Any] = [
            spec and backend.allocator(spec, place) for spec in outputs.gradients
        ]
        if overwrites:
            outputs = outputs._replace(gradients=(specs[0], *outputs.gradients[1:]))
        self.backend, self.specs, self.outputs, self.overwrites = backend, specs, outputs, overwrites
        self.plan = plan = op.plan(device, specs, options, outputs)
        self.arrays = [i for i, spec in enumerate(specs) if spec and spec is not NUMBER]
        self.has_numbers = NUMBER in specs
        self.differentiable = frozenset(i for i, spec in enumerate(outputs.gradients) if spec)
        one_pass = plan.one_pass is not None and not overwrites
        self.guess = guess_for(device, (op, plan.one_pass)) if one_pass else None

        self._device, self._place, self._stream = device, place, backend.stream_getter(place)
        self._new_result = backend.allocator(outputs.result, place)
        # The saved state and the scratch share one allocation.
        self._scratch_offset = outputs.saved_bytes + -outputs.saved_bytes % 16
        state = Spec((self._scratch_offset + plan.scratch_bytes,), (1,), "uint8")
        self._new_state = backend.allocator(state, place)
        self._no_gradients = (0,) * len(specs)

    def _allocate_gradients(
        self, inputs: Sequence[Array], wanted: Wanted
    ) -> tuple[Gradients, Addresses]:
        addresses = [0] * len(inputs)
        gradients: Gradients = [None] * len(inputs)
        for index in wanted:
            if index == 0 and self.overwrites:
                gradients[index] = self.backend.overwritten(inputs[index])
            else:
                gradients[index] = self._new_gradients[index]()
            addresses[index] = self.backend.address(gradients[index])
        return gradients, addresses

    def forward(
        self,
        inputs: Sequence[Array],
        addresses: Addresses,
        wanted: Wanted = (),
        assumed: float = nan,
        is_guess: bool = False,
    ) -> tuple[Array, Array, tuple[Gradients, Addresses] | None]:
        """The result, the saved state, and any `wanted` gradients for an upstream of `assumed`."""
        device, backend = self._device, self.backend
        if not device.is_current():
            with device.made_current():
                return self.forward(inputs, addresses, wanted, assumed, is_guess)
        raise_arrived()
        stream = self._stream()
        capturing = device.is_capturing(stream)
        result, state = self._new_result(), self._new_state()
        # A graph's backward may be replayed alone, when its buffer no longer holds the guess.
        early = None
        if wanted and not (capturing and is_guess):
            early = self._allocate_gradients(inputs, wanted)
        saved = backend.address(state)
        self.plan.forward(
            stream,
            capturing,
            addresses,
            backend.address(result),
            saved,
            saved + self._scratch_offset,
            early[1] if early else self._no_gradients,
            assumed,
        )
        if backend.retain:
            backend.retain(stream, capturing, inputs, (result, state, *(early[0] if early else ())))
        return result, state, early

    def backward(
        self,
        inputs: Sequence[Array],
        addresses: Addresses,
        state: Array,
        upstream: Array,
        wanted: Wanted,
        early: tuple[Gradients, Addresses] | None = None,
        assumed: float = nan,
    ) -> Gradients:
        """The `wanted` gradients, in the buffers `early` if forward wrote those for `assumed`."""
        device, backend = self._device, self.backend
        if not device.is_current():
            with device.made_current():
                return self.backward(inputs, addresses, state, upstream, wanted, early, assumed)
        stream = self._stream()
        capturing = device.is_capturing(stream)
        upstream, stride = self._adopt_upstream(upstream)
        if early is None or capturing:
            early, assumed = self._allocate_gradients(inputs, wanted), nan
        self.plan.backward(
            stream,
            addresses,
            backend.address(state),
            early[1],
            assumed,
            backend.address(upstream),
            stride,
            self.guess.address if self.guess and not capturing else 0,
        )
        if backend.retain:
            backend.retain(stream, capturing, (*inputs, state, upstream), early[0])
        return early[0]

    def _adopt_upstream(self, given: Array) -> tuple[Array, int]:
        """The upstream gradient as one value (stride 0) or C-contiguous (stride 1)."""
        backend, result = self.backend, self.outputs.result
        if not isinstance(given, backend.array_type) and isinstance(given, numbers.Real):
            upstream = backend.allocator(dense((), result.dtype), self._place)()
            backend.fill(upstream, float(given))
            return upstream, 0
        (given,) = backend.adopt((given,))
        if not isinstance(given, backend.array_type):
            raise TypeError(
                f"upstream must be a number or a {library_of(backend.array_type)}, "
                f"but is {library_of(type(given))}"
            )
        stride = _upstream_stride(backend, backend.traits(given), result, self._place)
        if stride is not None and backend.address(given):  # torch's zeros may have no memory
            return given, stride
        upstream = self._new_result()
        backend.fill(upstream, given)
        return upstream, 1 if result.shape else 0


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
    return 1 if spec == result else None
