"""The feed-forward layers as torch modules."""

from __future__ import annotations

import torch

from ..interop.op import Array
from ..ops.images.global_contrast import global_contrast
from ..ops.linear import linear


class Linear(torch.nn.Linear):
    """`cupy_losses.linear` as a module, with torch's parameters and initialisation."""

    def forward(self, input: torch.Tensor) -> Array:
        return linear(input, self.weight, self.bias)


class GlobalContrast(torch.nn.Module):
    """`cupy_losses.global_contrast` as a module."""

    def __init__(self, *, normalize: bool = False) -> None:
        super().__init__()
        self.normalize = normalize

    def forward(self, x: torch.Tensor) -> Array:
        return global_contrast(x, normalize=self.normalize)
