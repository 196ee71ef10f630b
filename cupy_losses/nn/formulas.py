"""A user's formula as a torch module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..interop.op import Array


class FormulaLoss(torch.nn.Module):
    """A function from `pointwise_loss`, `rowwise_loss` or `softmax_loss`, with keywords for every
    call. One that is a Parameter is learnt, and another tensor is a buffer.

    >>> import torch, cupy_losses as cl
    >>> from cupy_losses import nn
    >>> poly1 = cl.softmax_loss("-log_prob + eps * (1 - prob)", params={"eps": 1.0})
    >>> criterion = nn.FormulaLoss(poly1, eps=torch.nn.Parameter(torch.tensor(2.0)))
    >>> criterion(torch.zeros(1, 2), torch.tensor([0])).backward()
    >>> criterion.eps.grad
    tensor(0.5000)
    """

    def __init__(self, formula: Callable[..., Array], /, **keywords: Any) -> None:
        super().__init__()
        self._formula, self._names = formula, list(keywords)
        for name, value in keywords.items():
            if hasattr(self, name):
                raise ValueError(f"the keyword {name} cannot be kept: a module has that attribute")
            is_buffer = isinstance(value, torch.Tensor) and not isinstance(
                value, torch.nn.Parameter
            )
            setattr(self, name, torch.nn.Buffer(value) if is_buffer else value)

    def forward(self, *inputs: Any, **keywords: Any) -> Array:
        """Keywords of the call come before the module's."""
        return self._formula(
            *inputs, **{name: getattr(self, name) for name in self._names} | keywords
        )
