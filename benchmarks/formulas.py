"""The workloads of formulas, of the losses built on them, and of the linear layer."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

import cupy_losses as cl

from . import twins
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
class Learnt(Formula):
    """With two 0-d params after the inputs. All four get a gradient."""

    def inputs(self) -> tuple[Tensor, ...]:
        return *super().inputs(), *(torch.tensor(each, device="cuda") for each in (1.5, 0.25))

    def floor_bytes(self, *inputs: Tensor) -> float:
        return 4 * inputs[0].nbytes


@dataclass
class OnSoftmax(Formula):
    """Logits with the classes last, labels, and so many `extra` arrays shaped like those."""

    extra: int = 0

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        *positions, classes = self.shape
        logits = torch.randn(self.shape, dtype=self.dtype, device="cuda")
        extra = torch.randn(self.extra, *positions, device="cuda")
        return logits, torch.randint(classes, positions, device="cuda"), *extra

    def floor_bytes(self, *inputs: Tensor) -> float:
        return 2 * inputs[0].nbytes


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
SCALED = (
    "pointwise with learnt params",
    cl.pointwise_loss("square(a * x + b - y)", inputs=("x", "y"), params={"a": 1.0, "b": 0.0}),
    lambda x, y, a, b: (a * x + b - y).square().mean(),
)
SCALED_ROWS = (
    "rowwise with learnt params",
    cl.rowwise_loss(
        sums={"d": "square(a * x - y)"},
        value="sqrt(d) + square(b)",
        inputs=("x", "y"),
        params={"a": 1.0, "b": 0.0},
    ),
    lambda x, y, a, b: ((a * x - y).square().sum(-1).sqrt() + b * b).mean(),
)


def _with_bonus_in_torch(logits: Tensor, labels: Tensor) -> Tensor:
    log_prob, entropy = twins.token_stats(logits, labels)
    return (-log_prob - 0.01 * entropy).mean()


def _poly1_in_torch(logits: Tensor, labels: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    return (losses + 1 - (-losses).exp()).mean()


def policy_in_torch(log_prob: Tensor, entropy: Tensor, old: Tensor, advantage: Tensor) -> Tensor:
    ratio = (log_prob - old).exp()
    gain = torch.minimum(advantage * ratio, advantage * ratio.clamp(0.8, 1.2))
    return -gain - 0.01 * entropy


WITH_BONUS = "entropy bonus", cl.softmax_loss("-log_prob - 0.01 * entropy"), _with_bonus_in_torch
POLY1 = "poly-1", cl.softmax_loss("-log_prob + 1 - prob"), _poly1_in_torch
POLICY = (
    "clipped policy objective",
    cl.softmax_loss(
        """real ratio = exp(log_prob - old);
        return -min(advantage * ratio, advantage * clamp(ratio, 0.8, 1.2)) - 0.01 * entropy;""",
        inputs=("old", "advantage"),
    ),
    lambda x, tokens, *rest: policy_in_torch(*twins.token_stats(x, tokens), *rest).mean(),
)
_LARGE, _VOCABULARY = (65536, 4096), (8192, 128256)


def _built_in(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Formula:
    return Formula(name, getattr(cl, name), getattr(F, name), shape, dtype)


WORKLOADS = [
    Formula(*SQUARED, _LARGE, FP32),
    Formula(*SQUARED, (70001, 4099), BF16),
    Formula(*COSINE, (131072, 1024), FP32, 2),
    Formula(*COSINE, (262144, 768), BF16, 2),
    Formula(*COSINE, (1048576, 100), FP32, 2),
    Formula(*COSINE, (4096, 50257), BF16, 2),
    Learnt(*SCALED, _LARGE, FP32, 4),
    Learnt(*SCALED_ROWS, _LARGE, BF16, 4),
    OnSoftmax(*WITH_BONUS, _VOCABULARY, BF16),
    OnSoftmax(*WITH_BONUS, (16384, 50257), BF16),
    OnSoftmax(*POLICY, _VOCABULARY, BF16, extra=2),
    OnSoftmax(*POLY1, (65536, 1000), FP32),
    OnSoftmax(*POLY1, (256, 1000), FP32),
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
