"""The launches of a recurrent layer: staging, the large products, and the way through time."""

from __future__ import annotations

from ...engine.labels import LabelCheck, lengths_up_to
from ...engine.positions import axes_of
from ...engine.schedules.layout import grid_for
from ...engine.sums import sum_to
from ...interop.arrays.blas import matrix, multiply, transposed
from ...interop.plan import Plan
from ...interop.spec import ITEMSIZE, Spec, Specs, dense
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.sources import program_of
from .layer import CELLS, Inputs, Layer, Options, layer_of
from .schedules import Fields, walk_through_time

# Up to here the directions share a call of cuBLAS. It splits only single products along their rows.
_FEW_ROWS = 2048


def _pitch_in_place(input: Spec, layer: Layer, has_padding: bool) -> int | None:
    """The distance between the input's rows, if the products can read it fast where it lies."""
    axes = axes_of(input.shape, range(len(input.shape) - 1), [input])
    pitch = axes[0].strides[0] if layer.rows > 1 else layer.features
    is_matrix = len(axes) == 1 and input.strides[-1] == 1 and pitch >= layer.features
    is_aligned = not input.misalignment and not pitch * ITEMSIZE[input.dtype] % 16
    is_whole = layer.features == layer.padded_features and not has_padding
    return pitch if is_matrix and is_aligned and is_whole else None


