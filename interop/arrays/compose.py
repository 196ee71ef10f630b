"""The little that functions which chain ops need from the library of an op's results."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from .backend import Array


def _module_of(array: Array) -> Any:
    return importlib.import_module(type(array).__module__.partition(".")[0])


def concatenate(arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    if not hasattr(arrays[0], "__torch_function__"):
        return _module_of(arrays[0]).concatenate(arrays)
    import torch

    return torch.cat(list(arrays))


def detached(value: Any) -> Any:
    """Takes a tensor out of autograd, and leaves anything else alone."""
    return value.detach() if getattr(value, "requires_grad", False) else value


def on_device_of(like: Array, value: Any) -> Any:
    """Moves a tensor to another tensor's device, and leaves anything else alone."""
    are_tensors = hasattr(like, "__torch_function__") and hasattr(value, "__torch_function__")
    return value.to(like.device) if are_tensors and value.device != like.device else value


def dropout_mask(like: Array, share: float, generator: Any) -> Array:
    """0 at about `share` of the places, and elsewhere what makes the mean 1.

    It draws from `generator` or, given None, from the library's global one.
    """
    scale = 1 / (1 - share) if share < 1 else 0.0
    if not hasattr(like, "__torch_function__"):
        draws = (generator or _module_of(like).random).random(like.shape)
        return ((draws >= share) * scale).astype(like.dtype)
    mask = like.new_empty(like.shape)
    if generator is None:  # torch.compile takes no generator, not even None
        return mask.bernoulli_(1 - share) * scale
    return mask.bernoulli_(1 - share, generator=generator) * scale
