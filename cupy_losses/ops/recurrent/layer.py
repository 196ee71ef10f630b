"""One recurrent layer, in both its directions: its sizes, their checks, and its saved state."""

from __future__ import annotations

from typing import NamedTuple

from ...engine import checks
from ...interop.op import Check, Outputs
from ...interop.spec import ITEMSIZE, Spec, count, dense

CELLS = ("lstm", "gru", "tanh", "relu")  # `Cell` in cells.cuh
KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


MAX_FEATURES = 2**20
MAX_ROWS = 2**30


class Inputs(NamedTuple):
    input: Spec
    weight_ih: Spec
    weight_hh: Spec
    bias_ih: Spec | None
    bias_hh: Spec | None
    weight_ih_reverse: Spec | None
    weight_hh_reverse: Spec | None
    bias_ih_reverse: Spec | None
    bias_hh_reverse: Spec | None
    h_0: Spec | None
    c_0: Spec | None
    lengths: Spec | None
    offsets: (
        Spec | None
    )  # with the 2-D input of packed sequences: each step's first row, and the rows


class Options(NamedTuple):
    cell: str
    number: int  # of the layer in its stack
    batch_first: bool
    check: checks.CheckMode


class Layer(NamedTuple):
    cell: str
    dtype: str
    accumulator: str
    steps: int
    batch: int
    rows: int  # steps of sequences, padding included
    features: int
    hidden: int
    directions: int
    batch_first: bool
    is_packed: bool

    @property
    def gates(self) -> int:
        return {"lstm": 4, "gru": 3}.get(self.cell, 1)

    @property
    def slots(self) -> int:
        return 4 if self.gates > 1 else 1

    def _in_vectors(self, size: int) -> int:
        width = 8 if ITEMSIZE[self.dtype] == 2 else 4
        return (size + width - 1) // width * width

    @property
    def padded(self) -> int:
        return self._in_vectors(self.hidden)

    @property
    def padded_features(self) -> int:
        return self._in_vectors(self.features)

    @property
    def width(self) -> int:
        """The slots of a row."""
        return self.directions * self.slots * self.padded

    def staged_weights(self, dtype: str) -> dict[str, Spec]:
        """These and the next are named as in the kernels' `Args`."""
        recurrent = self.directions, self.gates * self.padded, self.padded
        return {
            "input_weights": dense((self.width, self.padded_features), dtype),
            "recurrent_weights": dense(recurrent, dtype),
            "bias": dense((self.width,), self.accumulator),
        }

    def saved(self) -> dict[str, Spec]:
        units = self.rows, self.directions * self.padded
        return self.staged_weights(self.dtype) | {
            "lengths": dense((self.batch,), "int32"),
            "slots": dense((self.rows, self.width), self.accumulator),
            "before": dense(units if self.gates > 1 else (0,), self.accumulator),
            "matrix": dense(units, self.dtype),
        }


def layer_of(inputs: Inputs, options: Options) -> Layer:
    input, _, weight_hh, _, _, reverse, *_, lengths, offsets = inputs
    cell, _, batch_first, _ = options
    if offsets and lengths:
        steps, batch = offsets.shape[0] - 1, lengths.shape[0]
    else:
        steps, batch = input.shape[1::-1] if batch_first else input.shape[:2]
    return Layer(
        cell,
        input.dtype,
        checks.accumulator(input),
        steps,
        batch,
        count(input.shape[:-1]),
        input.shape[-1],
        weight_hh.shape[-1] if weight_hh.shape else 0,
        1 if reverse is None else 2,
        batch_first,
        offsets is not None,
    )


def describe(specs: Inputs, options: Options) -> Outputs:
    input, *parameters, h_0, c_0, lengths, _ = specs
    checks.require_float("input", input)
    layer, (_, number, _, check) = layer_of(specs, options), options
    if not (1 <= layer.features <= MAX_FEATURES and 1 <= layer.hidden <= MAX_FEATURES):
        raise ValueError(
            f"input's features and weight_hh_l{number}'s units must each number 1 to "
            f"{MAX_FEATURES}, but there are {layer.features} and {layer.hidden}"
        )
    if layer.rows > MAX_ROWS or layer.batch > MAX_ROWS // 2 or layer.steps > MAX_ROWS:
        raise ValueError(
            f"input has shape {input.shape}, over the limit of {MAX_ROWS} steps in all"
        )

    def require(name: str, spec: Spec | None, *shape: int) -> None:
        checks.require_type_of(input, {name: spec})
        if spec is not None and spec.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape}, for {layer.hidden} units and an input of shape "
                f"{input.shape}, but has {spec.shape}"
            )

    ends = [(layer.features,), (layer.hidden,), (), ()]
    for index in sorted(range(len(parameters)), key=lambda index: index != 1):  # the units first
        name = f"{KINDS[index % 4]}_l{number}{'_reverse' * (index // 4)}"
        require(name, parameters[index], layer.gates * layer.hidden, *ends[index % 4])
    state = dense((layer.directions, layer.batch, layer.hidden), input.dtype)
    require("hx", h_0, *state.shape)
    require("hx", c_0, *state.shape)
    checks.require_lengths(lengths, (layer.batch,))
    output = dense((*input.shape[:-1], layer.directions * layer.hidden), input.dtype)
    return Outputs(
        (output, state, state) if layer.cell == "lstm" else (output, state),
        (*(spec and dense(spec.shape, spec.dtype) for spec in specs[:-2]), None, None),
        layer.saved(),
        # The later layers have the same lengths.
        check=Check(check) if lengths and not layer.is_packed and number == 0 else None,
    )
