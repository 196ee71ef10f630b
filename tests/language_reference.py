"""The language-model losses in plain torch."""

import math

import torch

from tests.reference import cross_entropy

F = torch.nn.functional


def linear_cross_entropy(
    input, matrix, target, linear_bias=None, *, ignore_index=None, softcap=None, temperature=1,
    **options,
):  # fmt: skip
    logits = _capped(F.linear(input, matrix, linear_bias), softcap) / temperature
    ignore_index = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, class_dim=-1, ignore_index=ignore_index, **options)


def _relative_entropy(log_q, log_p):
    absent = log_q.isneginf()
    return (log_q.exp() * (log_q.masked_fill(absent, 0) - log_p.masked_fill(absent, 0))).sum(-1)


def jsd_with_logits(student, teacher, *, beta=0.5, temperature=1.0, mask=None, reduction="mean"):
    s, t = ((logits / temperature).log_softmax(-1) for logits in (student, teacher))
    if beta in (0, 1):
        losses = _relative_entropy(s, t) if beta else _relative_entropy(t, s)
    else:
        m = torch.logaddexp(s.clamp_min(-1e300) + math.log1p(-beta), t + math.log(beta))
        losses = beta * _relative_entropy(t, m) + (1 - beta) * _relative_entropy(s, m)
    mask = torch.ones_like(losses) if mask is None else mask
    losses = losses * mask
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / mask.sum()}[reduction]


def kl_div_with_logits(student, teacher, **options):
    return jsd_with_logits(student, teacher, beta=0, **options)


def token_stats(logits, tokens, *, temperature=1.0, softcap=None, ignore_index=-100, **_):
    if softcap:
        logits = (softcap * (logits / softcap).tanh()).masked_fill(logits.isneginf(), -torch.inf)
    z, has_several = logits / temperature, tokens.ndim == logits.ndim
    listed = tokens.long() if has_several else tokens.long()[..., None]
    kept, logs = listed != ignore_index, z.log_softmax(-1)
    log_prob = logs.gather(-1, listed * kept).masked_fill(~kept, 0)
    entropy = -(logs.exp() * logs.masked_fill(logs.isneginf(), 0)).sum(-1)
    return (
        log_prob.view(tokens.shape),
        *(each.masked_fill(~kept.any(-1), 0) for each in (entropy, z.logsumexp(-1))),
        (listed == z.argmax(-1, keepdim=True)).view(tokens.shape),
    )


def token_log_probs(logits, tokens, **options):
    return token_stats(logits, tokens, **options)[0]


def causal_lm_loss(logits, labels, vocab_size=None, num_items_in_batch=None, **options):
    predicted, following = logits[..., :-1, :].flatten(0, -2), labels[..., 1:].flatten()
    return cross_entropy(predicted, following, normalizer=num_items_in_batch, **options)


def _capped(logits, cap):
    return cap * (logits / cap).tanh() if cap else logits


def linear_token_stats(input, matrix, tokens, linear_bias=None, **options):
    return token_stats(F.linear(input, matrix, linear_bias), tokens, **options)


def linear_jsd(
    student_input, student_weight, teacher_input, teacher_weight, student_bias=None,
    teacher_bias=None, *, softcap=None, student_softcap=None, teacher_softcap=None, chunk_rows=None,
    check=None, **options,
):  # fmt: skip
    student = F.linear(student_input, student_weight, student_bias)
    teacher = F.linear(teacher_input, teacher_weight, teacher_bias)
    caps = student_softcap or softcap, teacher_softcap or softcap
    return jsd_with_logits(*map(_capped, (student, teacher), caps), **options)


def linear_kl_div(*args, **options):
    return linear_jsd(*args, beta=0, **options)


def on_a_layer(reference, inputs=0):
    """That of a formula's `linear`."""

    def of_the_layer(input, matrix, target, *rest, chunk_rows=None, **options):
        logits = F.linear(input, matrix, *rest[inputs:][:1])
        return reference(logits, target, *rest[:inputs], class_dim=-1, **options)

    return of_the_layer
