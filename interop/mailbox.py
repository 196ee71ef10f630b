"""How a kernel tells the host of a bad label, and how each such error is raised exactly once.

Each check has a mailbox of its own in host memory, where it leaves any report and then notes that
it has finished. So the host needs no copy and no event. A report also rings the device's alarm,
which is all that other calls look at. `checking.py` decides who waits.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from threading import Thread

from ..kernels_cu.runtime.device import NOT_READY, Device, Stream
from ..kernels_cu.simulator import Simulator
from .reports import ALARM, COUNT, FINISHED, FULL, MAILBOX, STATE, message_of, words_at

_PER_ALLOCATION = 256
LATE = " (found by the deferred check of an earlier call)"
_CLOSED = memoryview(bytes([1] + [0] * 23)).cast("Q")  # finished, with nothing left to read


@dataclass(eq=False)
class Error:
    message: str
    ticket: Ticket


class Ticket:
    """A claim on a mailbox, for one check or for all that a thread has captured in graphs."""

    waits = False  # the call waits for the check
    awaits_backward = False  # or its backward does
    is_collective = False  # and the backward of other processes
    is_for_graphs = False
    # The thread that is told. None for a call inside backward, which runs on autograd's thread.
    owner: Thread | None = None
    stream: Stream = 0
    error: Error | None = None

    def __init__(self, post: Post, address: int) -> None:
        self.post, self.address, self.words = post, address, words_at(address, MAILBOX.size // 8)

    def is_clean(self) -> bool:
        """Whether the check is known to have found nothing."""
        return bool(self.words[FINISHED] and not self.words[STATE] and not self.error)

    def wait(self, stream: Stream, word: int = FINISHED) -> None:
        """Until the device has written this word, or the stream has run out of work."""
        device = self.post.device
        # The query also lets other threads run, and notices a kernel that has failed.
        while not self.words[word]:
            if device.query(stream) != NOT_READY:
                device.synchronize_stream(stream)
                return

    def count(self, stream: Stream) -> int:
        """Waits for the count of a plan that reports one."""
        self.wait(stream, COUNT)
        count, self.words[COUNT] = self.words[COUNT] - 1, 0
        return count


class Post:
    """A device's mailboxes. They are never freed, since a CUDA graph may write at any time."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.free: list[Ticket] = []
        self._of_graphs: dict[Thread | None, Ticket] = {}
        self._alarm = device.mapped_memory(8)
        self.alarm = words_at(self._alarm, 1)
        self._grow()

    def _grow(self) -> None:
        size = MAILBOX.size
        first = self.device.mapped_memory(_PER_ALLOCATION * size)
        for address in range(first, first + _PER_ALLOCATION * size, size):
            self.free.append(ticket := Ticket(self, address))
            ticket.words[ALARM] = self._alarm

    def take(self) -> Ticket:
        while True:
            try:
                return self.free.pop()
            except IndexError:
                collect()
                if len(self.free) < _PER_ALLOCATION // 2:
                    self._grow()

    def for_graphs(self, owner: Thread | None) -> Ticket:
        if owner not in self._of_graphs:
            self._of_graphs[owner] = ticket = self.take()
            ticket.owner, ticket.is_for_graphs, ticket.waits = owner, True, False
            open_tickets[ticket] = True
        return self._of_graphs[owner]


posts: list[Post] = []
open_tickets: dict[Ticket, bool] = {}  # that nobody is waiting for, oldest first
errors: list[Error] = []  # read, and not yet raised
_recent: deque[Error] = deque(maxlen=64)  # of calls outside backward
_lock = threading.RLock()


@cache
def post_of(device: Device) -> Post:
    posts.append(post := Post(device))
    # Registered after the array library's own, so that it runs while the device still answers.
    atexit.register(_print_uncollected, post)
    return post


def _read(ticket: Ticket) -> None:
    if ticket.words[STATE] != FULL:
        return
    message = message_of(ticket.words)
    # Checkpointing runs a call again inside backward, where it finds the same error.
    twins = [each for each in _recent if each.message == message and ticket.owner is None]
    ticket.error = twins[-1] if twins else Error(message, ticket)
    if not twins:
        errors.append(ticket.error)
        _recent.extend([ticket.error] if ticket.owner else [])
    ticket.words[STATE] = 0


