"""The launches of Dice: the label check, the sums for each class, and the kernels around them."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import cache, partial
from math import inf, isnan, nan
from typing import NamedTuple

from ...engine import checks, schedules
from ...engine import softmax as entropy
from ...engine.grid import block_for
from ...engine.labels import LabelCheck, checked_bytes, label_rule, share_rule
from ...engine.schedules import ceil_div
from ...engine.sums import Sum
from ...interop.context import Context
from ...interop.op import Array, Backward, Forward, Options, Outputs, Specs
from ...interop.spec import ITEMSIZE, Spec, count, dense, offsets_of
from ...kernels_cu.runtime.device import Launch
from ...kernels_cu.runtime.sources import Program
from .label_maps import label_map

_WAVES = 2  # of forward's blocks, each of which ends by handing in a sum for each class
_TOTALS = ("sums", "weight", "result", "upstream", "upstream_stride", "header", "slopes")


class DiceSettings(NamedTuple):
    activation: str | None
    reduction: str
    check: str
    ignore_index: int
    include_background: bool
    batch: bool
    squared_pred: bool
    jaccard: bool
    skip_empty: bool
    smooth_nr: float
    smooth_dr: float
    alpha: float
    beta: float
    lambda_dice: float
    lambda_ce: float
    label_smoothing: float
    group: str | None
    replicas: int
    rank: int

    def first_class(self, classes: int) -> int:
        return 1 if classes > 1 and not self.include_background else 0


def target_of(input: Spec, target: Spec) -> tuple[Spec, bool]:
    """The target as the kernels read it, and whether it has a value for each class."""
    if input.shape[1] == 1 and len(target.shape) == len(input.shape) - 1:  # a mask
        shape, strides = (target.shape[0], 1, *target.shape[1:]), target.strides
        target = target._replace(shape=shape, strides=(strides[0], 0, *strides[1:]))
    if target.shape == input.shape:
        checks.require_dtype("target", target, ITEMSIZE, "floats, integers or booleans")
        return target, True
    return label_map(input, target), False


def saved_offsets(input: Spec, target: Spec, settings: DiceSettings) -> list[int]:
    """Of the check's header, of dice_totals.cuh's rows of sums and slopes, and of any labels."""
    target, is_dense = target_of(input, target)
    checked = 0 if is_dense else checked_bytes(target, input.shape[1])
    groups = 1 if settings.batch else input.shape[0]
    slopes = groups * (input.shape[1] + 1) * 2 * ITEMSIZE[checks.accumulator(input)]
    return offsets_of(32, groups * (3 * input.shape[1] + 3) * 8, slopes, checked)


class _Main(NamedTuple):
    """The kernel that reads the logits, for the sums or for the gradient."""

    launch: Launch
    verify: Launch  # with fewer blocks, which after a right guess exit sooner
    program: Program
    warps: int  # that work on a group


class DicePlan:
    only_launches = False

    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        (input, given, weight), settings = specs, DiceSettings._make(options)
        assert input is not None
        assert given is not None
        device, limits, acc = context.device, context.device.limits, checks.accumulator(input)
        target, is_dense = target_of(input, given)
        (images, classes), is_softmax = input.shape[:2], settings.activation == "softmax"
        groups, width = 1 if settings.batch else images, 3 * classes + 3
        self._context, self._group = context, settings.group
        self.one_pass: Collection[int] = () if settings.reduction == "none" else (0,)
        self.guess_key: Hashable = (classes, input.dtype, options)
        _, self._sums, self._saved_slopes, end, _ = saved_offsets(input, given, settings)
        self._checked = 0 if is_dense else end
        self._sums_end = self._sums + 8 * groups * width

        with_entropy = settings.lambda_ce > 0
        plain = entropy.Settings(settings.ignore_index, "sum", settings.label_smoothing)
        rule = label_rule(target, classes, settings.ignore_index)
        if is_dense:  # under the softmax, one class of a pixel cannot be left out
            rule = share_rule(target, None if is_softmax else settings.ignore_index)
        ignored = float(settings.ignore_index) if rule[1] else nan
        variant = entropy.variant_of((input, target, weight, None), classes, is_dense, plain)
        variant |= {"Label": target.dtype, "kSquared": settings.squared_pred}
        variant |= {"kSoftmax": is_softmax, "kSigmoid": settings.activation == "sigmoid"}
        variant |= {"kWithEntropy": with_entropy, "kUnreduced": settings.reduction == "none"}
        probabilities = target if is_dense else None
        layout = entropy.layout_of(input, probabilities, 1, outputs.gradients, by_images=True)
        positions = layout.positions // max(groups, 1)
        # Without that term its weights are never used, and may lack the background's.
        fields = entropy.fields_of(classes, weight if with_entropy else None, plain)

        def main(is_forward: bool) -> _Main:
            own = layout._replace(stats_values=7, per_class=3 * is_forward)
            schedule = schedules.choose(own, limits, has_rows=False)
            code = '#include "math/dice.cuh"'
            program = entropy.program_of(variant | {"kForward": is_forward}, schedule, code)
            kernel = device.kernel(program, f"cross_entropy{schedule.entry_suffix}")
            most = limits.multiprocessors * schedule.resident * (_WAVES if is_forward else 32)
            steps = ceil_div(positions, schedule.positions_per_step)
            blocks = max(min(steps, ceil_div(most, max(groups, 1))), 1)
            extra = {"extra": [groups, positions, blocks, ignored]}
            packer = kernel.arguments.bind(
                fields | entropy.fields_of_layout(own, schedule) | extra, entropy.PER_CALL
            )
            grid = min(max(groups * blocks, 1), limits.max_grid[0])
            whole, one_wave = (
                kernel.launcher(packer, min(grid, most), schedule.threads, schedule.shared)
                for most in (grid, limits.multiprocessors * schedule.resident)
            )
            return _Main(whole, one_wave, program, blocks * schedule.threads // 32)

        self._tally, _, program, warps = main(True)
        self._differentiate = cache(partial(main, False))
        rows = dense((groups, warps, width), acc)
        self._add_rows = Sum(context, rows, dense((groups, 1, width), "float64"))
        self._new_rows = context.allocator(rows)
        self._check = LabelCheck(
            device,
            program,
            target,
            rule,
            weight.strides[0] if weight else 0,
            reduced=True,
            divide_by_weight=not (is_dense and is_softmax),
            in_memory_order=is_dense,
        )
        self._weighs_labels = with_entropy and is_softmax and not is_dense
        self._denominator = float(layout.positions)
        self.scratch_bytes = self._check.scratch_bytes

        first, is_mean = settings.first_class(classes), settings.reduction == "mean"
        terms = groups * (classes - first) if is_mean else 1
        fixed = {
            "groups": groups,
            "classes": classes,
            "first_class": first,
            "first_weight": classes - weight.shape[0] if weight else 0,
            "weight_stride": weight.strides[0] if weight else 0,
            "reduced": settings.reduction != "none",
            "skip_empty": settings.skip_empty,
            "alpha": settings.alpha * (1 + settings.jaccard),
            "beta": settings.beta * (1 + settings.jaccard),
            "smooth_nr": settings.smooth_nr,
            "smooth_dr": settings.smooth_dr,
            "dice_share": settings.lambda_dice / terms if terms else inf,
            "entropy_share": settings.lambda_ce,
            "per_label": is_mean * (1 if is_softmax or is_dense else classes),
            "replicas": settings.replicas,
        }
        threads = block_for(device, groups * classes)
        blocks = min(groups * classes // threads + 1, limits.max_grid[0])
        self._result = device.launcher(program, "dice_result", fixed, _TOTALS, 1, threads)
        self._slopes = device.launcher(program, "dice_slopes", fixed, _TOTALS, blocks, threads)
        self._new_slopes = context.allocator(dense((end - self._saved_slopes,), "uint8"))
        self._is_empty = not count(input.shape)

    def forward(self, call: Forward) -> list[Array]:
        stream, saved = call.stream, call.saved
        (x, target, weight), sums, made = call.inputs, saved + self._sums, [self._new_rows()]
        rows, weighs = self._context.backend.address(made[0]), weight if self._weighs_labels else 0
        checked = self._checked and saved + self._checked
        self._check.start(call, target, saved, checked, weighs, denominator=self._denominator)
        inputs = x, checked or target, weight
        self._tally(stream, *inputs, saved, 0, 0, 1.0, 0, 0, 0, 0, 0, rows)
        made += self._add_rows(stream, rows, sums)
        if self._group is not None:
            self._context.backend.all_reduce(call.state[self._sums : self._sums_end], self._group)
        slopes = saved + self._saved_slopes
        self._result(stream, sums, weight, call.result, 0, 0, saved, slopes)
        if to := call.gradients[0]:
            self._differentiate().launch(
                stream, *inputs, saved, to, 0, call.assumed, 0, 0, 0, 0, 0, slopes
            )
        return made

    def backward(self, call: Backward) -> list[Array]:
        saved, assumed, upstream = call.saved, call.assumed, call.upstream
        if self._is_empty or not call.gradients[0]:
            return []
        main, slopes, made = self._differentiate(), saved + self._saved_slopes, []
        launch = main.launch if isnan(assumed) else main.verify
        if not self.one_pass:  # the upstream gradient goes into the slopes
            made.append(self._new_slopes())
            slopes, sums = self._context.backend.address(made[0]), saved + self._sums
            self._slopes(
                call.stream, sums, call.inputs[2], 0, upstream, call.upstream_stride, 0, slopes
            )
            upstream, assumed = 0, 1.0
        (x, target, weight), checked = call.inputs, self._checked and saved + self._checked
        addresses = x, checked or target, weight, saved, call.gradients[0], 0
        launch(call.stream, *addresses, assumed, 0, 0, upstream, 0, call.hint, slopes)
        return made
