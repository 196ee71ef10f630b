"""The launches of a recurrent layer: staging, the large products, and the way through time."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from ...engine.labels import LengthCheck, check_settings
from ...engine.positions import axes_of
from ...engine.schedules import ceil_div
from ...engine.sums import Sum
from ...interop.arrays.blas import Product, blas_for, matrix, transposed
from ...interop.context import Context
from ...interop.op import Array, Backward, Forward, Options, Outputs, Specs, TwoPassPlan
from ...interop.spec import ITEMSIZE, Spec, dense, offsets_of
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.device import Launch
from ...kernels_cu.runtime.sources import Program
from . import schedules as _recurrent_schedules
from .layer import CELLS, Layer, layer_of, saved_of

# Up to here the directions share a call of cuBLAS. It splits only single products along their rows.
_FEW_ROWS = 2048

_STAGING = (
    *("parameters", "input_weights", "recurrent_weights", "bias"),
    *("input", "given_lengths", "staged_input", "lengths"),
)


def _pitch_in_place(input: Spec, layer: Layer, has_padding: bool) -> int | None:
    """The distance between the input's rows, if the products can read it fast where it lies."""
    axes = axes_of(input.shape, range(len(input.shape) - 1), [input])
    pitch = axes[0].strides[0] if layer.rows > 1 else layer.features
    is_matrix = len(axes) == 1 and input.strides[-1] == 1 and pitch >= layer.features
    is_aligned = not input.misalignment and not pitch * ITEMSIZE[input.dtype] % 16
    is_whole = layer.features == layer.padded_features and not has_padding
    return pitch if is_matrix and is_aligned and is_whole else None


class _Backward(NamedTuple):
    to_input: Product
    to_input_weights: Product
    to_recurrent_weights: Product
    recurrent_places: list[tuple[int, int, int]]  # of its operands, for each time that it is called
    to_bias: Sum
    places: list[int]  # in its own memory
    new_memory: Callable[[], Array]
    stage_input: Launch
    unstage: Launch


