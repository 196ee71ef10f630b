"""The workloads of the language-model losses on logits."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import cupy_losses as cl

from . import twins
from .workload import BF16, FP32, Workload, label, option_words


@dataclass
class OnLogits(Workload):
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype = BF16
    options: dict[str, Any] = field(default_factory=dict)
    group, least_calls = "language", 10

    def __post_init__(self) -> None:
        self.ours, self.in_torch = getattr(cl, self.op), twins.of(self.op)

    @property
    def name(self) -> str:
        return " ".join([self.op, label(self.shape, self.dtype), *option_words(self.options)])

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        logits = torch.randn(self.shape, dtype=self.dtype, device="cuda")
        if self.op.endswith("with_logits"):
            return logits, logits + torch.randn_like(logits)
        return logits, torch.randint(self.shape[-1], self.shape[:-1], device="cuda")

    def keywords(self) -> dict[str, Any]:
        return self.options

    def upstreams(self, logits: Tensor, other: Tensor) -> list[Tensor]:
        return [torch.rand(other.shape, device="cuda")] if self.op == "token_log_probs" else []

    def floor_bytes(self, logits: Tensor, other: Tensor) -> float:
        return (3 if self.op == "token_log_probs" else 2) * logits.nbytes + other.nbytes


@dataclass
class TokenStats(OnLogits):
    """Backward takes an upstream gradient for the log-probabilities and for the entropy."""

    tokens: int = 0  # for each position; 0 is one, without an axis of its own

    def __post_init__(self) -> None:
        self.ours, self.in_torch = cl.token_stats, twins.token_stats

    @property
    def name(self) -> str:
        return super().name + f", {self.tokens} tokens" * bool(self.tokens)

    def inputs(self) -> tuple[Tensor, ...]:
        logits, tokens = super().inputs()
        several = torch.randint(self.shape[-1], (*tokens.shape, self.tokens), device="cuda")
        return logits, several if self.tokens else tokens

    def upstreams(self, logits: Tensor, other: Tensor) -> list[Any]:
        return [[torch.rand(shape, device="cuda") for shape in (other.shape, self.shape[:-1])]]

    def floor_bytes(self, logits: Tensor, other: Tensor) -> float:
        return 3 * logits.nbytes


WORKLOADS = [
    OnLogits("kl_div_with_logits", (4096, 128256)),
    OnLogits("jsd_with_logits", (4096, 128256)),
    OnLogits("kl_div_with_logits", (8192, 50257), FP32),
    OnLogits("jsd_with_logits", (16384, 32000)),
    OnLogits("kl_div_with_logits", (256, 1000), FP32),
    OnLogits("token_log_probs", (4, 2048, 151936), options={"temperature": 0.7}),
    TokenStats("token_stats", (4, 2048, 151936), options={"temperature": 0.7}),
    TokenStats("token_stats", (8192, 128256), tokens=64),
    OnLogits("causal_lm_loss", (4, 2048, 128256)),
]
