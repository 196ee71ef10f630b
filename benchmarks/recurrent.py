"""Prints a Markdown table of bidirectional recurrent layers beside cuDNN's, in microseconds."""

from __future__ import annotations

import argparse
import os
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import cupy_losses as cl
from cupy_losses import nn

from . import timing
from .timing import Step
from .workload import BF16, FP32, label

CONTENDERS = ["ours", "cudnn", "ours-graph", "cudnn-graph", "ours-compiled", "ours-cupy"]


@dataclass
class Recurrent:
    cell: str
    sizes: tuple[int, int, int, int]  # steps, batch, input features, hidden units
    dtype: torch.dtype = FP32
    trains: bool = True
    tf32: bool = True  # torch's default for cuDNN, which both sides follow

    @property
    def name(self) -> str:
        words = " inference" * (not self.trains) + " no-tf32" * (not self.tf32)
        return f"{self.cell} {label(self.sizes, self.dtype)}{words}"

    def step(self, contender: str) -> Step:
        """With the gradients of the input and of every parameter, for one of the output."""
        torch.manual_seed(0)
        steps, batch, features, hidden = self.sizes
        like: dict[str, Any] = {"dtype": self.dtype, "device": "cuda"}
        library = nn if contender.startswith("ours") else torch.nn
        module = getattr(library, self.cell)(features, hidden, bidirectional=True, **like)
        x, upstream = (torch.randn(steps, batch, size, **like) for size in (features, 2 * hidden))
        if contender == "ours-cupy":
            return self._on_cupy(x, module.state_dict(), upstream)
        leaves = [x.requires_grad_(), *module.train(self.trains).parameters()]
        if contender == "ours-compiled":
            module = torch.compile(module, fullgraph=True, dynamic=False)

        def step() -> object:
            if self.trains:
                return torch.autograd.grad(module(x)[0], leaves, upstream)
            with torch.no_grad():
                return module(x)

        return timing.graphed(step) if contender.endswith("graph") else step

    def _on_cupy(self, x: Tensor, weights: dict[str, Tensor], upstream: Tensor) -> Step:
        import cupy

        function = getattr(cl, self.cell.lower())
        params = {name: cupy.from_dlpack(weight) for name, weight in weights.items()}
        array, given = cupy.from_dlpack(x), (cupy.from_dlpack(upstream), None)
        if self.trains:
            return lambda: cl.vjp(function, array, params)[1](given)
        return lambda: function(array, params)


WORKLOADS = [
    Recurrent("LSTM", (100, 2, 300, 100)),
    Recurrent("LSTM", (100, 256, 300, 100)),
    Recurrent("GRU", (100, 256, 300, 100)),
    Recurrent("LSTM", (200, 64, 256, 256)),
    Recurrent("LSTM", (100, 64, 1024, 1024)),
    *(Recurrent("LSTM", (100, 64, 300, hidden)) for hidden in (64, 128, 141, 512)),
    Recurrent("RNN", (100, 64, 300, 256)),
    Recurrent("LSTM", (50, 1024, 256, 256)),
    Recurrent("LSTM", (100, 256, 300, 100), tf32=False),
    Recurrent("LSTM", (100, 256, 300, 100), BF16),
    Recurrent("LSTM", (200, 64, 256, 256), BF16),
    Recurrent("LSTM", (100, 64, 512, 512), BF16),
    Recurrent("LSTM", (100, 2, 300, 100), trains=False),
    Recurrent("LSTM", (100, 256, 300, 100), trains=False),
    Recurrent("LSTM", (200, 64, 256, 256), trains=False),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recurrent", description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".", type=re.compile, help="of the names")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU and a CUDA build of torch")

    version = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {version}")
    print(f"An empty autograd Function takes {timing.empty_step():.0f}.\n")
    print("| workload |", " | ".join(arguments.only), "|")
    print("|---|" + "--:|" * len(arguments.only))
    for workload in WORKLOADS:
        if arguments.pattern.search(workload.name):
            torch.compiler.reset()
            torch.backends.cudnn.allow_tf32 = workload.tf32
            os.environ["CUPY_TF32"] = str(int(workload.tf32))
            times = timing.microseconds(*map(workload.step, arguments.only), least_calls=10)
            print("|", " | ".join([workload.name, *(f"{t:.0f}" for t in times)]), "|", flush=True)


if __name__ == "__main__":
    main()
