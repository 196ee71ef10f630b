"""What a softmax says of given tokens, from hidden states, without holding the logits."""

from __future__ import annotations

from typing import NamedTuple

from ...engine import checks
from ...engine.chunked import Chunk, Chunked, RowWork, projection
from ...engine.chunked_loss import OUTPUT_LAYER
from ...engine.kept_rows import KeptRows
from ...engine.labels import Labels
from ...engine.schedules.by_rows import choose_rows
from ...engine.softmax import Head, SoftmaxLoss
from ...engine.token_stats import describe_stats, plan_stats
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Op, Outputs
from ...interop.plan import Plan
from ...interop.spec import Spec, Specs
from .tokens import TokenStats, require_tokens


class _Inputs(NamedTuple):
    input: Spec
    linear_weight: Spec
    tokens: Spec
    linear_bias: Spec | None


class _Options(NamedTuple):
    ignore_index: checks.Integer
    check: checks.CheckMode
    temperature: checks.Temperature
    softcap: checks.Cap
    chunk_rows: checks.ChunkRows


@operation
def linear_token_stats(
    input: Array,
    linear_weight: Array,
    tokens: Array,
    linear_bias: Array | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    chunk_rows: int | None = None,
    check: str = "auto",
) -> Call:
    """token_stats(linear(input, linear_weight, linear_bias), tokens), a chunk of rows at a time.

    A position whose tokens are all ignored costs no matrix work. Backward computes the logits
    again. The layer, `chunk_rows` and `check` are as in `linear_cross_entropy`.

    >>> import numpy as np, cupy_losses as cl
    >>> stats = cl.linear_token_stats(np.ones((2, 3)), np.zeros((4, 3)), np.array([1, -100]))
    >>> stats.log_prob.round(4), stats.entropy.round(4)
    (array([-1.3863,  0.    ]), array([1.3863, 0.    ]))
    """
    options = _Options(ignore_index, check, temperature, softcap, chunk_rows)
    return _LINEAR_STATS, (input, linear_weight, tokens, linear_bias), options, False


def _parts(inputs: _Inputs, options: _Options) -> tuple[SoftmaxLoss, Chunked]:
    products, tokens = projection(inputs, OUTPUT_LAYER), inputs.tokens
    require_tokens(tokens, products.input, "input without its features")
    loss = SoftmaxLoss(
        products.logits,
        len(products.input.shape) - 1,
        Head("log_prob"),
        Labels(tokens, products.weights.shape[0], options.ignore_index, "tokens"),
        softcap=options.softcap,
        temperature=options.temperature,
    )
    kept = KeptRows(loss.label_check, loss.positions, options.check)
    return loss, Chunked([products], kept, options.chunk_rows)


def _describe(inputs: _Inputs, options: _Options) -> Outputs:
    loss, chunked = _parts(inputs, options)
    outputs, kept, (to_input, to_weight, to_bias) = (
        describe_stats(loss),
        chunked.kept,
        chunked.gradients,
    )
    saved = kept.saved | {"tokens": kept.of_slots(outputs.saved["labels"])}
    return Outputs(outputs.results, (to_input, to_weight, None, to_bias), saved, (), kept.waiting)


def _work(plan: Plan, loss: SoftmaxLoss, results: Specs, upstreams: Specs) -> RowWork:
    """Both are in the order of the slots."""

    def work(body: Plan, chunk: Chunk) -> None:
        tokens = chunk.own_rows(plan.saved["tokens"])
        own = loss._replace(logits=chunk.logits[0], axis=1, labels=Labels(tokens, loss.classes))
        saved = {"header": plan.saved["header"], "labels": tokens}
        to, given = ([s and chunk.own_rows(s) for s in each] for each in (results, upstreams))
        plan_stats(body, own, chunk.gradient, saved, to, given, choose_rows)

    return work


def _plan(plan: Plan, inputs: _Inputs, options: _Options) -> None:
    loss, chunked = _parts(inputs, options)
    kept, gradients = chunked.kept, [getattr(plan.gradients, name) for name in OUTPUT_LAYER]
    if plan.is_backward:
        upstreams = [each and kept.gather(plan, each) for each in plan.upstreams[:3]]
        return chunked.differentiate(plan, _work(plan, loss, (), upstreams), gradients, upstreams)
    kept.gather(plan, kept.list(plan), plan.saved["tokens"])
    of_slots = [plan.temporary(kept.of_slots(each)) for each in plan.results]
    chunked.run(plan, _work(plan, loss, of_slots, ()))
    for source, result in zip(of_slots, plan.results, strict=True):
        kept.scatter_result(plan, source, result)


_LINEAR_STATS = Op(
    "linear_token_stats",
    _Inputs,
    _Options,
    _describe,
    _plan,
    autocasts=OUTPUT_LAYER,
    returns=TokenStats,
)
