"""The segmentation losses as torch modules."""

from __future__ import annotations

from ..ops.segmentation.dice import dice_cross_entropy, dice_loss
from ..ops.segmentation.focal import focal_loss, sigmoid_focal_loss
from ..ops.segmentation.hard_mining import ohem_cross_entropy
from ..ops.segmentation.upsampled import upsampled_cross_entropy
from ._of_function import OfFunction


class SigmoidFocalLoss(OfFunction):
    """`cupy_losses.sigmoid_focal_loss` as a module."""

    function = staticmethod(sigmoid_focal_loss)


class FocalLoss(OfFunction):
    """`cupy_losses.focal_loss` as a module."""

    function = staticmethod(focal_loss)


class DiceLoss(OfFunction):
    """`cupy_losses.dice_loss` as a module."""

    function = staticmethod(dice_loss)


class DiceCrossEntropyLoss(OfFunction):
    """`cupy_losses.dice_cross_entropy` as a module.

    >>> import torch
    >>> from cupy_losses import nn
    >>> criterion = nn.DiceCrossEntropyLoss(include_background=False, weight=[1, 2])
    >>> criterion(torch.zeros(1, 2, 4), torch.tensor([[0, 0, 0, 1]]))
    tensor(1.3598)
    """

    function = staticmethod(dice_cross_entropy)


class OhemCrossEntropyLoss(OfFunction):
    """`cupy_losses.ohem_cross_entropy` as a module."""

    function = staticmethod(ohem_cross_entropy)


class UpsampledCrossEntropyLoss(OfFunction):
    """`cupy_losses.upsampled_cross_entropy` as a module."""

    function = staticmethod(upsampled_cross_entropy)
