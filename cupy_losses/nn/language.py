"""The language-model losses as torch modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..interop.op import Array
from ..ops.language.distillation import jsd_with_logits, kl_div_with_logits
from ..ops.language.linear_distillation import linear_jsd, linear_kl_div
from ..ops.language.linear_tokens import linear_token_stats
from ..ops.language.output_layer import linear_cross_entropy
from ..ops.language.tokens import token_log_probs, token_stats
from ._of_function import OfFunction


class LinearCrossEntropyLoss(torch.nn.Module):
    """`cupy_losses.linear_cross_entropy` with its layer, and the `state_dict` of torch's module.

    To tie the layer to an embedding, assign that one's weight to `linear.weight`.

    >>> import torch
    >>> from cupy_losses import nn
    >>> nn.LinearCrossEntropyLoss(8, 3)(torch.zeros(2, 8), torch.tensor([0, 2])).item() > 1.09
    True
    """

    weight: Tensor | None
    temperature = 1.0  # of modules that were stored without one

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        chunk_rows: int | None = None,
        softcap: float | None = None,
        temperature: float = 1.0,
        z_loss: float = 0.0,
        check: str = "auto",
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.num_classes = num_classes
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.chunk_rows = chunk_rows
        self.softcap = softcap
        self.temperature = temperature
        self.z_loss = z_loss
        self.check = check

    def forward(
        self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None
    ) -> Array:
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            chunk_rows=self.chunk_rows,
            normalizer=normalizer,
            softcap=self.softcap,
            temperature=self.temperature,
            z_loss=self.z_loss,
            check=self.check,
        )


class _Divergence(OfFunction):
    """The mask changes from step to step, so it is an argument of the call."""

    def forward(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Array:
        options = self.options() if mask is None else self.options() | {"mask": mask}
        return self.function(student, teacher, **options)


class KLDivWithLogitsLoss(_Divergence):
    """`cupy_losses.kl_div_with_logits` as a module, called with the student, teacher and mask."""

    function = staticmethod(kl_div_with_logits)


class JSDWithLogitsLoss(_Divergence):
    """`cupy_losses.jsd_with_logits` as a module, called with the student, teacher and mask."""

    function = staticmethod(jsd_with_logits)


class TokenLogProbs(OfFunction):
    """`cupy_losses.token_log_probs` as a module."""

    function = staticmethod(token_log_probs)


class TokenStats(OfFunction):
    """`cupy_losses.token_stats` as a module."""

    function = staticmethod(token_stats)


class _OfLayers(OfFunction):
    """The layers belong to models, so their arrays are arguments of the call, as is any mask."""

    def forward(self, *arrays: Tensor | None, **keywords: Any) -> Array:
        return self.function(*arrays, **self.options() | keywords)


class LinearTokenStats(_OfLayers):
    """`cupy_losses.linear_token_stats` as a module, which keeps its keywords."""

    function, arrays = staticmethod(linear_token_stats), 4


class LinearKLDivLoss(_OfLayers):
    """`cupy_losses.linear_kl_div` as a module, which keeps its keywords."""

    function, arrays = staticmethod(linear_kl_div), 6


class LinearJSDLoss(_OfLayers):
    """`cupy_losses.linear_jsd` as a module, which keeps its keywords."""

    function, arrays = staticmethod(linear_jsd), 6
