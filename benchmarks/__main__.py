"""Prints a Markdown table: microseconds per forward and backward step, and peak MiB."""

from __future__ import annotations

import argparse
import re
import sys

import torch

from . import (
    contrast,
    cross_entropy,
    formulas,
    language,
    output_layers,
    ranking,
    segmentation,
    timing,
)
from .contenders import CONTENDERS, step_of
from .workload import Workload

WORKLOADS = [*cross_entropy.WORKLOADS, *formulas.WORKLOADS, *contrast.WORKLOADS]
WORKLOADS += [*ranking.WORKLOADS, *segmentation.WORKLOADS, *language.WORKLOADS]
WORKLOADS += output_layers.WORKLOADS


def measure(workload: Workload, names: list[str], rate: float) -> list[str]:
    torch.compiler.reset()
    timing.free_memory()
    inputs = workload.inputs()
    cells, steps = dict.fromkeys(names, ""), {}
    for name in names:
        try:
            if step := step_of(name, workload, inputs):
                step()
                steps[name] = step
        except Exception as error:
            if name.startswith("ours"):
                raise
            print(f"{name} fails on {workload.name}: {error!r:.200}", file=sys.stderr)
            cells[name] = "fails"
    times = timing.microseconds(*steps.values(), least_calls=workload.least_calls)
    for (name, step), time in zip(steps.items(), times, strict=True):
        memory = 0 if name == "ours-cupy" else round(timing.peak_mib(step))
        cells[name] = f"{time:.0f}" + (f" ({memory})" if memory else "")
    floor = workload.floor_bytes(*inputs)
    return [workload.name, "" if floor is None else f"{floor / rate:.0f}", *cells.values()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "pattern",
        nargs="?",
        default="^main",
        help="a regular expression over the lines of --list (default: ^main; . selects all)",
    )
    parser.add_argument("--list", action="store_true", help="list the workloads")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    lines = [f"{workload.group}: {workload.name}" for workload in WORKLOADS]
    if arguments.list:
        print(*lines, sep="\n")
        return
    try:
        pattern = re.compile(arguments.pattern)
    except re.error as error:
        parser.error(f"pattern is not a regular expression: {error}")
    chosen = [w for w, line in zip(WORKLOADS, lines, strict=True) if pattern.search(line)]
    if not chosen:
        parser.error(f"no workload matches {arguments.pattern!r}: see --list")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU and a CUDA build of torch")

    rate = timing.copy_rate()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy {rate / 1e6:.2f} TB/s")
    print("Microseconds per step (peak MiB beyond the inputs).", end=" ")
    print(f"An empty autograd Function takes {timing.empty_step():.0f}.\n")
    print("| workload | floor |", " | ".join(arguments.only), "|")
    print("|---|" + "--:|" * (len(arguments.only) + 1))
    for workload in chosen:
        print("|", " | ".join(measure(workload, arguments.only, rate)), "|", flush=True)


if __name__ == "__main__":
    main()
