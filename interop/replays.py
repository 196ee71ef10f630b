"""Repeats a call's launches without its plan, when all of its addresses are as they were before.

In a training loop they usually are, since the allocator hands out the same blocks at every step.
There the host's caches are cold, and a plan's Python costs as much as its launches.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import call
from typing import Any

from ..kernels_cu.runtime.device import Recording, Replay
from .op import Array

_MOST = 8  # sets of addresses


class Replays(dict[Hashable, list[Replay]]):
    """For one direction of a plan that `only_launches`. A key has all that a call gives it."""

    def record(
        self, key: Hashable, method: Callable[[Any], Sequence[Array] | None], given: Any
    ) -> Sequence[Array] | None:
        """Runs the plan's `method`."""
        stream = Recording(given.stream)
        made = method(tuple.__new__(type(given), (stream, *given[1:])))
        if not made:  # arrays of its own would be elsewhere next time
            if len(self) >= _MOST:
                self.clear()
            self[key] = stream.launches
        return made


def replayed(launches: list[Replay] | None) -> bool:
    """False if the plan must run. It also gives a new thread its context, or raises the error."""
    return launches is not None and not any(map(call, launches))
