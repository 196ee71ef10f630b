"""Does our loss drift from torch's? Trains twins of one network, one on each, and compares them.

    python -m examples.twin_training

With the weights made equal before each step, the losses and their gradients must agree. Left to
run free, with a hook that multiplies an inner gradient by 1000, any twins drift apart, since the
network amplifies rounding. The control shows that: torch against its own loss in float64.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import cupy_losses as cl

Loss = Callable[[Tensor, Tensor], Tensor]
Batch = tuple[Tensor, Tensor]

CLASSES = 3
IGNORED = -100
TOLERANCE = 1e-6


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _convolution(outputs, outputs, 3, 1),
        )
        self.skip = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def network() -> nn.Sequential:
    """ResNet-18 without its max-pool, and a head that classifies each 16x16 patch."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Residual, widths[:-1], widths[1:])
    return nn.Sequential(_convolution(3, 64, 7, 2), nn.ReLU(), *blocks, nn.Conv2d(512, CLASSES, 1))


def batches(count: int, batch: int, size: int, ignored: float, device: str) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        images = torch.randn(batch, 3, size, size, generator=generator)
        labels = torch.randint(CLASSES, (batch, size // 16, size // 16), generator=generator)
        labels[torch.rand(labels.shape, generator=generator) < ignored] = IGNORED
        yield images.to(device), labels.to(device)


class Twin:
    def __init__(self, model: nn.Sequential, loss: Loss, amplify: float = 1.0) -> None:
        self.model, self.loss, self.amplify = copy.deepcopy(model), loss, amplify
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Trains on one batch, and returns the loss and the gradient of the logits."""
        features = self.model[:-1](images)
        if self.amplify != 1:
            features.register_hook(lambda gradient: gradient * self.amplify)
        logits = self.model[-1](features)
        logits.retain_grad()
        loss = self.loss(logits, labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach(), logits.grad


def difference(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def in_float64(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.double(), labels)


def in_lockstep(model: nn.Sequential, data: Iterator[Batch]) -> float:
    """Returns the largest difference."""
    ours, theirs = Twin(model, cl.cross_entropy), Twin(model, nn.functional.cross_entropy)
    print("step      loss   loss difference   gradient difference")
    worst = 0.0
    for step, batch in enumerate(data, 1):
        ours.model.load_state_dict(theirs.model.state_dict())
        results = ours.step(*batch)
        loss, gradient = map(difference, results, theirs.step(*batch))
        print(f"{step:4}  {float(results[0]):8.5f}  {loss:16.1e}  {gradient:20.1e}")
        worst = float(torch.tensor([worst, loss, gradient]).max())  # keeps a NaN
    return worst


def running_free(model: nn.Sequential, data: Iterator[Batch]) -> None:
    losses = (nn.functional.cross_entropy, cl.cross_entropy, in_float64)
    twins = [Twin(model, loss, amplify=1000) for loss in losses]
    print("        ours against torch     control: float64 against torch")
    print("step      loss    gradient           loss    gradient")
    for step, batch in enumerate(data, 1):
        theirs, *others = (twin.step(*batch) for twin in twins)
        a, b, c, d = (value for other in others for value in map(difference, other, theirs))
        print(f"{step:4}  {a:8.1e}  {b:10.1e}  {c:13.1e}  {d:10.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=256, help="of the images, a multiple of 16")
    options = parser.parse_args()
    if options.steps < 1 or options.batch < 1 or options.size < 32 or options.size % 16:
        parser.error("--steps and --batch must be positive, and --size a multiple of 16 from 32 on")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("On", torch.cuda.get_device_name() if device == "cuda" else "the CPU, in the simulator")
    torch.backends.cudnn.deterministic = True  # so that the loss is the only difference
    torch.manual_seed(0)
    model = network().to(device)

    def data(ignored: float) -> Iterator[Batch]:
        return batches(options.steps, options.batch, options.size, ignored, device)

    agree = True
    for ignored in (0.0, 0.3):
        print(f"\nEqual weights before each step, {ignored:.0%} of the pixels ignored")
        agree &= in_lockstep(model, data(ignored)) <= TOLERANCE
    print("\nRunning free, with an inner gradient multiplied by 1000: relative differences")
    running_free(model, data(0.0))
    if not agree:
        sys.exit(f"\nWith equal weights, the twins differ by more than {TOLERANCE:g}.")
    print(f"\nWith equal weights, the twins agree to {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
