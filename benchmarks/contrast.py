"""The workloads of global contrast, beside its closed form in torch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

import cupy_losses as cl

from . import twins
from .workload import BF16, FP32, FP64, Workload, label


@dataclass
class Contrast(Workload):
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False
    group = "contrast"
    ours = staticmethod(cl.global_contrast)
    in_torch = staticmethod(twins.global_contrast)

    @property
    def name(self) -> str:
        return label(self.shape, self.dtype) + " channels-last" * self.channels_last

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        x = torch.randn(self.shape, dtype=self.dtype, device="cuda")
        return (x.contiguous(memory_format=torch.channels_last) if self.channels_last else x,)

    def floor_bytes(self, *inputs: Tensor) -> float:
        """A read in each direction, and the gradient; the result and its upstream gradient."""
        (x,) = inputs
        return 3 * x.nbytes + 2 * x[:, 0].numel() * max(x.itemsize, 4)

    def upstreams(self, *inputs: Tensor) -> list[Tensor]:
        return [torch.randn_like(self.in_torch(*inputs))]


WORKLOADS = [
    Contrast((20, 16, 336, 336), FP32),
    Contrast((20, 16, 336, 336), FP64),
    Contrast((64, 64, 224, 224), BF16),
    Contrast((64, 64, 224, 224), BF16, channels_last=True),
    Contrast((48, 3, 1023, 767), FP32),
    Contrast((1024, 512, 14, 14), FP32),
    Contrast((2, 3, 64, 64), FP32),
]
