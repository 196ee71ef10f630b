"""Metrics of rankings, computed on the device."""

from __future__ import annotations

from typing import NamedTuple

from ...engine import checks
from ...engine.labels import LabelCheck, lengths_up_to
from ...engine.positions import MAX_AXES, axes_of, encode
from ...engine.schedules.layout import block_for, ceil_div
from ...engine.structs import structs
from ...interop.arrays.compose import detached
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Check, Op, Outputs
from ...interop.plan import Plan
from ...interop.spec import ITEMSIZE, NUMERIC, Spec, count, dense
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.sources import program_of

MAX_CANDIDATES = 2**24


class RankingMetrics(NamedTuple):
    """Each is a 0-d array on the scores' device."""

    top1: Array
    mrr: Array
    map: Array


class _Inputs(NamedTuple):
    scores: Spec
    relevant: Spec
    lengths: Spec | None


class _Options(NamedTuple):
    check: checks.CheckMode


@operation
def ranking_metrics(
    scores: Array, relevant: Array, lengths: Array | None = None, *, check: str = "auto"
) -> Call:
    """Top-1 accuracy, mean reciprocal rank and mean average precision over pools of candidates.

    Ties count against the model: an irrelevant candidate is ranked ahead of a relevant one with the
    same score. A pool without a relevant candidate is left out of the means.

    Args:
        scores: Shape (*, candidates), where higher is better.
        relevant: The same shape. A candidate is relevant if its entry is true, or above 0.
        lengths: Integers of shape (*): how many leading candidates each pool has.
        check: For `lengths`, as `cross_entropy` checks its labels.

    Returns:
        `RankingMetrics(top1, mrr, map)`, which have no gradient.

    >>> import numpy as np, cupy_losses as cl
    >>> scores, relevant = np.array([[0.9, 0.1], [0.5, 0.5]]), np.array([[1, 0], [1, 0]])
    >>> top1, mrr, _ = cl.ranking_metrics(scores, relevant)
    >>> float(top1), float(mrr)
    (0.5, 0.75)
    """
    inputs = tuple(map(detached, (scores, relevant, lengths)))
    return _RANKING_METRICS, inputs, _Options(check), False


def _describe(inputs: _Inputs, options: _Options) -> Outputs:
    scores, relevant, lengths = inputs
    checks.require_dtype("scores", scores, NUMERIC, "floats or integers")
    checks.require_dtype("relevant", relevant, ITEMSIZE, "booleans, integers or floats")
    if not 1 <= len(scores.shape) <= MAX_AXES or scores.shape[-1] > MAX_CANDIDATES:
        raise ValueError(
            f"scores must have 1 to {MAX_AXES} dimensions, with at most {MAX_CANDIDATES} "
            f"candidates in the last, but has shape {scores.shape}"
        )
    if relevant.shape != scores.shape:
        raise ValueError(
            f"relevant must mark each candidate, with the shape {scores.shape} of scores, but has "
            f"{relevant.shape}"
        )
    checks.require_lengths(lengths, scores.shape[:-1])
    results = (dense((), checks.accumulator(scores)),) * 3
    return Outputs(results, [None] * 3, check=lengths and Check(options.check))


def _plan(plan: Plan, inputs: _Inputs, _: _Options) -> None:
    (scores, relevant, lengths), limits, file = inputs, plan.limits, "ops/ranking_metrics.cu"
    (*pools, candidates), acc = scores.shape, checks.accumulator(scores)
    check = LabelCheck(lengths_up_to(candidates, lengths), acc)
    if lengths:
        check.launch(plan)
    threads = block_for(limits, ceil_div(candidates, 16), most=256)
    blocks = min(max(count(pools), 1), 32 * limits.multiprocessors, limits.max_grid[0])
    program = program_of(
        file,
        **check.settings,
        Score=scores.dtype,
        Relevance=relevant.dtype,
        kChunk=256 if threads == 32 else 2048,
        kHasLengths=lengths is not None,
    )
    fields: dict[str, Value | Spec] = {
        "pools": encode(axes_of(pools, range(len(pools)), [scores, relevant, lengths or scores])),
        "rule": check.labels.rule,
        "candidates": candidates,
        "score_stride": scores.strides[-1],
        "relevance_stride": relevant.strides[-1],
        "parts": blocks,
        "partials": plan.temporary(structs(file, "Metrics", acc, blocks)),
        **inputs._asdict(),
        **dict(zip(RankingMetrics._fields, plan.results, strict=True)),
    }
    plan.launch(program, "rank_pools", blocks, threads, **fields)
    plan.launch(program, "average_pools", 1, block_for(limits, blocks), **fields)


_RANKING_METRICS = Op(
    "ranking_metrics", _Inputs, _Options, _describe, _plan, returns=RankingMetrics
)
