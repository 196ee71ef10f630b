"""The workloads of the language-model losses."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cupy_losses as cl

from . import twins
from .workload import BF16, FP16, FP32, Function, Workload, label, option_words


def _liger_output_layer(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, input, target)


@dataclass
class OutputLayer(Workload):
    shape: tuple[int, int, int]  # tokens, features, classes
    dtype: torch.dtype = BF16
    ignored: float = 0.0
    differentiated: int = 2
    upstream: float | None = None
    options: dict[str, Any] = field(default_factory=dict)
    group, least_calls = "output layer", 3
    ours, in_torch = staticmethod(cl.linear_cross_entropy), staticmethod(twins.linear_cross_entropy)

    @property
    def name(self) -> str:
        words = ["linear_cross_entropy", label(self.shape, self.dtype), *option_words(self.options)]
        words += [f"{self.ignored:.0%} ignored"] * (self.ignored > 0)
        words += ["frozen"] * (self.differentiated == 1)
        return " ".join(words + [f"times {self.upstream}"] * bool(self.upstream))

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        tokens, features, classes = self.shape
        randn = partial(torch.randn, dtype=self.dtype, device="cuda")
        labels = torch.randint(classes, (tokens,), device="cuda")
        labels[torch.randperm(tokens)[: round(tokens * self.ignored)]] = -100
        return randn(tokens, features), randn(classes, features) / features**0.5, labels

    def keywords(self) -> dict[str, Any]:
        return self.options

    def upstreams(self, *inputs: Tensor) -> list[Tensor]:
        if self.options.get("reduction") == "none":
            return [torch.rand(self.shape[0], device="cuda") / self.shape[0]]
        return [torch.tensor(self.upstream, device="cuda")] if self.upstream else []

    def floor_bytes(self, *inputs: Tensor) -> None:
        return None

    def peers(self) -> dict[str, Function]:
        return {} if self.options else {"liger": _liger_output_layer}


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


_LLAMA = (8192, 4096, 128256)

WORKLOADS = [
    OutputLayer(_LLAMA),
    OutputLayer(_LLAMA, ignored=0.5),
    OutputLayer(_LLAMA, differentiated=1),
    OutputLayer(_LLAMA, FP16, upstream=65536.0),
    OutputLayer(_LLAMA, options={"reduction": "none"}),
    OutputLayer((16384, 768, 50257)),
    OutputLayer((11000, 2304, 256000), ignored=0.37, upstream=0.125),
    OutputLayer((256, 256, 1000), FP32),
    OutputLayer((65536, 4096, 128256)),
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
