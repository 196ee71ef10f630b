"""NumPy arrays, which run in the simulator."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..kernels_cu.device import Stream
from .backend import HOST, Backend
from .op import Array
from .spec import Spec, count


def element_strides(strides: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(stride // (dtype.itemsize or 1) for stride in strides)


class NumpyBackend(Backend):
    array_type = np.ndarray

    def adopt(self, value: Array) -> Array:
        if isinstance(value, np.ndarray | np.generic) and not np.ma.is_masked(value):
            return np.require(value, value.dtype.newbyteorder("="), "AE")
        return value

    def inspect(self, array: Array) -> tuple[int, Hashable]:
        return array.ctypes.data, (array.shape, array.strides, array.dtype, np.ma.is_masked(array))

    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        shape, strides, dtype, masked = traits
        if masked:
            raise TypeError(f"{name} is a masked array, whose mask would be lost: fill it first")
        return Spec(shape, element_strides(strides, dtype), dtype.name), HOST

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        dtype = np.dtype(spec.dtype)
        strides = tuple(stride * dtype.itemsize for stride in spec.strides)
        size = count(spec.shape) * dtype.itemsize
        return lambda: np.ndarray(spec.shape, dtype, _aligned_bytes(size), strides=strides)

    def scratch(self, size: int, place: int) -> tuple[object, int]:
        block = _aligned_bytes(size)
        return block, block.ctypes.data

    def stream(self, place: int) -> Stream:
        return None

    def scalar(self, value: float, dtype: str, place: int) -> Array:
        return np.array(value, dtype)

    def contiguous(self, array: Array, dtype: str) -> Array:
        return np.asarray(array, dtype, order="C")

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)


def _aligned_bytes(size: int) -> Array:
    return np.empty(max(size, 16), np.uint8)  # malloc aligns blocks of 16 bytes or more to 16


NUMPY = NumpyBackend()
