"""What a GPU and the simulator have in common: cached kernels and validated launches."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .arguments import Arguments, Value
from .limits import DeviceLimits, Extent, KernelLimits, validate_launch
from .sources import CompileError, Program, source_of
from .structs import Declarations, Struct

Stream = int  # a cudaStream_t; 0 is the default stream, and the simulator's only one
Function = Callable[[Extent, Extent, tuple[Any, ...], int, Any], None]  # as CuPy launches
Start = Callable[[], object]  # a launch with all its values; it returns something true if it fails

NOT_READY = 600  # cudaErrorNotReady


class CompiledKernel(NamedTuple):
    name: str
    function: Function
    arguments: Struct
    limits: KernelLimits
    device: Device


class Launch:
    """Validated once. It takes a call's values, of which the first is the stream."""

    def __init__(
        self,
        kernel: CompiledKernel,
        blocks: int,
        threads: int,
        shared: int,
        fields: Mapping[str, Value],
    ) -> None:
        device, self._shape = kernel.device, (kernel.function, blocks, threads, shared)
        validate_launch(kernel.name, (blocks,), (threads,), shared, device.limits, kernel.limits)
        self.kernel, self._pack = kernel, Arguments(kernel.arguments, fields).pack
        self._starter = device.starter(*self._shape)

    def ready(self, values: Sequence[Any]) -> Start:
        return self._starter(values[0], self._pack(values))

    def retry(self, values: Sequence[Any]) -> None:
        """The slow way gives a new thread its context, or else raises the error."""
        Device.starter(self.kernel.device, *self._shape)(values[0], self._pack(values))()

    def __call__(self, values: Sequence[Any]) -> None:
        if self._starter(values[0], self._pack(values))():
            self.retry(values)


class Device(ABC):
    # These run on every call, so they are attributes that can be functions written in C.
    wrap_stream: Callable[[Stream], Any]  # into what a Function takes
    is_capturing: Callable[[Stream], bool]  # into a CUDA graph; not for the default stream
    query: Callable[[Stream], int]  # 0 if it is idle, NOT_READY if it is busy, or another error
    synchronize_stream: Callable[[Stream], object]

    def __init__(self, limits: DeviceLimits) -> None:
        self.limits = limits
        self.kernel = lru_cache(maxsize=1024)(self._kernel)

    def _kernel(self, program: Program, name: str) -> CompiledKernel:
        source = source_of(program)
        arguments = Declarations(source).of_kernel(name)
        in_clusters = re.search(rf"void CLUSTER_DIMS [^;{{]*\b{name}\(", source)
        try:
            function, limits = self.compile(source, name, program.cluster if in_clusters else 1)
        except CompileError as error:
            raise error.quoting(dict(program.quotes)) from None
        return CompiledKernel(name, function, arguments, limits, self)

    @abstractmethod
    def compile(
        self, source: str, name: str, cluster: int = 1, is_users: bool = False
    ) -> tuple[Function, KernelLimits]:
        """Raises CompileError. The library's kernels are `extern "C"`, and those of one source
        share a run of the compiler. A user's `name` may be an expression, like `scale<float>`."""

    def starter(
        self, function: Function, blocks: int, threads: int, shared: int
    ) -> Callable[[Stream, bytes], Start]:
        return lambda stream, arguments: partial(
            function, (blocks,), (threads,), (np.void(arguments),), shared, self.wrap_stream(stream)
        )

    @abstractmethod
    def mapped_memory(self, size: int) -> int:
        """The address of zeroed host memory that kernels can write. It is never freed."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def clusters_at_once(
        self, kernel: CompiledKernel, threads: int, shared: int, resident: int
    ) -> int:
        """How many of a kernel's clusters can run, if `resident` blocks fit a multiprocessor."""
        return max(self.limits.multiprocessors * resident // kernel.limits.cluster, 1)

    def made_current(self) -> AbstractContextManager[object]:
        return nullcontext()
