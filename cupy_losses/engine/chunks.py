"""How linear_cross_entropy divides its rows, and the launches and products of one chunk."""

from __future__ import annotations

from typing import NamedTuple

from ..interop.arrays.blas import SplitProduct, matrix, transposed
from ..interop.context import Context
from ..interop.op import Specs
from ..interop.spec import ITEMSIZE, Spec, dense, offsets_of
from ..kernels_cu.runtime.device import Launch
from ..kernels_cu.runtime.sources import Program
from . import checks, schedules
from .positions import axes_of, encode
from .schedules import ceil_div, power_of_two
from .softmax import MainKernel, Settings

_TILE = 256  # rows; cuBLAS wastes the rest of a tile
_LEAST_STEP = 64  # the last chunk is a multiple, so that few sizes need a plan
_MOVE_FIELDS = (
    *("slots", "rows", "slot_labels", "from", "to"),
    *("upstream", "upstream_stride", "slot_upstream"),
)


def default_rows(weights: Spec, is_direct: bool = False) -> int:
    """Products of under 2048 rows are slow, and so are many small ones for the host."""
    (classes, features), size = weights.shape, ITEMSIZE[weights.dtype]
    usual = 4096 if classes * size <= 2**18 else 2048
    moved = 0 if is_direct else 3 * features
    return max(usual, 2**27 // ((classes + moved + 8) * size) // _TILE * _TILE)


def chunk_sizes(kept: int, rows: int, most: int) -> list[int]:
    """About equal, and covering the first `kept` of `rows`."""
    size = ceil_div(kept, ceil_div(kept, most))
    size = min(size + -size % _TILE, most)
    whole, rest = divmod(kept - 1, size)
    return [size] * whole + [min(rest + 1 + (-rest - 1) % _LEAST_STEP, size, rows - whole * size)]


def _pitch(length: int) -> int:
    return length + -length % 64


class Layer(NamedTuple):
    """What all chunks of a plan share."""

    context: Context
    program: Program  # of linear_cross_entropy.cu
    specs: Specs  # of the op's inputs
    settings: Settings
    weights: Spec  # as a `matrix`
    sums: Specs  # where the gradients add up

    def mover(self, name: str, slots: int, length: int, stride: int) -> Launch:
        """The launch of a kernel that takes `MoveArgs`, for about so many slots."""
        input, device = self.specs[0], self.context.device
        assert input is not None
        lanes = min(power_of_two(length * ITEMSIZE[input.dtype] // 32), 1024)
        fixed = {"length": length, "stride": stride, "pitch": _pitch(length)}
        fixed["lane_bits"] = lanes.bit_length() - 1
        rows = encode(axes_of(input.shape, range(len(input.shape) - 1), [input]))
        threads = min(256, device.limits.max_threads_per_block)
        blocks = min(ceil_div(slots * lanes, threads), device.limits.max_grid[0])
        return device.launcher(
            self.program, name, {"positions": rows, **fixed}, _MOVE_FIELDS, max(blocks, 1), threads
        )


class Chunk:
    """The work on so many slots. Each pair of products has the one that adds second.

    With `is_direct` the slots are the rows themselves, which need neither gathering nor scattering.
    """

    def __init__(self, layer: Layer, rows: int, is_direct: bool) -> None:
        context, (input, _, _, bias, weight, _), sums = layer.context, layer.specs, layer.sums
        assert input is not None
        assert sums[0] is not None
        assert sums[1] is not None
        (_, classes, features), dtype = layer.weights.shape, input.dtype
        acc, size = checks.accumulator(input), ITEMSIZE[dtype]
        logits, x = (matrix(rows, n, dtype, _pitch(n)) for n in (classes, features))
        slopes = x._replace(dtype=acc)
        if is_direct:
            x, slopes = (matrix(rows, features, each) for each in (dtype, sums[0].dtype))

        # Its memory: the logits, the gathered rows, their upstream values and their gradient.
        moved = 0 if is_direct else rows
        self.offsets = offsets_of(
            rows * _pitch(classes) * size,
            moved * _pitch(features) * size,
            moved * ITEMSIZE[acc],
            moved * _pitch(features) * ITEMSIZE[acc],
        )
        self.new_memory = [context.allocator(dense((end,), "uint8")) for end in self.offsets[-2:]]
        self.ones = dense((rows,), dtype)

        self.spread_bias = None
        if bias or not features:  # cuBLAS is not asked for an empty sum
            stride = bias.strides[0] if bias else 0
            self.spread_bias = layer.mover("spread_bias", rows, classes, stride)

        adds = self.spread_bias is not None
        self.project = SplitProduct("columns", logits, x, transposed(layer.weights), adds)
        self.to_input = SplitProduct("inner", slopes, logits, layer.weights)
        self.to_weights, self.to_bias = (
            [SplitProduct(*specs, adds) for adds in (False, True)]
            for specs in (
                ("rows", matrix(classes, features, sums[1].dtype), transposed(logits), x),
                ("columns", matrix(1, classes, acc), matrix(1, rows, dtype), logits),
            )
        )

        # Cross-entropy on the slots' labels, which writes the gradient over the logits.
        view, labels = Spec((rows, classes), (_pitch(classes), 1), dtype), dense((rows,), "int32")
        specs, settings = (view, labels, weight, None), layer.settings._replace(reduction="none")
        main = MainKernel(context.device, specs, (view, None), settings, schedules.choose_rows)
        self.entropy = main.grid(saves_totals=False)
