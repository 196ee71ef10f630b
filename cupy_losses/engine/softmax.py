"""The settings and arguments of cross_entropy.cuh, for every loss that includes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..interop.op import Specs
from ..interop.spec import FLOATS, ITEMSIZE, NUMBER, Spec, dense, memory_order
from ..kernels_cu.runtime.arguments import Value
from ..kernels_cu.runtime.device import Device
from ..kernels_cu.runtime.limits import DeviceLimits
from ..kernels_cu.runtime.sources import Program
from . import schedules
from .checks import accumulator
from .grid import Grid
from .labels import NO_LABELS, checked_type
from .positions import axes_of, encode
from .schedules import Layout, Schedule

MAX_CLASSES = 2**30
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
    check: str = "auto"
    gamma: float = 0.0
    # For a loss that selects positions. Under "none" an ignored one gets -1, and a bad label spoils
    # them all. A reduced plan takes each position's share of the loss.
    selects: bool = False
    temperature: float = 1.0
    sign: float = 1.0  # of the result
    argument: str = "target"  # what errors call the labels
    shifts: bool = False  # a position's label is the next in the last axis
    sharded: bool = False
    is_label_map: bool = False  # the target holds labels, whatever its type
    zero_if_all_ignored: bool = False  # where torch has no such loss, whose NaN would be expected

    def is_soft(self, target: Spec) -> bool:
        """Whether the target holds probabilities."""
        return target.dtype in FLOATS and not self.is_label_map

    def labels_in(self, target: Spec) -> Spec:
        return NO_LABELS if self.is_soft(target) else target


def class_axis(input: Spec, class_dim: int) -> int:
    return class_dim % len(input.shape)


def layout_of(
    input: Spec, probabilities: Spec | None, axis: int, gradients: Specs, by_images: bool = False
) -> Layout:
    """The five operands of cross_entropy.cuh, in the input's order in memory. `by_images` keeps the
    first dimension outermost, and apart."""
    (input_grad, target_grad), acc = gradients[:2], accumulator(input)
    assert input_grad is not None
    result = dense((*input.shape[:axis], 1, *input.shape[axis + 1 :]), acc)
    specs = input, probabilities or input, input_grad, target_grad or input_grad, result
    outer = [0] if by_images else []
    inner = [dim for dim in memory_order(input) if dim != axis and dim not in outer]
    axes = axes_of(input.shape, inner, specs)
    if outer:
        axes = axes_of(input.shape, outer, specs) + axes
    operands = [
        schedules.Operand(slot, spec.strides[axis], ITEMSIZE[spec.dtype], spec.misalignment)
        for slot, spec in enumerate(specs[:4])
    ]
    long_dims = [dim for dim in outer + inner if input.shape[dim] > 1]
    return Layout(
        input.shape[axis],
        axes,
        operands[: 2 if probabilities else 1],
        operands[2 : 4 if target_grad else 3],
        ITEMSIZE[acc],
        is_in_order=long_dims == sorted(long_dims),
    )


def totals_end(input: Spec, positions: int) -> int:
    """The bytes of a saved Header and of the Totals of so many positions, which follow it."""
    return 4 * ITEMSIZE[accumulator(input)] * (1 + positions)


def variant_of(specs: Specs, classes: int, soft: bool, settings: Settings) -> dict[str, str | int]:
    """What cross_entropy.cuh needs, for its input, target, weight and normalizer."""
    input, target, weight, normalizer = specs
    assert input is not None
    assert target is not None
    checked = checked_type(MAX_CLASSES if settings.sharded else classes)
    return {
        "Real": input.dtype,
        "Acc": accumulator(input),
        "Target": target.dtype if soft else checked,
        "Label": (NO_LABELS if soft else target).dtype,
        "Checked": checked,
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
        "kSharded": settings.sharded,
    }


def program_of(variant: dict[str, str | int], schedule: Schedule, code: str = "") -> Program:
    sizes = {"kThreads": schedule.threads, "kResidentBlocks": schedule.resident}
    settings = tuple({**variant, **sizes, **schedule.settings}.items())
    return Program(f"traversal/cross_entropy_{schedule.name}.cu", settings, schedule.cluster, code)


def fields_of(classes: int, weight: Spec | None, settings: Settings) -> dict[str, Value]:
    """The fields of `Args` before those of each call. The caller replaces the first five."""
    return {
        **{"positions": (), "class_stride": (), "on_chip": 0, "extra": (), "saves_totals": False},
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


def fields_of_layout(layout: Layout, schedule: Schedule) -> dict[str, Value]:
    strides = [0] * 4
    for operand in layout.reads + layout.writes:
        strides[operand.slot] = operand.class_stride
    return {"positions": encode(layout.axes), "class_stride": strides, "on_chip": schedule.on_chip}


class MainKernel:
    """Cross-entropy itself on the schedule that `choose` gives, for arrays as in `variant_of`."""

    def __init__(
        self,
        device: Device,
        specs: Specs,
        gradients: Specs,
        settings: Settings,
        choose: Callable[[Layout, DeviceLimits], Schedule],
    ) -> None:
        input, target, weight, _ = specs
        assert input is not None
        assert target is not None
        soft, axis = settings.is_soft(target), class_axis(input, settings.class_dim)
        size = ITEMSIZE[input.dtype]
        layout = layout_of(input, target if soft else None, axis, gradients)._replace(
            is_costly=not soft and (size == 8 or (size == 2 and settings.softcap is not None))
        )
        self.classes, self.positions, self._device = layout.classes, layout.positions, device
        self.schedule = schedule = choose(layout, device.limits)
        self.program = program_of(variant_of(specs, self.classes, soft, settings), schedule)
        if settings.sharded:
            self.program = self.program._replace(file="ops/vocab_parallel.cu")
        self.fields = fields_of(self.classes, weight, settings) | fields_of_layout(layout, schedule)

    def grid(self, saves_totals: bool, per_call: Sequence[str] = PER_CALL, **fields: Value) -> Grid:
        kernel = self._device.kernel(self.program, f"cross_entropy{self.schedule.entry_suffix}")
        fields = self.fields | fields | {"saves_totals": saves_totals}
        packer = kernel.arguments.bind(fields, per_call)
        return Grid(kernel, packer, self.schedule, self.positions, not saves_totals)
