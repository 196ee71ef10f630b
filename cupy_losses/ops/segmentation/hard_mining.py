"""Online hard example mining: cross-entropy over the positions that a model gets most wrong."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from math import inf, log

from ...engine import checks
from ...engine.grid import total_launcher
from ...engine.schedules import ceil_div
from ...engine.softmax import Settings
from ...engine.softmax_plan import CrossEntropyPlan
from ...interop.context import Context
from ...interop.dispatch import operation
from ...interop.op import Array, Backward, Call, Forward, Op, Options, Outputs, Specs
from ...interop.spec import ITEMSIZE, count, dense, offsets_of
from ...kernels_cu.runtime.device import Launch
from ...kernels_cu.runtime.sources import Program
from ..classification import CROSS_ENTROPY
from .label_maps import label_map

_DIGIT_BITS, _SELECTION_BYTES = 11, 40  # as in selection.cu
_COUNTS_BYTES = 8 * (3 + 2**_DIGIT_BITS)
_PER_CALL = ("losses", "selection", "counts", "digit", "sums")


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
    return _OHEM, (input, target), (threshold, min_kept, ignore_index, check), False


def _check_options(options: Options) -> Options:
    threshold, min_kept, ignore_index, check = options
    if min_kept is not None and (min_kept := checks.integer("min_kept", min_kept)) < 0:
        raise ValueError(f"min_kept must be at least 0, but is {min_kept}")
    return (
        checks.number("threshold", threshold, 0, 1),
        min_kept,
        checks.integer("ignore_index", ignore_index),
        checks.one_of("check", check, checks.CHECKS),
    )


def _entropy(specs: Specs, options: Options) -> tuple[Specs, Settings, Outputs, list[int]]:
    """The unreduced cross-entropy, and the offsets of its state and its losses."""
    input, target = specs
    assert input is not None
    assert target is not None
    inner = (input, label_map(input, target), None, None)
    settings = Settings(options[2], "none", check=options[3], selects=True, is_label_map=True)
    outputs = CROSS_ENTROPY.describe(inner, settings)
    losses = count(outputs.result.shape) * ITEMSIZE[outputs.result.dtype]
    return inner, settings, outputs, offsets_of(outputs.saved_bytes, losses)


def _describe(specs: Specs, options: Options) -> Outputs:
    _, _, outputs, offsets = _entropy(specs, options)
    return Outputs(
        dense((), outputs.result.dtype), offsets[-1], outputs.gradients[:2], check=outputs.check
    )


class _Plan:
    one_pass: Collection[int] = (0,)
    only_launches = True

    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        inner, settings, unreduced, (_, self._losses, _) = _entropy(specs, options)
        self._entropy = CrossEntropyPlan(context, inner, settings, unreduced)
        self._summed = CrossEntropyPlan(
            context, inner, settings._replace(reduction="sum"), unreduced
        )
        self.guess_key: Hashable = (self._summed.guess_key, options)
        (threshold, min_kept), acc = options[:2], outputs.result.dtype
        device, positions = context.device, count(unreduced.result.shape)
        fixed = {
            "positions": positions,
            "index_digits": ceil_div(max(positions - 1, 0).bit_length(), _DIGIT_BITS),
            "least_kept": -1 if min_kept is None else min(min_kept, positions),
            "bound": -log(threshold) if threshold else inf,
        }
        program = Program("ops/selection.cu", (("Acc", acc),))
        threads = min(256, device.limits.max_threads_per_block)
        most = min(4 * device.limits.multiprocessors, device.limits.max_grid[0])
        blocks = min(positions // (16 * threads) + 1, most)

        def launcher(name: str, blocks: int) -> Launch:
            return device.launcher(program, name, fixed, _PER_CALL, blocks, threads)

        self._start = launcher("start_selection", 1)
        self._count, self._sum = launcher("count_digit", blocks), launcher("sum_selected", blocks)
        self._total = total_launcher(device, acc, blocks, divisor=1)
        self._digits = ceil_div(8 * ITEMSIZE[acc] - 1, _DIGIT_BITS) + int(fixed["index_digits"])
        room = max(self._summed.scratch_bytes, _COUNTS_BYTES, 8 * blocks)
        _, self._selection, self.scratch_bytes = offsets_of(room, _SELECTION_BYTES)

    def forward(self, call: Forward) -> None:
        call = call._replace(inputs=(*call.inputs, 0, 0))
        stream, scratch = call.stream, call.scratch
        losses, selection = call.saved + self._losses, scratch + self._selection
        self._entropy.forward(call._replace(result=losses, gradients=(0, 0, 0, 0)))
        self._start(stream, losses, selection, scratch, 0, 0)
        for digit in range(self._digits):
            self._count(stream, losses, selection, scratch, digit, 0)
        self._sum(stream, losses, selection, 0, 0, scratch)
        self._total(stream, scratch, 0, call.result)
        if call.gradients[0]:
            self._summed.write_gradient(call, losses)

    def backward(self, call: Backward) -> None:
        call = call._replace(inputs=(*call.inputs, 0, 0), gradients=(call.gradients[0], 0, 0, 0))
        self._summed.backward(call, call.saved + self._losses)


_OHEM = Op("ohem_cross_entropy", ("input", "target"), 2, (), _check_options, _describe, _Plan)
_OHEM.registered()
