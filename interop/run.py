"""One forward or backward call: allocates the outputs and hands their addresses to the plan."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Sequence
from functools import lru_cache

from .backend import Backend, library_of
from .mailbox import raise_arrived
from .op import Array, Call
from .prepare import place_name, prepare
from .spec import FLOATS, INTEGERS, Spec, dense

Wanted = Sequence[int]  # the inputs whose gradient is asked for
Gradients = list[Array | None]  # one for each input


class Run:
    """A call on its inputs' device and the caller's stream, within a `with` block."""

    __slots__ = (
        "_addresses",
        "_backend",
        "_made",
        "_previous",
        "_read",
        "capturing",
        "device",
        "prepared",
        "stream",
    )

    def __init__(self, backend: Backend, call: Call) -> None:
        self._backend = backend
        self.prepared, self._read, self._addresses = prepare(backend, call)
        self.device = self.prepared.device
        self._made: list[object] = []

    def __enter__(self) -> Run:
        self._previous = self.device.activate()
        self.stream = self._backend.stream(self.prepared.place)
        self.capturing = self.device.is_capturing(self.stream)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self._backend.retain(self, self._read, self._made)
        if self._previous is not None:
            self._previous.activate()

    def scratch(self, size: int) -> int:
        owner, address = self._backend.scratch(size, self.prepared.place)
        self._made.append(owner)
        return address

    def _new_gradients(self, wanted: Wanted) -> Gradients:
        gradients: Gradients = [None] * len(self._addresses)
        for index in wanted:
            if index == 0 and self.prepared.overwrites:
                gradients[0] = self._backend.overwritten(self._read[0])
            elif new := self.prepared.new_gradients[index]:
                gradients[index] = new()
        return gradients

    def forward(
        self, wanted: Wanted = (), assumed: float = math.nan
    ) -> tuple[Array, list[Array], Gradients]:
        """The result, the saved state, and the `wanted` gradients for an upstream of `assumed`."""
        raise_arrived()
        prepared, address = self.prepared, self._backend.address
        result = prepared.new_result()
        saved = [new() for new in prepared.new_saved]
        gradients = self._new_gradients(wanted)
        self._made += (result, *saved, *gradients)
        prepared.plan.forward(
            self,
            self._addresses,
            address(result),
            [address(array) for array in saved],
            [0 if array is None else address(array) for array in gradients],
            assumed,
        )
        return result, saved, gradients

    def backward(
        self,
        saved: Sequence[Array],
        upstream: Array,
        wanted: Wanted,
        ready: Gradients | None = None,
        assumed: float = math.nan,
    ) -> Gradients:
        """The `wanted` gradients, in the buffers `ready` if forward wrote any for `assumed`."""
        prepared, address = self.prepared, self._backend.address
        upstream, stride = self._adopt_upstream(upstream)
        gradients = ready or self._new_gradients(wanted)
        self._read += (upstream, *saved)
        self._made += gradients
        prepared.plan.backward(
            self,
            self._addresses,
            [address(array) for array in saved],
            [0 if array is None else address(array) for array in gradients],
            assumed,
            address(upstream),
            stride,
            prepared.guess.address if prepared.guess and not self.capturing else 0,
        )
        return gradients

    def _adopt_upstream(self, upstream: Array) -> tuple[Array, int]:
        """The upstream gradient as one value (stride 0) or C-contiguous (stride 1)."""
        backend, result, place = self._backend, self.prepared.outputs.result, self.prepared.place
        if not isinstance(upstream, backend.array_type) and isinstance(upstream, numbers.Real):
            return backend.scalar(float(upstream), result.dtype, place), 0
        upstream = backend.adopt(upstream)
        if not isinstance(upstream, backend.array_type):
            raise TypeError(
                f"upstream must be a number or a {library_of(backend.array_type)}, "
                f"but is {library_of(type(upstream))}"
            )
        stride = _upstream_stride(backend, backend.inspect(upstream)[1], result, place)
        if stride is None:
            return backend.contiguous(upstream, result.dtype), 1 if result.shape else 0
        return upstream, stride


@lru_cache(maxsize=1024)
def _upstream_stride(backend: Backend, traits: Hashable, result: Spec, place: int) -> int | None:
    """None if the upstream gradient must be copied first."""
    spec, its_place = backend.describe("upstream", traits)
    if spec.shape != result.shape:
        raise ValueError(f"upstream has shape {spec.shape}, but the result has {result.shape}")
    if spec.dtype not in FLOATS | INTEGERS:
        raise TypeError(f"upstream must hold real numbers, but has dtype {spec.dtype}")
    if its_place != place:
        raise ValueError(
            f"upstream is on {place_name(its_place)}, but the result is on {place_name(place)}"
        )
    if spec.dtype == result.dtype and not any(spec.strides):
        return 0
    return 1 if spec == dense(result.shape, result.dtype) else None
