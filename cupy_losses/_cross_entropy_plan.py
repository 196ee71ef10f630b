"""The launches of cross-entropy: the label check, one of three schedules, and the sum."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from math import isnan

from . import _schedules
from ._cross_entropy_kernel import (
    PER_CALL,
    Settings,
    class_axis,
    fields_of,
    fields_of_layout,
    layout_of,
    program_of,
    variant_of,
)
from ._grid import Grid, total_launcher
from ._labels import NO_LABELS, LabelCheck, label_rule
from .interop.op import Backward, Forward, Options, Outputs, Specs
from .interop.site import Site
from .interop.spec import FLOATS, ITEMSIZE

# From this many classes on, forward saves four values a position, which spares backward a
# reduction. For fewer, recomputing them costs less than their traffic.
SAVES_TOTALS_FROM = 2048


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
        self._shift, steps = 0, 1  # bytes to the label of a position from its own, and how many
        if settings.argument == "labels":
            *batch, steps = labels.shape
            self._shift = labels.strides[-1] * ITEMSIZE[labels.dtype] if steps > 1 else 0
            labels = labels._replace(shape=(*batch, max(steps - 1, 0)))
        weight_stride = weight.strides[0] if weight else 0
        self._reduced = reduced = settings.reduction != "none"
        self._is_empty = 0 in input.shape

        layout = layout_of(input, target, soft, axis, outputs, bool(settings.softcap))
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
            argument=settings.argument,
        )

        saves_totals = classes >= SAVES_TOTALS_FROM
        kernel = device.kernel(program, f"cross_entropy{schedule.entry_suffix}")
        fields = fields_of(classes, rule, weight, settings) | fields_of_layout(layout, schedule)
        fields |= {"saves_totals": saves_totals, "extra": [max(steps, 1)]}
        packer = kernel.arguments.bind(fields, PER_CALL)

        self._grid = grid = Grid(kernel, packer, schedule, layout.positions, not saves_totals)
        # A small grid's last block adds up the loss, which saves a launch but delays every block.
        self._total = None
        if reduced and not grid.is_one_wave:
            self._total = total_launcher(device, program, grid.blocks)
        self.scratch_bytes = max(self._check.scratch_bytes, 8 * grid.blocks if reduced else 0)

    def forward(self, call: Forward) -> None:
        stream, result, saved, scratch = call.stream, call.result, call.saved, call.scratch
        x, target, weight, normalizer = call.inputs
        x_grad, target_grad, _, _ = call.gradients
        target, denominator = target + self._shift, self._denominator
        box = self._check.start(
            stream, call.capturing, target, weight, normalizer, denominator, scratch, saved
        )
        launch = self._grid.one_pass if x_grad or target_grad else self._grid.loss_only
        losses, total = (scratch, 0 if self._total else result) if self._reduced else (result, 0)
        addresses = (x, target, weight, saved, x_grad, target_grad)
        launch(stream, *addresses, call.assumed, losses, total, 0, 0, 0, 0)
        if self._total:
            self._total(stream, scratch, saved, result)
        if box:
            box.wait()

    def write_gradient(self, call: Forward, shares: int) -> None:
        """Forward's main kernel once more, for the gradient of labels that have been checked."""
        addresses = *call.inputs[:3], call.saved, call.gradients[0], 0
        self._grid.one_pass(call.stream, *addresses, call.assumed, call.scratch, 0, 0, 0, 0, shares)

    def backward(self, call: Backward, shares: int = 0) -> None:
        x, target, weight, _ = call.inputs
        x_grad, target_grad, _, _ = call.gradients
        if self._is_empty or not (x_grad or target_grad):
            return
        launch = self._grid.backward if isnan(call.assumed) else self._grid.verify
        addresses = (x, target + self._shift, weight, call.saved, x_grad, target_grad)
        launch(call.stream, *addresses, call.assumed, 0, 0, *call.upstream_fields, shares)
