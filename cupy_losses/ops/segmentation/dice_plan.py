"""The launches of Dice: the label check, the sums for each class, and the kernels around them."""

from __future__ import annotations

from math import inf, nan
from typing import Annotated, NamedTuple

from ...engine import checks, schedules
from ...engine.labels import LabelCheck, Labels, Reduction, header, shares
from ...engine.loss_kernel import LossKernel, direction_fields
from ...engine.schedules.layout import block_for, ceil_div
from ...engine.softmax import SoftmaxLoss, cross_entropy_head
from ...engine.structs import structs
from ...engine.sums import sum_to
from ...interop.plan import Direction, Plan
from ...interop.spec import ITEMSIZE, Spec, count, dense, viewed
from ...kernels_cu.runtime.arguments import Value
from .label_maps import label_map

ACTIVATIONS = ("softmax", "sigmoid")
_WAVES = 2  # of forward's blocks, each of which ends by handing in a sum for each class


class Inputs(NamedTuple):
    input: Spec
    target: Spec
    weight: Spec | None


class Options(NamedTuple):
    activation: Annotated[str | None, checks.none_or(checks.among(ACTIVATIONS))]
    reduction: checks.ReductionName
    check: checks.CheckMode
    ignore_index: checks.Integer
    include_background: checks.Flag
    batch: checks.Flag
    squared_pred: checks.Flag
    jaccard: checks.Flag
    skip_empty: checks.Flag
    smooth_nr: checks.Factor
    smooth_dr: checks.Factor
    alpha: checks.Factor
    beta: checks.Factor
    lambda_dice: checks.Factor
    lambda_ce: checks.Factor
    label_smoothing: checks.Share
    group: str | None
    replicas: int
    rank: int

    def first_class(self, classes: int) -> int:
        return 1 if classes > 1 and not self.include_background else 0


def target_of(input: Spec, target: Spec) -> tuple[Spec, bool]:
    """The target as the kernels read it, and whether it has a value for each class."""
    if input.shape[1] == 1 and len(target.shape) == len(input.shape) - 1:  # a mask
        target = viewed(target, [0, None, *range(1, len(target.shape))])
    if target.shape == input.shape:
        checks.require_dtype("target", target, ITEMSIZE, "floats, integers or booleans")
        return target, True
    return label_map(input, target), False


def _cross_entropy(inputs: Inputs, options: Options) -> SoftmaxLoss:
    input, (target, is_dense) = inputs.input, target_of(inputs.input, inputs.target)
    return SoftmaxLoss(
        input,
        1,
        cross_entropy_head(options.label_smoothing, is_soft=is_dense),
        None if is_dense else Labels(target, input.shape[1], options.ignore_index),
        target=target if is_dense else None,
        weight=inputs.weight,
        smoothing=options.label_smoothing,
    )


def saved_buffers(inputs: Inputs, options: Options) -> dict[str, Spec]:
    """The sums and the derivatives are as in dice_totals.cuh."""
    loss, groups = _cross_entropy(inputs, options), 1 if options.batch else inputs.input.shape[0]
    acc, classes = loss.accumulator, loss.classes
    return {
        "header": header(acc),
        "sums": dense((groups, 1, 3 * classes + 3), "float64"),
        "derivatives": structs("ops/dice_totals.cuh", "BySums", acc, groups * (classes + 1)),
        **({"labels": loss.labels.checked} if loss.labels else {}),
    }


