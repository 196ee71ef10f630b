"""Lets torch's backward raise the error of a check that forward did not wait for."""

from __future__ import annotations

from functools import partial

from ..mailbox import Ticket, raise_errors, settle
from .private import after_backward, is_in_backward

_REMARK = " (found by the check of this step's forward)"


def raise_after_backward(ticket: Ticket) -> None:
    """Called by an op's backward. By the time that all of backward is queued, waiting for a kernel
    of forward leaves the GPU with plenty to do."""
    if ticket.is_clean():
        return
    if is_in_backward():
        after_backward(partial(_wait, ticket))
    elif settle(ticket):  # a tracer has made backward a plain function
        _raise(ticket)


def _wait(ticket: Ticket) -> None:
    # An error would cancel the callbacks behind this one, and DDP's ends its step. So it goes last.
    if settle(ticket):
        after_backward(partial(_raise, ticket))


def _raise(ticket: Ticket) -> None:
    raise_errors(ticket, _REMARK, ticket.post.device, ticket.stream)
