"""The launches of token_stats.cu: a softmax with several results, and several labels a position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..interop.op import Outputs
from ..interop.plan import Direction, Plan
from ..interop.spec import Spec, Specs, count, dense
from .loss_kernel import Chooser
from .schedules import for_softmax
from .schedules.layout import grid_for
from .softmax import SoftmaxLoss
from .structs import structs

MAX_TOKENS = 4096  # of a position: backward compares each with all the others
_FILE = "ops/token_stats.cu"
_RESULTS = "log_prob", "entropy", "logsumexp", "is_top1"


def _tokens(loss: SoftmaxLoss) -> tuple[int, ...]:
    return loss.labels.array.shape if loss.labels else ()


def describe_stats(loss: SoftmaxLoss) -> Outputs:
    """Of a loss whose labels may have a further last axis. Its head plays no part."""
    outputs, tokens, acc = loss.describe(), _tokens(loss), loss.accumulator
    if (each := count(tokens[len(loss.positions) :])) > MAX_TOKENS:
        raise ValueError(f"tokens has {each} for each position, over the limit of {MAX_TOKENS}")
    results = dense(tokens, acc), *outputs.results * 2, dense(tokens, "bool")
    return outputs._replace(results=results, saved={**outputs.saved, "totals": loss.totals()})


def plan_stats(
    plan: Plan,
    loss: SoftmaxLoss,
    gradient: Spec,
    saved: Mapping[str, Spec],
    results: Specs,
    upstreams: Specs,
    choose: Chooser = for_softmax,
) -> None:
    """Forward writes the `results`, and backward takes the `upstreams`: all, or only the first.

    The labels have been checked. Without saved totals, backward sums them again."""
    statistics = {"logsumexp", *(["entropy", "argmax"] if len(results) > 1 else [])}
    statistics |= {"entropy"} if any(upstreams[1:2]) else set()
    math = loss.math(statistics)
    math = math._replace(name="TokenStats", file=_FILE, settings={**math.settings, "kLabelled": 0})
    tokens, has_totals = _tokens(loss), "totals" in saved
    saved = saved if has_totals else {**saved, "totals": plan.temporary(loss.totals())}
    kernel = loss.kernel(plan, [gradient], saved, math, choose)
    fields: dict[str, Any] = dict(zip(_RESULTS, results or upstreams[:3], strict=False))
    fields["tokens"] = count(tokens[len(loss.positions) :])

    def for_each_token(name: str) -> None:
        grid, shared = grid_for(plan.limits, count(tokens)), kernel.fields | fields
        plan.launch(kernel.program, name, *grid, gradients=[gradient.at], **shared)

    if results:
        kernel.launch(Direction(), reduced=False, **fields)
        return for_each_token("gather_tokens")
    for name, upstream in zip(_RESULTS[:3], upstreams, strict=False):
        fields[f"{name}_stride"] = bool(upstream and any(upstream.strides))
    if not count(tokens):  # then no position is kept
        return kernel.launch(
            Direction(assumed=1.0), reduced=False, **fields | dict.fromkeys(_RESULTS)
        )
    pulls = structs(_FILE, "TokenPulls", loss.accumulator, kernel.positions)
    fields |= {"pulls": plan.temporary(pulls), "has_totals": has_totals}
    fields["token_logits"] = plan.temporary(dense(tokens, loss.accumulator))
    for_each_token("weigh_tokens")
    kernel.launch(Direction(assumed=1.0), reduced=False, **fields)
    for_each_token("scatter_tokens")
