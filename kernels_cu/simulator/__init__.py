"""Runs the kernels' own source on the CPU, posing as any device."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ..runtime.device import Device, Function
from ..runtime.limits import DeviceLimits, Extent, KernelLimits

_one_at_a_time = threading.RLock()  # the scheduler's state is global
_mapped: list[ctypes.Array[ctypes.c_char]] = []


def _nothing(*_: object) -> bool:
    return False


class Simulator(Device):
    """A launch has ended when it returns, so there is nothing to wait for."""

    wrap_stream = is_capturing = staticmethod(_nothing)
    query = synchronize_stream = staticmethod(_nothing)

    def compile(
        self, source: str, name: str, cluster: int = 1, is_users: bool = False
    ) -> tuple[Function, KernelLimits]:
        from . import build

        with _one_at_a_time:
            entry = build.entry_point(source, name, is_users)

        def run(
            grid: Extent, block: Extent, values: tuple[Any, ...], shared: int, _: object
        ) -> None:
            pointers = (ctypes.c_char_p * len(values))(*(value.tobytes() for value in values))
            shape = (ctypes.c_uint * 8)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], cluster, shared)
            with _one_at_a_time:
                failure = entry(pointers, shape)
            if failure:
                raise RuntimeError(f"the simulator stopped {name}: {failure.decode()}")

        return run, KernelLimits(self.limits.max_threads_per_block, 0, 0, cluster)

    def mapped_memory(self, size: int) -> int:
        memory = ctypes.create_string_buffer(size)
        _mapped.append(memory)
        return ctypes.addressof(memory)

    def synchronize(self) -> None:
        with _one_at_a_time:
            pass


_simulator = lru_cache(maxsize=None)(Simulator)

current = _simulator(DeviceLimits("the simulator"))
"""The device that runs NumPy arrays and CPU tensors."""


@contextmanager
def pose_as(limits: DeviceLimits) -> Iterator[None]:
    """Within this block, in every thread, launches are planned and validated for `limits`."""
    global current
    previous, current = current, _simulator(limits)
    try:
        yield
    finally:
        current = previous
