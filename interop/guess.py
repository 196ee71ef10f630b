"""Guesses the upstream gradient of a scalar loss from those that backward has seen.

A guess affects speed only, so nothing here waits or locks.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from functools import cache, lru_cache
from math import nan

from ..kernels_cu.runtime.device import Device
from .reports import words_at

_SLOTS = 512


class Guess:
    def __init__(self, address: int) -> None:
        self.address = address  # backward's kernel writes its upstream value here
        self._seen = words_at(address, 1).cast("B").cast("d")
        self._seen[0] = nan
        self._value = 1.0
        self._changes = 0  # in a row

    def next(self) -> float | None:
        """The value seen last, or None while it keeps changing: a miss costs a whole pass."""
        seen = self._seen[0]
        if seen == seen:  # NaN until a backward has run
            self._seen[0] = nan
            self._changes = 0 if seen == self._value else self._changes + 1
            self._value = seen
        return self._value if self._changes < 2 and self._value != 0 else None


@cache
def _slots(device: Device) -> Iterator[int]:
    first = device.mapped_memory(8 * _SLOTS)
    return itertools.cycle(range(first, first + 8 * _SLOTS, 8))


@lru_cache(maxsize=_SLOTS)
def guess_for(device: Device, key: Hashable) -> Guess:
    return Guess(next(_slots(device)))
