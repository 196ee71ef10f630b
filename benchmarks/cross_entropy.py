"""The workloads of cross-entropy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import cupy_losses as cl

from . import twins
from .workload import BF16, FP16, FP32, FP64, Function, Workload, label


def _liger(*tensors: Tensor, z_loss: float = 0.0, **options: Any) -> Tensor:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(*tensors, lse_square_scale=z_loss, **options)


def _quack(*tensors: Tensor, **options: Any) -> Tensor:
    from quack import cross_entropy

    return cross_entropy(*tensors, **options)


@dataclass
class CrossEntropy(Workload):
    group: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str = ""  # "channels-last", "transposed", or "sliced" from rows one element longer
    upstream: str = ""  # a "steady" 1/8, "changing" at every step, or an array for "none"
    target: str = ""  # "probabilities", or "half-ignored" labels
    options: dict[str, Any] = field(default_factory=dict)

    ours = staticmethod(cl.cross_entropy)
    in_torch = staticmethod(twins.cross_entropy)

    @property
    def name(self) -> str:
        upstream = self.upstream and f"upstream-{self.upstream}"
        parts = (label(self.shape, self.dtype), self.layout, self.target)
        return " ".join(filter(None, (*parts, upstream, *self.options)))

    def inputs(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        rows, classes, *rest = self.shape
        logits = torch.randn(
            rows, classes + (self.layout == "sliced"), *rest, dtype=self.dtype, device="cuda"
        )[:, :classes]
        if self.layout == "channels-last":
            logits = logits.movedim(1, -1).contiguous().movedim(-1, 1)
        if self.layout == "transposed":
            logits = logits.T.contiguous().T
        if self.target == "probabilities":
            return logits, torch.randn_like(logits).softmax(1)
        labels = torch.randint(classes, (rows, *rest), device="cuda")
        if self.target == "half-ignored":
            labels[torch.rand(labels.shape, device="cuda") < 0.5] = -100
        return logits, labels

    def floor_bytes(self, logits: Tensor, target: Tensor) -> float:
        """One read and one write, or two reads where the upstream gradient cannot be known."""
        read = logits.nbytes * (0.5 if self.target == "half-ignored" else 1) + target.nbytes
        losses = 2 * 4 * target.numel() if self.upstream == "none" else 0  # and their upstream
        return read * (2 if self.upstream in ("changing", "none") else 1) + logits.nbytes + losses

    def keywords(self) -> dict[str, Any]:
        return {**self.options, "reduction": "none" if self.upstream == "none" else "mean"}

    def upstreams(self, logits: Tensor, target: Tensor) -> list[Tensor]:
        if self.upstream == "none":
            return [torch.rand(target.shape, device="cuda")]
        values = {"": [], "steady": [1 / 8], "changing": [1 / n for n in range(2, 9)]}
        return [torch.tensor(value, device="cuda") for value in values[self.upstream]]

    def peers(self) -> dict[str, Function]:
        if len(self.shape) > 2 or self.layout or self.target == "probabilities":
            return {}
        return {"liger": _liger} if self.options else {"liger": _liger, "quack": _quack}


_VOCABULARY = (8192, 128256)
_STREET = (16, 19, 512, 1024)

WORKLOADS = [
    CrossEntropy("main", _VOCABULARY, BF16),
    CrossEntropy("main", (16384, 32000), BF16),
    CrossEntropy("main", (8192, 50257), BF16),
    CrossEntropy("main", (4096, 262144), BF16),
    CrossEntropy("main", (65536, 1000), FP32),
    CrossEntropy("main", (256, 1000), FP32),
    CrossEntropy("main", _STREET, FP32),
    CrossEntropy("main", _STREET, BF16, "channels-last"),
    CrossEntropy("main", (16, 150, 512, 512), BF16),
    CrossEntropy("main", (2, 14, 128, 128, 128), FP32),
    CrossEntropy("main", (32, 3, 16, 16), FP32),
    *(
        CrossEntropy("upstream", shape, dtype, upstream=upstream)
        for shape, dtype in ((_VOCABULARY, BF16), ((8192, 50257), BF16), (_STREET, FP32))
        for upstream in ("steady", "changing", "none")
    ),
    CrossEntropy("options", _VOCABULARY, BF16, options={"label_smoothing": 0.1}),
    CrossEntropy("options", _VOCABULARY, BF16, options={"z_loss": 1e-4}),
    CrossEntropy("options", _VOCABULARY, BF16, options={"softcap": 30.0}),
    CrossEntropy("options", _VOCABULARY, BF16, target="half-ignored"),
    CrossEntropy("options", (8192, 32000), BF16, target="probabilities"),
    CrossEntropy("options", _STREET, FP32, target="probabilities"),
    CrossEntropy("other", (4096, 151936), FP16),
    CrossEntropy("other", (2048, 128256), FP32),
    CrossEntropy("other", (8192, 50257), BF16, "sliced"),
    CrossEntropy("other", (65536, 5003), BF16),
    CrossEntropy("other", (1048576, 365), BF16),
    CrossEntropy("other", (4194304, 64), FP32),
    CrossEntropy("other", (16777216, 10), FP32),
    CrossEntropy("other", (32768, 4096), FP64),
    CrossEntropy("other", (65536, 4096), FP32, "transposed"),
    CrossEntropy("other", (32, 21, 513, 513), BF16),
    CrossEntropy("other", (16, 19, 512, 1024), BF16),
    CrossEntropy("other", (16, 171, 384, 384), FP32),
    CrossEntropy("other", (64, 2, 1024, 1024), FP32),
    CrossEntropy("other", (16, 150, 512, 512), BF16, "channels-last"),
]
