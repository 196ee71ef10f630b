"""The two ways through time of a recurrent layer, and the choice between them, tuned on an H100."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ...engine.schedules.layout import ceil_div, grid_for, resident_blocks, shared_room
from ...interop.arrays.blas import Product, transposed
from ...interop.plan import Frame, Plan
from ...interop.spec import ITEMSIZE, Spec, dense
from ...kernels_cu.runtime.arguments import Slot, Value
from ...kernels_cu.runtime.limits import DeviceLimits
from ...kernels_cu.runtime.sources import Program, program_of
from .layer import CELLS, Layer

_THREADS, _REGISTERS = 512, 128
_WEIGHT_REGISTERS = 80
_LEAST_BLOCKS = 4  # of 4 by 4 weights in a thread: with fewer, adding up the shares costs more
# For each size of cluster, how many blocks of weights cost less in shared memory than the next.
_CLUSTERS = {1: 3, 2: 1, 4: 1, 8: 0}
# Multiplications in a step on each multiprocessor, past which a launch and a product on the tensor
# cores take less time.
_MOST_PERSISTENT_WORK = 1_500_000

Fields = dict[str, Value | Spec]  # of `Args` in recurrent.cuh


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


def _program(file: str, layer: Layer, **settings: int) -> Program:
    cell = CELLS.index(layer.cell)
    return program_of(file, Real=layer.dtype, Acc=layer.accumulator, kCell=cell, **settings)


def walk_through_time(plan: Plan, layer: Layer, fields: Fields) -> None:
    limits, name = plan.limits, "backward" if plan.is_backward else "forward"
    work = layer.directions * layer.batch * layer.gates * layer.padded**2
    found = residence(layer.gates, layer.padded, ITEMSIZE[layer.accumulator], limits)
    if found and work <= _MOST_PERSISTENT_WORK * limits.multiprocessors:
        _persistent(plan, name, layer, fields, found)
    else:
        _by_steps(plan, name, layer, fields)


def _persistent(plan: Plan, name: str, layer: Layer, fields: Fields, found: Residence) -> None:
    device, limits = plan.device, plan.limits
    cluster, units, threads, in_registers, cuts, fixed_bytes, sequence_bytes = found
    resident = resident_blocks(limits, threads, _REGISTERS)
    resident = min(resident, shared_room(limits, 1, 0) // (fixed_bytes + sequence_bytes))
    program = _program(
        "ops/recurrent_persistent.cu",
        layer,
        kPadded=layer.padded,
        kThreads=threads,
        kResidentBlocks=resident,
        kCluster=cluster,
        kUnits=units,
        kForwardSlices=cuts[0].slices,
        kBackwardSlices=cuts[1].slices,
        kInRegisters=in_registers,
    )._replace(cluster=cluster)
    room = shared_room(limits, resident, 0) - fixed_bytes
    most = max(min(threads // units, room // sequence_bytes), 1)

    # The fewest sequences in a tile that take no more waves than the most would.
    kernel, most_bytes = device.kernel(program, name), fixed_bytes + most * sequence_bytes
    at_once = device.clusters_at_once(kernel, threads, most_bytes, resident)
    waves = max(ceil_div(layer.directions * ceil_div(layer.batch, most), at_once), 1)
    tile = max(ceil_div(layer.batch, max(waves * at_once // layer.directions, 1)), 1)
    tiles = max(layer.directions * ceil_div(layer.batch, tile), 1)
    blocks = min(tiles, limits.max_grid[0] // cluster) * cluster
    plan.launch(
        program, name, blocks, threads, fixed_bytes + tile * sequence_bytes, tile=tile, **fields
    )


def _by_steps(plan: Plan, name: str, layer: Layer, fields: Fields) -> None:
    directions, batch, gated = layer.directions, layer.batch, layer.gates * layer.padded
    offers, receives = (gated, layer.padded) if plan.is_backward else (layer.padded, gated)
    offered = plan.temporary(dense((directions, batch, offers), layer.dtype))
    received = plan.temporary(dense((directions, batch, receives), layer.accumulator))
    states = plan.temporary(dense((directions, batch, layer.padded, 2), layer.accumulator))
    launch = plan.bind(
        _program("ops/recurrent_steps.cu", layer, kPadded=0),
        name,
        *grid_for(plan.limits, directions * batch * layer.padded),
        turn=Slot(-1),
        offered=offered,
        received=received,
        states=states,
        **fields,
    )
    weights = plan.saved["recurrent_weights"]
    weights = weights if plan.is_backward else transposed(weights)
    product = Product(plan.context, received, offered, weights, adds=False, setting="rnn")

    def run(frame: Frame) -> None:
        multiply, values = product.ready(frame), [*frame.values, 0]
        launch(values)
        for values[-1] in range(1, layer.steps + 1):
            product.require_success(multiply())
            launch(values)

    plan.do(run)
