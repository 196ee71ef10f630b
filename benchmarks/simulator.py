"""The simulator beside torch on the CPU: `python -m benchmarks.simulator`."""

from __future__ import annotations

from functools import partial

import torch

import cupy_losses as cl
from cupy_losses.custom.diagnostics import compare

from .workload import FP32, Function, label


def step(loss: Function, logits: torch.Tensor, labels: torch.Tensor) -> None:
    torch.autograd.grad(loss(logits, labels), logits)


def main() -> None:
    print("| cross-entropy | simulator, ms | torch, ms | ratio |\n|---|--:|--:|--:|")
    for shape in ((128, 32000), (4096, 1000), (4, 19, 256, 256), (256, 10)):
        inputs = (
            torch.randn(shape, requires_grad=True),
            torch.randint(shape[1], shape[:1] + shape[2:]),
        )
        losses = cl.cross_entropy, torch.nn.functional.cross_entropy
        timings = compare([partial(step, loss, *inputs) for loss in losses], seconds=1)
        ours, theirs = (1e3 * timing.median for timing in timings)
        print(f"| {label(shape, FP32)} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.1f} |")


if __name__ == "__main__":
    main()
