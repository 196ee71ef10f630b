"""Keeps CuPy's memory for as long as a CUDA graph that uses it may run.

CuPy's pool does not know of graphs, and would hand an array that a captured call has dropped to
someone else, for every replay to overwrite. So the graph itself comes to own that memory.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p

from ...kernels_cu.runtime.device import Stream
from ...kernels_cu.runtime.gpu import cupy, driver_call

_NO_DESTRUCTOR_SYNC = _MOVE = 1  # the flags of a user object, and of handing it to a graph
_libc = ctypes.CDLL(None)
_kept: dict[int, list[object]] = {}  # by the number of the capture


def keep_for_graph(stream: Stream, objects: Iterable[object]) -> None:
    """The stream must be capturing."""
    status, number, graph = c_int(), c_uint64(), c_void_p()
    found = byref(status), byref(number), byref(graph)
    driver_call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *found, None, None)
    if number.value not in _kept:
        _kept[number.value] = []
        _release_with(graph, number.value)
    _kept[number.value].extend(objects)


def _release_with(graph: c_void_p, number: int) -> None:
    """The driver destroys a user object once the graph, its executables and their launches are all
    gone. It does so on a thread that may not call CUDA, so that only posts a semaphore."""
    semaphore, owned = (c_uint64 * 16)(), c_void_p()
    _libc.sem_init(semaphore, 0, 0)

    def release() -> None:
        while _libc.sem_wait(semaphore):  # a signal has interrupted it
            pass
        del _kept[number]

    threading.Thread(target=release, name="cupy_losses graph", daemon=True).start()
    driver_call(
        "cuUserObjectCreate", byref(owned), semaphore, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC
    )
    driver_call("cuGraphRetainUserObject", graph, owned, 1, _MOVE)


@contextmanager
def keeping_temporaries() -> Iterator[None]:
    """For a call that also uses CuPy's own functions."""
    stream, allocate = cupy.cuda.get_current_stream(), cupy.cuda.get_allocator()
    if not (stream.ptr and stream.is_capturing()):
        yield
        return

    def keeping(size: int) -> object:
        keep_for_graph(stream.ptr, [memory := allocate(size)])
        return memory

    with cupy.cuda.using_allocator(keeping):
        yield