def close(ticket: Ticket) -> None:
    """Reads a finished check's mailbox, and frees it."""
    with _lock:
        _read(ticket)
        words, ticket.words = ticket.words, _CLOSED
        words[FINISHED] = 0
        ticket.post.free.append(Ticket(ticket.post, ticket.address))


def collect() -> None:
    """Reads every open mailbox whose check has finished."""
    with _lock:
        for post in posts:
            post.alarm[0] = 0
        for ticket in list(open_tickets):
            if ticket.is_for_graphs:
                _read(ticket)
            elif ticket.words[FINISHED]:
                del open_tickets[ticket]
                close(ticket)


def settle(ticket: Ticket) -> bool:
    """Waits for an open check, and says whether it has an error to raise.

    An interrupt leaves the mailbox to the kernel, and so nothing for a later call to raise.
    """
    with _lock:
        is_open = open_tickets.pop(ticket, False)
    if is_open:
        with ticket.post.device.made_current():
            ticket.wait(ticket.stream)
        collect()  # first, since this may be a repeat of an earlier check
        close(ticket)
    return ticket.error in errors


def raise_errors(first: Ticket, remark: str, device: Device, stream: Stream) -> None:
    """Raises this check's error, with all that its thread's other checks in this stream find.

    A batch often spoils several losses, and none of them may stop the next step.
    """
    origin = first.error.ticket if first.error else first  # which differs for a repeat
    owners = origin.owner or threading.current_thread(), None
    with device.made_current():
        for ticket in list(open_tickets):
            if ticket.owner in owners and ticket.post.device is device:
                ticket.wait(stream)
    _raise_together(lambda ticket: ticket.owner in owners, first.error, remark)


def _take_errors(is_chosen: Callable[[Ticket], bool]) -> list[Error]:
    with _lock:
        collect()
        chosen = [error for error in errors if is_chosen(error.ticket)]
        errors[:] = [error for error in errors if error not in chosen]
    return chosen


def _raise_together(
    is_chosen: Callable[[Ticket], bool], first: Error | None = None, remark: str = LATE
) -> None:
    if chosen := _take_errors(is_chosen):
        first = first if first in chosen else chosen[0]
        raise _exception(first.message + remark, [each for each in chosen if each is not first])


def _exception(message: str, others: list[Error]) -> IndexError:
    """In a variable where it is raised, it would keep the caller's frames and tensors alive."""
    exception = IndexError(message)
    for other in others:
        exception.add_note(f"Another call: {other.message}")
    return exception


def raise_pending_errors() -> None:
    """Waits for the GPU, then raises the IndexError of any label check that nobody waited for.

    It covers the calls and CUDA graphs of this thread, and of threads that have ended. Each error
    is raised once.
    """
    for post in list(posts):
        post.device.synchronize()
    others = set(threading.enumerate()) - {threading.current_thread()}
    _raise_together(lambda ticket: ticket.owner not in others)


def _print_uncollected(post: Post) -> None:
    if post not in posts:  # in a forked process
        return
    mine = [ticket for ticket in open_tickets if ticket.post is post]
    if any(ticket.is_for_graphs or not ticket.words[FINISHED] for ticket in mine):
        with suppress(RuntimeError):  # a failed device has been reported by whatever met it
            post.device.synchronize()
    for error in _take_errors(lambda ticket: ticket.post is post):
        print(f"cupy_losses: nothing raised this IndexError: {error.message}", file=sys.stderr)


def _forget_the_parent() -> None:
    """Its errors are its own, and a forked process does not inherit a GPU's mapped memory."""
    global _lock
    _lock = threading.RLock()
    posts[:] = [post for post in posts if isinstance(post.device, Simulator)]
    open_tickets.clear()
    errors.clear()


os.register_at_fork(after_in_child=_forget_the_parent)
