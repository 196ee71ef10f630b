"""NumPy arrays, which run in the simulator."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import numpy as np

from ...kernels_cu.runtime.device import Stream
from ..op import Array
from ..spec import Spec, count
from .backend import HOST, Backend


def element_strides(strides: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(stride // (dtype.itemsize or 1) for stride in strides)


def _native(value: Array) -> Array:
    if isinstance(value, np.ndarray | np.generic) and not np.ma.is_masked(value):
        return np.require(np.asarray(value), value.dtype.newbyteorder("="), "A")
    return value


class NumpyBackend(Backend):
    array_type = np.ndarray
    address = attrgetter("ctypes.data")

    def adopt(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(map(_native, values))

    def traits(self, array: Array) -> tuple[Hashable, ...]:
        return array.shape, array.strides, array.dtype, np.ma.is_masked(array)

    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        shape, strides, dtype, masked = traits
        if masked:
            raise TypeError(f"{name} is a masked array, whose mask would be lost: fill it first")
        return Spec(shape, element_strides(strides, dtype), dtype.name), HOST

    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        dtype = np.dtype(spec.dtype)
        strides = tuple(stride * dtype.itemsize for stride in spec.strides)
        size = max(count(spec.shape) * dtype.itemsize, 16)  # malloc aligns these to 16 bytes
        return lambda: np.ndarray(spec.shape, dtype, np.empty(size, np.uint8), strides=strides)

    def stream_getter(self, place: int) -> Callable[[], Stream]:
        return lambda: 0

    def matmul(self, out: Array, left: Array, right: Array, bias: Array | None = None) -> None:
        wide = np.float64 if out.dtype == np.float64 else np.float32
        with np.errstate(all="ignore"):  # NaN and overflow propagate quietly, as on the GPU
            out[...] = left.astype(wide, copy=False) @ right.astype(wide, copy=False)

    def is_writable(self, given: Array, adopted: Array) -> bool:
        is_view = not adopted.size or np.may_share_memory(given, adopted)
        return bool(is_view and adopted.flags.writeable)


NUMPY = NumpyBackend()
