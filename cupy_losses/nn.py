"""The losses as torch modules."""

from __future__ import annotations

try:
    import torch
except ImportError as error:
    raise ImportError("cupy_losses.nn needs torch: install the extra `torch`") from error

from .classification import cross_entropy

__all__ = ["CrossEntropyLoss"]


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
        check: str = "now",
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
    ) -> torch.Tensor:
        loss: torch.Tensor = cross_entropy(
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
        return loss
