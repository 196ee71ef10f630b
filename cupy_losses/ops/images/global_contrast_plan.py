"""The launches of global_contrast.cu, and how its tasks are cut, as tuned on an H100."""

from __future__ import annotations

from math import gcd, nan
from typing import Any, NamedTuple

from ...engine import checks
from ...engine.formula import Formula
from ...engine.positions import Axis, axes_of, encode
from ...engine.schedules.layout import ceil_div, power_of_two, resident_blocks
from ...engine.structs import structs
from ...interop.plan import Direction, Plan
from ...interop.spec import ITEMSIZE, Spec, constant, count, dense, memory_order, reshaped
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.sources import program_of

FILE = "ops/global_contrast.cu"

_THREADS = 256
_LOADS = {"forward": 16, "backward": 8}  # that a thread has in flight
_TASK_BYTES = {"forward": 128 * 1024, "backward": 64 * 1024}
# How far the second step trails the first, beyond the sums that it needs. With less it would wait
# for them, and with more its data would have left L2.
_SLACK_BYTES = 3 * 2**20
_KEPT_BYTES = 16 * 2**20  # L2 keeps no more, so a larger group might as well trail without a wait
_MERGES = 8  # of parts, one after another, while a group's readers wait

# Backward needs one plane at a time. Where that fits in a block, the row schedule reads it once,
# as the gradient of this sum of g[p] * (x[p] - x[q])^2. It is the same for any centre.
_PLANE = Formula(
    "pixels * gdd - 2 * gd * d + total * dd",
    ("x", "g"),
    ("centre", "pixels"),
    (
        *(("d", "x - centre"), ("dd", "square(x - centre)"), ("total", "g")),
        *(("gd", "g * (x - centre)"), ("gdd", "g * square(x - centre)")),
    ),
    labels=("centre",),
    in_c_order=True,
)


class Inputs(NamedTuple):
    x: Spec


class Options(NamedTuple):
    normalize: checks.Flag


class _Tile(NamedTuple):
    """What one thread loads at a time."""

    is_planar: bool
    width: int
    pixel_loads: int
    channel_loads: int

    @property
    def pixels(self) -> int:
        return self.pixel_loads * (self.width if self.is_planar else 1)

    @property
    def channels(self) -> int:
        return self.channel_loads * (1 if self.is_planar else self.width)


