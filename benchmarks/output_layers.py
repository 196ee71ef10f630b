"""The workloads of losses on an output layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cupy_losses as cl

from . import twins
from .formulas import POLICY, policy_in_torch
from .workload import BF16, FP16, FP32, Function, Workload, label, option_words

F = torch.nn.functional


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


def _mean(losses: Tensor, tokens: Tensor) -> Tensor:
    return losses.masked_fill(tokens < 0, 0).sum() / (tokens >= 0).sum()


def _policy_over_stats(input: Tensor, weight: Tensor, tokens: Tensor, *rest: Tensor) -> Tensor:
    return _mean(policy_in_torch(*cl.linear_token_stats(input, weight, tokens)[:2], *rest), tokens)


def _policy_in_torch(input: Tensor, weight: Tensor, tokens: Tensor, *rest: Tensor) -> Tensor:
    stats = twins.token_stats(F.linear(input, weight), tokens.clamp_min(0))
    return _mean(policy_in_torch(*stats, *rest), tokens)


def _trl_policy(input: Tensor, weight: Tensor, tokens: Tensor, *rest: Tensor) -> Tensor:
    """Its trainers also drop the masked rows first."""
    from trl.kernels import ChunkedLogProbFunction

    kept, settings = tokens >= 0, (1.0, 32768, None, 1.0, ("entropy",))
    stats = ChunkedLogProbFunction.apply(input[kept], weight, None, tokens[kept], *settings)
    return policy_in_torch(*stats[:2], *(each[kept] for each in rest)).mean()


def _liger_policy(
    input: Tensor, weight: Tensor, tokens: Tensor, old: Tensor, advantage: Tensor
) -> Tensor:
    """It has no entropy bonus, and one advantage for each sequence."""
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    input, tokens, old = (each.unflatten(0, (8, -1)) for each in (input, tokens, old))
    loss = LigerFusedLinearGRPOLoss(beta=0, use_ref_model=False, loss_type="bnpo")
    rest = tokens.clamp_min(0), tokens >= 0, advantage[:8]
    return loss(input, weight, *rest, old_per_token_logps=old)[0]


@dataclass
class Policy(OutputLayer):
    """A clipped policy objective with an entropy bonus."""

    is_formula: bool = True  # or else torch code over `linear_token_stats`
    group, in_torch = "policy", staticmethod(_policy_in_torch)

    def __post_init__(self) -> None:
        self.ours = POLICY[1].linear if self.is_formula else _policy_over_stats
        self.is_one_op = self.is_formula

    @property
    def name(self) -> str:
        way = "policy as a formula" if self.is_formula else "policy over linear_token_stats"
        return super().name.replace("linear_cross_entropy", way)

    def inputs(self) -> tuple[Tensor, ...]:
        layer, noise = super().inputs(), torch.randn(2, self.shape[0], device="cuda")
        return *layer, cl.linear_token_stats(*layer).log_prob + noise[0] / 8, noise[1]

    def peers(self) -> dict[str, Function]:
        return {"trl": _trl_policy, "liger": _liger_policy}


@dataclass
class Distillation(OutputLayer):
    """With a teacher of the same size."""

    beta: float = 0.0
    group = "distillation"

    def __post_init__(self) -> None:
        self.ours = cl.linear_jsd if self.beta else cl.linear_kl_div

    @property
    def name(self) -> str:
        return super().name.replace("linear_cross_entropy", self.ours.__name__)

    def inputs(self) -> tuple[Tensor, ...]:
        *student, labels = super().inputs()
        self._mask = labels >= 0 if self.ignored else None
        return *student, *(each + torch.randn_like(each) * each.std() / 2 for each in student)

    def keywords(self) -> dict[str, Any]:
        return {"mask": self._mask} | ({"beta": self.beta} if self.beta else {})

    def in_torch(self, *layers: Tensor, mask: Tensor | None, beta: float = 0.0) -> Tensor:
        logits = F.linear(*layers[:2]), F.linear(*layers[2:])
        losses = twins.jsd_with_logits(*logits, beta, reduction="none")
        return losses.mean() if mask is None else (losses * mask).sum() / mask.sum()

    def peers(self) -> dict[str, Function]:
        def trl(*layers: Tensor, mask: Tensor | None, beta: float = 0.0) -> Tensor:
            from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

            x, teacher_x = layers[::2] if mask is None else (each[mask] for each in layers[::2])
            arguments = x, layers[1], None, teacher_x, layers[3], None, beta
            return ChunkedDivergenceFunction.apply(*arguments)[0].mean()

        def liger(*layers: Tensor, mask: Tensor | None, beta: float = 0.0) -> Tensor:
            from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

            labels = layers[0].new_zeros(len(layers[0]), dtype=torch.long)
            labels = labels if mask is None else labels.masked_fill(~mask, -100)
            return LigerFusedLinearJSDLoss(0.0, 1.0, beta)(*layers, labels)

        return {"trl": trl, "liger": liger}


@dataclass
class Product(OutputLayer):
    """The logits alone, as the unit of the others."""

    differentiated: int = 0
    group, name, is_one_op = "policy", "one product", False
    ours = in_torch = staticmethod(lambda input, weight, _: F.linear(input, weight))

    def peers(self) -> dict[str, Function]:
        return {}


_LLAMA, _QWEN = (8192, 4096, 128256), (8192, 2048, 151936)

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
    OutputLayer((32, 1024, 32000), FP32),
    OutputLayer((2048, 4096, 128256), ignored=0.3),
    Product(_QWEN),
    *(
        workload
        for ignored in (0, 0.5)
        for workload in (
            Policy(_QWEN, ignored=ignored),
            Policy(_QWEN, ignored=ignored, differentiated=1),
            Policy(_QWEN, ignored=ignored, is_formula=False),
            Distillation(_QWEN, ignored=ignored),
            Distillation(_QWEN, ignored=ignored, beta=0.5),
        )
    ),
    Policy((256, 256, 1000), FP32),
    Policy((16384, 768, 50257), is_formula=False),
    Distillation((256, 256, 1000), FP32),
    Distillation((16384, 768, 50257), beta=0.5),
]
