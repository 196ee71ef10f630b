"""What torch.compile's own CUDA graphs, as in mode="reduce-overhead", ask of an op.

Their replays run none of an operator's Python, so nothing would look for a bad label. `watch` is an
operator that does only that, and which Inductor keeps out of the graphs.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from ...kernels_cu import simulator
from ..checking import raise_arrived
from ..context import context_of
from . import private
from .backend import TORCH

_library = torch.library.Library("cupy_losses", "FRAGMENT")
_library.define(
    "watch(Tensor state) -> ()", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
)


def watch_if_captured(state: Tensor) -> None:
    """Called while a checked op is traced. Inductor moves `watch` behind all else, since nothing
    depends on it. Without partitions, it would give up its graphs instead."""
    if state.is_cuda and private.inductor_captures_partitions():
        torch.ops.cupy_losses.watch.default(state)


@lru_cache(maxsize=256)
def _end_of_last_replay(address: int) -> torch.cuda.Event:
    """A graph's memory stays where it is, so the state's address stands for one call in it."""
    return torch.cuda.Event()


def _watch(state: Tensor) -> None:
    context = context_of(TORCH, state.get_device(), simulator.current)
    stream = torch.cuda.current_stream(context.place)
    # Replays cost the host so little that it would run hundreds of steps ahead. Waiting for the
    # last one leaves a whole step in the stream.
    event = _end_of_last_replay(state.untyped_storage().data_ptr())
    event.synchronize()
    event.record(stream)
    raise_arrived(context, stream.cuda_stream)


def is_warming_up(tensor: Tensor) -> bool:
    """Before a capture, torch runs the code once on a stream of its own, and fails if that keeps
    any memory but its outputs."""
    manager = private.graph_tree_manager(tensor)
    return bool(manager and manager.stream == torch.cuda.current_stream(tensor.device))


_library.impl("watch", _watch, "CompositeExplicitAutograd")
torch.library.register_fake("cupy_losses::watch", lambda state: None, lib=_library)
torch.fx.node.has_side_effect(torch.ops.cupy_losses.watch.default)
