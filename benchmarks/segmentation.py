"""The workloads of the segmentation losses."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import cupy_losses as cl

from . import twins
from .workload import BF16, FP32, Function, Workload, label, option_words


@dataclass
class Segmentation(Workload):
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype = FP32
    options: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False
    ratio: int = 1  # of the labels' sides to the logits'
    group = "segmentation"

    def __post_init__(self) -> None:
        self.ours, self.in_torch = getattr(cl, self.op), twins.of(self.op)

    @property
    def name(self) -> str:
        words = [self.op, label(self.shape, self.dtype), *option_words(self.options)]
        words += ["channels-last"] * self.channels_last + [f"x{self.ratio}"] * (self.ratio > 1)
        return " ".join(words)

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        logits = torch.randn(self.shape, dtype=self.dtype, device="cuda")
        if self.channels_last:
            logits = logits.movedim(1, -1).contiguous().movedim(-1, 1)
        if self.op == "sigmoid_focal_loss":
            return logits, (torch.rand_like(logits) < 0.01).to(self.dtype)
        if self.options.get("activation") == "sigmoid":
            return logits, (torch.rand_like(logits) < 0.1).to(torch.uint8)
        images, classes, *sides = self.shape
        shape = (images, *(side * self.ratio for side in sides))
        return logits, torch.randint(classes, shape, device="cuda")

    def keywords(self) -> dict[str, Any]:
        return self.options

    def floor_bytes(self, *inputs: Tensor) -> float | None:
        """Dice and OHEM need sums over all pixels first, and so read the logits twice."""
        logits, target = inputs
        reads = 1 if "focal" in self.op else 2
        return None if self.ratio > 1 else (reads + 1) * logits.nbytes + reads * target.nbytes

    def peers(self) -> dict[str, Function]:
        if "dice" not in self.op or self.options or not find_spec("monai"):
            return {}
        from monai import losses

        kind = losses.DiceLoss if self.op == "dice_loss" else losses.DiceCELoss
        module = kind(to_onehot_y=True, softmax=True)
        return {"monai": lambda logits, labels: module(logits, labels[:, None])}


_STREET, _VOLUME = (16, 19, 512, 1024), (2, 14, 128, 128, 128)

WORKLOADS = [
    Segmentation("dice_cross_entropy", _VOLUME),
    Segmentation("sigmoid_focal_loss", (8, 120000, 80), options={"reduction": "sum"}),
    Segmentation("upsampled_cross_entropy", (16, 150, 128, 128), ratio=4),
    Segmentation("focal_loss", _STREET),
    Segmentation("dice_loss", _STREET),
    Segmentation("ohem_cross_entropy", _STREET),
    Segmentation("ohem_cross_entropy", _STREET, options={"threshold": 0.001}),
    Segmentation("dice_cross_entropy", _STREET, BF16, channels_last=True),
    Segmentation("dice_cross_entropy", (8, 105, 96, 96, 48), BF16),
    Segmentation("dice_cross_entropy", (16, 3, 160, 160, 128), options={"activation": "sigmoid"}),
    Segmentation("dice_cross_entropy", (8, 3, 192, 192)),
    Segmentation("upsampled_cross_entropy", (16, 19, 64, 128), BF16, channels_last=True, ratio=8),
]
