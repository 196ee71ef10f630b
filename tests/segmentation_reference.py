"""The segmentation losses in plain torch, on one-hot targets and full-size logits."""

import torch

from tests.reference import cross_entropy

F = torch.nn.functional


def reduce(losses, reduction):
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


def labels_of(input, target):
    return (target[:, 0] if target.ndim == input.ndim else target).long()


def sigmoid_focal_loss(inputs, targets, alpha=0.25, gamma=2, reduction="none"):
    targets = targets.to(inputs.dtype)
    missed = targets * torch.sigmoid(-inputs) + (1 - targets) * torch.sigmoid(inputs)
    losses = missed**gamma * (
        targets * F.softplus(-inputs, 1, 99) + (1 - targets) * F.softplus(inputs, 1, 99)
    )
    return reduce(
        losses * (alpha * targets + (1 - alpha) * (1 - targets) if alpha >= 0 else 1), reduction
    )


def focal_loss(input, target, weight=None, gamma=2.0, ignore_index=-100, reduction="mean", **_):
    if target.shape == input.shape:
        surprise = -input.log_softmax(1).movedim(1, -1)
        masses = target.movedim(1, -1) * (1 if weight is None else weight)
        return reduce((masses * (-torch.expm1(-surprise)) ** gamma * surprise).sum(-1), reduction)
    target = labels_of(input, target)
    kept = target != ignore_index
    surprise = F.cross_entropy(input, target * kept, reduction="none")
    weights = kept * (1 if weight is None else weight[target * kept])
    losses = torch.where(kept, weights * (-torch.expm1(-surprise)) ** gamma * surprise, 0)
    return losses.sum() / weights.sum() if reduction == "mean" else reduce(losses, reduction)


def one_hot(input, target, ignore_index):
    """The target for each class, and which of those count."""
    if input.shape[1] == 1 or target.shape == input.shape:
        target = target.reshape(input.shape).to(input.dtype)
        return target * (target != ignore_index), target != ignore_index
    labels = labels_of(input, target)[:, None]
    classes = torch.arange(input.shape[1], device=input.device).view(-1, *[1] * (input.ndim - 2))
    kept = (labels != ignore_index).expand(input.shape)
    return ((labels == classes) & kept).to(input.dtype), kept


def dice_loss(
    input,
    target,
    *,
    activation="softmax",
    include_background=True,
    batch=False,
    squared_pred=False,
    jaccard=False,
    smooth_nr=1e-5,
    smooth_dr=1e-5,
    alpha=0.5,
    beta=0.5,
    skip_empty=False,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    **_,
):
    t, kept = one_hot(input, target, ignore_index)
    input = input.masked_fill(~kept, 0)
    p = {"softmax": input.softmax(1), "sigmoid": input.sigmoid(), None: input}[activation] * kept
    dims, power = [0] * batch + list(range(2, input.ndim)), 1 + squared_pred
    both, predicted, actual = (each.sum(dims, True) for each in (p * t, p**power, t**power))
    errors = (1 + jaccard) * (alpha * (predicted - both) + beta * (actual - both))
    losses = 1 - (2 * both + smooth_nr) / (2 * (both + errors) + smooth_dr)
    losses = losses * (actual > 0) if skip_empty else losses
    losses = losses[:, 1:] if not include_background and input.shape[1] > 1 else losses
    if weight is not None and losses.shape[1] > 1:
        losses = losses * weight[-losses.shape[1] :].view(-1, *[1] * (input.ndim - 2))
    return reduce(losses[0] if batch else losses, reduction)


def dice_cross_entropy(
    input, target, *, lambda_dice=1.0, lambda_ce=1.0, label_smoothing=0.0, **options
):
    weight, reduction = options.get("weight"), options.get("reduction", "mean")
    ignore_index = options.get("ignore_index", -100)
    if options.get("activation") == "sigmoid":
        t, kept = one_hot(input, target, ignore_index)
        weight = weight if weight is None else weight.view(-1, *[1] * (input.ndim - 2))
        losses = F.binary_cross_entropy_with_logits(input, t, pos_weight=weight, reduction="none")
        entropy = reduce(losses[kept], reduction)
    else:
        labels = target.to(input.dtype) if target.shape == input.shape else labels_of(input, target)
        entropy = cross_entropy(
            input,
            labels,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    return lambda_dice * dice_loss(input, target, **options) + lambda_ce * entropy


def ohem_cross_entropy(input, target, threshold=0.7, min_kept=None, ignore_index=-100, **_):
    target = labels_of(input, target)
    losses = F.cross_entropy(input, target, ignore_index=ignore_index, reduction="none")
    losses = losses[target != ignore_index].sort(descending=True, stable=True).values
    least = len(losses) // 16 if min_kept is None else min_kept
    chosen = losses[: max(least, int((~(torch.exp(-losses) >= threshold)).sum()))]
    return chosen.sum() / max(len(chosen), min(target.numel(), 1))


def upsampled_cross_entropy(input, target, weight=None, align_corners=False, **options):
    target, mode = labels_of(input, target), ["linear", "bilinear", "trilinear"][input.ndim - 3]
    large = F.interpolate(input, target.shape[1:], mode=mode, align_corners=align_corners)
    return cross_entropy(large, target, weight, **options)
