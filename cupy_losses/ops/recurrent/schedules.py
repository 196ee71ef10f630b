"""The two ways through time of a recurrent layer, and the choice between them, tuned on an H100."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ...engine.schedules import ceil_div, resident_blocks, shared_room
from ...interop.arrays.blas import Blas, Product, matrix, transposed
from ...interop.context import Context
from ...interop.spec import ITEMSIZE, Spec, offsets_of
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.device import Kernel, Stream
from ...kernels_cu.runtime.limits import DeviceLimits
from ...kernels_cu.runtime.sources import Program
from .layer import CELLS, Layer

_THREADS, _REGISTERS = 512, 128
_WEIGHT_REGISTERS = 80
_LEAST_BLOCKS = 4  # of 4 by 4 weights in a thread: with fewer, adding up the shares costs more
# For each size of cluster, how many blocks of weights cost less in shared memory than the next.
_CLUSTERS = {1: 3, 2: 1, 4: 1, 8: 0}
# Multiplications in a step on each multiprocessor, past which a launch and a product on the tensor
# cores take less time.
_MOST_PERSISTENT_WORK = 1_500_000

_ARRAYS = (
    *("weights", "bias", "lengths", "offsets", "slots", "before", "matrix"),
    *("output", "first_h", "first_c", "last_h", "last_c"),
    *("output_stride", "last_h_stride", "last_c_stride"),
)
_PER_CALL = (*_ARRAYS, "turn", "offered", "received", "states")


class Walk(NamedTuple):
    """Forward's or backward's."""

    run: Callable[..., None]  # takes the stream, a Blas, the scratch, then the fields of _ARRAYS
    scratch_bytes: int = 0


class Cut(NamedTuple):
    """How a block's weights are cut, for forward or for backward: `Product` in the kernel."""

    slices: int
    workers: int
    blocks: int


class Residence(NamedTuple):
    """How the recurrent weights lie on the chip."""

    cluster: int
    units: int  # of a block
    threads: int
    in_registers: int
    cuts: tuple[Cut, Cut]  # forward's and backward's
    fixed_bytes: int  # of shared memory, in the costlier direction
    sequence_bytes: int


