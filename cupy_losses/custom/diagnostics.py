"""The device's limits, and timing that waits for it."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..engine import checks
from ..interop.context import context_of
from ..interop.dispatch import backend_of
from ..interop.op import Array
from ..kernels_cu import simulator
from ..kernels_cu.runtime.limits import DeviceLimits

_BATCHES = 5


def device_limits(array: Array | None = None) -> DeviceLimits:
    """The limits of the device that runs ops on `array`.

    By default they are those of the current GPU, or of the simulator if there is none.

    >>> import cupy_losses as cl
    >>> cl.device_limits().max_threads_per_block
    1024
    """
    if array is not None:
        backend = backend_of("array", array)
        _, place = backend.describe("array", backend.traits(*backend.adopt((array,))))
        return context_of(backend, place, simulator.current).device.limits
    try:
        from ..kernels_cu.runtime.gpu import cupy, gpu

        return gpu(cupy.cuda.runtime.getDevice()).limits
    except (ImportError, RuntimeError):
        return simulator.current.limits


class Timing(NamedTuple):
    """Seconds per call, over several batches of calls."""

    median: float
    fastest: float
    slowest: float
    calls: int  # in each batch

    def __str__(self) -> str:
        median, fastest, slowest = (f"{1e6 * seconds:.1f}" for seconds in self[:3])
        return f"{median} µs per call ({fastest} to {slowest}, in batches of {self.calls})"


def _synchronize() -> None:
    """Waits for all streams of each GPU that CuPy or torch is using."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(index) or index == torch.cuda.current_device():
                torch.cuda.synchronize(index)
    if cupy and cupy.is_available():
        cupy.cuda.runtime.deviceSynchronize()


def _batch(function: Callable[[], object], calls: int) -> float:
    for _ in range(calls // 5):  # after another function, the host's caches are cold
        function()
    _synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    _synchronize()
    return (time.perf_counter() - start) / calls


def rounds_of(
    functions: Sequence[Callable[[], object]], seconds: float, least_calls: int, rounds: int
) -> tuple[list[int], list[tuple[float, ...]]]:
    """For each function, the calls in a batch, and its seconds per call in each round.

    The functions take turns, so that a slow spell of the machine falls on all of them.
    """
    sizes = []
    for function in functions:
        _batch(function, 2)  # compiles, and fills the allocator's cache
        sizes.append(max(least_calls, round(seconds / rounds / _batch(function, 3))))
    times = [list(map(_batch, functions, sizes)) for _ in range(rounds)]
    return sizes, list(zip(*times, strict=True))


def compare(
    functions: Sequence[Callable[[], object]], seconds: float, least_calls: int = 1
) -> list[Timing]:
    return [
        Timing(statistics.median(times), min(times), max(times), calls)
        for calls, times in zip(*rounds_of(functions, seconds, least_calls, _BATCHES), strict=True)
    ]


def benchmark(fn: Callable[[], object], *, seconds: float = 0.5) -> Timing:
    """Times `fn()`, which a plain timer cannot do, since a GPU call returns before it has run.

    After a warm-up it runs five batches of calls for about `seconds` in all, and waits for the GPU
    before and after each. So the time is that of the host or of the GPU, whichever is slower.

    >>> import cupy_losses as cl
    >>> cl.benchmark(lambda: sum(range(100)), seconds=0.01).calls > 1
    True
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function without arguments, such as a lambda, but is {fn!r:.60}"
        )
    return compare([fn], checks.number("seconds", seconds, 0, 3600))[0]
