"""Metrics of rankings, computed on the device."""

from __future__ import annotations

from typing import NamedTuple

from ...engine import checks
from ...engine.grid import block_for
from ...engine.labels import LengthCheck, check_settings
from ...engine.positions import MAX_AXES, axes_of, encode
from ...engine.schedules import ceil_div
from ...interop.context import Context
from ...interop.dispatch import run
from ...interop.op import Array, Backward, Check, Forward, Op, Options, Outputs, Specs, TwoPassPlan
from ...interop.spec import ITEMSIZE, NUMERIC, count, dense
from ...kernels_cu.runtime.sources import Program

MAX_CANDIDATES = 2**24


class RankingMetrics(NamedTuple):
    """Each is a 0-d array on the scores' device."""

    top1: Array
    mrr: Array
    map: Array


def ranking_metrics(
    scores: Array, relevant: Array, lengths: Array | None = None, *, check: str = "auto"
) -> RankingMetrics:
    """Top-1 accuracy, mean reciprocal rank and mean average precision over pools of candidates.

    Ties count against the model: an irrelevant candidate is ranked ahead of a relevant one with the
    same score. A pool without a relevant candidate is left out of the means.

    Args:
        scores: Shape (*, candidates), where higher is better.
        relevant: The same shape. A candidate is relevant if its entry is true, or above 0.
        lengths: Integers of shape (*): how many leading candidates each pool has.
        check: For `lengths`, as `cross_entropy` checks its labels.

    >>> import numpy as np, cupy_losses as cl
    >>> scores, relevant = np.array([[0.9, 0.1], [0.5, 0.5]]), np.array([[1, 0], [1, 0]])
    >>> top1, mrr, _ = cl.ranking_metrics(scores, relevant)
    >>> float(top1), float(mrr)
    (0.5, 0.75)
    """
    inputs = tuple(
        each.detach() if getattr(each, "requires_grad", False) else each  # type: ignore[union-attr]
        for each in (scores, relevant, lengths)
    )
    result = run((_RANKING_METRICS, inputs, (check,), False))
    return RankingMetrics(result[0, ...], result[1, ...], result[2, ...])


def _describe(specs: Specs, options: Options) -> Outputs:
    scores, relevant, lengths = specs
    assert scores is not None
    assert relevant is not None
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
    check = lengths and Check(options[0])
    return Outputs(dense((3,), checks.accumulator(scores)), 0, (None, None, None), check=check)


class _Plan(TwoPassPlan):
    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        scores, relevant, lengths = specs
        assert scores is not None
        assert relevant is not None
        device, limits, (*pools, candidates) = context.device, context.device.limits, scores.shape
        threads = min(block_for(device, ceil_div(candidates, 16)), 256)
        settings: dict[str, str | int] = {
            **check_settings(lengths, outputs.result.dtype),
            "Score": scores.dtype,
            "Relevance": relevant.dtype,
            "kOperands": 3,
            "kChunk": 256 if threads == 32 else 2048,
            "kHasLengths": lengths is not None,
        }
        program = Program("ops/ranking_metrics.cu", tuple(settings.items()))
        self._check = lengths and LengthCheck(device, program, lengths, candidates)
        blocks = min(max(count(pools), 1), 32 * limits.multiprocessors, limits.max_grid[0])
        axes = axes_of(pools, range(len(pools)), [scores, relevant, lengths or scores])
        kernel = device.kernel(program, "rank_pools")
        packer = kernel.arguments.bind(
            {
                "pools": encode(axes),
                "rule": [candidates + 1],
                "candidates": candidates,
                "score_stride": scores.strides[-1],
                "relevance_stride": relevant.strides[-1],
                "parts": blocks,
            },
            ("scores", "relevant", "lengths", "partials", "result"),
        )
        self._launches = [
            kernel.launcher(packer, blocks, threads),
            device.kernel(program, "average_pools").launcher(packer, 1, block_for(device, blocks)),
        ]
        self.scratch_bytes = max(32 * blocks, self._check.scratch_bytes if self._check else 0)

    def forward(self, call: Forward) -> None:
        if self._check:
            self._check.start(call, call.inputs[2])
        for launch in self._launches:
            launch(call.stream, *call.inputs, call.scratch, call.result)

    def backward(self, call: Backward) -> None:
        """No input has a gradient."""


_RANKING_METRICS = Op(
    "ranking_metrics",
    inputs=("scores", "relevant", "lengths"),
    required=2,
    numbers=(),
    check=lambda options: (checks.one_of("check", options[0], checks.CHECKS),),
    describe=_describe,
    plan=_Plan,
).registered()
