"""CuPy arrays."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..kernels_cu.device import Stream
from ..kernels_cu.gpu import cupy
from .backend import Backend
from .numpy_backend import element_strides
from .op import Array, Queue
from .spec import Spec, count, dense


class CupyBackend(Backend):
    array_type = cupy.ndarray

    def inspect(self, array: Array) -> tuple[int, Hashable]:
        data = array.data
        return data.ptr, (array.shape, array.strides, array.dtype, data.device_id)

    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        shape, strides, dtype, place = traits
        if any(stride % dtype.itemsize for stride in strides):
            raise ValueError(f"the strides {strides} of {name} are not whole {dtype} elements")
        return Spec(shape, element_strides(strides, dtype), dtype.name), place

    def address(self, array: Array) -> int:
        address: int = array.data.ptr
        return address

    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        shape, dtype = spec.shape, np.dtype(spec.dtype)
        if spec == dense(shape, spec.dtype) or not count(shape):
            return lambda: cupy.ndarray(shape, dtype)
        strides = tuple(stride * dtype.itemsize for stride in spec.strides)
        size = count(shape) * dtype.itemsize
        return lambda: cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)

    def scratch(self, size: int, place: int) -> tuple[object, int]:
        block = cupy.cuda.alloc(size)
        return block, block.ptr

    def stream(self, place: int) -> Stream:
        return cupy.cuda.get_current_stream()

    def scalar(self, value: float, dtype: str, place: int) -> Array:
        return cupy.full((), value, dtype)

    def contiguous(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, order="C", copy=False)

    def retain(
        self, queue: Queue, read: Sequence[object], made: Sequence[object]
    ) -> None:
        # CuPy's pool does not know that a graph will use this memory again on every replay. So all
        # of it lives for as long as any array that this call made.
        if queue.capturing:
            memory = [getattr(each, "data", each) for each in (*read, *made)]
            for each in made:
                if isinstance(each, cupy.ndarray):
                    weakref.finalize(each, len, memory)


CUPY = CupyBackend()
