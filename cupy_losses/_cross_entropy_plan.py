"""The launches of cross-entropy: the label check, one of three schedules, and the sum."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from . import _schedules
from ._checks import accumulator
from ._grid import Grid, total_launcher
from ._labels import NO_LABELS, LabelCheck, label_rule
from ._positions import axes_of, encode
from ._schedules import Schedule
from .interop.op import Addresses, Options, Outputs, Specs
from .interop.site import Site
from .interop.spec import FLOATS, ITEMSIZE, NUMBER, Spec, dense, memory_order
from .kernels_cu.arguments import Value
from .kernels_cu.device import Stream
from .kernels_cu.sources import Program

# From this many classes on, forward saves four values a position, which spares backward a
# reduction. For fewer, recomputing them costs less than their traffic.
SAVES_TOTALS_FROM = 2048

_OPERANDS = 5  # `Operand` in cross_entropy.cuh
PER_CALL = (
    *("input", "target", "weight", "saved", "input_grad", "target_grad"),
    *("assumed", "losses", "total", "upstream", "upstream_stride", "hint", "more"),
)


class Settings(NamedTuple):
    """The options of `cross_entropy`, checked, and then those of the losses that build on it."""

    ignore_index: int
    reduction: str
    label_smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0
    class_dim: int = 1
    check: str = "now"
    gamma: float = 0.0
    # For a loss that selects positions. Under "none" an ignored one gets -1, and a bad label spoils
    # them all. A reduced plan takes each position's share of the loss.
    selects: bool = False


def class_axis(input: Spec, class_dim: int) -> int:
    return class_dim % len(input.shape)


def layout_of(
    input: Spec, target: Spec, soft: bool, axis: int, outputs: Outputs, by_images: bool = False
) -> _schedules.Layout:
    """The five operands of cross_entropy.cuh, in the input's order in memory. `by_images` keeps the
    first dimension outermost, and apart."""

    def across_classes(spec: Spec) -> Spec:
        return spec._replace(strides=(*spec.strides[:axis], 0, *spec.strides[axis:]))

    input_grad, target_grad = outputs.gradients[:2]
    assert input_grad is not None
    specs = (
        input,
        target if soft else across_classes(target),
        input_grad,
        target_grad or input_grad,
        across_classes(dense(input.shape[:axis] + input.shape[axis + 1 :], outputs.result.dtype)),
    )
    dims = [dim for dim in memory_order(input) if dim != axis and (dim or not by_images)]
    axes = (axes_of(input.shape, [0], specs) if by_images else []) + axes_of(
        input.shape, dims, specs
    )
    operands = [
        _schedules.Operand(slot, spec.strides[axis], ITEMSIZE[spec.dtype], spec.misalignment)
        for slot, spec in enumerate(specs[:4])
    ]
    used = 2 if soft else 1
    return _schedules.Layout(
        input.shape[axis],
        axes,
        operands[:used],
        operands[2 : 4 if target_grad else 3],
        ITEMSIZE[outputs.result.dtype],
    )


def variant_of(specs: Specs, labels: Spec, soft: bool, settings: Settings) -> dict[str, str | int]:
    """What cross_entropy.cuh needs, for its input, target, weight and normalizer."""
    input, target, weight, normalizer = specs
    assert input is not None
    assert target is not None
    return {
        "Real": input.dtype,
        "Acc": accumulator(input),
        "Target": target.dtype,
        "Label": labels.dtype,
        "Weight": weight.dtype if weight else "float32",
        "Normalizer": normalizer.dtype if normalizer and normalizer is not NUMBER else "int64",
        "kOperands": _OPERANDS,
        "kSoft": soft,
        "kWeighted": weight is not None,
        "kSmoothed": settings.label_smoothing > 0 and not soft,
        "kCapped": settings.softcap is not None,
        "kFocal": settings.gamma > 0,
        "kSelects": settings.selects,
    }


def program_of(variant: dict[str, str | int], schedule: Schedule, code: str = "") -> Program:
    sizes = {"kThreads": schedule.threads, "kResidentBlocks": schedule.resident}
    settings = tuple({**variant, **sizes, **schedule.settings}.items())
    return Program(f"cross_entropy_{schedule.name}.cu", settings, schedule.cluster, code)


def fields_of(
    classes: int, rule: list[int], weight: Spec | None, settings: Settings
) -> dict[str, Value]:
    """The fields of `Args` before those of each call. The caller replaces the first five."""
    return {
        **{"positions": (), "class_stride": (), "on_chip": 0, "extra": (), "saves_totals": False},
        "rule": rule,
        "weight_stride": weight.strides[0] if weight else 0,
        "target_share": 1 - settings.label_smoothing,
        "uniform_share": settings.label_smoothing / max(classes, 1),
        "cap": settings.softcap or 1.0,
        "inverse_cap": 1 / (settings.softcap or 1.0),
        "z_loss": settings.z_loss,
        "gamma": settings.gamma,
        "classes": classes,
        "reduced": settings.reduction != "none",
    }


def fields_of_layout(layout: _schedules.Layout, schedule: Schedule) -> dict[str, Value]:
    strides = [0] * 4
    for operand in layout.reads + layout.writes:
        strides[operand.slot] = operand.class_stride
    return {"positions": encode(layout.axes), "class_stride": strides, "on_chip": schedule.on_chip}


class CrossEntropyPlan:
    def __init__(self, site: Site, specs: Specs, options: Options, outputs: Outputs) -> None:
        input, target, weight, normalizer = specs
        device = site.device
        assert input is not None
        assert target is not None
        settings = Settings(*options)
        soft = target.dtype in FLOATS
        axis = class_axis(input, settings.class_dim)
        classes = input.shape[axis]
        labels = NO_LABELS if soft else target
        weight_stride = weight.strides[0] if weight else 0
        self._reduced = reduced = settings.reduction != "none"
        self._is_empty = 0 in input.shape
        self._has_number = normalizer is NUMBER

        layout = layout_of(input, target, soft, axis, outputs)
        self.schedule = schedule = _schedules.choose(layout, device.limits)
        self.program = program = program_of(variant_of(specs, labels, soft, settings), schedule)
        # The guess outlives a change of batch size or sequence length.
        self.guess_key: Hashable = (classes, input.dtype, options)
        self.one_pass: Collection[int] = (0, 1) if reduced else ()

        rule = label_rule(labels, classes, settings.ignore_index)
        mean = settings.reduction == "mean"
        self._denominator = float(layout.positions if classes else 0) if mean else 1.0
        self._check = LabelCheck(
            device,
            program,
            labels,
            rule,
            weight_stride,
            reduced=reduced or settings.selects,
            divide_by_weight=mean and not soft and normalizer is None,
            deferred=settings.check == "deferred",
        )

        saves_totals = classes >= SAVES_TOTALS_FROM
        kernel = device.kernel(program, f"cross_entropy{schedule.entry_suffix}")
        fields = fields_of(classes, rule, weight, settings) | fields_of_layout(layout, schedule)
        packer = kernel.arguments.bind(fields | {"saves_totals": saves_totals}, PER_CALL)

        self._grid = grid = Grid(kernel, packer, schedule, layout.positions, not saves_totals)
        # A small grid's last block adds up the loss, which saves a launch but delays every block.
        self._total = None
        if reduced and not grid.is_one_wave:
            self._total = total_launcher(device, program, grid.blocks)
        self.scratch_bytes = max(self._check.scratch_bytes, 8 * grid.blocks if reduced else 0)

    def forward(
        self,
        stream: Stream,
        capturing: bool,
        inputs: Addresses,
        result: int,
        saved: int,
        scratch: int,
        gradients: Addresses,
        assumed: float,
        arrays: object,
    ) -> None:
        x, target, weight, normalizer = inputs
        x_grad, target_grad, _, _ = gradients
        denominator = self._denominator
        if self._has_number:
            normalizer, denominator = 0, normalizer
        box = self._check.start(
            stream, capturing, target, weight, normalizer, denominator, scratch, saved
        )
        launch = self._grid.one_pass if x_grad or target_grad else self._grid.loss_only
        losses, total = (scratch, 0 if self._total else result) if self._reduced else (result, 0)
        addresses = (x, target, weight, saved, x_grad, target_grad)
        launch(stream, *addresses, assumed, losses, total, 0, 0, 0, 0)
        if self._total:
            self._total(stream, scratch, saved, result)
        if box:
            box.wait()

    def write_gradient(
        self,
        stream: Stream,
        inputs: Addresses,
        saved: int,
        scratch: int,
        to: int,
        assumed: float,
        shares: int,
    ) -> None:
        """Forward's main kernel once more, for the gradient of labels that have been checked."""
        self._grid.one_pass(stream, *inputs[:3], saved, to, 0, assumed, scratch, 0, 0, 0, 0, shares)

    def backward(
        self,
        stream: Stream,
        inputs: Addresses,
        saved: int,
        gradients: Addresses,
        assumed: float,
        upstream: int,
        upstream_stride: int,
        hint: int,
        arrays: object,
        shares: int = 0,
    ) -> None:
        x, target, weight, _ = inputs
        x_grad, target_grad, _, _ = gradients
        if self._is_empty or not (x_grad or target_grad):
            return
        launch = self._grid.verify if assumed == assumed else self._grid.backward  # NaN: no guess
        addresses = (x, target, weight, saved, x_grad, target_grad)
        launch(stream, *addresses, assumed, 0, 0, upstream, upstream_stride, hint, shares)
