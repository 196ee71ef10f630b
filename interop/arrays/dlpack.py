"""Arrays of other libraries, such as JAX, which come in through DLPack without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from ...kernels_cu.runtime.device import Stream
from ..op import Array
from .backend import Backend
from .numpy_backend import NumpyBackend

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13  # DLDeviceType


def backend_for(name: str, array: Array) -> Backend:
    """NumPy's backend or CuPy's, extended to take arrays of this type."""
    place = array.__dlpack_device__()[0]
    if place in (_CPU, _CUDA_HOST):
        return _on_host(array.__class__)
    if place in (_CUDA, _CUDA_MANAGED):
        return _on_gpu(array.__class__)
    raise TypeError(f"{name} is on DLPack device type {int(place)}, neither CUDA nor the CPU")


def _view(array: Array) -> Array:
    place, index = array.__dlpack_device__()
    if place in (_CPU, _CUDA_HOST):
        return np.from_dlpack(array)
    from ...kernels_cu.runtime.gpu import cupy

    with cupy.cuda.Device(index):  # also makes CuPy's current stream wait for the array
        return cupy.from_dlpack(array)


class _Borrowing(Backend):
    def __init__(self, foreign_type: type) -> None:
        self.foreign_type = foreign_type

    def adopt(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        views = (_view(v) if isinstance(v, self.foreign_type) else v for v in values)
        return super().adopt(tuple(views))

    def is_writable(self, given: Array, adopted: Array) -> bool:
        # Another library may take its arrays for immutable.
        return not isinstance(given, self.foreign_type) and super().is_writable(given, adopted)


@cache
def _on_host(foreign_type: type) -> Backend:
    class BorrowingNumpy(_Borrowing, NumpyBackend):
        pass

    return BorrowingNumpy(foreign_type)


@cache
def _on_gpu(foreign_type: type) -> Backend:
    from ...kernels_cu.runtime.gpu import cupy
    from .cupy_backend import CupyBackend, retain

    waiter = ThreadPoolExecutor(1, "cupy_losses")

    def keep_until_read(
        stream: Stream, capturing: bool, read: Sequence[Array], made: Sequence[Array]
    ) -> None:
        # The owner does not know of our stream, and would reuse an array as soon as it is dropped.
        # Another thread holds on to the inputs until the kernels have read them.
        retain(stream, capturing, read, made)
        if not capturing:
            done = cupy.cuda.Event(block=True, disable_timing=True)
            cupy.cuda.runtime.eventRecord(done.ptr, stream)
            waiter.submit(lambda _: done.synchronize(), read)

    class BorrowingCupy(_Borrowing, CupyBackend):
        retain = staticmethod(keep_until_read)

    return BorrowingCupy(foreign_type)
