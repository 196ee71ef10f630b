"""Prints how each op's time and peak memory grow when its batch grows tenfold."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch

from . import timing
from .contenders import step_of
from .drawn import OPS, Drawn, draw
from .recurrent import Recurrent
from .workload import FP64

_LEAST_BYTES = 2**26  # of the first input, so that the GPU and not the host sets the time


def usual(number: int) -> Drawn | Recurrent:
    """The sweep's first workload of an op that is large and has a backward, if the op has one."""
    for seed in itertools.count():
        workload = draw(seed, number)
        if isinstance(workload, Recurrent):
            return replace(workload, sizes=(100, 256, 128, 128), trains=True)
        size = workload.dtype.itemsize * torch.Size(workload.shape).numel()
        has_backward = workload.differentiated or workload.op == "ranking_metrics"
        is_large = size > _LEAST_BYTES / (1 if workload.is_streaming else 32)
        if has_backward and is_large and size < 4 * _LEAST_BYTES and workload.dtype != FP64:
            break
    return workload


def tenfold(workload: Drawn | Recurrent) -> Drawn | Recurrent:
    if isinstance(workload, Recurrent):
        return replace(workload, sizes=(10 * workload.sizes[0], *workload.sizes[1:]))
    return replace(workload, shape=(10 * workload.shape[0], *workload.shape[1:]))


def cost(workload: Drawn | Recurrent) -> tuple[float, float]:
    """Time on CuPy arrays, and memory through torch."""
    if isinstance(workload, Recurrent):
        on_cupy, on_torch = workload.step("ours-cupy"), workload.step("ours")
    else:
        inputs = workload.inputs()
        on_cupy, on_torch = (step_of(name, workload, inputs) for name in ("ours-cupy", "ours"))
    assert on_cupy is not None
    assert on_torch is not None
    on_torch()
    return timing.microseconds(on_cupy, least_calls=1, seconds=0.02)[0], timing.peak_mib(on_torch)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a GPU and a CUDA build of torch")
    print("| workload | microseconds | times | MiB | times |\n|---|--:|--:|--:|--:|")
    for number in {op: number for number, (_, op) in enumerate(OPS)}.values():
        workload = usual(number)
        if workload.name.startswith("info_nce_loss"):  # whose job is quadratic
            continue
        (time, memory), (more_time, more_memory) = cost(workload), cost(tenfold(workload))
        cells = f"{time:.0f} | {more_time / time:.1f} | {memory:.0f} | {more_memory / memory:.1f}"
        print(f"| {workload.name} | {cells} |", flush=True)
        timing.free_memory()


if __name__ == "__main__":
    main()
