"""Cross-entropy on logits whose classes are split among processes."""

from __future__ import annotations

from math import nan
from typing import Any

from ...engine import checks, schedules
from ...engine.grid import block_for
from ...engine.groups import group_of, world
from ...engine.labels import checked_bytes, label_fields, label_rule
from ...engine.softmax import MAX_CLASSES, PER_CALL, MainKernel, Settings, totals_end
from ...interop.context import Context
from ...interop.dispatch import operation
from ...interop.op import (
    Array,
    Backward,
    Call,
    Check,
    Forward,
    Op,
    Options,
    Outputs,
    Specs,
    TwoPassPlan,
)
from ...interop.spec import ITEMSIZE, Spec, count, offsets_of
from ...kernels_cu.runtime.device import Launch
from ..classification import CROSS_ENTROPY, checked_normalizer

_SHARD_BYTES, _OFFER_BYTES = 48, 32  # `Shard` in cross_entropy.cuh, `Offer` in vocab_parallel.cu
_OFFER_FIELDS = (
    *("labels", "checked", "normalizer", "denominator", "offers", "gathered"),
    *("shard", "header", "mailbox"),
)


@operation
def vocab_parallel_cross_entropy(
    shard: Array,
    target: Array,
    *,
    process_group: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    normalizer: float | Array | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    check: str = "auto",
) -> Call:
    """`cross_entropy` of the logits that all processes' shards make when joined on the last axis.

    Each process gets the whole loss, and the gradient of its own shard. They exchange three to five
    numbers for each row, and nothing in backward. A bad label raises in all of them.

    Args:
        shard: Shape (*, classes of this process). Shards follow the order of the ranks, and may
            differ in their count of classes.
        target: Labels of shape (*), among all classes, and the same in every process.
        process_group: A torch process group, or None for the world group.

    The other options are as in `cross_entropy`, and the same in every process.
    """
    group = group_of(world(shard) if process_group is None else process_group)
    options = ignore_index, reduction, label_smoothing, softcap, z_loss, -1, check, *group
    inputs = shard, target, None, checked_normalizer(normalizer, reduction)
    return _VOCAB_PARALLEL, inputs, options, checks.flag("inplace_backward", inplace_backward)


def _checked_offset(shard: Spec) -> int:
    """The saved state is the Shard, a Header, each row's Totals, and the checked labels."""
    return _SHARD_BYTES + totals_end(shard, count(shard.shape[:-1]))


def _describe(specs: Specs, options: Options) -> Outputs:
    (shard, target, _, _), most = specs, MAX_CLASSES // options[-2]
    assert shard is not None
    assert target is not None
    checks.require_float("shard", shard)
    checks.require_integers("target", target)
    if not shard.shape or target.shape != shard.shape[:-1] or shard.shape[-1] > most:
        raise ValueError(
            f"shard must have target's shape {target.shape} and then at most {most} classes, but "
            f"has {shard.shape}"
        )
    saved = _checked_offset(shard) + checked_bytes(target, MAX_CLASSES)
    check = Check(Settings(*options[:-3]).check, is_collective=options[-2] > 1)
    return CROSS_ENTROPY.describe(specs, options[:-3])._replace(saved_bytes=saved, check=check)


class _Plan(TwoPassPlan):
    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        (shard, target, _, normalizer), (self._group, processes, process) = specs, options[-3:]
        assert shard is not None
        assert target is not None
        settings, device = Settings(*options[:-3])._replace(sharded=True), context.device
        classes, rows = shard.shape[-1], count(target.shape)
        self._context, self._processes, self._is_empty = context, processes, not classes * rows
        self._reduced = settings.reduction != "none"

        main = MainKernel(device, specs, outputs.gradients, settings, schedules.choose_rows)
        program, self._checked = main.program, _checked_offset(shard)
        # A shard's statistics are never reduced, and backward ignores the flag.
        self._grid = main.grid(saves_totals=True, reduced=False)
        threads = min(256, device.limits.max_threads_per_block)
        blocks = min(rows // threads + 1, device.limits.multiprocessors, device.limits.max_grid[0])
        fields = main.fields | {"saves_totals": True}
        self._finish = device.launcher(program, "finish_rows", fields, PER_CALL, blocks, threads)

        parts = blocks if rows > 16 * block_for(device, rows) else 1
        rule = label_rule(target, classes, settings.ignore_index)
        fields = label_fields(program, target, rule, "target") | {
            "reduced": self._reduced,
            "divide_by_weight": settings.reduction == "mean" and normalizer is None,
            "zero_if_none_kept": normalizer is not None,
            "process": process,
            "processes": processes,
            "parts": parts,
            "smoothing": settings.label_smoothing,
        }

        def launcher(name: str, *shape: int) -> Launch:
            return device.launcher(program, name, fields, _OFFER_FIELDS, *shape)

        self._offer = [launcher("make_offer", parts, block_for(device, rows // 4))]
        self._offer += [launcher("join_offer", 1, 32)] if parts > 1 else []
        self._settle = launcher("settle_offers", 1, 32)

        # The scratch holds the offers, the statistics, and the blocks' losses and counter.
        values = 5 if settings.label_smoothing > 0 else 3
        self._sizes = _OFFER_BYTES, rows * values * ITEMSIZE[outputs.result.dtype]
        self._own_stats = process * self._sizes[1]
        _, self._stats, self._sums, self.scratch_bytes = offsets_of(
            (processes + parts) * _OFFER_BYTES, processes * self._sizes[1], 8 * (blocks + 1)
        )

    def _gather(self, state: Array, start: int, size: int) -> None:
        if self._processes > 1 and size:
            memory = state[start : start + self._processes * size]
            self._context.backend.all_gather(memory, self._group)

    def forward(self, call: Forward) -> None:
        stream, saved, scratch = call.stream, call.saved, call.scratch
        (x, target, _, normalizer), denominator, state = call.inputs, 1.0, call.state
        if type(normalizer) is float:
            normalizer, denominator = 0, normalizer
        header = saved + _SHARD_BYTES
        stats, checked = scratch + self._stats, saved + self._checked
        values = target, checked, normalizer, denominator, scratch, stats, saved, header
        for launch in self._offer:
            launch(stream, *values, 0)
        self._gather(state, scratch - saved, self._sizes[0])
        self._settle(stream, *values, call.ticket and call.ticket.address)
        given = x, checked, 0, header, 0, 0, call.assumed
        self._grid.loss_only(stream, *given, stats + self._own_stats, 0, 0, 0, 0, saved)
        self._gather(state, stats - saved, self._sizes[1])
        losses, total = (scratch + self._sums, call.result) if self._reduced else (call.result, 0)
        self._finish(stream, *given, losses, total, 0, 0, 0, saved)

    def backward(self, call: Backward) -> None:
        if call.gradients[0] and not self._is_empty:
            checked, header = call.saved + self._checked, call.saved + _SHARD_BYTES
            given = call.inputs[0], checked, 0, header, call.gradients[0], 0, nan
            self._grid.backward(call.stream, *given, 0, 0, *call.upstream_fields, call.saved)


_VOCAB_PARALLEL = Op(
    "vocab_parallel_cross_entropy",
    inputs=("shard", "target", "weight", "normalizer"),
    required=2,
    numbers=("normalizer",),
    check=lambda options: (*CROSS_ENTROPY.check(options[:-3]), *options[-3:]),
    describe=_describe,
    plan=_Plan,
).registered()
