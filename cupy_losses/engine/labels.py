"""The check of labels, or of lengths, that runs on the device before a loss: see labels.cuh."""

from __future__ import annotations

import struct
from enum import Enum
from functools import cache
from typing import NamedTuple

from ..interop.plan import Plan
from ..interop.reports import Report, message_number
from ..interop.spec import FLOATS, INTEGERS, Spec, count, dense, memory_order
from ..kernels_cu.runtime.arguments import Value
from ..kernels_cu.runtime.sources import program_of
from .positions import axes_of, encode
from .schedules.layout import block_for, ceil_div
from .structs import structs

_LABELS_PER_THREAD = 16  # with no more than this in one block, a second launch would cost more
_FUSED_READS = 2**20  # of labels, by all the blocks of a main kernel that does the check


class Kind(Enum):
    CLASSES = "from 0 to below the bound"
    LENGTHS = "likewise"
    SHARES = "from 0 to 1, for each class"
    MASK = "any weight, of which 0 is ignored"


class Labels(NamedTuple):
    array: Spec
    bound: int  # such as the number of classes
    ignore_index: int | None = None
    argument: str = "target"  # what errors call them
    kind: Kind = Kind.CLASSES
    shifts: bool = False  # a position's label is the next in the last axis

    @property
    def checked(self) -> Spec:
        """As the check leaves them for the loss."""
        dtype = "int8" if self.bound <= 2**7 else "int16" if self.bound <= 2**15 else "int32"
        return dense(self.array.shape, dtype)

    @property
    def can_ignore(self) -> bool:
        """Labels compare by value: -100 is no uint8, and not 156. Halves compare as float32."""
        dtype, value = self.array.dtype, self.ignore_index
        if value is None or dtype in FLOATS:
            return value is not None and abs(value) <= 2 ** (53 if dtype == "float64" else 24)
        values = 2 if dtype == "bool" else 256 ** INTEGERS[dtype]
        lowest = -values // 2 if dtype.startswith("int") else 0
        return bool(lowest <= value < lowest + values)

    @property
    def rule(self) -> dict[str, Value]:
        return {
            "classes": self.bound,
            "can_ignore": self.can_ignore,
            "ignore_index": (self.ignore_index or 0) % 2**64,
            "takes_shares": self.kind is Kind.SHARES,
        }


NO_LABELS = Labels(Spec((0,), (0,), "int64"), 0)


def shares(target: Spec, ignore_index: int | None = None) -> Labels:
    return Labels(target, 2, ignore_index, kind=Kind.SHARES)


def mask_of(mask: Spec) -> Labels:
    return Labels(mask, 1, 0, "mask", Kind.MASK)


def lengths_up_to(longest: int, lengths: Spec | None) -> Labels:
    return Labels(lengths or NO_LABELS.array, longest + 1, None, "lengths", Kind.LENGTHS)


@cache
def _message(argument: str, kind: Kind, dtype: str) -> int:
    def wording(report: Report) -> str:
        code = "d" if dtype in FLOATS else "q" if dtype.startswith("int") else "Q"
        [label] = struct.unpack(code, struct.pack("Q", report.value))
        where = f"[{', '.join(map(str, report.position))}]" if report.position else ""
        found = f"{argument}{where} is {f'{label:.9g}' if code == 'd' else label}"
        if kind is Kind.LENGTHS:
            return f"{found}, but a length must be from 0 to the padded length, {report.bound - 1}"
        rule = f"at least 0 and below {report.bound}"
        if dtype in FLOATS:
            rule = "from 0 to 1" if kind is Kind.SHARES else f"a whole number, {rule}"
        return (
            f"{found}, out of range for {report.bound} classes: a label must be {rule}, or equal "
            f"to ignore_index"
        )

    return message_number(wording)


class Reduction(NamedTuple):
    name: str
    normalizer: Spec | None = None  # replaces the mean's denominator
    zero_if_all_ignored: bool = False  # where torch has no such loss, whose NaN would be expected


def header(accumulator: str) -> Spec:
    """What a check leaves for the loss to divide by."""
    return structs("math/labels.cuh", "Header", accumulator)


class LabelCheck(NamedTuple):
    labels: Labels
    accumulator: str
    reduction: Reduction = Reduction("none")  # a bad label spoils a reduced loss whole
    weight: Spec | None = None  # of each class
    positions: int | None = None  # that the mean is over, if not the kept labels

    @property
    def settings(self) -> dict[str, str | int]:
        """What labels.cuh needs."""
        normalizer = self.reduction.normalizer
        return {
            "Acc": self.accumulator,
            "Label": self.labels.array.dtype,
            "Checked": self.labels.checked.dtype,
            "Weight": self.weight.dtype if self.weight else "float32",
            "Normalizer": normalizer.dtype if normalizer and not normalizer.is_number else "int64",
            "kWeighted": self.weight is not None,
            "kLabelsAreMask": self.labels.kind is Kind.MASK,
        }

    def fields(self, plan: Plan, header: Spec, checked: Spec | None) -> dict[str, Value]:
        """Of `CheckArgs`. Shares are taken in memory order, and leave nothing `checked`."""
        labels, (name, normalizer, zero_if_all_ignored) = self.labels, self.reduction
        array, is_counted = labels.array, self.positions is None
        order = memory_order(array) if labels.kind is Kind.SHARES else range(len(array.shape))
        fields: dict[str, Value] = {
            "positions": encode(axes_of(array.shape, order, [array])),
            "order": order,
            "rule": labels.rule,
            "rank": len(array.shape),
            "shape": array.shape,
            "message": _message(labels.argument, labels.kind, array.dtype),
            "reduced": name != "none",
            "divide_by_weight": name == "mean" and is_counted and not normalizer,
            "zero_if_none_kept": is_counted
            and (normalizer is not None or (zero_if_all_ignored and 0 not in array.shape)),
            "steps": array.shape[-1] if labels.shifts else 0,
            "labels": array.at,
            "checked": checked and checked.at,
            "denominator": self.positions if name == "mean" else 1,
            "header": header.at,
            "mailbox": plan.mailbox,
        }
        if self.weight:
            fields |= {"weight": self.weight.at, "weight_stride": self.weight.strides[0]}
        if normalizer:
            fields["denominator" if normalizer.is_number else "normalizer"] = normalizer.at
        return fields

    def fits(self, blocks: int, threads: int) -> bool:
        """Whether each block of a main kernel can do it all, in place of a launch."""
        array = self.labels.array
        is_run = len(axes_of(array.shape, range(len(array.shape)), [array])) == 1
        most = min(_FUSED_READS // blocks, threads * _LABELS_PER_THREAD)
        return is_run and count(array.shape) <= most

    def launch(self, plan: Plan, to: Spec | None = None, checked: Spec | None = None) -> None:
        """Writes the header `to`, and perhaps the `checked` labels."""
        limits, total = plan.limits, count(self.labels.array.shape)
        threads, parts = block_for(limits, ceil_div(total, 4)), 1
        fields = self.fields(plan, to or plan.temporary(header(self.accumulator)), checked)
        if total > threads * _LABELS_PER_THREAD:
            most = min(2 * limits.multiprocessors, limits.max_grid[0])
            parts = min(ceil_div(total, threads * 4), most)
            counts = structs("math/labels.cuh", "LabelCount", self.accumulator, parts)
            fields["counts"] = plan.temporary(counts).at
        program = program_of("ops/labels.cu", **self.settings)
        plan.launch(program, "check_labels", parts, threads, parts=parts, **fields)
        if parts > 1:
            plan.launch(program, "merge_checks", 1, block_for(limits, parts), parts=parts, **fields)
