"""Torch's process groups, as plain values that an op's options and a compiled graph can hold."""

from __future__ import annotations

from typing import Any


def group_of(group: Any) -> tuple[str | None, int, int]:
    """Its name, its size, and this process's rank in it."""
    if group is None:
        return None, 1, 0
    try:
        return str(group.group_name), group.size(), group.rank()
    except AttributeError:
        raise TypeError(f"process_group must be a torch ProcessGroup, but is {group!r}") from None


def world(array: Any) -> Any:
    if not hasattr(array, "__torch_function__"):
        raise TypeError("process_group is torch's world group, which needs torch tensors")
    import torch

    if not torch.distributed.is_initialized():
        raise RuntimeError(
            "process_group is None, which means the world group, but there is none: call "
            "torch.distributed.init_process_group first"
        )
    return torch.distributed.group.WORLD
