"""The launches of a kernel that serves as both forward and backward, and of the sum after it."""

from __future__ import annotations

from ..kernels_cu.runtime.arguments import Packer
from ..kernels_cu.runtime.device import Device, Kernel, Launch
from ..kernels_cu.runtime.sources import Program
from .schedules import Schedule, ceil_div

MOST_BLOCKS = 65536  # blocks loop over the rest, which bounds the sum that follows


def block_for(device: Device, items: int) -> int:
    """Whole warps, with a thread for each item as far as a block goes."""
    return min(device.limits.max_threads_per_block, 1024, max(32, items + -items % 32))


class Grid:
    def __init__(
        self,
        kernel: Kernel,
        packer: Packer,
        schedule: Schedule,
        positions: int,
        backward_stashes: bool = True,
    ) -> None:
        limits, cluster = kernel.device.limits, schedule.cluster
        steps = max(ceil_div(positions, schedule.positions_per_step), 1)
        wave = max(limits.multiprocessors * schedule.resident // cluster, 1) * cluster
        most = min(schedule.waves * wave or MOST_BLOCKS, limits.max_grid[0])
        self.blocks = blocks = min(steps, most // cluster) * cluster
        self.is_one_wave = blocks <= wave
        self.sums_bytes = 8 * (blocks + 1)  # for store_block_loss
        threads, shared = schedule.threads, schedule.shared
        backward_shared = shared + (schedule.stash if backward_stashes else 0)
        self.loss_only = kernel.launcher(packer, blocks, threads, shared)
        self.one_pass = kernel.launcher(packer, blocks, threads, shared + schedule.stash)
        self.backward = kernel.launcher(packer, blocks, threads, backward_shared)
        # After a guess the blocks will most likely exit at once, and fewer do that sooner.
        self.verify = kernel.launcher(packer, min(blocks, wave), threads, backward_shared)


def total_launcher(device: Device, accumulator: str, parts: int, divisor: float = 0.0) -> Launch:
    """Sums a double from each block. Takes those, the address of a denominator (or 0), and where
    the loss goes. `divisor` serves where there is no denominator, or it is 0."""
    fixed, per_call = {"parts": parts, "divisor": divisor}, ("sums", "denominator", "loss")
    program = Program("ops/total.cu", (("Acc", accumulator),))
    return device.launcher(program, "total_loss", fixed, per_call, 1, block_for(device, parts))
