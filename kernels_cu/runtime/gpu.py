"""A CUDA device, through CuPy."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import Any, cast

try:
    import cupy
except ImportError as error:
    raise ImportError(
        "GPU arrays need CuPy: install cupy-losses with the extra `cuda12` or `cuda13`, whichever "
        "is the CUDA version of your torch (torch.version.cuda) or, without torch, of your driver"
    ) from error

from .device import CompiledKernel, Device, Function, Start, Stream
from .limits import DeviceLimits, KernelLimits, require_supported
from .sources import NVRTC_OPTIONS, CompileError

__all__ = ["Gpu", "cupy", "driver_call", "gpu"]

runtime = cupy.cuda.runtime

_PORTABLE_AND_MAPPED = 3  # cudaHostAlloc flags
_LAUNCH_CONFIG = struct.Struct("7I3Q")  # grid, block, shared bytes, stream, and no attributes


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self.wrap_stream, self.is_capturing = _external_stream, runtime.streamIsCapturing
        self.query, self.synchronize_stream = runtime.streamQuery, runtime.streamSynchronize
        properties = runtime.getDeviceProperties(index)
        super().__init__(
            DeviceLimits(
                name=properties["name"].decode(),
                compute_capability=(properties["major"], properties["minor"]),
                multiprocessors=properties["multiProcessorCount"],
                max_threads_per_block=properties["maxThreadsPerBlock"],
                max_threads_per_multiprocessor=properties["maxThreadsPerMultiProcessor"],
                max_block=tuple(properties["maxThreadsDim"]),
                max_grid=tuple(properties["maxGridSize"]),
                registers_per_block=properties["regsPerBlock"],
                shared_per_block=properties["sharedMemPerBlockOptin"],
                shared_per_multiprocessor=properties["sharedMemPerMultiprocessor"],
                max_cluster=8 if properties["major"] >= 9 else 1,
            )
        )
        require_supported(self.limits, cuda=cupy.cuda.nvrtc.getVersion()[0])

    def compile(
        self, source: str, name: str, cluster: int = 1, is_users: bool = False
    ) -> tuple[Function, KernelLimits]:
        with self.made_current():
            try:
                if is_users:
                    module = cupy.RawModule(
                        code=source, options=NVRTC_OPTIONS, name_expressions=[name]
                    )
                    raw = module.get_function(name)
                else:
                    raw = cupy.RawKernel(source, name, NVRTC_OPTIONS)
                function = raw.kernel
            except cupy.cuda.compiler.CompileException as error:
                raise CompileError(error.get_message()) from None
            limits = KernelLimits(
                raw.max_threads_per_block, raw.num_regs, raw.shared_size_bytes, cluster
            )
            raw.max_dynamic_shared_size_bytes = self.limits.shared_per_block - limits.static_shared
            return function, limits

    def starter(
        self, function: Function, blocks: int, threads: int, shared: int
    ) -> Callable[[Stream, bytes], Start]:
        """Straight to the driver, which takes a twelfth off a small training step."""
        handle, launch = _handle(function), _driver().cuLaunchKernelEx
        config = partial(_LAUNCH_CONFIG.pack, blocks, 1, 1, threads, 1, 1, shared)
        pointer, byref = ctypes.c_char_p, ctypes.byref
        return lambda stream, arguments: partial(
            launch, config(stream, 0, 0), handle, byref(pointer(arguments)), None
        )

    def mapped_memory(self, size: int) -> int:
        with self.made_current():
            address: int = runtime.hostAlloc(size, _PORTABLE_AND_MAPPED)
        ctypes.memset(address, 0, size)
        return address

    def synchronize(self) -> None:
        cupy.cuda.Device(self.index).synchronize()

    def clusters_at_once(
        self, kernel: CompiledKernel, threads: int, shared: int, resident: int
    ) -> int:
        """A cluster lies within one part of the chip, and the parts differ from card to card."""
        most = super().clusters_at_once(kernel, threads, shared, resident)
        if kernel.limits.cluster == 1:
            return most
        config = _LAUNCH_CONFIG.pack(kernel.limits.cluster, 1, 1, threads, 1, 1, shared, 0, 0, 0)
        function, count = _handle(kernel.function), ctypes.c_int()
        with self.made_current():
            driver_call("cuOccupancyMaxActiveClusters", ctypes.byref(count), function, config)
        return min(count.value or most, most)

    def made_current(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], cupy.cuda.Device(self.index))


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def driver_call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise cupy.cuda.driver.CUDADriverError(status)


def _handle(function: Function) -> ctypes.c_void_p:
    return ctypes.c_void_p(cast(Any, function).ptr)


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@lru_cache(maxsize=256)
def _external_stream(handle: Stream) -> object:
    return cupy.cuda.Stream.from_external(_StreamHandle(handle))
