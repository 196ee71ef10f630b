"""Cross-entropy on logits whose classes are split among processes."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...engine import checks
from ...engine.groups import group_of, world
from ...engine.labels import Labels, Reduction
from ...engine.schedules.by_rows import choose_rows
from ...engine.schedules.layout import block_for, grid_for
from ...engine.softmax import MAX_CLASSES, SoftmaxLoss, cross_entropy_head, stats_values
from ...engine.structs import structs
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Check, Number, Op, Outputs
from ...interop.plan import Direction, Plan
from ...interop.spec import Spec, dense

_FILE = "ops/vocab_parallel.cu"


class _Inputs(NamedTuple):
    shard: Spec
    target: Spec
    weight: Spec | None  # is never given
    normalizer: Number | None


class _Options(NamedTuple):
    ignore_index: checks.Integer
    reduction: checks.ReductionName
    label_smoothing: checks.Share
    softcap: checks.Cap
    z_loss: checks.Factor
    check: checks.CheckMode
    group: Any
    processes: int
    process: int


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
    options = _Options(ignore_index, reduction, label_smoothing, softcap, z_loss, check, *group)
    inputs = shard, target, None, checks.normalizer(normalizer, reduction)
    return _VOCAB_PARALLEL, inputs, options, checks.flag("inplace_backward", inplace_backward)


def _loss(inputs: _Inputs, options: _Options) -> SoftmaxLoss:
    (shard, target, _, normalizer), most = inputs, MAX_CLASSES // options.processes
    checks.require_float("shard", shard)
    checks.require_integers("target", target)
    if not shard.shape or target.shape != shard.shape[:-1] or shard.shape[-1] > most:
        raise ValueError(
            f"shard must have target's shape {target.shape} and then at most {most} classes, but "
            f"has {shard.shape}"
        )
    return SoftmaxLoss(
        shard,
        len(target.shape),
        cross_entropy_head(options.label_smoothing, options.z_loss),
        Labels(target, MAX_CLASSES, options.ignore_index),  # the device finds their real bound
        Reduction(options.reduction, normalizer),
        smoothing=options.label_smoothing,
        softcap=options.softcap,
    )


def _describe(inputs: _Inputs, options: _Options) -> Outputs:
    outputs = (loss := _loss(inputs, options)).describe()
    own = {"totals": loss.totals(), "shard": structs(_FILE, "Shard", loss.accumulator)}
    return outputs._replace(
        gradients=(outputs.gradients[0], None, None, None),
        saved={**outputs.saved, **own},
        check=Check(options.check, is_collective=options.processes > 1),
    )


def _plan(plan: Plan, inputs: _Inputs, options: _Options) -> None:
    loss, saved, limits, processes = (
        _loss(inputs, options),
        plan.saved,
        plan.limits,
        options.processes,
    )
    math, acc, values = loss.math(), loss.accumulator, stats_values(loss.head.statistics)
    math = math._replace(
        name="Sharded", file=_FILE, settings={**math.settings, "kStatsValues": values}
    )
    kernel = loss.kernel(plan, plan.gradients[:1], saved, math, choose_rows)
    place = {"shard": saved["shard"].at, "process": options.process, "processes": processes}
    if plan.is_backward:
        return kernel.launch(plan.direction, reduced=False, **place)

    def gather(array: Spec) -> None:
        if processes > 1 and array.nbytes:
            all_gather = plan.context.backend.all_gather
            plan.do(lambda frame: all_gather(frame.bytes_of(array), options.group))

    rows, program = kernel.positions, kernel.program
    blocks, threads = grid_for(limits, rows, per_multiprocessor=1)
    parts = blocks if rows > 16 * block_for(limits, rows) else 1
    summaries = plan.temporary(structs(_FILE, "Summary", acc, processes + parts))
    fields = loss.label_check.fields(plan, saved["header"], saved["labels"]) | place
    fields["rule"] = loss.label_check.labels._replace(bound=loss.classes).rule
    fields |= {"parts": parts, "smoothing": options.label_smoothing, "summaries": summaries.at}
    plan.launch(program, "summarise", parts, block_for(limits, rows // 4), **fields)
    if parts > 1:
        plan.launch(program, "join_parts", 1, 32, **fields)
    gather(summaries._replace(shape=(processes, summaries.shape[1])))
    plan.launch(program, "join_processes", 1, 32, **fields)

    stats = plan.temporary(dense((processes, rows, values), acc))
    kernel.launch(Direction(), reduced=False, gathered=stats, **place)
    gather(stats)
    (result,), fields = plan.results, kernel.fields | place | {"gathered": stats.at, "assumed": 1.0}
    fields["losses"] = result.at
    if options.reduction != "none":
        sums = plan.temporary(dense((blocks + 1,), "float64"))
        fields |= {"reduced": True, "losses": sums.at, "total": result.at}
    plan.launch(program, "finish_rows", blocks, threads, **fields)


_VOCAB_PARALLEL = Op("vocab_parallel_cross_entropy", _Inputs, _Options, _describe, _plan)