class _Dice:
    def __init__(self, plan: Plan, inputs: Inputs, options: Options) -> None:
        self._plan, self._options, self._loss = plan, options, _cross_entropy(inputs, options)
        self._groups, is_softmax = plan.saved["sums"].shape[0], options.activation == "softmax"
        loss, target = self._loss, self._loss.target
        # Under the softmax, one class of a pixel cannot be left out.
        ignored = None if is_softmax else options.ignore_index
        self.check = LabelCheck(
            shares(target, ignored) if target else loss.label_check.labels,
            loss.accumulator,
            Reduction("mean"),
            loss.weight if options.lambda_ce and is_softmax and not target else None,
            count(loss.positions) if target and is_softmax else None,
        )

    def kernel(self, is_forward: bool) -> tuple[LossKernel, int]:
        """The one that reads the logits, for the sums or the gradient, and a group's blocks."""
        plan, options, math = self._plan, self._options, self._loss.math()
        settings = {
            "kForward": is_forward,
            "kSoftmax": options.activation == "softmax",
            "kSigmoid": options.activation == "sigmoid",
            "kSquared": options.squared_pred,
            "kWithEntropy": options.lambda_ce > 0,
            "kUnreduced": options.reduction == "none",
        }
        math = math._replace(
            name="Dice", file="ops/dice.cuh", settings={**math.settings, **settings}
        )
        math = math._replace(
            stats_values=7, per_column=3 * is_forward, is_costly=False, rereads=True
        )
        gradients = [plan.gradients.input]
        kernel = self._loss.kernel(
            plan, gradients, plan.saved, math, schedules.for_column_sums, outermost=1
        )
        positions = kernel.positions // max(self._groups, 1)
        steps = ceil_div(positions, kernel.schedule.positions_per_step)
        most = ceil_div(kernel.wave * (_WAVES if is_forward else 32), max(self._groups, 1))
        kernel.fields |= {
            "groups": self._groups,
            "group_positions": positions,
            "group_blocks": (blocks := max(min(steps, most), 1)),
            "ignored": options.ignore_index if self.check.labels.can_ignore else nan,
        }
        if (
            not options.lambda_ce
        ):  # then these weights are never used, and may lack the background's
            kernel.fields["weight_stride"] = 0
        kernel.blocks = min(max(self._groups * blocks, 1), plan.limits.max_grid[0])
        return kernel, blocks

    def from_sums(self, kernel: LossKernel, name: str, **fields: Value | Spec) -> None:
        """Launches a kernel of dice_totals.cuh."""
        plan, options, (weight, classes) = (
            self._plan,
            self._options,
            (self._loss.weight, self._loss.classes),
        )
        first, is_mean = options.first_class(classes), options.reduction == "mean"
        terms = self._groups * (classes - first) if is_mean else 1
        has_one_term = options.activation == "softmax" or self._loss.target
        threads = block_for(plan.limits, self._groups * classes)
        blocks = 1 if name == "dice_result" else self._groups * classes // threads + 1
        plan.launch(
            *(kernel.program, name, min(blocks, plan.limits.max_grid[0]), threads),
            groups=self._groups,
            classes=classes,
            first_class=first,
            first_weight=weight and classes - weight.shape[0],
            weight=weight,
            weight_stride=weight and weight.strides[0],
            reduced=options.reduction != "none",
            skip_empty=options.skip_empty,
            alpha=options.alpha * (1 + options.jaccard),
            beta=options.beta * (1 + options.jaccard),
            smooth_nr=options.smooth_nr,
            smooth_dr=options.smooth_dr,
            dice_share=options.lambda_dice / terms if terms else inf,
            entropy_share=options.lambda_ce,
            per_label=is_mean * (1 if has_one_term else classes),
            replicas=options.replicas,
            sums=plan.saved["sums"],
            **fields,
        )


def plan_dice(plan: Plan, inputs: Inputs, options: Options) -> None:
    dice, saved, direction = _Dice(plan, inputs, options), plan.saved, plan.direction
    derivatives, (groups, _, width) = saved["derivatives"], saved["sums"].shape
    if not plan.is_backward:
        dice.check.launch(plan, saved["header"], saved.get("labels"))
        kernel, blocks = dice.kernel(is_forward=True)
        schedule = kernel.schedule
        warps = blocks * schedule.threads // 32
        of_warps = plan.temporary(dense((groups, warps, width), checks.accumulator(inputs.input)))
        fields = kernel.fields | {"assumed": 1.0, "reduced": True, "warp_sums": of_warps.at}
        plan.launch(
            kernel.program,
            schedule.kernel,
            kernel.blocks,
            schedule.threads,
            schedule.shared,
            **fields,
        )
        sum_to(plan, of_warps, saved["sums"])
        if (group := options.group) is not None:
            all_reduce = plan.context.backend.all_reduce
            plan.do(lambda frame: all_reduce(frame.bytes_of(saved["sums"]), group))
        written = {"header": saved["header"], "derivatives": derivatives}
        dice.from_sums(kernel, "dice_result", result=plan.results[0], **written)
    if not plan.gradients.input.at or not count(inputs.input.shape):
        return
    kernel, _ = dice.kernel(is_forward=False)
    if options.reduction == "none":  # the upstream gradient goes into the derivatives
        derivatives, fields = plan.temporary(derivatives), direction_fields(direction)
        given = {name: fields[name] for name in ("upstream", "upstream_stride")}
        dice.from_sums(kernel, "dice_derivatives", derivatives=derivatives, **given)
        direction = Direction(assumed=1.0)
    kernel.launch(direction._replace(result=None), reduced=True, derivatives=derivatives)
