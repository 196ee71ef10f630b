"""What a GPU and the simulator have in common: cached kernels and validated launches."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .arguments import Arguments, Packer, Value
from .limits import DeviceLimits, Extent, KernelLimits, validate_launch
from .sources import CompileError, Program, source_of

Stream = int  # a cudaStream_t; 0 is the default stream, and the simulator's only one
Function = Callable[[Extent, Extent, tuple[Any, ...], int, Any], None]  # as CuPy launches
Launch = Callable[..., None]  # takes the stream, then the per-call fields
Replay = Callable[[], object]  # a launch with all its values; it returns something true if it fails

NOT_READY = 600  # cudaErrorNotReady


class Recording(int):
    """A stream that also keeps each launch that is made on it."""

    def __init__(self, stream: Stream) -> None:
        self.launches: list[Replay] = []


class Kernel(NamedTuple):
    """A compiled kernel of one device."""

    name: str
    function: Function
    arguments: Arguments
    limits: KernelLimits
    device: Device

    def launcher(self, packer: Packer, blocks: int, threads: int, shared: int = 0) -> Launch:
        """Validates a launch once, and returns the function that repeats it."""
        validate_launch(self.name, (blocks,), (threads,), shared, self.device.limits, self.limits)
        return self.device.repeater(self.function, packer, blocks, threads, shared)


class Device(ABC):
    # These run on every call, so they are attributes that can be functions written in C.
    wrap_stream: Callable[[Stream], Any]  # into what a Function takes
    is_capturing: Callable[[Stream], bool]  # into a CUDA graph; not for the default stream
    query: Callable[[Stream], int]  # 0 if it is idle, NOT_READY if it is busy, or another error
    synchronize_stream: Callable[[Stream], object]

    def __init__(self, limits: DeviceLimits) -> None:
        self.limits = limits
        self.kernel = lru_cache(maxsize=1024)(self._kernel)

    def _kernel(self, program: Program, name: str) -> Kernel:
        source = source_of(program)
        arguments = Arguments(source, name)
        in_clusters = re.search(rf"void CLUSTER_DIMS [^;{{]*\b{name}\(", source)
        try:
            function, limits = self.compile(source, name, program.cluster if in_clusters else 1)
        except CompileError as error:
            raise error.quoting(dict(program.quotes)) from None
        return Kernel(name, function, arguments, limits, self)

    @abstractmethod
    def compile(
        self, source: str, name: str, cluster: int = 1, is_users: bool = False
    ) -> tuple[Function, KernelLimits]:
        """Raises CompileError. The library's kernels are `extern "C"`, and those of one source
        share a run of the compiler. A user's `name` may be an expression, like `scale<float>`."""

    def launcher(
        self,
        program: Program,
        name: str,
        fixed: Mapping[str, Value],
        per_call: Sequence[str],
        blocks: int,
        threads: int,
    ) -> Launch:
        """For a kernel that is launched in one way only, without dynamic shared memory."""
        kernel = self.kernel(program, name)
        return kernel.launcher(kernel.arguments.bind(fixed, per_call), blocks, threads)

    def repeater(
        self, function: Function, packer: Packer, blocks: int, threads: int, shared: int
    ) -> Launch:
        """Of a launch that has been validated."""

        def launch(stream: Stream, *values: float) -> None:
            arguments = np.void(packer.head + packer.pack(*values))
            given = (blocks,), (threads,), (arguments,), shared, self.wrap_stream(stream)
            function(*given)
            if type(stream) is Recording:
                stream.launches.append(partial(function, *given))

        return launch

    @abstractmethod
    def mapped_memory(self, size: int) -> int:
        """The address of zeroed host memory that kernels can write. It is never freed."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def clusters_at_once(self, kernel: Kernel, threads: int, shared: int, resident: int) -> int:
        """How many of a kernel's clusters can run, if `resident` blocks fit a multiprocessor."""
        return max(self.limits.multiprocessors * resident // kernel.limits.cluster, 1)

    def made_current(self) -> AbstractContextManager[object]:
        return nullcontext()
