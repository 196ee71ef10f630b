"""The launches of cross-entropy: the label check, one of three schedules, and the sum."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from . import _schedules
from ._grid import Grid, total_launcher
from ._labels import NO_LABELS, LabelCheck, label_rule
from ._positions import axes_of, encode
from .interop.op import Addresses, Options, Outputs, Specs
from .interop.site import Site
from .interop.spec import FLOATS, ITEMSIZE, NUMBER, Spec, dense, memory_order
from .kernels_cu.device import Stream
from .kernels_cu.sources import Program

# From this many classes on, forward saves four values a position, which spares backward a
# reduction. For fewer, recomputing them costs less than their traffic.
SAVES_TOTALS_FROM = 2048

_OPERANDS = 5  # `Operand` in cross_entropy.cuh
_PER_CALL = (
    *("input", "target", "weight", "saved", "input_grad", "target_grad"),
    *("assumed", "losses", "total", "upstream", "upstream_stride", "hint"),
)


class Settings(NamedTuple):
    """The options of `cross_entropy`, checked."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    z_loss: float
    class_dim: int
    check: str


def class_axis(input: Spec, class_dim: int) -> int:
    return class_dim % len(input.shape)


def _layout(input: Spec, target: Spec, axis: int, outputs: Outputs) -> _schedules.Layout:
    """The five operands of cross_entropy.cuh, in the input's order in memory."""

    def across_classes(spec: Spec) -> Spec:
        return spec._replace(strides=(*spec.strides[:axis], 0, *spec.strides[axis:]))

    soft = target.dtype in FLOATS
    input_grad, target_grad = outputs.gradients[:2]
    assert input_grad is not None
    specs = (
        input,
        target if soft else across_classes(target),
        input_grad,
        target_grad or input_grad,
        across_classes(dense(input.shape[:axis] + input.shape[axis + 1 :], outputs.result.dtype)),
    )
    axes = axes_of(input.shape, [dim for dim in memory_order(input) if dim != axis], specs)
    operands = [
        _schedules.Operand(slot, spec.strides[axis], ITEMSIZE[spec.dtype], spec.misalignment)
        for slot, spec in enumerate(specs[:4])
    ]
    used = 2 if soft else 1
    return _schedules.Layout(
        input.shape[axis],
        axes,
        operands[:used],
        operands[2 : 2 + used],
        ITEMSIZE[outputs.result.dtype],
    )


class CrossEntropyPlan:
    def __init__(self, site: Site, specs: Specs, options: Options, outputs: Outputs) -> None:
        input, target, weight, normalizer = specs
        device = site.device
        assert input is not None
        assert target is not None
        settings = Settings._make(options)
        soft, smoothed = target.dtype in FLOATS, settings.label_smoothing > 0
        axis = class_axis(input, settings.class_dim)
        classes = input.shape[axis]
        labels = NO_LABELS if soft else target
        weight_stride = weight.strides[0] if weight else 0
        self._reduced = reduced = settings.reduction != "none"
        self._is_empty = 0 in input.shape
        self._has_number = normalizer is NUMBER

        layout = _layout(input, target, axis, outputs)
        self.schedule = schedule = _schedules.choose(layout, device.limits)
        variant: dict[str, str | int] = {
            "Real": input.dtype,
            "Acc": outputs.result.dtype,
            "Target": target.dtype,
            "Label": labels.dtype,
            "Weight": weight.dtype if weight else "float32",
            "Normalizer": normalizer.dtype if normalizer and not self._has_number else "int64",
            "kOperands": _OPERANDS,
            "kSoft": soft,
            "kWeighted": weight is not None,
            "kSmoothed": smoothed and not soft,
            "kCapped": settings.softcap is not None,
            "kThreads": schedule.threads,
            "kResidentBlocks": schedule.resident,
            **schedule.settings,
        }
        self.program = program = Program(
            f"cross_entropy_{schedule.name}.cu", tuple(variant.items()), schedule.cluster
        )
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
            reduced=reduced,
            divide_by_weight=mean and not soft and normalizer is None,
            deferred=settings.check == "deferred",
        )

        saves_totals = classes >= SAVES_TOTALS_FROM
        kernel = device.kernel(program, f"cross_entropy{schedule.entry_suffix}")
        class_strides = [0] * 4
        for operand in layout.reads + layout.writes:
            class_strides[operand.slot] = operand.class_stride
        packer = kernel.arguments.bind(
            {
                "positions": encode(layout.axes),
                "rule": rule,
                "class_stride": class_strides,
                "weight_stride": weight_stride,
                "target_share": 1 - settings.label_smoothing,
                "uniform_share": settings.label_smoothing / max(classes, 1),
                "cap": settings.softcap or 1.0,
                "inverse_cap": 1 / (settings.softcap or 1.0),
                "z_loss": settings.z_loss,
                "classes": classes,
                "reduced": reduced,
                "saves_totals": saves_totals,
                "on_chip": schedule.on_chip,
            },
            _PER_CALL,
        )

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
        launch(
            stream, x, target, weight, saved, x_grad, target_grad, assumed, losses, total, 0, 0, 0
        )
        if self._total:
            self._total(stream, scratch, saved, result)
        if box:
            box.wait()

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
    ) -> None:
        x, target, weight, _ = inputs
        x_grad, target_grad, _, _ = gradients
        if self._is_empty or not (x_grad or target_grad):
            return
        launch = self._grid.verify if assumed == assumed else self._grid.backward  # NaN: no guess
        addresses = (x, target, weight, saved, x_grad, target_grad)
        launch(stream, *addresses, assumed, 0, 0, upstream, upstream_stride, hint)
