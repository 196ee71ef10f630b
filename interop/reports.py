"""What a label check writes to its mailbox, and the message that this makes."""

from __future__ import annotations

import ctypes

import numpy as np

ARGUMENTS = ("target", "lengths", "tokens", "shift_labels", "labels")
"""What can be checked."""


class Mail(ctypes.Structure):
    """`Mailbox` in labels.cuh."""

    _fields_ = (
        ("finished", ctypes.c_uint64),
        ("state", ctypes.c_uint64),
        ("kept", ctypes.c_uint64),
        ("alarm", ctypes.c_uint64),
        ("label", ctypes.c_uint64),
        ("is_signed", ctypes.c_int64),
        ("argument", ctypes.c_int64),
        ("position", ctypes.c_int64),
        ("classes", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 8),
    )


# The words that are read at every call, which is quicker through a memoryview than by name.
FINISHED, STATE, KEPT = (field.offset // 8 for field in (Mail.finished, Mail.state, Mail.kept))
FULL = 2  # the state of a whole report


def words_at(address: int, count: int) -> memoryview:
    return memoryview((ctypes.c_uint64 * count).from_address(address)).cast("B").cast("Q")


def message_of(mail: Mail) -> str:
    label = ctypes.c_int64(mail.label).value if mail.is_signed else mail.label
    name, index = ARGUMENTS[mail.argument], np.unravel_index(mail.position, mail.shape[: mail.rank])
    where = f"[{', '.join(map(str, index))}]" if mail.rank else ""
    if name == "lengths":
        return (
            f"lengths{where} is {label}, but a length must be from 0 to the padded length, "
            f"{mail.classes - 1}"
        )
    return (
        f"{name}{where} is {label}, out of range for {mail.classes} classes: a label must be "
        f"at least 0 and below {mail.classes}, or equal to ignore_index"
    )