class RecurrentPlan(TwoPassPlan):
    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        input, *parameters, h_0, c_0, lengths, _ = specs
        assert input is not None
        self._context, self._layer = _, layer = context, layer_of(specs, options)
        self._saved = saved_of(layer)
        sizes: dict[str, Value] = {
            "steps": layer.steps,
            "batch": layer.batch,
            "directions": layer.directions,
            "hidden": layer.hidden,
            "padded": layer.padded,
        }
        self._walks = _recurrent_schedules.choose(
            context,
            layer,
            {
                **sizes,
                "first_h_strides": h_0.strides if h_0 else (),
                "first_c_strides": c_0.strides if c_0 else (),
                "step_rows": 1 if layer.batch_first else layer.batch,
                "sequence_rows": layer.steps if layer.batch_first else 1,
            },
        )

        has_padding = lengths is not None and not layer.is_packed
        pitch = _pitch_in_place(input, layer, has_padding)
        self._staged_rows = 0 if pitch else layer.rows
        settings = check_settings(lengths, layer.accumulator)
        settings |= {"Real": layer.dtype, "kCell": CELLS.index(layer.cell), "kOperands": 1}
        self._program = Program("ops/recurrent_staging.cu", tuple(settings.items()))
        self._staging: dict[str, Value] = {
            **sizes,
            "rule": [layer.steps + 1],
            "row_strides": [spec.strides[0] if spec else 0 for spec in parameters],
            "column_strides": [spec.strides[-1] if spec else 0 for spec in parameters],
            "outer_stride": input.strides[0],
            "inner_stride": input.strides[1],
            "feature_stride": input.strides[-1],
            "length_stride": lengths.strides[0] if lengths else 0,
            "inner": 1 if layer.is_packed else input.shape[1],
            "batch_first": layer.batch_first,
            "is_packed": layer.is_packed,
            "staged_rows": self._staged_rows,
            "features": layer.features,
            "padded_features": layer.padded_features,
        }
        self._stage = self._stager("stage", layer.width, self._staged_rows)
        self._check = None
        if lengths and outputs.check:
            self._check = LengthCheck(context.device, self._program, lengths, layer.steps)

        # The slots that the input feeds. A GRU's last is not among them.
        fed = layer.width - (layer.slots - layer.gates) * layer.padded
        self._input = matrix(layer.rows, layer.padded_features, layer.dtype, pitch)
        self._weights = matrix(fed, layer.padded_features, layer.dtype)
        slots = matrix(layer.rows, fed, layer.accumulator, layer.width)
        self._project = Product(slots, self._input, transposed(self._weights))

        # The scratch would live as long as the saved state, so the staged input is not part of it.
        size = ITEMSIZE[layer.dtype]
        self._staged_bytes = self._staged_rows * layer.padded_features * size
        self._new_staged = context.allocator(dense((self._staged_bytes,), "uint8"))
        self.scratch_bytes = max(
            self._walks[0].scratch_bytes, self._check.scratch_bytes if self._check else 0
        )

    def _stager(self, name: str, weight_rows: int, input_rows: int) -> Launch:
        device, limits = self._context.device, self._context.device.limits
        threads = min(256, limits.max_threads_per_block)
        blocks = min(ceil_div(32 * (weight_rows + input_rows) + 1, threads), limits.max_grid[0])
        fixed = self._staging if weight_rows else {**self._staging, "directions": 0, "batch": 0}
        return device.launcher(self._program, name, fixed, _STAGING, blocks, threads)

    def forward(self, call: Forward) -> list[Array]:
        stream = call.stream
        input, *parameters, h_0, c_0, given_lengths, offsets = call.inputs
        w_ih, w_hh, bias, lengths, slots, before, last_h, _ = [
            call.saved + at for at in self._saved
        ]
        output, h_n, c_n = (*call.result, 0)[:3]
        if self._check:
            self._check.start(call, given_lengths)
        made = [self._new_staged()] if self._staged_rows else []
        staged = self._context.backend.address(made[0]) if made else input
        self._stage(stream, *parameters, w_ih, w_hh, bias, input, given_lengths, staged, lengths)
        blas = blas_for(self._context, stream, self._context.backend.recurrent_tf32())
        self._project(blas, slots, staged, w_ih)
        inner = (w_hh, bias, lengths, offsets, slots, before, last_h)
        self._walks[0].run(stream, blas, call.scratch, *inner, output, h_0, c_0, h_n, c_n, 1, 1, 1)
        return made

    @cached_property
    def _backward(self) -> _Backward:
        layer, dtype, wide = self._layer, self._layer.dtype, self._layer.accumulator
        rows, padded, (_, fed, pitch) = layer.rows, layer.padded, self._weights.shape
        slopes = matrix(rows, fed, dtype, layer.width)
        gated, slots, size = layer.gates * padded, layer.slots * padded, ITEMSIZE[dtype]
        together = layer.directions if rows <= _FEW_ROWS else 1
        places = offsets_of(
            rows * layer.width * ITEMSIZE[dtype],
            *layer.weight_bytes(wide),
            self._staged_bytes,
            self._walks[1].scratch_bytes,
        )
        return _Backward(
            Product(
                matrix(rows, layer.features, dtype),
                slopes,
                matrix(fed, layer.features, dtype, pitch),
            ),
            Product(matrix(fed, pitch, wide), transposed(slopes), self._input),
            Product(
                matrix(gated, padded, wide, stack=(together, gated * padded)),
                transposed(matrix(rows, gated, dtype, layer.width, (together, slots))),
                matrix(rows, padded, dtype, layer.directions * padded, (together, padded)),
            ),
            [
                (
                    d * gated * padded * ITEMSIZE[wide],
                    ((d + 1) * slots - gated) * size,
                    d * padded * size,
                )
                for d in range(layer.directions // together)
            ],
            Sum(self._context, dense((rows, layer.width), dtype), dense((layer.width,), wide)),
            places,
            self._context.allocator(dense((places[-1],), "uint8")),
            self._stager("stage", 0, self._staged_rows),
            self._stager("unstage", layer.width, 0),
        )

    def backward(self, call: Backward) -> list[Array]:
        stream = call.stream
        plan = self._backward
        made = [plan.new_memory()]
        input, *_, given_lengths, offsets = call.inputs
        to_input, *to_parameters, to_h_0, to_c_0, _, _ = call.gradients
        w_ih, w_hh, bias, lengths, slots, before, last_h, _ = [
            call.saved + at for at in self._saved
        ]
        own = self._context.backend.address(made[0])
        slopes, to_ih, to_hh, to_bias, staged, scratch, _ = [own + at for at in plan.places]
        (output, h_n, c_n), strides = (*call.upstream, 0)[:3], (*call.upstream_stride, 0)[:3]
        inner = (w_hh, bias, lengths, offsets, slots, before, slopes)
        blas = blas_for(self._context, stream, self._context.backend.recurrent_tf32())
        self._walks[1].run(
            stream, blas, scratch, *inner, output, to_h_0, to_c_0, h_n, c_n, *strides
        )

        if to_input:
            plan.to_input(blas, to_input, slopes, w_ih)
        if any(to_parameters[::4]):
            if self._staged_rows:
                plan.stage_input(stream, *[0] * 11, input, given_lengths, staged, 0)
            plan.to_input_weights(blas, to_ih, slopes, staged if self._staged_rows else input)
        if any(to_parameters[1::4]):
            for out, left, right in plan.recurrent_places:
                plan.to_recurrent_weights(blas, to_hh + out, slopes + left, last_h + right)
        if any(to_parameters[2::4] + to_parameters[3::4]):
            made += plan.to_bias(stream, slopes, to_bias)
        if any(to_parameters):
            plan.unstage(stream, *to_parameters, to_ih, to_hh, to_bias, 0, 0, 0, 0)
        return made
