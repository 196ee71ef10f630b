"""What a label check writes to its mailbox, and the message that this makes."""

from __future__ import annotations

import ctypes
import struct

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
        ("kind", ctypes.c_int64),
        ("argument", ctypes.c_int64),
        ("position", ctypes.c_int64),
        ("classes", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 8),
    )


# The words that are read at every call, which is quicker through a memoryview than by name.
FINISHED, STATE, KEPT = (field.offset // 8 for field in (Mail.finished, Mail.state, Mail.kept))
_UNSIGNED, _SIGNED, _FLOAT, _SHARE = range(4)  # the kinds of label
FULL = 2  # the state of a whole report


def words_at(address: int, count: int) -> memoryview:
    return memoryview((ctypes.c_uint64 * count).from_address(address)).cast("B").cast("Q")


def message_of(mail: Mail) -> str:
    code = {_UNSIGNED: "Q", _SIGNED: "q"}.get(mail.kind, "d")
    [label] = struct.unpack(code, struct.pack("Q", mail.label))
    label = f"{label:.9g}" if code == "d" else label
    name, index = ARGUMENTS[mail.argument], np.unravel_index(mail.position, mail.shape[: mail.rank])
    where = f"[{', '.join(map(str, index))}]" if mail.rank else ""
    if name == "lengths":
        return (
            f"lengths{where} is {label}, but a length must be from 0 to the padded length, "
            f"{mail.classes - 1}"
        )
    rule = "a whole number, " if mail.kind == _FLOAT else ""
    rule += "from 0 to 1" if mail.kind == _SHARE else f"at least 0 and below {mail.classes}"
    return (
        f"{name}{where} is {label}, out of range for {mail.classes} classes: a label must be "
        f"{rule}, or equal to ignore_index"
    )
