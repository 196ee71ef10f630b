"""The workloads of the ranking losses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import cupy_losses as cl

from . import twins
from .workload import BF16, FP32, Workload, label, option_words

_WITH_TARGET = ("margin_ranking_loss", "cosine_embedding_loss")


@dataclass
class Ranking(Workload):
    """Every float input gets a gradient. The last shape names the workload."""

    op: str
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    options: dict[str, Any] = field(default_factory=dict)
    group = "ranking"

    def __post_init__(self) -> None:
        self.ours, self.in_torch = getattr(cl, self.op), twins.of(self.op)
        self.differentiated = len(self.shapes)

    @property
    def name(self) -> str:
        words = [self.op, label(self.shapes[-1], self.dtype)]
        if self.op == "info_nce_loss" and self.shapes[0] != self.shapes[1]:
            words.append(f"{self.shapes[0][0]} queries")
        return " ".join([*words, *option_words(self.options)])

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        inputs = [torch.randn(shape, dtype=self.dtype, device="cuda") for shape in self.shapes]
        if self.op in _WITH_TARGET:
            inputs.append(torch.randn(len(inputs[0]), dtype=self.dtype, device="cuda").sign())
        return tuple(inputs)

    def keywords(self) -> dict[str, Any]:
        return self.options

    def floor_bytes(self, *inputs: Tensor) -> float | None:
        """A similarity is no scalar, so its backward reads the inputs again."""
        if self.op == "info_nce_loss":
            return None
        read, written = (sum(t.nbytes for t in inputs[:n]) for n in (None, self.differentiated))
        return read * (2 if self.op == "cosine_similarity" else 1) + written

    def upstreams(self, *inputs: Tensor) -> list[Tensor]:
        is_similarity = self.op == "cosine_similarity"
        return [torch.randn_like(self.in_torch(*inputs))] if is_similarity else []


WORKLOADS = [
    Ranking("cosine_hinge_loss", [(65536, 1024)] * 3, FP32),
    Ranking("cosine_hinge_loss", [(128, 200)] * 3, FP32),
    Ranking("cosine_hinge_loss", [(131072, 768)] * 3, BF16),
    Ranking("cosine_hinge_loss", [(16384, 768), (16384, 768), (16384, 16, 768)], FP32),
    Ranking("cosine_hinge_loss", [(256, 282), (256, 282), (256, 50, 282)], FP32),
    Ranking("cosine_similarity", [(131072, 768)] * 2, FP32),
    Ranking("cosine_similarity", [(32, 256, 112, 112)] * 2, FP32),
    Ranking("margin_ranking_loss", [(2**26,)] * 2, FP32),
    Ranking("triplet_margin_loss", [(131072, 512)] * 3, FP32),
    Ranking("triplet_margin_loss", [(131072, 512)] * 3, FP32, {"p": 3.0}),
    Ranking("cosine_embedding_loss", [(262144, 768)] * 2, BF16),
    Ranking("info_nce_loss", [(256, 768)] * 2, FP32),
    Ranking("info_nce_loss", [(4096, 768)] * 2, FP32),
    Ranking("info_nce_loss", [(8192, 768)] * 2, BF16),
    Ranking("info_nce_loss", [(8192, 768)] * 2, BF16, {"symmetric": True}),
    Ranking("info_nce_loss", [(1024, 128), (65536, 128)], BF16),
]
