"""Who learns of a bad label, and when: the `check` option of every op that has one."""

from __future__ import annotations

import threading

from ..kernels_cu.runtime.device import Stream
from .context import Context
from .mailbox import (
    LATE,
    Ticket,
    close,
    collect,
    errors,
    open_tickets,
    post_of,
    posts,
    raise_errors,
    settle,
)
from .op import Check
from .reports import FINISHED, STATE


class _Collectives(threading.local):
    last: Ticket | None = None  # of this thread, if it left its error to backward


_collectives = _Collectives()


class Checking:
    """The two ends of a call's check. Between them the plan queues its kernels."""

    def __init__(self, context: Context, check: Check) -> None:
        self._context, (self._mode, self._is_collective) = context, check
        self._post, self._query = post_of(context.device), context.device.query
        self._is_in_backward = context.backend.is_in_backward

    def _owner(self) -> threading.Thread | None:
        return None if self._is_in_backward() else threading.current_thread()

    def start(self, stream: Stream, capturing: bool, is_recorded: bool) -> Ticket:
        """`is_recorded` says that a backward may follow, which can raise in the call's place."""
        if capturing:
            return self._post.for_graphs(self._owner())
        ticket = self._post.take()
        if self._mode == "auto" and is_recorded:
            # Processes cannot agree on whether their streams are busy, and one that raised alone
            # would leave the others waiting.
            ticket.waits = not (self._is_collective or self._query(stream))
        else:
            ticket.waits = self._mode != "deferred"
        return ticket

    def finish(self, ticket: Ticket, stream: Stream, is_recorded: bool) -> Ticket | None:
        """Returns the ticket if backward is to settle it."""
        words, late = ticket.words, None
        if ticket.waits and not words[FINISHED]:
            ticket.wait(stream)
        if ticket.waits and not words[STATE]:
            words[FINISHED] = 0
            self._post.free.append(ticket)
        # An error in the middle of backward, from a checkpoint, would stop DDP's step halfway.
        elif ticket.waits and not (is_recorded and self._mode == "auto" and self._is_in_backward()):
            ticket.owner = threading.current_thread()
            close(ticket)
            raise_errors(ticket, "", self._context.device, stream)
        else:
            ticket.owner, ticket.stream = self._owner(), stream
            if self._mode == "auto":
                ticket.awaits_backward, ticket.is_collective = True, self._is_collective
                late = ticket
            open_tickets[ticket] = True
        if self._is_collective and self._mode != "deferred" and not self._is_in_backward():
            previous, _collectives.last = _collectives.last, late
            if previous and settle(previous):
                raise_errors(previous, LATE, self._context.device, stream)
        raise_arrived(self._context, stream, ticket)
        return late


def raise_arrived(context: Context, stream: Stream, own: Ticket | None = None) -> None:
    """Raises what this thread's earlier calls have reported so far, and otherwise never waits."""
    for post in posts:
        if post.alarm[0]:
            collect()
    if errors and not context.backend.is_in_backward():
        owners = threading.current_thread(), None
        for ticket in [error.ticket for error in errors]:
            # When a report arrives differs from process to process.
            if ticket is not own and ticket.owner in owners and not ticket.is_collective:
                raise_errors(ticket, LATE, context.device, stream)