def _cut(rows: int, columns: int, threads: int, least_blocks: int) -> Cut:
    most = max(min(threads // (rows // 4), columns // 4 // least_blocks), 1)
    blocks = ceil_div(columns // 4, most)
    slices = ceil_div(columns // 4, blocks)
    return Cut(slices, slices * rows // 4, blocks)


@lru_cache(maxsize=64)
def residence(gates: int, padded: int, size: int, limits: DeviceLimits) -> Residence | None:
    """The smallest cluster that holds the weights with few in shared memory, or else the largest.
    None if even that is too small."""
    in_registers, found = _WEIGHT_REGISTERS // 4 // size, None
    most_threads = min(_THREADS, limits.max_threads_per_block)
    for cluster in (each for each in _CLUSTERS if each <= limits.max_cluster):
        units = ceil_div(padded, 4 * cluster) * 4
        if units > most_threads:
            continue
        least = min(_LEAST_BLOCKS, in_registers)
        shapes = (gates * units, padded), (units, gates * padded)
        forward, backward = cuts = [_cut(*shape, most_threads, least) for shape in shapes]
        threads = ceil_div(max(forward.workers, backward.workers, units), 32) * 32
        threads = most_threads // (most_threads // threads) // 32 * 32  # more take more sequences
        stored = max(max(cut.blocks - in_registers, 0) * 4 * cut.workers for cut in cuts)
        each = max(cut.workers + 2 * cut.blocks * cut.slices + 1 for cut in cuts)
        sizes = (stored + units) * 4 * size, each * 4 * size
        if sum(sizes) <= shared_room(limits, 1, 0):
            found = Residence(cluster, units, threads, in_registers, (forward, backward), *sizes)
            if max(forward.blocks, backward.blocks) <= in_registers + _CLUSTERS[cluster]:
                break
    return found


def _settings(layer: Layer, **more: int) -> tuple[tuple[str, str | int], ...]:
    types = {"Real": layer.dtype, "Acc": layer.accumulator}
    return (*types.items(), ("kCell", CELLS.index(layer.cell)), *more.items())


def choose(context: Context, layer: Layer, fixed: dict[str, Value]) -> list[Walk]:
    """Forward's and backward's. `fixed` are the fields of `Args` before `tile`."""
    limits, size = context.device.limits, ITEMSIZE[layer.accumulator]
    work = layer.directions * layer.batch * layer.gates * layer.padded**2
    found = residence(layer.gates, layer.padded, size, limits)
    if found and work <= _MOST_PERSISTENT_WORK * limits.multiprocessors:
        return _persistent(context, layer, fixed, found)
    program = Program("ops/recurrent_steps.cu", _settings(layer, kPadded=0))
    names = ("forward", "backward")
    return [
        _by_steps(context, layer, fixed, context.device.kernel(program, name)) for name in names
    ]


def _persistent(
    context: Context, layer: Layer, fixed: dict[str, Value], found: Residence
) -> list[Walk]:
    device, limits = context.device, context.device.limits
    cluster, units, threads, in_registers, cuts, fixed_bytes, sequence_bytes = found
    resident = resident_blocks(limits, threads, _REGISTERS)
    resident = min(resident, shared_room(limits, 1, 0) // (fixed_bytes + sequence_bytes))
    settings = _settings(
        layer,
        kPadded=layer.padded,
        kThreads=threads,
        kResidentBlocks=resident,
        kCluster=cluster,
        kUnits=units,
        kForwardSlices=cuts[0].slices,
        kBackwardSlices=cuts[1].slices,
        kInRegisters=in_registers,
    )
    program = Program("ops/recurrent_persistent.cu", settings, cluster)
    room = shared_room(limits, resident, 0) - fixed_bytes
    most = max(min(threads // units, room // sequence_bytes), 1)

    def walk(name: str) -> Walk:
        kernel = device.kernel(program, name)
        # The fewest sequences in a tile that take no more waves than the most would.
        at_once = device.clusters_at_once(
            kernel, threads, fixed_bytes + most * sequence_bytes, resident
        )
        waves = max(ceil_div(layer.directions * ceil_div(layer.batch, most), at_once), 1)
        tile = max(ceil_div(layer.batch, max(waves * at_once // layer.directions, 1)), 1)
        tiles = max(layer.directions * ceil_div(layer.batch, tile), 1)
        launch = kernel.launcher(
            kernel.arguments.bind({**fixed, "tile": tile}, _PER_CALL),
            min(tiles, limits.max_grid[0] // cluster) * cluster,
            threads,
            fixed_bytes + tile * sequence_bytes,
        )
        return Walk(lambda stream, _blas, _scratch, *arrays: launch(stream, *arrays, 0, 0, 0, 0))

    return [walk("forward"), walk("backward")]


def _by_steps(context: Context, layer: Layer, fixed: dict[str, Value], kernel: Kernel) -> Walk:
    limits, directions, batch = context.device.limits, layer.directions, layer.batch
    threads, units = min(256, limits.max_threads_per_block), directions * batch * layer.padded
    launch = kernel.launcher(
        kernel.arguments.bind({**fixed, "tile": 0}, _PER_CALL),
        min(max(ceil_div(units, threads), 1), limits.max_grid[0]),
        threads,
    )

    def stack(rows: int, columns: int, dtype: str) -> Spec:
        return matrix(rows, columns, dtype, stack=(directions, rows * columns))

    weights = stack(layer.gates * layer.padded, layer.padded, layer.dtype)
    weights = transposed(weights) if kernel.name == "forward" else weights
    _, offers, receives = weights.shape
    multiply = Product(
        stack(batch, receives, layer.accumulator), stack(batch, offers, layer.dtype), weights
    )
    wide = ITEMSIZE[layer.accumulator]
    *places, end = offsets_of(
        directions * batch * offers * ITEMSIZE[layer.dtype],
        directions * batch * receives * wide,
        2 * units * wide,
    )

    def run(stream: Stream, blas: Blas, scratch: int, *arrays: int) -> None:
        offered, received, states = (scratch + place for place in places)
        for turn in range(layer.steps + 1):
            if turn:
                multiply(blas, received, offered, arrays[0])
            launch(stream, *arrays, turn, offered, received, states)

    return Walk(run, end)
