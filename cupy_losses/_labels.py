"""Launches the kernels of labels.cuh: the label check before a loss."""

from __future__ import annotations

from collections.abc import Sequence

from ._grid import block_for
from ._positions import axes_of, encode
from ._schedules import ceil_div
from .interop.op import Forward
from .interop.reports import ARGUMENTS
from .interop.spec import INTEGERS, Spec, count, memory_order
from .kernels_cu.arguments import Value
from .kernels_cu.device import Device
from .kernels_cu.sources import Program

NO_LABELS = Spec((0,), (0,), "int64")

_CENSUS_BYTES, _HEADER_BYTES = 16, 32
_LABELS_PER_THREAD = 16  # with no more than this in one block, a second launch would cost more
_FUSED_READS = 2**20  # of labels, by all the blocks of a main kernel that does the check
_CHECK_FIELDS = (
    *("labels", "checked", "weight", "normalizer", "denominator"),
    *("censuses", "header", "mailbox"),
)


def checked_type(classes: int) -> str:
    """`Checked` in labels.cuh."""
    return "int8" if classes <= 2**7 else "int16" if classes <= 2**15 else "int32"


def checked_bytes(labels: Spec, classes: int) -> int:
    return count(labels.shape) * INTEGERS[checked_type(classes)] if labels.dtype in INTEGERS else 0


def label_rule(labels: Spec, classes: int, ignore_index: int) -> list[int]:
    """The fields of `LabelRule`. Labels compare by value: -100 is no uint8, and not 156."""
    values = 256 ** INTEGERS[labels.dtype]
    lowest = 0 if labels.dtype.startswith("u") else -values // 2
    return [classes, lowest <= ignore_index < lowest + values, ignore_index % 2**64]


def label_fields(
    program: Program, labels: Spec, rule: list[int], argument: str, order: Sequence[int] = ()
) -> dict[str, Value]:
    """What a kernel needs to read labels and to report a bad one."""
    operands = int(dict(program.settings)["kOperands"])  # of which it uses the first
    axes = axes_of(labels.shape, order or range(len(labels.shape)), [labels] * operands)
    return {
        "positions": encode(axes),
        "rule": rule,
        "rank": len(labels.shape),
        "shape": labels.shape,
        "argument": ARGUMENTS.index(argument),
    }


class LabelCheck:
    """Looks for bad labels, and writes the header that the main kernel divides by."""

    def __init__(
        self,
        device: Device,
        program: Program,
        labels: Spec,
        rule: list[int],
        weight_stride: int,
        *,
        reduced: bool,
        divide_by_weight: bool,
        argument: str = "target",
        shifts: bool = False,
        in_memory_order: bool = False,  # quicker, but then it cannot leave the checked labels
    ) -> None:
        order = memory_order(labels) if in_memory_order else range(len(labels.shape))
        total = count(labels.shape)
        self._total, self._is_run = total, len(axes_of(labels.shape, order, [labels])) == 1
        threads = block_for(device, ceil_div(total, 4))
        parts = 1
        if total > threads * _LABELS_PER_THREAD:
            most = min(2 * device.limits.multiprocessors, device.limits.max_grid[0])
            parts = min(ceil_div(total, threads * 4), most)
        fixed = label_fields(program, labels, rule, argument, order) | {
            "order": order,
            "weight_stride": weight_stride,
            "reduced": reduced,
            "divide_by_weight": divide_by_weight,
            "steps": labels.shape[-1] if shifts else 0,
            "parts": parts,
        }
        self._packer = device.kernel(program, "check_labels").arguments.bind(fixed, _CHECK_FIELDS)
        self._launches = [
            device.launcher(program, "check_labels", fixed, _CHECK_FIELDS, parts, threads)
        ]
        if parts > 1:
            merge = 1, block_for(device, parts)
            self._launches.append(
                device.launcher(program, "merge_checks", fixed, _CHECK_FIELDS, *merge)
            )
        self.scratch_bytes = parts * _CENSUS_BYTES

    def fits_in(self, blocks: int, threads: int) -> bool:
        """Whether a main kernel of this size had better do the check than follow its launch."""
        most = min(threads * _LABELS_PER_THREAD, _FUSED_READS // blocks)
        return self._is_run and self._total <= most

    def start(
        self,
        call: Forward,
        labels: int,
        header: int,
        checked: int = 0,
        weight: int = 0,
        normalizer: float = 0,
        denominator: float = 1.0,
        is_fused: bool = False,
    ) -> bytes:
        """Launches the check, which uses the start of the scratch. If it `is_fused`, this only
        returns its arguments, for the main kernel.

        `normalizer` is an address, or a float that replaces `denominator`.
        """
        if type(normalizer) is float:
            normalizer, denominator = 0, normalizer
        mailbox = call.ticket.address if call.ticket else 0
        values = labels, checked, weight, normalizer, denominator, call.scratch, header, mailbox
        if is_fused:
            return self._packer.head + self._packer.pack(*values)
        for launch in self._launches:
            launch(call.stream, *values)
        return b""


class LengthCheck:
    """The same check for the lengths of padded rows, which may be from 0 to `longest`."""

    @staticmethod
    def settings(lengths: Spec | None, accumulator: str) -> dict[str, str | int]:
        """What labels.cuh needs, besides kOperands."""
        types = {"Acc": accumulator, "Label": (lengths or NO_LABELS).dtype, "Checked": "int32"}
        return {**types, "Weight": "float32", "Normalizer": "int64", "kWeighted": False}

    def __init__(self, device: Device, program: Program, lengths: Spec, longest: int) -> None:
        self._check = LabelCheck(
            device,
            program,
            lengths,
            [longest + 1],
            0,
            reduced=False,
            divide_by_weight=False,
            argument="lengths",
        )
        self.scratch_bytes = self._check.scratch_bytes + _HEADER_BYTES

    def start(self, call: Forward, lengths: int) -> None:
        self._check.start(call, lengths, header=call.scratch + self._check.scratch_bytes)
