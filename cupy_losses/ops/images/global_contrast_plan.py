"""The launches of global_contrast.cu, and how its tasks are cut, as tuned on an H100."""

from __future__ import annotations

from functools import cache, partial
from math import gcd, nan
from typing import NamedTuple

from ...engine.checks import accumulator
from ...engine.formula import Formula
from ...engine.formula_plan import first_gradient_plan
from ...engine.positions import Axis, axes_of, encode
from ...engine.schedules import ceil_div, power_of_two, resident_blocks
from ...interop.context import Context
from ...interop.op import Array, Backward, Forward, Options, Outputs, Specs, TwoPassPlan
from ...interop.spec import ITEMSIZE, NUMBER, Spec, count, dense, memory_order, offsets_of
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.device import Device, Launch
from ...kernels_cu.runtime.sources import Program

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
)

_PER_CALL = (
    *("input", "centres", "counters", "partials", "output"),
    *("pulls", "upstream", "upstream_stride"),
)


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


class _Launches(NamedTuple):
    """Of forward or of backward. The scratch holds the counters, and then the partial sums."""

    each: list[Launch]
    partials: int
    end: int


def _launches(
    device: Device, x: Spec, axes: list[Axis], is_planar: bool, scale: float, name: str
) -> _Launches:
    limits, acc = device.limits, accumulator(x)
    images, channels, pixels = *x.shape[:2], count(x.shape[2:])
    threads = min(_THREADS, limits.max_threads_per_block)
    tile = _tile(x, axes, is_planar, _LOADS[name])
    resident = resident_blocks(limits, threads, 128 if tile.width * ITEMSIZE[x.dtype] >= 8 else 80)
    settings: dict[str, str | int] = {
        "Real": x.dtype,
        "Acc": acc,
        "kOperands": 1,
        "kThreads": threads,
        "kResidentBlocks": resident,
        "kPlanar": tile.is_planar,
        "kWidth": tile.width,
        "kOneAxis": len(axes) == 1,
        "kPixelLoads": tile.pixel_loads,
        "kChannelLoads": tile.channel_loads,
    }
    program = Program("ops/global_contrast.cu", tuple(settings.items()))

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
    fixed: dict[str, Value] = {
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
        "scale": scale,
    }
    each = []
    for entry, blocks in (("clear_counters", ceil_div(2 * groups + 1, threads)), (name, tasks)):
        blocks = min(blocks, wave, limits.max_grid[0])
        each.append(device.launcher(program, entry, fixed, _PER_CALL, blocks, threads))
    sums_bytes = (1 + 3 * tile.channels) * ITEMSIZE[acc] if parts > 1 else 0
    return _Launches(each, *offsets_of(16 * (groups + 1), tasks * summing[1] * sums_bytes)[1:])


class ContrastPlan(TwoPassPlan):
    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        (x,), (gradient,), (normalize,) = specs, outputs.gradients, options
        assert x is not None
        assert gradient is not None
        images, channels, pixels = *x.shape[:2], count(x.shape[2:])
        self._context, self._of_nothing = context, nan if normalize else 0.0
        self._is_empty = 0 in x.shape
        if self._is_empty:
            return

        self._pixels, self._scale = float(pixels), 1 / (channels * pixels) if normalize else 1.0
        limits, acc = context.device.limits, outputs.result.dtype
        axes = axes_of(x.shape, [dim for dim in memory_order(x) if dim > 1], [x])
        is_planar = gradient.strides[1] == pixels
        self._forward, self._backward = (
            _launches(context.device, x, axes, is_planar, self._scale, name) for name in _TASK_BYTES
        )
        self.scratch_bytes = self._forward.end
        pulls_bytes = 2 * ITEMSIZE[acc] * images * channels
        self._new_scratch = context.allocator(dense((self._backward.end + pulls_bytes,), "uint8"))

        self._by_planes = None
        fits = 2 * pixels * (ITEMSIZE[x.dtype] + ITEMSIZE[acc]) <= limits.shared_per_block
        if is_planar and len(axes) == 1 and fits:
            strides = (*x.strides[:2], *axes[0].strides)
            planes = x._replace(shape=(images, channels, pixels), strides=strides)
            centres = Spec((images, channels, 1), (3 * channels, 3, 0), acc)
            variables = planes, dense((images, 1, pixels), acc), centres, NUMBER
            self._by_planes = cache(
                partial(first_gradient_plan, context, _PLANE, variables, x.dtype)
            )

    def forward(self, call: Forward) -> None:
        if self._is_empty:
            self._context.backend.fill(call.result_array, self._of_nothing)
            self._context.backend.fill(call.state, 0)
            return
        values = *call.inputs, call.saved, call.scratch, call.scratch + self._forward.partials
        for launch in self._forward.each:
            launch(call.stream, *values, call.result, 0, 0, 0)

    def backward(self, call: Backward) -> list[Array]:
        (x,), (to,), upstream = call.inputs, call.gradients, call.upstream
        if self._is_empty or not to:
            return []
        made = self._new_scratch()
        scratch = self._context.backend.address(made)
        if self._by_planes and call.upstream_stride and not upstream % 16:
            variables = x, upstream, call.saved, self._pixels
            inner = Forward(call.stream, variables, scratch, (to, 0, 0, 0), self._scale)
            self._by_planes().forward(inner)
            return [made]
        partials, pulls = scratch + self._backward.partials, scratch + self._backward.end
        values = x, call.saved, scratch, partials, to, pulls, upstream, call.upstream_stride
        for launch in self._backward.each:
            launch(call.stream, *values)
        return [made]
