"""The segmentation losses as torch modules."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..dice import dice_cross_entropy, dice_loss
from ..focal import focal_loss, sigmoid_focal_loss
from ..hard_mining import ohem_cross_entropy
from ..interop.op import Array
from ..upsampled import upsampled_cross_entropy


class _OfFunction(torch.nn.Module):
    """Takes the function's arguments after its first two, and keeps each as an attribute. A
    `weight` is a buffer, and may be given as a list."""

    function: ClassVar[Callable[..., Array]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        bound = inspect.signature(type(self).function).bind(None, None, *args, **kwargs)
        bound.apply_defaults()
        self._names = list(bound.arguments)[2:]
        for name in self._names:
            value = bound.arguments[name]
            if name != "weight":
                setattr(self, name, value)
            elif value is None or isinstance(value, Tensor):
                self.register_buffer(name, value)
            else:
                self.register_buffer(name, torch.tensor(value, dtype=torch.get_default_dtype()))

    def forward(self, input: Tensor, target: Tensor) -> Array:
        options = {name: getattr(self, name) for name in self._names}
        return self.function(input, target, **options)


class SigmoidFocalLoss(_OfFunction):
    """`cupy_losses.sigmoid_focal_loss` as a module."""

    function = staticmethod(sigmoid_focal_loss)


class FocalLoss(_OfFunction):
    """`cupy_losses.focal_loss` as a module."""

    function = staticmethod(focal_loss)


class DiceLoss(_OfFunction):
    """`cupy_losses.dice_loss` as a module."""

    function = staticmethod(dice_loss)


class DiceCrossEntropyLoss(_OfFunction):
    """`cupy_losses.dice_cross_entropy` as a module.

    >>> import torch
    >>> from cupy_losses import nn
    >>> criterion = nn.DiceCrossEntropyLoss(include_background=False, weight=[1, 2])
    >>> criterion(torch.zeros(1, 2, 4), torch.tensor([[0, 0, 0, 1]]))
    tensor(2.0265)
    """

    function = staticmethod(dice_cross_entropy)


class OhemCrossEntropyLoss(_OfFunction):
    """`cupy_losses.ohem_cross_entropy` as a module."""

    function = staticmethod(ohem_cross_entropy)


class UpsampledCrossEntropyLoss(_OfFunction):
    """`cupy_losses.upsampled_cross_entropy` as a module."""

    function = staticmethod(upsampled_cross_entropy)
