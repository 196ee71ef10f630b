"""The workloads of formulas, of the losses built on them, and of the linear layer."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

import cupy_losses as cl

from .workload import BF16, FP32, Function, Workload, label

F = torch.nn.functional


@dataclass
class Formula(Workload):
    """Two inputs of one shape. The second lies between 0 and 1."""

    title: str
    ours: Function
    in_torch: Function
    shape: tuple[int, ...]
    dtype: torch.dtype
    differentiated: int = 1
    group = "formula"

    @property
    def name(self) -> str:
        return f"{self.title} {label(self.shape, self.dtype)}"

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        first = torch.randn(self.shape, dtype=self.dtype, device="cuda")
        return first, torch.rand_like(first)

    def floor_bytes(self, *inputs: Tensor) -> float:
        return inputs[0].nbytes * (2 + self.differentiated)


@dataclass
class Linear(Workload):
    shape: tuple[int, int, int]  # rows, input features, output features
    dtype: torch.dtype
    group = "linear"
    differentiated = 3
    ours = staticmethod(cl.linear)
    in_torch = staticmethod(F.linear)

    @property
    def name(self) -> str:
        return f"linear {label(self.shape, self.dtype)}"

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        rows, inputs, outputs = self.shape
        shapes = (rows, inputs), (outputs, inputs), (outputs,)
        return tuple(torch.randn(shape, dtype=self.dtype, device="cuda") for shape in shapes)

    def floor_bytes(self, *inputs: Tensor) -> None:
        return None

    def upstreams(self, *inputs: Tensor) -> list[Tensor]:
        return [torch.randn(self.shape[0], self.shape[2], dtype=self.dtype, device="cuda")]


def _squared_in_torch(x: Tensor, y: Tensor, w: float = 1.0) -> Tensor:
    return (0.5 * w * (x - y) * (x - y)).mean()


def _cosine_in_torch(a: Tensor, b: Tensor) -> Tensor:
    return (1 - (a * b).sum(-1) / ((a * a).sum(-1) * (b * b).sum(-1)).sqrt()).mean()


SQUARED = (
    "pointwise squared error",
    cl.pointwise_loss("0.5f * w * (x - y) * (x - y)", inputs=("x", "y"), params={"w": 1.0}),
    _squared_in_torch,
)
COSINE = (
    "rowwise cosine",
    cl.rowwise_loss(
        sums={"ab": "a * b", "aa": "a * a", "bb": "b * b"},
        value="1 - ab / sqrt(aa * bb)",
        inputs=("a", "b"),
    ),
    _cosine_in_torch,
)
_LARGE = (65536, 4096)


def _built_in(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Formula:
    return Formula(name, getattr(cl, name), getattr(F, name), shape, dtype)


WORKLOADS = [
    Formula(*SQUARED, _LARGE, FP32),
    Formula(*SQUARED, (70001, 4099), BF16),
    Formula(*COSINE, (131072, 1024), FP32, 2),
    Formula(*COSINE, (262144, 768), BF16, 2),
    Formula(*COSINE, (1048576, 100), FP32, 2),
    Formula(*COSINE, (4096, 50257), BF16, 2),
    *(
        _built_in(name, _LARGE, BF16)
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
    ),
    *(_built_in("binary_cross_entropy_with_logits", _LARGE, dtype) for dtype in (FP32, BF16)),
    _built_in("mse_loss", (256, 100), FP32),
    Linear((8192, 4096, 4096), BF16),
    Linear((65536, 768, 3072), BF16),
    Linear((8192, 2048, 1000), FP32),
]
