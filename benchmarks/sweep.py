"""Times every op on seeded random workloads, and ranks them against torch and the memory floor."""

from __future__ import annotations

import argparse
import os
import re
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from . import timing
from .contenders import step_of
from .drawn import Drawn, draw
from .recurrent import Recurrent

EAGER, COMPILED = ["ours-cupy", "ours", "torch"], ["ours-compiled", "torch-compiled"]
MOST_OVER_TORCH, MOST_OVER_FLOOR = 1.25, 1.3
FORWARD_ALLOWANCE = 50  # microseconds
LARGE = 256e6  # bytes moved


class Result(NamedTuple):
    number: int
    name: str
    allowance: float
    floor: float | None  # of a large workload
    times: dict[str, float]

    def over(self, ours: str, other: str) -> float | None:
        if other == "floor":
            return self.times[ours] / self.floor if self.floor and ours in self.times else None
        if ours not in self.times or other not in self.times:
            return None
        return (self.times[ours] - self.allowance) / self.times[other]

    def __str__(self) -> str:
        values = self.floor, *map(self.times.get, EAGER + COMPILED)
        cells = ["" if value is None else f"{value:.0f}" for value in values]
        return "| " + " | ".join([str(self.number), self.name, *cells]) + " |"


class Case:
    """A workload whose compiled functions outlive its inputs."""

    def __init__(self, number: int, options: argparse.Namespace) -> None:
        self.number, self.workload = number, draw(options.seed, number)
        self.names = EAGER + COMPILED * (number % options.compile_every == 0)

    def steps(self, names: list[str]) -> tuple[dict[str, timing.Step], float | None]:
        workload, steps = self.workload, {}
        inputs = workload.inputs() if isinstance(workload, Drawn) else ()
        for name in names:
            try:
                if isinstance(workload, Recurrent):  # torch.compile leaves these to cuDNN
                    step: Any = workload.step(name if name.startswith("ours") else "cudnn")
                else:
                    step = step_of(name, workload, inputs)
                step()
                steps[name] = step
            except Exception as error:
                print(f"{name} fails on {workload.name}: {error!r:.200}", file=sys.stderr)
                self.names = [other for other in self.names if other != name]
        has_floor = isinstance(workload, Drawn) and "ours" in steps
        return steps, workload.floor_bytes(*inputs) if has_floor else None

    def measure(self, rate: float) -> Result:
        workload, (steps, moved) = self.workload, self.steps(self.names)
        times = timing.microseconds(*steps.values(), least_calls=2, seconds=0.04)
        trains = workload.trains if isinstance(workload, Recurrent) else workload.differentiated
        floor = moved / rate if moved and moved > LARGE else None
        allowance = 0 if trains else FORWARD_ALLOWANCE
        return Result(
            self.number, workload.name, allowance, floor, dict(zip(steps, times, strict=True))
        )


def prepare(number: int, options: argparse.Namespace) -> Callable[[], Result]:
    os.environ["CUPY_TF32"] = "1"  # as torch's recurrent layers have it
    case = Case(number, options)
    case.steps([name for name in case.names if name != "torch"])
    timing.free_memory()
    return partial(case.measure, options.rate)


def rank(results: list[Result], ours: str, other: str, most: float) -> None:
    ratios = [(ratio, each) for each in results if (ratio := each.over(ours, other)) is not None]
    if not ratios:
        return
    misses = sorted((pair for pair in ratios if pair[0] > most), key=lambda pair: -pair[0])
    median = statistics.median(ratio for ratio, _ in ratios)
    print(f"\n{ours} over {other}: median {median:.2f}; {len(misses)} of {len(ratios)} over {most}")
    for ratio, each in misses[:10]:
        print(f"  {ratio:5.2f}  {each.number}: {each.name}")


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    option: Callable[..., object] = parser.add_argument
    option("pattern", nargs="?", default=".", type=re.compile, help="of the lines of --list")
    option("--list", action="store_true", help="list the workloads")
    option("--count", type=positive, default=320)
    option("--seed", type=int, default=0)
    option("--compile-every", type=positive, default=1, metavar="N", help="which saves time")
    option("--jobs", type=positive, default=4, help="that compile at once, each with up to 4 GB")
    options = parser.parse_args()
    lines = {n: f"{n}: {draw(options.seed, n).name}" for n in range(options.count)}
    numbers = [number for number, line in lines.items() if options.pattern.search(line)]
    if options.list:
        print(*map(lines.get, numbers), sep="\n")
        return
    if not numbers:
        parser.error("no workload matches the pattern: see --list")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU and a CUDA build of torch")

    options.rate = timing.copy_rate()
    print(f"{torch.cuda.get_device_name()}, copy {options.rate / 1e6:.2f} TB/s.", end=" ")
    print(f"An empty autograd Function takes {timing.empty_step():.0f}.\n")
    print(
        "| | workload | floor |",
        " | ".join(EAGER + COMPILED),
        "|\n|--:|---|" + "--:|" * 6,
        flush=True,
    )
    timing.free_memory()
    results = timing.prepare_together([partial(prepare, n, options) for n in numbers], options.jobs)
    rank(results, "ours", "torch", MOST_OVER_TORCH)
    rank(results, "ours-compiled", "torch-compiled", MOST_OVER_TORCH)
    rank(results, "ours", "floor", MOST_OVER_FLOOR)
    rank(results, "ours-cupy", "floor", MOST_OVER_FLOOR)


if __name__ == "__main__":
    main()