def _tile(x: Spec, axes: list[Axis], is_planar: bool, loads: int) -> _Tile:
    size, channels = ITEMSIZE[x.dtype], Axis(x.shape[1], x.strides[1:2])
    *outer, inner = (channels, *axes) if is_planar else (*axes, channels)
    steps = [axis.strides[0] for axis in (Axis(x.shape[0], x.strides[:1]), *outer) if axis.size > 1]
    width = gcd(16 // size, inner.size, x.misalignment // size, *steps)
    width = width if inner.strides[0] == 1 else 1
    loads = loads // 2 if width == 8 else 16 if width * size < 8 else loads
    # Channels that a thread takes together share its offsets and its upstream values.
    channel_loads = min(channels.size, 4) if is_planar else 1
    if not is_planar and width * size < 16:
        loads, channel_loads = 16, min(channels.size // width, 16 // (width * size), 4)
    # Each pixel's sum takes static shared memory, of which there are 48 KiB.
    most = 4 if is_planar and 8 in (size, width) else 8
    return _Tile(is_planar, width, min(loads // channel_loads, most), channel_loads)


def _lanes(threads: int, tile: _Tile, pixels: int, channels: int, most_inner: int) -> list[int]:
    """The fields of `Lanes`: along the innermost dimension first, as far as there is work."""
    work = [power_of_two(ceil_div(pixels, tile.pixels))]
    work.insert(tile.is_planar, power_of_two(ceil_div(channels, tile.channels)))
    outer = min(work[1], threads // min(work[0], most_inner, threads))
    inner = min(work[0], threads // outer)
    return [inner, outer] if tile.is_planar else [outer, inner]


def _launch(
    plan: Plan, name: str, x: Spec, axes: list[Axis], is_planar: bool, **fields: Value | Spec
) -> None:
    """The kernel "forward" or "backward"."""
    limits, acc = plan.limits, checks.accumulator(x)
    images, channels, pixels = *x.shape[:2], count(x.shape[2:])
    threads = min(_THREADS, limits.max_threads_per_block)
    tile = _tile(x, axes, is_planar, _LOADS[name])
    resident = resident_blocks(limits, threads, 128 if tile.width * ITEMSIZE[x.dtype] >= 8 else 80)
    settings: dict[str, str | int] = {
        "Real": x.dtype,
        "Acc": acc,
        "kThreads": threads,
        "kResidentBlocks": resident,
        "kPlanar": tile.is_planar,
        "kWidth": tile.width,
        "kOneAxis": len(axes) == 1,
        "kPixelLoads": tile.pixel_loads,
        "kChannelLoads": tile.channel_loads,
    }
    program = program_of(FILE, **settings)

    # Sums take as many pixels as they can, to have few parts, and the result as many channels.
    # But tasks must not split a sector: writing it in two parts takes a read in between.
    can_split = not tile.is_planar and channels * ITEMSIZE[x.dtype] % 32 == 0
    summing = _lanes(threads, tile, pixels, channels, 16 if can_split else threads)
    writing = _lanes(threads, tile, pixels, channels, 32)
    round_bytes = threads * tile.pixels * tile.channels * ITEMSIZE[x.dtype]
    groups_per_image = ceil_div(channels, summing[1] * tile.channels)
    groups = ceil_div(images, threads // count(summing)) * groups_per_image
    wave, round_pixels = limits.multiprocessors * resident, summing[0] * tile.pixels
    most_parts = max(_MERGES * summing[0], ceil_div(2 * wave, groups))
    rounds = min(max(_TASK_BYTES[name] // round_bytes, 1), 8)
    rounds = min(max(rounds, ceil_div(pixels, most_parts * round_pixels)), 128)
    summed_pixels = rounds * round_pixels
    parts = ceil_div(pixels, summed_pixels)
    written_pixels, tasks = ceil_div(pixels, parts * groups_per_image), groups * parts
    awaited = parts * groups_per_image if name == "forward" else parts
    task_bytes = rounds * round_bytes
    slack = _SLACK_BYTES // task_bytes if awaited * task_bytes <= _KEPT_BYTES else 2 * wave
    sums = (1 + 3 * tile.channels) * (parts > 1)  # at most
    fields |= {
        "pixels": encode(axes),
        "images": images,
        "channels": channels,
        "image_stride": x.strides[0],
        "channel_stride": x.strides[1],
        "summing": summing,
        "writing": writing,
        "summed_pixels": summed_pixels,
        "written_pixels": written_pixels + -written_pixels % (writing[0] * tile.pixels),
        "parts": parts,
        "groups_per_image": groups_per_image,
        "groups": groups,
        "lag": min(awaited + slack, tasks),
        "input": x,
        "centres": plan.saved["centres"],
        "counters": plan.temporary(dense((2 * groups + 1,), "uint64")),
        "partials": plan.temporary(dense((tasks, summing[1], sums), acc)),
    }
    for kernel, blocks in (("clear_counters", ceil_div(2 * groups + 1, threads)), (name, tasks)):
        plan.launch(program, kernel, min(blocks, wave, limits.max_grid[0]), threads, **fields)


def plan_contrast(plan: Plan, inputs: Inputs, options: Options) -> None:
    (x,), (gradient,), acc = inputs, plan.gradients, checks.accumulator(*inputs)
    images, channels, pixels = *x.shape[:2], count(x.shape[2:])
    if 0 in x.shape:
        fill, value = plan.context.backend.fill, nan if options.normalize else 0.0
        if not plan.is_backward:
            plan.do(lambda frame: fill(frame.array(plan.results[0]), value))
        return
    scale = 1 / (channels * pixels) if options.normalize else 1.0
    axes = axes_of(x.shape, [dim for dim in memory_order(x) if dim > 1], [x])
    is_planar = gradient.strides[1] == pixels
    if not plan.is_backward:
        return _launch(plan, "forward", x, axes, is_planar, scale=scale, output=plan.results[0])

    upstream: Any = plan.upstreams[0]
    is_dense = any(upstream.strides)
    fits = 2 * pixels * (ITEMSIZE[x.dtype] + ITEMSIZE[acc]) <= plan.limits.shared_per_block
    if is_planar and len(axes) == 1 and fits and is_dense and not upstream.misalignment:
        shape, centres = (images, channels, pixels), plan.saved["centres"]
        apart = centres.shape[1] // ITEMSIZE[acc]
        variables = (
            x._replace(shape=shape, strides=(*x.strides[:2], *axes[0].strides)),
            reshaped(upstream, images, 1, pixels),
            Spec((images, channels, 1), (apart * channels, apart, 0), acc, at=centres.at),
            constant(pixels),
        )
        direction = Direction(plan.temporary(dense(shape[:2], acc)), assumed=scale)
        gradients = reshaped(gradient, *shape), None, None, None
        return _PLANE.plan(plan, variables, gradients, direction=direction)
    _launch(
        *(plan, "backward", x, axes, is_planar),
        scale=scale,
        output=gradient,
        pulls=plan.temporary(structs(FILE, "Pull", acc, images * channels)),
        upstream=upstream,
        upstream_stride=is_dense,
    )
