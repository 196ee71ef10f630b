"""The launches of upsampled.cu, and how backward's tiles are cut, as tuned on an H100."""

from __future__ import annotations

from typing import NamedTuple

from ...engine import checks
from ...engine.labels import Reduction
from ...engine.loss_kernel import MOST_BLOCKS, direction_fields
from ...engine.schedules.layout import ceil_div, resident_blocks
from ...engine.softmax import SoftmaxLoss, cross_entropy_head
from ...engine.sums import sum_blocks
from ...interop.plan import Plan
from ...interop.spec import ITEMSIZE, Spec, dense, reshaped
from .label_maps import label_map, labels_of

FILE = "ops/upsampled.cu"

_THREADS, _FORWARD_REGISTERS, _BACKWARD_REGISTERS = 128, 96, 128
_UNPACKED, _CHUNK = 10, 16  # the most classes at a time, in forward and in backward
_TILE_ROWS = 24


class Inputs(NamedTuple):
    input: Spec
    target: Spec
    weight: Spec | None


class Options(NamedTuple):
    ignore_index: checks.Integer
    reduction: checks.ReductionName
    label_smoothing: checks.Share
    check: checks.CheckMode
    align_corners: checks.Flag


def at_full_size(inputs: Inputs, options: Options) -> SoftmaxLoss:
    """Cross-entropy, as if the interpolated logits existed."""
    input, target, weight = inputs
    logits = reshaped(input, *input.shape[:2], *label_map(input, target).shape[1:])
    return SoftmaxLoss(
        logits,
        1,
        cross_entropy_head(options.label_smoothing),
        labels_of(logits, target, options.ignore_index),
        Reduction(options.reduction),
        options.check,
        weight=weight,
        smoothing=options.label_smoothing,
    )


def _even_share(total: int, most: int) -> int:
    """The size of the fewest parts of at most `most`, if they are as equal as can be."""
    return max(ceil_div(total, max(ceil_div(total, most), 1)), 1)


def _scale(input: Spec, labels: Spec, gradient: Spec, dim: int, aligned: bool) -> list[float]:
    """The fields of `Scale`, for a dimension counted from the end, which the arrays may lack."""
    if len(input.shape) + dim < 2:
        return [1, 1, 1, 0, 1, 1.0, 0, 0]
    inputs, outputs = input.shape[dim], labels.shape[dim]
    step, shift, divisor = 2 * inputs, inputs - outputs, 2 * outputs
    if aligned:
        step, shift, divisor = inputs - 1, 0, max(outputs - 1, 1)
    strides = (spec.strides[dim] for spec in (input, gradient))
    return [inputs, outputs, step, shift, divisor, 1 / divisor, *strides]


def plan_upsampled(plan: Plan, inputs: Inputs, options: Options) -> None:
    loss, input, gradient, limits = (
        at_full_size(inputs, options),
        inputs.input,
        plan.gradients.input,
        plan.limits,
    )
    check, math, acc, saved = loss.label_check, loss.math(), loss.accumulator, dict(plan.saved)
    labels, (images, classes), size = check.labels.array, input.shape[:2], ITEMSIZE[acc]
    forward_threads = threads = min(_THREADS, limits.max_threads_per_block)
    if labels.shape[-1] <= 4 * input.shape[-1]:  # then a narrow tile still has little edge
        threads = min(threads, 64)
    unpacked, chunk = (
        _even_share(classes, _UNPACKED),
        4 * _even_share(ceil_div(classes, 4), _CHUNK // size),
    )
    operands = loss.operands([dense(loss.logits.shape, input.dtype)])
    program = operands.program(
        FILE,
        math.definitions,
        **math.settings,
        kThreads=threads,
        kForwardThreads=forward_threads,
        kForwardBlocks=resident_blocks(limits, forward_threads, _FORWARD_REGISTERS * size // 4),
        kBackwardBlocks=resident_blocks(limits, threads, _BACKWARD_REGISTERS),
        kVolume=len(input.shape) == 5,
        kUnpacked=unpacked,
        kSure=(classes - 1) % unpacked + 1,
        kChunk=chunk,
    )

    if not plan.is_backward:
        saved["labels"] = plan.temporary(check.labels.checked)
        check.launch(plan, saved["header"], saved["labels"])
    scales = [_scale(input, labels, gradient, dim, options.align_corners) for dim in (-3, -2, -1)]
    (depth, large_depth), (height, _), (width, large_width) = (map(int, s[:2]) for s in scales)
    fields = loss.fields(saved) | dict(zip(("depth", "height", "width"), scales, strict=True))
    fields |= {
        "variables": [each.spec and each.spec.at for each in operands.variables],
        "gradients": [gradient.at],
        "columns": classes,
        "images": images,
        "input_strides": input.strides[:2],
        "gradient_strides": gradient.strides[:2],
        "saved": saved["gradients"].at,
    }
    most = min(limits.max_grid[0], MOST_BLOCKS)
    if not plan.is_backward:
        blocks = min(images * large_depth * height * large_width // forward_threads + 1, most)
        (result,), is_reduced = plan.results, options.reduction != "none"
        losses = plan.temporary(dense((blocks,), "float64")) if is_reduced else result
        fields |= {"assumed": 1.0, "reduced": is_reduced, "losses": losses.at}
        plan.launch(program, "forward", blocks, forward_threads, **fields)
        if is_reduced:
            sum_blocks(
                plan, losses, result, acc, inverse=fields["inverse"], denominator=saved["header"]
            )
        return

    # A tile's columns and the one before them should take one round of the block's threads.
    fitting = min(max(threads * width // large_width - 1, 1), 4 * threads // max(chunk, 8))
    columns = _even_share(width, fitting)
    others = images * depth * ceil_div(classes, chunk) * ceil_div(width, columns)
    wanted = ceil_div(8 * limits.multiprocessors, max(others, 1))
    rows = _even_share(height, min(max(height // wanted, 4), _TILE_ROWS))
    tiles = others * ceil_div(height, rows)
    fields |= direction_fields(plan.direction)
    fields |= {"tiles": tiles, "tile_rows": rows, "tile_columns": columns}
    shared = ((2 * chunk + 4) * (threads + columns + 2) + threads) * size
    plan.launch(program, "backward", min(max(tiles, 1), most), threads, shared, **fields)
