"""What a softmax says of given tokens, on logits with the vocabulary last."""

from __future__ import annotations

from typing import NamedTuple

from ...engine import checks
from ...engine.labels import Labels
from ...engine.softmax import Head, SoftmaxLoss, class_axis
from ...engine.token_stats import describe_stats, plan_stats
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Op, Outputs
from ...interop.plan import Plan
from ...interop.spec import Spec


class TokenStats(NamedTuple):
    """`log_prob` and `is_top1` are shaped like the tokens, and the others like the positions."""

    log_prob: Array
    entropy: Array
    logsumexp: Array
    is_top1: Array


class _Inputs(NamedTuple):
    logits: Spec
    tokens: Spec


class _Options(NamedTuple):
    ignore_index: checks.Integer
    check: checks.CheckMode
    temperature: checks.Temperature
    softcap: checks.Cap = None


@operation
def token_log_probs(
    logits: Array,
    tokens: Array,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    check: str = "auto",
) -> Call:
    """log_softmax(logits / temperature) at each token, without the other log-probabilities.

    `logits` has shape (*, vocabulary). `tokens` and the result have shape (*), or (*, K) for K
    tokens at each position. A token of `ignore_index` gives 0. `softcap` comes before the
    temperature, and it and the last two options are as in `cross_entropy`.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.token_log_probs(np.zeros((2, 4)), np.array([3, -100])).round(4)
    array([-1.3863,  0.    ])
    """
    overwrite = checks.flag("inplace_backward", inplace_backward)
    options = _Options(ignore_index, check, temperature, softcap)
    return _LOG_PROBS, (logits, tokens), options, overwrite


@operation
def token_stats(
    logits: Array,
    tokens: Array,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    check: str = "auto",
) -> Call:
    """`TokenStats(log_prob, entropy, logsumexp, is_top1)`, from one read of the logits.

    The arguments are those of `token_log_probs`. The first three results have gradients. `is_top1`
    holds booleans: whether the token is the argmax, which of equal logits is the first.

    All are 0 at an ignored token. With K tokens, a position's `entropy` and `logsumexp` are 0 where
    all of them are ignored.

    >>> import numpy as np, cupy_losses as cl
    >>> stats = cl.token_stats(np.log([[1.0, 3.0]]), np.array([[0, 1]]))
    >>> np.exp(stats.log_prob), stats.entropy.round(4), stats.is_top1
    (array([[0.25, 0.75]]), array([0.5623]), array([[False,  True]]))
    """
    overwrite = checks.flag("inplace_backward", inplace_backward)
    return _STATS, (logits, tokens), _Options(ignore_index, check, temperature, softcap), overwrite


def require_tokens(tokens: Spec, rows: Spec, positions: str) -> None:
    """`positions` says in words what all but the last axis of `rows` is."""
    checks.require_integers("tokens", tokens)
    axis = len(rows.shape) - 1
    if tokens.shape[:axis] != rows.shape[:-1] or len(tokens.shape) > axis + 1:
        raise ValueError(
            f"tokens must have shape {rows.shape[:-1]}, which is that of {positions}, or that and "
            f"a last axis of tokens, but has {tokens.shape}"
        )


def _log_prob(inputs: _Inputs, options: _Options) -> SoftmaxLoss:
    logits, tokens = inputs
    if not logits.shape:
        raise ValueError("logits must have a last axis for the vocabulary, but has shape ()")
    axis = class_axis(logits, -1, "logits")
    require_tokens(tokens, logits, "logits without the vocabulary")
    return SoftmaxLoss(
        logits,
        axis,
        Head("log_prob"),
        Labels(tokens, logits.shape[-1], options.ignore_index, "tokens"),
        check=options.check,
        softcap=options.softcap,
        temperature=options.temperature,
    )


def _describe_log_probs(inputs: _Inputs, options: _Options) -> Outputs:
    loss, has_several = _log_prob(inputs, options), len(inputs.tokens.shape) == len(inputs[0].shape)
    outputs = describe_stats(loss) if has_several else loss.describe()
    return outputs._replace(results=outputs.results[:1], gradients=(outputs.gradients[0], None))


def _plan_log_probs(plan: Plan, inputs: _Inputs, options: _Options) -> None:
    if len(inputs.tokens.shape) == len(inputs.logits.shape):
        return _plan_stats(plan, inputs, options)
    _log_prob(inputs, options).plan(plan, plan.gradients[:1], plan.saved, plan.direction)


def _describe_stats(inputs: _Inputs, options: _Options) -> Outputs:
    outputs = describe_stats(_log_prob(inputs, options))
    return outputs._replace(gradients=(*outputs.gradients, None))


def _plan_stats(plan: Plan, inputs: _Inputs, options: _Options) -> None:
    loss = _log_prob(inputs, options)
    if not plan.is_backward:
        loss.label_check.launch(plan, plan.saved["header"], plan.saved["labels"])
    plan_stats(plan, loss, plan.gradients.logits, plan.saved, plan.results, plan.upstreams)


_LOG_PROBS = Op("token_log_probs", _Inputs, _Options, _describe_log_probs, _plan_log_probs)
_STATS = Op("token_stats", _Inputs, _Options, _describe_stats, _plan_stats, returns=TokenStats)
