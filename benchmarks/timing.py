"""Wall-clock time and peak memory of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from cupy_losses.custom.diagnostics import compare

Step = Callable[[], object]
Result = TypeVar("Result")


def microseconds(*steps: Step, least_calls: int = 40, seconds: float = 0.15) -> list[float]:
    """For each step, the median of 5 batches of queued calls, so that host cost counts."""
    return [1e6 * timing.median for timing in compare(steps, seconds, least_calls)]


def prepare_together(
    tasks: Sequence[Callable[[], Callable[[], Result]]], jobs: int
) -> list[Result]:
    """Each task compiles, and returns the function that measures. So many processes compile at
    once, and then take turns to measure. Results are printed as they come."""
    jobs = min(jobs, len(tasks))
    with torch.multiprocessing.get_context("spawn").Manager() as manager:
        shared = manager.Barrier(jobs), manager.Lock(), manager.list()
        torch.multiprocessing.spawn(_work, (tasks, jobs, *shared), jobs)
        return list(shared[2])


def _work(job: int, tasks: Any, jobs: int, barrier: Any, lock: Any, results: Any) -> None:
    torch._dynamo.config.recompile_limit = 2 * len(tasks)
    torch._dynamo.config.accumulated_recompile_limit = 10 * len(tasks)
    measures = [task() for task in tasks[job::jobs]]
    barrier.wait()
    with lock:
        for measure in measures:
            results.append(result := measure())
            print(result, flush=True)
    barrier.wait()  # a process that ends disturbs the one that is measuring


def graphed(step: Step) -> Step:
    """The step as the replay of a CUDA graph."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        step()
    return lambda: (graph.replay(), step)  # the step owns the tensors that the graph reads


def free_memory() -> None:
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def peak_mib(step: Step) -> float:
    """The most memory that a step takes from torch, beyond what was held before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: object, upstream: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(upstream)


def empty_step() -> float:
    """Microseconds for an autograd Function that only allocates, which show the host's speed."""
    x = torch.zeros((), device="cuda", requires_grad=True)
    return microseconds(lambda: torch.autograd.grad(_Nothing.apply(x), x))[0]


def copy_rate() -> float:
    """Bytes read plus bytes written per microsecond, in a 2 GiB copy on the device."""
    source = torch.randn(2**29, device="cuda")
    copy = torch.empty_like(source)
    return 2 * source.nbytes / microseconds(lambda: copy.copy_(source))[0]
