"""Wall-clock time and peak memory of a step."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

Step = Callable[[], object]

_BATCHES = 5
_SECONDS_PER_BATCH = 0.03


def _batch(step: Step, steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def microseconds(*steps: Step) -> list[float]:
    """For each step, the median of batches of queued calls, so that host cost counts.

    The steps take turns, so that a slow spell of the machine falls on all of them.
    """
    sizes = []
    for step in steps:
        _batch(step, 5)
        sizes.append(max(40, round(_SECONDS_PER_BATCH / _batch(step, 5))))
    rounds = [list(map(_batch, steps, sizes)) for _ in range(_BATCHES)]
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]


def peak_mib(step: Step) -> float:
    """The most memory that a step takes from torch, beyond what was held before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def copy_rate() -> float:
    """Bytes read plus bytes written per microsecond, in a 2 GiB copy on the device."""
    source = torch.randn(2**29, device="cuda")
    copy = torch.empty_like(source)
    return 2 * source.nbytes / microseconds(lambda: copy.copy_(source))[0]
