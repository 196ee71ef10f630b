"""CuPy arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from ...kernels_cu.runtime.device import Stream
from ...kernels_cu.runtime.gpu import cupy, gpu
from ..op import Array
from ..spec import Spec, count, dense
from .backend import Backend
from .blas import set_stream
from .graph_memory import keep_for_graph, keeping_temporaries
from .numpy_backend import element_strides


def retain(stream: Stream, capturing: bool, read: Sequence[Array], made: Sequence[Array]) -> None:
    if capturing:
        keep_for_graph(stream, [a.data for a in (*read, *made) if isinstance(a, cupy.ndarray)])


class CupyBackend(Backend):
    array_type = cupy.ndarray
    address = attrgetter("data.ptr")
    retain = staticmethod(retain)
    keeping_temporaries = staticmethod(keeping_temporaries)

    def traits(self, array: Array) -> tuple[Hashable, ...]:
        return array.shape, array.strides, array.dtype, array.data.device_id

    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        shape, strides, dtype, place = traits
        if any(stride % dtype.itemsize for stride in strides):
            raise ValueError(f"the strides {strides} of {name} are not whole {dtype} elements")
        return Spec(shape, element_strides(strides, dtype), dtype.name), place

    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        shape, dtype = spec.shape, np.dtype(spec.dtype)
        if spec == dense(shape, spec.dtype) or not count(shape):
            return partial(cupy.ndarray, shape, dtype)
        strides = tuple(stride * dtype.itemsize for stride in spec.strides)
        size = count(shape) * dtype.itemsize
        return lambda: cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)

    def stream_getter(self, place: int) -> Callable[[], Stream]:
        return lambda: cupy.cuda.get_current_stream(place).ptr

    def place_getter(self) -> Callable[[], int] | None:
        return cupy.cuda.runtime.getDevice if cupy.cuda.runtime.getDeviceCount() > 1 else None

    def made_current(self, place: int) -> AbstractContextManager[object]:
        return gpu(place).made_current()

    def matmul(self, out: Array, left: Array, right: Array, bias: Array | None = None) -> None:
        cupy.matmul(left, right, out=out)

    def blas_handle(self, stream: Stream) -> int:
        handle: int = cupy.cuda.device.get_cublas_handle()
        set_stream(self, handle, stream)  # CuPy's own function refuses a stream that is capturing
        return handle

    def cuda_version(self) -> int:
        version: int = cupy.cuda.runtime.runtimeGetVersion()
        return version // 1000

    def allows_tf32(self, setting: str) -> bool:
        return os.environ.get("CUPY_TF32", "0") != "0"


CUPY = CupyBackend()
