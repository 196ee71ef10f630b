"""Arrays of other libraries, such as JAX, which come in through DLPack without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from .backend import Backend
from .numpy_backend import NumpyBackend
from .op import Array, Queue

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13  # DLDeviceType


def backend_for(name: str, array: Array) -> Backend:
    """NumPy's backend or CuPy's, extended to take arrays of this type."""
    place = array.__dlpack_device__()[0]
    if place in (_CPU, _CUDA_HOST):
        return _on_host(type(array))
    if place in (_CUDA, _CUDA_MANAGED):
        return _on_gpu(type(array))
    raise TypeError(f"{name} is on DLPack device type {int(place)}, neither CUDA nor the CPU")


def _view(array: Array) -> Array:
    place, index = array.__dlpack_device__()
    if place in (_CPU, _CUDA_HOST):
        return np.from_dlpack(array)
    from ..kernels_cu.gpu import cupy

    with cupy.cuda.Device(index):  # also makes CuPy's current stream wait for the array
        return cupy.from_dlpack(array)


class _Borrowing(Backend):
    def __init__(self, foreign_type: type) -> None:
        self.foreign_type = foreign_type

    def adopt(self, value: Array) -> Array:
        return super().adopt(_view(value) if isinstance(value, self.foreign_type) else value)

    def is_writable(self, array: Array) -> bool:
        return False  # its owner may take it for immutable


@cache
def _on_host(foreign_type: type) -> Backend:
    class BorrowingNumpy(_Borrowing, NumpyBackend):
        pass

    return BorrowingNumpy(foreign_type)


@cache
def _on_gpu(foreign_type: type) -> Backend:
    from .cupy_backend import CupyBackend, cupy

    waiter = ThreadPoolExecutor(1, "cupy_losses")

    class BorrowingCupy(_Borrowing, CupyBackend):
        def retain(
            self, queue: Queue, read: Sequence[object], made: Sequence[object]
        ) -> None:
            super().retain(queue, read, made)
            # The owner does not know of our stream, and would reuse an array as soon as it is
            # dropped. Another thread holds on to the inputs until the kernels have read them.
            if not queue.capturing:
                done = cupy.cuda.Event(block=True, disable_timing=True)
                done.record(queue.stream)
                waiter.submit(lambda _: done.synchronize(), read)

    return BorrowingCupy(foreign_type)
