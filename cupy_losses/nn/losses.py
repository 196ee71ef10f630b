"""The classification and elementwise losses as torch modules."""

from __future__ import annotations

import torch

from ..interop.op import Array
from ..ops.classification import cross_entropy
from ..ops.elementwise import (
    binary_cross_entropy_with_logits,
    huber_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)


class CrossEntropyLoss(torch.nn.Module):
    """`cupy_losses.cross_entropy` as a module, with the `state_dict` of torch's.

    `normalizer` changes from step to step, so it is an argument of the call.

    >>> import torch
    >>> from cupy_losses import nn
    >>> nn.CrossEntropyLoss(ignore_index=255)(torch.zeros(2, 3), torch.tensor([0, 255]))
    tensor(1.0986)
    """

    weight: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        class_dim: int = 1,
        inplace_backward: bool = False,
        check: str = "auto",
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.softcap = softcap
        self.z_loss = z_loss
        self.class_dim = class_dim
        self.inplace_backward = inplace_backward
        self.check = check

    def forward(
        self,
        input: torch.Tensor,
        target: torch.Tensor,
        *,
        normalizer: float | torch.Tensor | None = None,
    ) -> Array:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            normalizer=normalizer,
            softcap=self.softcap,
            z_loss=self.z_loss,
            class_dim=self.class_dim,
            inplace_backward=self.inplace_backward,
            check=self.check,
        )


class Reducing(torch.nn.Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class MSELoss(Reducing):
    """`cupy_losses.mse_loss` as a module."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> Array:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(Reducing):
    """`cupy_losses.l1_loss` as a module."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> Array:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Reducing):
    """`cupy_losses.smooth_l1_loss` as a module."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> Array:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(Reducing):
    """`cupy_losses.huber_loss` as a module."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> Array:
        return huber_loss(input, target, self.reduction, self.delta)


class BCEWithLogitsLoss(Reducing):
    """`cupy_losses.binary_cross_entropy_with_logits` as a module, with torch's `state_dict`."""

    def __init__(
        self,
        weight: torch.Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: torch.Tensor | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> Array:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
