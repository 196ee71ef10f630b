"""What a check writes to its mailbox, and how that becomes a message."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..kernels_cu.runtime.structs import declarations_in

MAILBOX = declarations_in("core/mailbox.cuh").struct("Mailbox")
_WORDS = {name: field.offset // 8 for name, field in MAILBOX.fields.items()}
FINISHED, STATE, COUNT, ALARM = (_WORDS[name] for name in ("finished", "state", "count", "alarm"))
FULL = 2  # the state of a whole report


class Report(NamedTuple):
    value: int  # the bits of the bad value
    bound: int
    position: tuple[int, ...]


_wordings: list[Callable[[Report], str]] = []


def message_number(wording: Callable[[Report], str]) -> int:
    """What a kernel reports to have this function word the error. It is kept for good."""
    _wordings.append(wording)
    return _wordings.index(wording)


def words_at(address: int, count: int) -> memoryview:
    return memoryview((ctypes.c_uint64 * count).from_address(address)).cast("B").cast("Q")


def message_of(words: memoryview) -> str:
    mail = {name: words[place] for name, place in _WORDS.items()}
    index = np.unravel_index(mail["position"], words[_WORDS["shape"] :][: mail["rank"]].tolist())
    return _wordings[mail["message"]](Report(mail["value"], mail["bound"], tuple(map(int, index))))
