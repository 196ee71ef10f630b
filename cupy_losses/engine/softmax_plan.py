"""The launches of cross-entropy: the label check, one of three schedules, and the sum."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from math import isnan

from ..interop.context import Context
from ..interop.op import Backward, Forward, Options, Outputs, Specs
from ..interop.spec import Spec
from . import schedules
from .grid import total_launcher
from .labels import LabelCheck, checked_bytes, label_rule
from .softmax import PER_CALL, MainKernel, Settings, totals_end

# From this many classes on, forward saves four values a position, which spares backward a
# reduction. For fewer, recomputing them costs less than their traffic.
SAVES_TOTALS_FROM = 2048


def saved_offsets(input: Spec, labels: Spec, classes: int, positions: int) -> tuple[int, int]:
    """Of the checked labels, which follow a Header and any Totals, and of their end."""
    start = totals_end(input, positions if classes >= SAVES_TOTALS_FROM else 0)
    return start, start + checked_bytes(labels, classes)


class CrossEntropyPlan:
    only_launches = True

    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        input, target, weight, normalizer = specs
        device = context.device
        assert input is not None
        assert target is not None
        settings = Settings(*options)
        soft, labels = settings.is_soft(target), settings.labels_in(target)
        self._reduced = reduced = settings.reduction != "none"
        self._is_empty = 0 in input.shape

        main = MainKernel(device, specs, outputs.gradients, settings, schedules.choose)
        self.schedule, self.program, classes = main.schedule, main.program, main.classes
        self._grid = grid = main.grid(classes >= SAVES_TOTALS_FROM, (*PER_CALL, "check"))
        self._checked = 0 if soft else saved_offsets(input, labels, classes, main.positions)[0]
        # The guess outlives a change of batch size or sequence length.
        self.guess_key: Hashable = (classes, input.dtype, options)
        self.one_pass: Collection[int] = (0, 1) if reduced else ()

        mean = settings.reduction == "mean"
        self._denominator = float(main.positions if classes else 0) if mean else 1.0
        can_host = grid.is_one_wave and main.schedule.cluster == 1
        self._check = LabelCheck(
            device,
            main.program,
            labels,
            label_rule(labels, classes, settings.ignore_index),
            weight.strides[0] if weight else 0,
            reduced=reduced or settings.selects,
            divide_by_weight=mean and not soft and normalizer is None,
            zero_if_none_kept=not soft
            and (normalizer is not None or (settings.zero_if_all_ignored and main.positions > 0)),
            argument=settings.argument,
            shifts=settings.shifts,
            host=(grid.blocks, main.schedule.threads) if can_host else None,
        )

        # A small grid's last block adds up the loss, which saves a launch but delays every block.
        self._total = None
        if reduced and not grid.is_one_wave:
            self._total = total_launcher(device, outputs.result.dtype, grid.blocks)
        self.scratch_bytes = max(self._check.scratch_bytes, grid.sums_bytes if reduced else 0)

    def forward(self, call: Forward) -> None:
        stream, result, saved, scratch = call.stream, call.result, call.saved, call.scratch
        x, target, weight, normalizer = call.inputs
        x_grad, target_grad, _, _ = call.gradients
        checked, denominator = self._checked and saved + self._checked, self._denominator
        check = self._check.start(call, target, saved, checked, weight, normalizer, denominator)
        launch = self._grid.one_pass if x_grad or target_grad else self._grid.loss_only
        losses, total = (scratch, 0 if self._total else result) if self._reduced else (result, 0)
        addresses = (x, checked or target, weight, saved, x_grad, target_grad)
        launch(stream, *addresses, call.assumed, losses, total, 0, 0, 0, 0, check)
        if self._total:
            self._total(stream, scratch, saved, result)

    def write_gradient(self, call: Forward, shares: int) -> None:
        """Forward's main kernel once more, for the gradient of labels that have been checked."""
        (x, _, weight, _), saved = call.inputs, call.saved
        addresses = x, saved + self._checked, weight, saved, call.gradients[0], 0
        self._grid.one_pass(
            call.stream, *addresses, call.assumed, call.scratch, 0, 0, 0, 0, shares, b""
        )

    def backward(self, call: Backward, shares: int = 0) -> None:
        x, target, weight, _ = call.inputs
        x_grad, target_grad, _, _ = call.gradients
        if self._is_empty or not (x_grad or target_grad):
            return
        launch = self._grid.backward if isnan(call.assumed) else self._grid.verify
        checked = self._checked and call.saved + self._checked
        addresses = (x, checked or target, weight, call.saved, x_grad, target_grad)
        launch(call.stream, *addresses, call.assumed, 0, 0, *call.upstream_fields, shares, b"")
