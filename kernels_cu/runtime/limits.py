"""What a device and a compiled kernel allow, and the check of a launch against both."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

Extent = tuple[int, ...]


class LaunchConfigError(ValueError):
    """A launch exceeds a limit of the device or of the compiled kernel."""


@dataclass(frozen=True)
class DeviceLimits:
    """The defaults are those of an H100. Shared memory is in bytes."""

    name: str
    compute_capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    max_threads_per_block: int = 1024
    max_threads_per_multiprocessor: int = 2048
    max_block: tuple[int, int, int] = (1024, 1024, 64)
    max_grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    registers_per_block: int = 65536
    shared_per_block: int = 232448
    shared_per_multiprocessor: int = 233472
    max_cluster: int = 8


def require_supported(device: DeviceLimits, cuda: int) -> None:
    """The kernels need Volta, which CUDA 13 has dropped."""
    has = "{} has compute capability {}.{}".format(device.name, *device.compute_capability)
    if device.compute_capability < (7, 0):
        raise RuntimeError(f"{has}, but cupy-losses needs 7.0 or later")
    if device.compute_capability < (7, 5) and cuda >= 13:
        raise RuntimeError(f"{has}, which CUDA {cuda} has dropped: install the extra `cuda12`")


class KernelLimits(NamedTuple):
    """Known once a kernel is compiled."""

    max_threads: int  # by its registers and its __launch_bounds__
    registers: int  # per thread
    static_shared: int
    cluster: int


def validate_launch(
    name: str, grid: Extent, block: Extent, shared: int, device: DeviceLimits, kernel: KernelLimits
) -> None:
    """Raises LaunchConfigError, naming the limit and a configuration that fits."""

    def refuse(problem: str, advice: str) -> LaunchConfigError:
        return LaunchConfigError(f"cannot launch {name} on {device.name}: {problem}; {advice}")

    for what, extent in (("grid", grid), ("block", block)):
        if not 1 <= len(extent) <= 3 or min(extent) < 1:
            fits = tuple(max(n, 1) for n in extent[:3]) or (1,)
            raise refuse(f"{what} {extent} needs 1 to 3 positive extents", f"{what}={fits} fits")

    threads = prod(block)
    most = min(device.max_threads_per_block, kernel.max_threads)
    problem = None
    if threads > device.max_threads_per_block:
        problem = (
            f"has {threads} threads, over the limit of {device.max_threads_per_block} per block"
        )
    elif threads * kernel.registers > device.registers_per_block:
        problem = (
            f"needs {threads} x {kernel.registers} registers, over the limit of "
            f"{device.registers_per_block} per block"
        )
    elif threads > most:
        problem = f"has {threads} threads, over the compiled kernel's limit of {most}"
    elif any(n > limit for n, limit in zip(block, device.max_block, strict=False)):
        problem = f"is over the largest block extents {device.max_block}"
    if problem:
        fits = _shrink(block, device.max_block, most)
        covers = tuple(
            -(-blocks * old // new)
            for blocks, old, new in zip((*grid, 1, 1), (*block, 1, 1), (*fits, 1, 1), strict=False)
        )[: max(len(grid), len(block))]
        raise refuse(f"block {block} {problem}", f"block={fits} with grid={covers} fits")

    fits = tuple(map(min, grid, device.max_grid))
    if fits != grid:
        raise refuse(
            f"grid {grid} is over the largest grid extents {device.max_grid}",
            f"grid={fits} fits, if the kernel loops over the rest",
        )

    room = device.shared_per_block - kernel.static_shared
    if not 0 <= shared <= room:
        raise refuse(
            f"{shared} bytes of dynamic and {kernel.static_shared} of static shared memory are "
            f"outside the limit of {device.shared_per_block} per block",
            f"0 to {room} dynamic bytes fit",
        )

    if kernel.cluster > device.max_cluster:
        raise refuse(
            f"a cluster of {kernel.cluster} blocks is over the limit of {device.max_cluster}",
            f"a cluster of {device.max_cluster} fits",
        )
    if grid[0] % kernel.cluster:
        fits = (grid[0] + -grid[0] % kernel.cluster, *grid[1:])
        raise refuse(
            f"grid {grid} is not made of whole clusters of {kernel.cluster}", f"grid={fits} fits"
        )


def _shrink(block: Extent, largest: Extent, most_threads: int) -> Extent:
    fits = list(map(min, block, largest))
    while prod(fits) > most_threads:
        longest = fits.index(max(fits))
        fits[longest] = -(-fits[longest] // 2)
    return tuple(fits)
