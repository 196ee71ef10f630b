"""The ranking losses and metrics as torch modules."""

from __future__ import annotations

import torch
from torch import Tensor

from ..interop.op import Array
from ..ops.ranking import metrics
from ..ops.ranking.info_nce import info_nce_loss
from ..ops.ranking.margins import (
    cosine_embedding_loss,
    cosine_hinge_loss,
    cosine_similarity,
    margin_ranking_loss,
    triplet_margin_loss,
)
from .losses import Reducing


class CosineSimilarity(torch.nn.CosineSimilarity):
    """`cupy_losses.cosine_similarity` as a module."""

    def forward(self, x1: Tensor, x2: Tensor) -> Array:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class _WithMargin(Reducing):
    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin


class MarginRankingLoss(_WithMargin):
    """`cupy_losses.margin_ranking_loss` as a module."""

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Array:
        return margin_ranking_loss(input1, input2, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(_WithMargin):
    """`cupy_losses.cosine_embedding_loss` as a module."""

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Array:
        return cosine_embedding_loss(input1, input2, target, self.margin, reduction=self.reduction)


class TripletMarginLoss(_WithMargin):
    """`cupy_losses.triplet_margin_loss` as a module."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(margin, reduction=reduction)
        self.p, self.eps, self.swap = p, eps, swap

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Array:
        options = self.margin, self.p, self.eps, self.swap
        return triplet_margin_loss(anchor, positive, negative, *options, reduction=self.reduction)


class CosineHingeLoss(_WithMargin):
    """`cupy_losses.cosine_hinge_loss` as a module."""

    def __init__(self, *, margin: float = 0.2, reduction: str = "mean") -> None:
        super().__init__(margin, reduction=reduction)

    def forward(self, query: Tensor, positive: Tensor, negative: Tensor) -> Array:
        return cosine_hinge_loss(
            query, positive, negative, margin=self.margin, reduction=self.reduction
        )


class InfoNCELoss(torch.nn.Module):
    """`cupy_losses.info_nce_loss` as a module. A `scale` that is a Parameter is learnt."""

    def __init__(self, *, scale: float | Tensor = 20.0, symmetric: bool = False) -> None:
        super().__init__()
        self.scale, self.symmetric = scale, symmetric

    def forward(self, query: Tensor, keys: Tensor) -> Array:
        return info_nce_loss(query, keys, scale=self.scale, symmetric=self.symmetric)


class RankingMetrics(torch.nn.Module):
    """`cupy_losses.ranking_metrics` as a module. It keeps nothing from call to call."""

    def __init__(self, *, check: str = "auto") -> None:
        super().__init__()
        self.check = check

    def forward(self, scores: Tensor, relevant: Tensor, lengths: Tensor | None = None) -> Array:
        return metrics.ranking_metrics(scores, relevant, lengths, check=self.check)
