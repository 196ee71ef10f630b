"""The settings and arguments of cross_entropy.cuh, for every loss that includes it."""

from __future__ import annotations

from typing import NamedTuple

from . import _schedules
from ._checks import accumulator
from ._positions import axes_of, encode
from ._schedules import Schedule
from .interop.op import Outputs, Specs
from .interop.spec import ITEMSIZE, NUMBER, Spec, dense, memory_order
from .kernels_cu.arguments import Value
from .kernels_cu.sources import Program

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
    temperature: float = 1.0
    sign: float = 1.0  # of the result
    # What errors call the target. With "labels", a position's label is the next in the last axis.
    argument: str = "target"
    sharded: bool = False


def class_axis(input: Spec, class_dim: int) -> int:
    return class_dim % len(input.shape)


def layout_of(
    input: Spec,
    target: Spec,
    soft: bool,
    axis: int,
    outputs: Outputs,
    is_capped: bool = False,
    by_images: bool = False,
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
    used, size = 2 if soft else 1, ITEMSIZE[input.dtype]
    return _schedules.Layout(
        input.shape[axis],
        axes,
        operands[:used],
        operands[2 : 4 if target_grad else 3],
        ITEMSIZE[outputs.result.dtype],
        is_costly=not soft and (input.dtype == "float64" or (is_capped and size == 2)),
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
        "kZLoss": settings.z_loss > 0,
        "kFocal": settings.gamma > 0,
        "kSelects": settings.selects,
        "kTempered": settings.temperature != 1,
        "kShifted": settings.argument == "labels",
        "kSharded": settings.sharded,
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
        "target_share": settings.sign * (1 - settings.label_smoothing),
        "uniform_share": settings.label_smoothing / max(classes, 1),
        "cap": settings.softcap or 1.0,
        "inverse_cap": 1 / (settings.softcap or 1.0),
        "z_loss": settings.z_loss,
        "gamma": settings.gamma,
        "sharpness": 1 / settings.temperature,
        "classes": classes,
        "reduced": settings.reduction != "none",
    }


def fields_of_layout(layout: _schedules.Layout, schedule: Schedule) -> dict[str, Value]:
    strides = [0] * 4
    for operand in layout.reads + layout.writes:
        strides[operand.slot] = operand.class_stride
    return {"positions": encode(layout.axes), "class_stride": strides, "on_chip": schedule.on_chip}
