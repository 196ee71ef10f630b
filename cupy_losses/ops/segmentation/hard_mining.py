"""Online hard example mining: cross-entropy over the positions that a model gets most wrong."""

from __future__ import annotations

from math import inf, log
from typing import Annotated, NamedTuple

from ...engine import checks
from ...engine.labels import Reduction
from ...engine.schedules.layout import ceil_div, grid_for
from ...engine.softmax import Head, SoftmaxLoss, class_axis, cross_entropy_head
from ...engine.structs import structs
from ...engine.sums import sum_blocks
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Op, Outputs, Policy
from ...interop.plan import Direction, Plan
from ...interop.spec import ITEMSIZE, Spec, count, dense
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.sources import program_of
from ...kernels_cu.runtime.structs import declarations_in
from .label_maps import labels_of

_FILE = "ops/selection.cu"


class _Inputs(NamedTuple):
    input: Spec
    target: Spec


class _Options(NamedTuple):
    threshold: checks.Share
    min_kept: Annotated[int | None, checks.none_or(checks.at_least(0))]
    ignore_index: checks.Integer
    check: checks.CheckMode


@operation
def ohem_cross_entropy(
    input: Array,
    target: Array,
    *,
    threshold: float = 0.7,
    min_kept: int | None = None,
    ignore_index: int = -100,
    check: str = "auto",
) -> Call:
    """The mean cross-entropy of the hard positions, which are selected on the device.

    Args:
        input: Logits of shape (N, C, ...).
        target: Labels of shape (N, ...) or (N, 1, ...).
        threshold: A position is hard if its label's probability is below this.
        min_kept: At least so many of the hardest count, and of equally hard ones the first. The
            default is a sixteenth of those that are not ignored, rounded down.
        ignore_index: Positions with this label never count.
        check: As in `cross_entropy`.

    The loss is 0 if no position is selected, as when all are ignored.

    >>> import numpy as np, cupy_losses as cl
    >>> logits = np.log([[0.5, 0.5], [0.9, 0.1]])
    >>> round(float(cl.ohem_cross_entropy(logits, np.array([0, 0]))), 4)
    0.6931
    """
    return _OHEM, (input, target), _Options(threshold, min_kept, ignore_index, check), False


def _summed(inputs: _Inputs, options: _Options, head: Head) -> SoftmaxLoss:
    labels, axis = labels_of(*inputs, options.ignore_index), class_axis(inputs.input, 1)
    return SoftmaxLoss(inputs.input, axis, head, labels, Reduction("sum"), options.check)


def _describe(inputs: _Inputs, options: _Options) -> Outputs:
    outputs = (loss := _summed(inputs, options, cross_entropy_head())).describe()
    # Each position's loss, which the selection replaces with its share of the mean.
    saved = {**outputs.saved, "shares": dense(loss.positions, loss.accumulator)}
    return outputs._replace(gradients=(*outputs.gradients, None), saved=saved)


def _select(plan: Plan, losses: Spec, options: _Options) -> None:
    acc, positions, least = losses.dtype, count(losses.shape), options.min_kept
    program, bits = program_of(_FILE, Acc=acc), declarations_in(_FILE).constant("kDigitBits")
    blocks, threads = grid_for(plan.limits, positions // 16, per_multiprocessor=4)
    index_digits = ceil_div(max(positions - 1, 0).bit_length(), bits)
    sums = plan.temporary(dense((blocks,), "float64"))
    fields: dict[str, Value | Spec] = {
        "positions": positions,
        "index_digits": index_digits,
        "least_kept": -1 if least is None else min(least, positions),
        "bound": -log(options.threshold) if options.threshold else inf,
        "losses": losses,
        "selection": plan.temporary(structs(_FILE, "Selection", acc)),
        "counts": plan.temporary(structs(_FILE, "Counts", acc)),
    }
    plan.launch(program, "start_selection", 1, threads, **fields)
    for digit in range(ceil_div(8 * ITEMSIZE[acc] - 1, bits) + index_digits):
        plan.launch(program, "count_digit", blocks, threads, digit=digit, **fields)
    plan.launch(program, "sum_selected", blocks, threads, sums=sums, **fields)
    sum_blocks(plan, sums, plan.results[0], acc)


def _plan(plan: Plan, inputs: _Inputs, options: _Options) -> None:
    saved, gradient, direction = plan.saved, plan.gradients.input, plan.direction
    if not plan.is_backward:
        loss = _summed(inputs, options, cross_entropy_head())
        loss.label_check.launch(plan, saved["header"], saved["labels"])
        kernel = loss.kernel(plan, [gradient._replace(at=None)], saved)
        kernel.launch(Direction(saved["shares"]), reduced=False, ignored_loss=-1.0)
        _select(plan, saved["shares"], options)
        direction = direction._replace(result=None)
    if gradient.at:
        loss = _summed(
            inputs, options, Head("share * -log_prob", constants={"share": saved["shares"]})
        )
        loss.kernel(plan, [gradient], saved).launch(direction, reduced=True)


_OHEM = Op("ohem_cross_entropy", _Inputs, _Options, _describe, _plan, Policy.GUESS)
