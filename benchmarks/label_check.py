"""What the label check's wait costs a training step: `python -m benchmarks.label_check`."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

import cupy_losses as cl
from examples.twin_training import Loss, batches, network

from .timing import Step, microseconds


def training_step(model: nn.Module, loss: Loss, inputs: Tensor, labels: Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        loss(model(inputs), labels).backward()
        optimizer.step()

    return step


def torch_with_a_wait(logits: Tensor, labels: Tensor) -> Tensor:
    """The control: what any wait at this point costs, whoever computes the loss."""
    before = torch.cuda.Event()
    before.record()
    loss = nn.functional.cross_entropy(logits, labels)
    before.synchronize()
    return loss


def main() -> None:
    torch.manual_seed(0)
    small = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    digits = torch.randn(128, 784, device="cuda"), torch.randint(10, (128,), device="cuda")
    jobs = {
        "ResNet-18 trunk, 32x3x256x256": (network(), next(batches(1, 32, 256, 0.0, "cuda"))),
        "two-layer network, 128x784": (small, digits),
    }
    losses = (
        cl.cross_entropy,
        partial(cl.cross_entropy, check="deferred"),
        torch_with_a_wait,
        nn.functional.cross_entropy,
    )
    print(f"{torch.cuda.get_device_name()}: microseconds per training step\n")
    print('| model | check="now" | check="deferred" | cost | torch, waiting | torch | cost |')
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (model, batch) in jobs.items():
        steps = (training_step(model.cuda(), loss, *batch) for loss in losses)
        times = microseconds(*steps)
        cells = [f"{a:.0f} | {b:.0f} | {a / b - 1:.1%}" for a, b in (times[:2], times[2:])]
        print("|", " | ".join([name, *cells]), "|")


if __name__ == "__main__":
    main()
