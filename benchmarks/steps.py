"""Times whole training steps with torch's loss and with ours, at default options, eager and
compiled. The image classifiers need torchvision, and the language model transformers."""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import cupy_losses as cl
from cupy_losses.custom.diagnostics import rounds_of

from . import timing

Loss = Callable[[], Tensor]


class Problem(NamedTuple):
    model: nn.Module
    in_torch: Loss
    ours: Loss
    autocasts: bool = True  # to bfloat16


def classifier(model: nn.Module, inputs: Tensor, labels: Tensor, autocasts: bool = True) -> Problem:
    def in_torch() -> Tensor:
        return nn.functional.cross_entropy(model(inputs), labels)

    def ours() -> Tensor:
        return cl.cross_entropy(model(inputs), labels)

    return Problem(model, in_torch, ours, autocasts)


def image_classifier(name: str, batch: int) -> Problem:
    from torchvision.models import get_model

    model = get_model(name).to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)
    return classifier(model, images, torch.randint(1000, (batch,)))


def two_layers() -> Problem:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    return classifier(model, torch.randn(128, 784), torch.randint(10, (128,)), autocasts=False)


def u_net() -> Problem:
    from examples.segmentation import UNet

    model = UNet(classes=19, width=32).to(memory_format=torch.channels_last)
    return classifier(model, 255 * torch.rand(16, 256, 256), torch.randint(19, (16, 256, 256)))


def llama() -> Problem:
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.loss.loss_utils import ForCausalLMLoss

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=32000, num_hidden_layers=4, use_cache=False, **sizes)
    model, tokens = LlamaForCausalLM(config), torch.randint(config.vocab_size, (32, 1024))

    def in_torch() -> Tensor:
        return ForCausalLMLoss(model(tokens).logits, tokens, config.vocab_size)

    def ours() -> Tensor:
        return cl.causal_lm_loss(model(tokens).logits, tokens, config.vocab_size)

    return Problem(model, in_torch, ours)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "ResNet-18, 256x3x224x224": partial(image_classifier, "resnet18", 256),
    "ResNet-50, 128x3x224x224": partial(image_classifier, "resnet50", 128),
    "ViT-B/16, 64x3x224x224": partial(image_classifier, "vit_b_16", 64),
    "U-Net, 16x256x256, 19 classes": u_net,
    "Llama, 4 layers of 512, 32x1024 tokens, 32000 classes": llama,
    "two layers, 128x784, float32": two_layers,
}


def training_step(problem: Problem, loss_of: Loss, optimizer: torch.optim.Optimizer) -> timing.Step:
    if problem.autocasts:
        loss_of = torch.autocast("cuda", torch.bfloat16)(loss_of)

    def step() -> None:
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return step


def prepare(name: str, mode: str, seconds: float, rounds: int) -> Callable[[], str]:
    """Compiles, and returns the function that measures."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        problem = PROBLEMS[name]()
    optimizer = torch.optim.SGD(problem.model.parameters(), lr=1e-4, momentum=0.9)
    losses = [problem.in_torch, problem.ours]
    if mode != "eager":
        losses = [torch.compile(loss, mode=mode) for loss in losses]
    steps = [training_step(problem, loss, optimizer) for loss in losses]
    for step in steps:
        step()
    timing.free_memory()

    def measure() -> str:
        theirs, ours = rounds_of(steps, seconds, least_calls=10, rounds=rounds)[1]
        ratios = sorted(mine / its for mine, its in zip(ours, theirs, strict=True))
        times = (f"{1e6 * statistics.median(each):.0f}" for each in (theirs, ours))
        spread = f"{ratios[len(ratios) // 4]:.3f} to {ratios[-1 - len(ratios) // 4]:.3f}"
        timing.free_memory()
        shown = "compiled" if mode == "default" else mode
        return " | ".join(
            ["", name, shown, *times, f"{statistics.median(ratios):.3f}", spread, ""]
        ).strip()

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    option = parser.add_argument
    option("pattern", nargs="?", type=re.compile, default="", help="selects models by name")
    modes = ["eager", "default", "reduce-overhead"]
    option("--modes", nargs="+", choices=modes, default=modes[:2], help="eager, or torch.compile's")
    option("--seconds", type=float, default=1.5, help="for each loss")
    option("--rounds", type=int, default=11, help="in which the losses take turns")
    option("--jobs", type=int, default=2, help="that compile at once, each with up to 16 GB")
    options = parser.parse_args()
    names = [name for name in PROBLEMS if options.pattern.search(name)]
    if not names or min(options.jobs, options.rounds) < 1:
        parser.error(f"jobs and rounds must be positive, and pattern match one of {list(PROBLEMS)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU and a CUDA build of torch")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: microseconds per step.")
    print(f"An empty autograd Function takes {timing.empty_step():.0f}.\n")
    print("| model | mode | torch's loss | ours | ratio | its middle half |")
    print("|---|---|--:|--:|--:|--:|", flush=True)
    tasks = [
        partial(prepare, n, mode, options.seconds, options.rounds)
        for n in names
        for mode in options.modes
    ]
    timing.prepare_together(tasks, options.jobs)


if __name__ == "__main__":
    main()
