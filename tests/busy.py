"""A stream with earlier work still in it, on the GPU or in the simulator."""

from contextlib import contextmanager
from unittest import mock

import torch

from cupy_losses.interop.checking import Checking
from cupy_losses.interop.mailbox import Ticket
from cupy_losses.interop.reports import COUNT, FINISHED, STATE
from cupy_losses.kernels_cu.runtime.device import NOT_READY
from cupy_losses.kernels_cu.simulator import Simulator

BUSY_CYCLES = 500_000_000  # about a quarter of a second


class _Gpu:
    def __init__(self):
        torch.cuda._sleep(BUSY_CYCLES)
        self._end = torch.cuda.Event()
        self._end.record()
        self.drain = self._end.synchronize

    @property
    def is_drained(self):
        return self._end.query()


class _Simulated:
    """Kernels run at once there, so this holds back their reports until somebody waits."""

    def __init__(self):
        self.is_drained, self._held = False, []

    def hold(self, ticket):
        words = [(ticket.words, word) for word in (FINISHED, STATE)] + [(ticket.post.alarm, 0)]
        for view, word in [] if self.is_drained else words:
            self._held.append((view, word, view[word]))
            view[word] = 0

    def drain(self, *_):
        self.is_drained = True
        while self._held:
            view, word, value = self._held.pop()
            view[word] |= value


_simulated = []


def query(_):
    """In place of the simulator's own, which plans keep."""
    return NOT_READY if _simulated and not _simulated[-1].is_drained else 0


@contextmanager
def busy_stream(device):
    """Gives `is_drained`, which says whether anything has waited, and `drain()`."""
    if device == "cuda":
        yield _Gpu()
        torch.cuda.synchronize()
        return
    stream, finish, wait = _Simulated(), Checking.finish, Ticket.wait

    def held_finish(self, ticket, *rest):
        stream.hold(ticket)
        return finish(self, ticket, *rest)

    def draining_wait(self, its_stream, word=FINISHED):
        if word == COUNT or not self.words[word]:
            stream.drain()
        wait(self, its_stream, word)

    _simulated.append(stream)
    try:
        with (
            mock.patch.object(Checking, "finish", held_finish),
            mock.patch.object(Ticket, "wait", draining_wait),
            mock.patch.object(Simulator, "synchronize", stream.drain),
        ):
            yield stream
    finally:
        _simulated.pop().drain()


Simulator.query = staticmethod(query)
