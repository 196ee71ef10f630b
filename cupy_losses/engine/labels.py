"""Launches the kernels of labels.cuh: the label check before a loss."""

from __future__ import annotations

from collections.abc import Sequence

from ..interop.op import Forward
from ..interop.reports import ARGUMENTS
from ..interop.spec import FLOATS, INTEGERS, Spec, count, memory_order
from ..kernels_cu.runtime.arguments import Arguments, Value
from ..kernels_cu.runtime.device import Device, Launch
from ..kernels_cu.runtime.sources import Program, source_of
from .grid import block_for
from .positions import axes_of, encode
from .schedules import ceil_div

NO_LABELS = Spec((0,), (0,), "int64")

_CENSUS_BYTES, HEADER_BYTES = 16, 32
_LABELS_PER_THREAD = 16  # with no more than this in one block, a second launch would cost more
_FUSED_READS = 2**20  # of labels, by all the blocks of a main kernel that does the check
_SETTINGS = "Acc", "Label", "Checked", "Weight", "Normalizer", "kWeighted", "kOperands"
_CHECK_FIELDS = (
    *("labels", "checked", "weight", "normalizer", "denominator"),
    *("counts", "header", "mailbox"),
)


def checked_type(classes: int) -> str:
    """`Checked` in labels.cuh."""
    return "int8" if classes <= 2**7 else "int16" if classes <= 2**15 else "int32"


def checked_bytes(labels: Spec, classes: int) -> int:
    return count(labels.shape) * INTEGERS[checked_type(classes)]


def holds(dtype: str, value: int) -> bool:
    """Labels compare by value: -100 is no uint8, and not 156. Halves compare as float32."""
    if dtype in FLOATS:
        return abs(value) <= 2 ** (53 if dtype == "float64" else 24)
    values = 2 if dtype == "bool" else 256 ** INTEGERS[dtype]
    lowest = -values // 2 if dtype.startswith("int") else 0
    return bool(lowest <= value < lowest + values)


def label_rule(labels: Spec, classes: int, ignore_index: int) -> list[int]:
    """The fields of `LabelRule`."""
    return [classes, holds(labels.dtype, ignore_index), ignore_index % 2**64]


def share_rule(target: Spec, ignore_index: int | None) -> list[int]:
    """The same for a target with a value from 0 to 1 for each class."""
    return [*([2, False, 0] if ignore_index is None else label_rule(target, 2, ignore_index)), True]


def check_settings(labels: Spec | None, accumulator: str) -> dict[str, str | int]:
    """What labels.cuh needs besides kOperands, where no class weights or normalizer come in."""
    types = {"Acc": accumulator, "Label": (labels or NO_LABELS).dtype, "Checked": "int32"}
    return {**types, "Weight": "float32", "Normalizer": "int64", "kWeighted": False}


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
        zero_if_none_kept: bool = False,
        argument: str = "target",
        shifts: bool = False,
        in_memory_order: bool = False,  # quicker, but then it cannot leave the checked labels
        host: tuple[int, int] | None = None,
    ) -> None:
        """`program` is one that includes labels.cuh. `host` has the blocks and threads of a main
        kernel that can do the check itself, if it is small."""
        program = Program("ops/labels.cu", tuple(s for s in program.settings if s[0] in _SETTINGS))
        order = memory_order(labels) if in_memory_order else range(len(labels.shape))
        total = count(labels.shape)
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
            "zero_if_none_kept": zero_if_none_kept,
            "steps": labels.shape[-1] if shifts else 0,
            "parts": parts,
        }
        self.scratch_bytes = parts * _CENSUS_BYTES
        self._packer = None
        self._launches: list[Launch] = []
        is_run = len(axes_of(labels.shape, order, [labels])) == 1
        if host and is_run and total <= min(_FUSED_READS // host[0], host[1] * _LABELS_PER_THREAD):
            self._packer = Arguments(source_of(program), "check_labels").bind(fixed, _CHECK_FIELDS)
            return
        shapes = {"check_labels": (parts, threads)}
        shapes |= {"merge_checks": (1, block_for(device, parts))} if parts > 1 else {}
        for name, shape in shapes.items():
            self._launches.append(device.launcher(program, name, fixed, _CHECK_FIELDS, *shape))

    def start(
        self,
        call: Forward,
        labels: int,
        header: int,
        checked: int = 0,
        weight: int = 0,
        normalizer: float = 0,
        denominator: float = 1.0,
    ) -> bytes:
        """Launches the check, which uses the start of the scratch. If the host is to do it, this
        only returns its arguments.

        `normalizer` is an address, or a float that replaces `denominator`.
        """
        if type(normalizer) is float:
            normalizer, denominator = 0, normalizer
        mailbox = call.ticket.address if call.ticket else 0
        values = labels, checked, weight, normalizer, denominator, call.scratch, header, mailbox
        if self._packer:
            return self._packer.head + self._packer.pack(*values)
        for launch in self._launches:
            launch(call.stream, *values)
        return b""


class LengthCheck:
    """The same check for the lengths of padded rows, which may be from 0 to `longest`."""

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
        self.scratch_bytes = self._check.scratch_bytes + HEADER_BYTES

    def start(self, call: Forward, lengths: int) -> None:
        self._check.start(call, lengths, header=call.scratch + self._check.scratch_bytes)
