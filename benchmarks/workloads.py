"""The inputs that are timed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
_SHORT = {BF16: "bf16", FP16: "fp16", FP32: "fp32", FP64: "fp64"}


@dataclass
class Workload:
    group: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str = ""  # "channels-last", "transposed", or "sliced" from rows one element longer
    upstream: str = ""  # a "steady" 1/8, "changing" at every step, or an array for "none"
    target: str = ""  # "probabilities", or "half-ignored" labels
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        upstream = self.upstream and f"upstream-{self.upstream}"
        parts = ("x".join(map(str, self.shape)), _SHORT[self.dtype], self.layout, self.target)
        return " ".join(filter(None, (*parts, upstream, *self.options)))

    def inputs(self) -> tuple[torch.Tensor, torch.Tensor]:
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

    def floor_bytes(self, logits: torch.Tensor, target: torch.Tensor) -> float:
        """One read and one write, or two reads where the upstream gradient cannot be known."""
        read = logits.nbytes * (0.5 if self.target == "half-ignored" else 1) + target.nbytes
        losses = 2 * 4 * target.numel() if self.upstream == "none" else 0  # and their upstream
        return read * (2 if self.upstream in ("changing", "none") else 1) + logits.nbytes + losses


_VOCABULARY = (8192, 128256)
_STREET = (16, 19, 512, 1024)

WORKLOADS = [
    Workload("main", _VOCABULARY, BF16),
    Workload("main", (16384, 32000), BF16),
    Workload("main", (8192, 50257), BF16),
    Workload("main", (4096, 262144), BF16),
    Workload("main", (65536, 1000), FP32),
    Workload("main", (256, 1000), FP32),
    Workload("main", _STREET, FP32),
    Workload("main", _STREET, BF16, "channels-last"),
    Workload("main", (16, 150, 512, 512), BF16),
    Workload("main", (2, 14, 128, 128, 128), FP32),
    Workload("main", (32, 3, 16, 16), FP32),
    *(
        Workload("upstream", shape, dtype, upstream=upstream)
        for shape, dtype in ((_VOCABULARY, BF16), ((8192, 50257), BF16), (_STREET, FP32))
        for upstream in ("steady", "changing", "none")
    ),
    Workload("options", _VOCABULARY, BF16, options={"label_smoothing": 0.1}),
    Workload("options", _VOCABULARY, BF16, options={"z_loss": 1e-4}),
    Workload("options", _VOCABULARY, BF16, options={"softcap": 30.0}),
    Workload("options", _VOCABULARY, BF16, target="half-ignored"),
    Workload("options", (8192, 32000), BF16, target="probabilities"),
    Workload("options", _STREET, FP32, target="probabilities"),
    Workload("other", (4096, 151936), FP16),
    Workload("other", (2048, 128256), FP32),
    Workload("other", (8192, 50257), BF16, "sliced"),
    Workload("other", (65536, 5003), BF16),
    Workload("other", (1048576, 365), BF16),
    Workload("other", (4194304, 64), FP32),
    Workload("other", (16777216, 10), FP32),
    Workload("other", (32768, 4096), FP64),
    Workload("other", (65536, 4096), FP32, "transposed"),
    Workload("other", (32, 21, 513, 513), BF16),
    Workload("other", (16, 19, 512, 1024), BF16),
    Workload("other", (16, 171, 384, 384), FP32),
    Workload("other", (64, 2, 1024, 1024), FP32),
    Workload("other", (16, 150, 512, 512), BF16, "channels-last"),
]
