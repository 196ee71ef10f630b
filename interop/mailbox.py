"""How a kernel tells the host of a bad label: through host memory, with no copy and no wait."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections import defaultdict, deque

import numpy as np

from ..kernels_cu.device import Device

_FULL = 2
_PER_ALLOCATION = 64

ARGUMENTS = ("target", "lengths", "tokens", "shift_labels", "labels")
"""What can be checked."""


class _Mail(ctypes.Structure):
    """`Mailbox` in labels.cuh."""

    _fields_ = (
        ("state", ctypes.c_uint64),
        ("owner", ctypes.c_int64),
        ("label", ctypes.c_uint64),
        ("is_signed", ctypes.c_int64),
        ("argument", ctypes.c_int64),
        ("position", ctypes.c_int64),
        ("classes", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 8),
        ("kept", ctypes.c_int64),
    )


# Mailboxes are reused but never freed, since a CUDA graph may write to one at any later time.
_unused: defaultdict[Device, list[_Mail]] = defaultdict(list)
_orphans: deque[str] = deque(maxlen=16)  # errors of threads that have ended
_lock = threading.RLock()
_serials = itertools.count(1)


def _read(mail: _Mail) -> tuple[int, str]:
    """Empties a full mailbox, and returns whom it was for and the message."""
    label = ctypes.c_int64(mail.label).value if mail.is_signed else mail.label
    name, index = ARGUMENTS[mail.argument], np.unravel_index(mail.position, mail.shape[: mail.rank])
    where = f"[{', '.join(map(str, index))}]" if mail.rank else ""
    if name == "lengths":
        message = (
            f"lengths{where} is {label}, but a length must be from 0 to the padded length, "
            f"{mail.classes - 1}"
        )
    else:
        message = (
            f"{name}{where} is {label}, out of range for {mail.classes} classes: a label must be "
            f"at least 0 and below {mail.classes}, or equal to ignore_index"
        )
    owner, mail.state = mail.owner, 0
    return owner, message


class Mailbox:
    """Belongs to one thread, for one device, and holds the first report that reaches it."""

    def __init__(self, device: Device) -> None:
        with _lock:
            unused = _unused[device]
            if not unused:
                memory = device.mapped_memory(_PER_ALLOCATION * ctypes.sizeof(_Mail))
                unused.extend((_Mail * _PER_ALLOCATION).from_address(memory))
            self.mail = unused.pop()
        weakref.finalize(self, unused.insert, 0, self.mail)
        self.address = ctypes.addressof(self.mail)
        self.kept_address = self.address + _Mail.kept.offset
        self._state = memoryview(self.mail).cast("B").cast("Q")  # quicker to read than the field
        self.owner = next(_serials)
        self.record, self._wait, self._event = device.event()
        self.take()

    def take(self) -> str | None:
        if self._state[0] != _FULL:
            return None
        owner, message = _read(self.mail)
        if owner == self.owner:
            return message
        _orphans.append(message)
        return None

    def wait(self) -> None:
        """Waits for the last `record`, and raises what was reported before it."""
        self._wait()
        if self._state[0] and (message := self.take()):
            raise IndexError(message)


class _ByDevice(dict[Device, Mailbox]):
    def __missing__(self, device: Device) -> Mailbox:
        return self.setdefault(device, Mailbox(device))


class _Mailboxes(threading.local):
    """This thread's, for the calls that wait and for those that do not."""

    def __init__(self) -> None:
        self.awaited, self.deferred = _ByDevice(), _ByDevice()


mailboxes = _Mailboxes()


def _late(message: str) -> IndexError:
    return IndexError(f"{message} (found by the deferred check of an earlier call)")


def raise_arrived() -> None:
    """Raises what this thread's deferred checks have reported so far, without waiting."""
    for box in mailboxes.deferred.values():
        if message := box.take():
            raise _late(message)


def raise_pending_errors() -> None:
    """Waits for the GPU, then raises the IndexError of a deferred label check, if there is one.

    It covers the calls and CUDA graphs of this thread, and of threads that have ended. Each error
    is raised once.
    """
    for device in list(_unused):
        device.synchronize()
    raise_arrived()
    with _lock:
        for mail in itertools.chain.from_iterable(map(list, _unused.values())):
            if mail.state == _FULL:
                _orphans.append(_read(mail)[1])
        if _orphans:
            raise _late(_orphans.popleft())
