"""Each op as a torch user would write it, where torch has no function of that name."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .workload import Function

F = torch.nn.functional


def of(op: str) -> Function:
    function: Function = globals().get(op) or getattr(F, op)
    return function


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else getattr(losses, reduction)()


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_dim: int = 1,
    **options: Any,
) -> Tensor:
    if class_dim == -1:
        loss = cross_entropy(logits.flatten(0, -2), target.flatten(), softcap, z_loss, **options)
        return loss.view(target.shape) if loss.ndim else loss
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(
        logits, target if target.is_floating_point() else target.long(), **options
    )
    if not z_loss:
        return loss
    return loss + z_loss * _reduced(logits.logsumexp(1).square(), options.get("reduction", "mean"))


def global_contrast(x: Tensor) -> Tensor:
    """The closed form."""
    x, dims = _widened(x), tuple(range(2, x.ndim))
    squares = (x - x.mean(dims, keepdim=True)).square().sum(1, keepdim=True)
    return math.prod(x.shape[2:]) * squares + squares.sum(dims, keepdim=True)


# Ranking


def cosine_hinge_loss(
    query: Tensor, positive: Tensor, negative: Tensor, reduction: str = "mean"
) -> Tensor:
    if negative.ndim == 3:
        hardest = F.cosine_similarity(query[:, None], negative, 2).amax(1)
    else:
        hardest = F.cosine_similarity(query, negative)
    return _reduced((0.2 - F.cosine_similarity(query, positive) + hardest).clamp_min(0), reduction)


def info_nce_loss(query: Tensor, keys: Tensor, symmetric: bool = False) -> Tensor:
    logits = 20 * F.normalize(query) @ F.normalize(keys).T
    labels = torch.arange(len(query), device=query.device)
    loss = F.cross_entropy(logits, labels)
    return (loss + F.cross_entropy(logits[:, : len(query)].T, labels)) / 2 if symmetric else loss


def ranking_metrics(scores: Tensor, relevant: Tensor) -> tuple[Tensor, ...]:
    hits = relevant.gather(1, scores.argsort(1, descending=True)).float()
    ranks = torch.arange(1, hits.shape[1] + 1, device=hits.device)
    precision = (hits * hits.cumsum(1) / ranks).sum(1) / hits.sum(1)
    return hits[:, 0].mean(), (hits / ranks).amax(1).mean(), precision.nanmean()


# Segmentation


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", gamma: float = 2
) -> Tensor:
    p = inputs.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none")
    missed = targets * (1 - p) + (1 - targets) * p
    return _reduced((0.25 * targets + 0.75 * (1 - targets)) * missed**gamma * entropy, reduction)


def focal_loss(input: Tensor, target: Tensor, gamma: float = 2, reduction: str = "mean") -> Tensor:
    entropy = cross_entropy(input, target, reduction="none")
    return _reduced((1 - torch.exp(-entropy)) ** gamma * entropy, reduction)


def dice_loss(
    input: Tensor,
    target: Tensor,
    activation: str = "softmax",
    batch: bool = False,
    squared_pred: bool = False,
) -> Tensor:
    p, dims = _widened(input), (0,) * batch + tuple(range(2, input.ndim))
    p = p.softmax(1) if activation == "softmax" else p.sigmoid()
    if target.ndim < input.ndim:
        classes = torch.arange(input.shape[1], device=input.device)
        target = target[:, None] == classes.view(-1, *[1] * (input.ndim - 2))
    t = target.to(p.dtype)
    sizes = (p * p if squared_pred else p).sum(dims) + t.sum(dims)
    return (1 - (2 * (p * t).sum(dims) + 1e-5) / (sizes + 1e-5)).mean()


def dice_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    if options.get("activation") == "sigmoid":
        entropy = F.binary_cross_entropy_with_logits(input, target.to(input.dtype))
    else:
        entropy = cross_entropy(input, target)
    return dice_loss(input, target, **options) + entropy


def ohem_cross_entropy(input: Tensor, target: Tensor, threshold: float = 0.7) -> Tensor:
    """Without a wait for the host, so that it compiles as one graph. It keeps all of a tie."""
    losses = cross_entropy(input, target, reduction="none").flatten()
    last = losses.detach().topk(max(len(losses) // 16, 1), sorted=False).values.min()
    chosen = (torch.exp(-losses) < threshold) | (losses >= last)
    return (losses * chosen).sum() / chosen.sum()


def upsampled_cross_entropy(input: Tensor, target: Tensor, align_corners: bool = False) -> Tensor:
    mode = "bilinear" if input.ndim == 4 else "trilinear"
    large = F.interpolate(input, target.shape[1:], mode=mode, align_corners=align_corners)
    return cross_entropy(large, target)


# Language models


def linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, linear_bias: Tensor | None = None, **options: Any
) -> Tensor:
    return cross_entropy(_widened(F.linear(input, weight, linear_bias)), target, **options)


def jsd_with_logits(
    student: Tensor,
    teacher: Tensor,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "mean",
) -> Tensor:
    def relative_entropy(log_q: Tensor, log_p: Tensor) -> Tensor:
        return F.kl_div(log_p, log_q, reduction="none", log_target=True).sum(-1)

    s, t = (_log_softmax(logits, temperature) for logits in (student, teacher))
    if beta == 0:
        return _reduced(relative_entropy(t, s), reduction)
    m = torch.logaddexp(s + math.log(1 - beta), t + math.log(beta))
    return _reduced(beta * relative_entropy(t, m) + (1 - beta) * relative_entropy(s, m), reduction)


def kl_div_with_logits(student: Tensor, teacher: Tensor, **options: Any) -> Tensor:
    return jsd_with_logits(student, teacher, 0, **options)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (_widened(logits) if temperature == 1 else _widened(logits) / temperature).log_softmax(
        -1
    )


def token_log_probs(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    return _log_softmax(logits, temperature).gather(-1, tokens.long()[..., None])[..., 0]


def token_stats(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> tuple[Tensor, ...]:
    logs = _log_softmax(logits, temperature)
    picked = logs.gather(-1, tokens.view(*logits.shape[:-1], -1)).view(tokens.shape)
    return picked, -(logs.exp() * logs).sum(-1)


def causal_lm_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """As transformers does it."""
    following = F.pad(labels.long(), (0, 1), value=-100)[..., 1:]
    return cross_entropy(_widened(logits), following, class_dim=-1)


def vocab_parallel_cross_entropy(
    shard: Tensor, target: Tensor, process_group: Any, **options: Any
) -> Tensor:
    """For a group of one."""
    return cross_entropy(shard, target, class_dim=-1, **options)