class _LayerPlan:
    def __init__(self, plan: Plan, inputs: Inputs, options: Options) -> None:
        self._plan, self._inputs = plan, inputs
        self._layer = layer = layer_of(inputs, options)
        self._check = LabelCheck(lengths_up_to(layer.steps, inputs.lengths), layer.accumulator)
        # The slots that the input feeds. A GRU's last is not among them.
        self._fed = layer.width - (layer.slots - layer.gates) * layer.padded
        self._weights = matrix(plan.saved["input_weights"], self._fed, layer.padded_features)
        self._sizes: Fields = {
            name: getattr(layer, name)
            for name in ("steps", "batch", "directions", "hidden", "padded")
        }

    def _stage(self, kernel: str, rows: int, parameters: Specs, **fields: Value | Spec) -> None:
        """A kernel of recurrent_staging.cu, with a warp for each of so many rows."""
        layer, input, lengths = self._layer, self._inputs.input, self._inputs.lengths
        settings, cell = self._check.settings, CELLS.index(layer.cell)
        self._plan.launch(
            program_of("ops/recurrent_staging.cu", Real=layer.dtype, kCell=cell, **settings),
            kernel,
            *grid_for(self._plan.limits, 32 * rows + 1),
            rule=self._check.labels.rule,
            parameters=[spec and spec.at for spec in parameters],
            row_strides=[spec and spec.strides[0] for spec in parameters],
            column_strides=[spec and spec.strides[-1] for spec in parameters],
            input=input,
            outer_stride=input.strides[0],
            inner_stride=input.strides[1],
            feature_stride=input.strides[-1],
            given_lengths=lengths,
            length_stride=lengths and lengths.strides[0],
            inner=1 if layer.is_packed else input.shape[1],
            batch_first=layer.batch_first,
            is_packed=layer.is_packed,
            features=layer.features,
            padded_features=layer.padded_features,
            **self._sizes | fields,
        )

    def _input(self) -> tuple[Spec, Fields]:
        """As a matrix, with the fields that stage it if it cannot be read where it lies."""
        layer, input = self._layer, self._inputs.input
        shape, has_padding = (layer.rows, layer.padded_features), self._inputs.lengths is not None
        if pitch := _pitch_in_place(input, layer, has_padding and not layer.is_packed):
            return matrix(input, *shape, pitch), {}
        staged = self._plan.temporary(dense(shape, layer.dtype))
        return matrix(staged, *shape), {"staged_input": staged, "staged_rows": layer.rows}

    def _walk(self, matrix: Spec, first: Specs, results: Specs) -> None:
        """In backward, the states and the results are their gradients."""
        layer, saved, inputs = self._layer, self._plan.saved, self._inputs
        fields = self._sizes | {
            name: saved[name] for name in ("bias", "lengths", "slots", "before")
        }
        fields |= {
            "weights": saved["recurrent_weights"],
            "matrix": matrix,
            "offsets": inputs.offsets,
            "first_h": first[0],
            "first_c": first[1],
            "first_h_strides": inputs.h_0 and inputs.h_0.strides,
            "first_c_strides": inputs.c_0 and inputs.c_0.strides,
            "step_rows": 1 if layer.batch_first else layer.batch,
            "sequence_rows": layer.steps if layer.batch_first else 1,
        }
        for name, spec in zip(("output", "last_h", "last_c"), results, strict=False):
            fields |= {name: spec, f"{name}_stride": bool(spec and any(spec.strides))}
        walk_through_time(self._plan, layer, fields)

    def forward(self) -> None:
        plan, layer, saved = self._plan, self._layer, self._plan.saved
        if plan.mailbox:
            self._check.launch(plan)
        input, staging = self._input()
        staging |= {name: saved[name] for name in (*layer.staged_weights(layer.dtype), "lengths")}
        rows = layer.width + layer.rows * ("staged_input" in staging)
        self._stage("stage", rows, self._inputs[1:9], **staging)
        slots = matrix(saved["slots"], layer.rows, self._fed, layer.width)
        multiply(plan, slots, input, transposed(self._weights), setting="rnn")
        self._walk(saved["matrix"], (self._inputs.h_0, self._inputs.c_0), plan.results)

    def backward(self) -> None:
        plan, layer, fed = self._plan, self._layer, self._fed
        to_input, *to_parameters, to_h_0, to_c_0, _, _ = plan.gradients
        wanted = [bool(spec and spec.at) for spec in to_parameters]
        to_slots = plan.temporary(dense((layer.rows, layer.width), layer.dtype))
        self._walk(to_slots, (to_h_0, to_c_0), plan.upstreams)

        rows, padded, pitch = layer.rows, layer.padded, layer.padded_features
        to_fed = matrix(to_slots, rows, fed, layer.width)
        if to_input.at:
            weights = matrix(self._weights, fed, layer.features, pitch)
            multiply(plan, matrix(to_input, rows, layer.features), to_fed, weights, setting="rnn")
        if not any(wanted):
            return
        sums = plan.temporaries(layer.staged_weights(layer.accumulator))
        if any(wanted[::4]):
            input, staging = self._input()
            if staging:
                self._stage("stage", rows, (), directions=0, batch=0, **staging)
            out = matrix(sums["input_weights"], fed, pitch)
            multiply(plan, out, transposed(to_fed), input, setting="rnn")
        gated, slots = layer.gates * padded, layer.slots * padded
        together = layer.directions if rows <= _FEW_ROWS else 1
        for d in range(layer.directions // together if any(wanted[1::4]) else 0):
            out, last_h = sums["recurrent_weights"].moved(d * gated * padded), plan.saved["matrix"]
            to_gates = to_slots.moved((d + 1) * slots - gated)
            multiply(
                plan,
                matrix(out, gated, padded, stack=(together, gated * padded)),
                transposed(matrix(to_gates, rows, gated, layer.width, (together, slots))),
                matrix(last_h.moved(d * padded), rows, padded, last_h.shape[1], (together, padded)),
                setting="rnn",
            )
        if any(wanted[2::4] + wanted[3::4]):
            sum_to(plan, to_slots, sums["bias"])
        self._stage("unstage", layer.width, to_parameters, **sums)


def plan_layer(plan: Plan, inputs: Inputs, options: Options) -> None:
    layer = _LayerPlan(plan, inputs, options)
    layer.backward() if plan.is_backward else layer.forward()
