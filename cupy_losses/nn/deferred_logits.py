"""Logits that are never computed: a record of what a model does to them, up to its loss.

The record holds only steps that `linear_cross_entropy` can take exactly, and any other raises. So a
model needs no patch of its own, and cannot be changed wrongly.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from ..interop.torch import private
from ..ops.language.output_layer import linear_cross_entropy


class NotFusableError(TypeError):
    pass


def refuse(model: str, cause: str) -> NoReturn:
    raise NotFusableError(f"fuse_lm_head cannot serve {model}: {cause}")


@dataclass(frozen=True)
class Fusion:
    """What all the logits of one call of a model share."""

    model: str  # its name
    options: Mapping[str, Any]
    is_rehearsal: bool = False  # the loss is not computed


@dataclass(frozen=True, eq=False)
class DeferredLogits:
    """scale * (input @ weight.T + bias), or with `outer` that times the tanh of it.

    `dtype` and `device` are what the model believes the logits to have."""

    fusion: Fusion
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    outer: float | None = None

    def _refuse(self, step: str) -> NoReturn:
        refuse(self.fusion.model, f"it applies {step} to its logits")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name == "fusion":
            raise AttributeError(name)
        self._refuse(f"`{name}`")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for name, functions in _FUNCTIONS:
            if function in functions:
                if name in ("add", "mul") and not isinstance(args[0], cls):
                    args = args[1], args[0]
                if args and isinstance(args[0], cls):
                    return getattr(args[0], name)(*args[1:], **kwargs or {})
        found = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        found._refuse(f"`{function.__name__.strip('_')}`")

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.input.shape[:-1], self.weight.shape[0]))

    @property
    def ndim(self) -> int:
        return self.input.ndim

    def dim(self) -> int:
        return self.input.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> DeferredLogits:
        return self

    def to(self, *args: Any, **kwargs: Any) -> DeferredLogits:
        like = self.input.new_empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            self._refuse(f"a cast to {like.dtype}")
        return replace(self, dtype=like.dtype, device=like.device)

    def reshape(self, *shape: Any) -> DeferredLogits:
        *rows, classes = shape[0] if isinstance(shape[0], tuple | list) else shape
        input = self.input.reshape(*rows, self.input.shape[-1]) if classes != -1 else None
        if input is None or classes != self.weight.shape[0]:
            self._refuse(f"a reshape to {(*rows, classes)}")
        return replace(self, input=input)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> DeferredLogits:
        if end_dim % self.ndim == self.ndim - 1:
            self._refuse("a flatten of the classes")
        return replace(self, input=self.input.flatten(start_dim, end_dim))

    def __getitem__(self, index: Any) -> DeferredLogits:
        """Any rows, and a slice of the classes."""
        index = index if isinstance(index, tuple) else (index,)
        spans = [each.ndim if _is_mask(each) else each is not None for each in index]
        reaches_classes = any(each is ... for each in index[:-1]) or (
            index[-1] is not ... and sum(spans) >= self.ndim
        )
        if not reaches_classes:
            return replace(self, input=self.input[index])
        if not isinstance(classes := index[-1], slice):
            self._refuse("an index of the classes")
        rows = replace(self, input=self.input[(*index[:-1], slice(None))])
        if classes == slice(None):
            return rows
        bias = None if self.bias is None else self.bias[classes]
        return replace(rows, weight=self.weight[classes], bias=bias)

    def _is_for_classes(self, value: Any) -> bool:
        """Whether it is a tensor with one value, or with one for each class."""
        fits = isinstance(value, Tensor) and value.ndim <= self.ndim
        return fits and value.shape[:-1].numel() == 1 and value.numel() in (1, self.shape[-1])

    def mul(self, factor: Any) -> DeferredLogits:
        if self.outer is None and self._is_for_classes(factor):
            factor = factor.reshape(-1)
            weight = (self.weight * factor[:, None]).to(self.weight.dtype)
            bias = None if self.bias is None else (self.bias * factor).to(weight.dtype)
            return replace(self, weight=weight, bias=bias)
        if not isinstance(factor, int | float) or not factor > 0:
            self._refuse("a factor that is neither a positive number nor one for each class")
        if self.outer is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, outer=self.outer * factor)

    def div(self, divisor: Any) -> DeferredLogits:
        return self.mul(1 / divisor if isinstance(divisor, int | float | Tensor) else None)

    def tanh(self) -> DeferredLogits:
        if self.outer is not None:
            self._refuse("a second soft cap")
        return replace(self, outer=1.0)

    def add(self, other: Any) -> DeferredLogits:
        """A bias, or another product such as an adapter's, which then widens this one."""
        if self.outer is not None:
            self._refuse("a sum after its soft cap")
        dtype, classes, input, weight = self.weight.dtype, self.shape[-1], self.input, self.weight
        if isinstance(other, DeferredLogits) and other.outer is None and other.shape == self.shape:
            share, rank = other.scale / self.scale, other.weight.shape[1]
            padding = 0, -(weight.shape[1] + rank) % 8  # cuBLAS is slow on misaligned rows
            input = torch.cat([input, F.pad((other.input * share).to(dtype), padding)], -1)
            weight = torch.cat([weight, F.pad(other.weight.to(dtype), padding)], -1)
            bias = None if other.bias is None else other.bias * share
        elif self._is_for_classes(other):
            bias = other.reshape(-1).expand(classes) / self.scale
        else:
            self._refuse("a sum with anything but a bias or another linear layer")
        if bias is not None:
            bias = (bias if self.bias is None else bias + self.bias).to(dtype)
        return replace(self, input=input, weight=weight, bias=self.bias if bias is None else bias)

    __mul__ = __rmul__ = mul
    __truediv__ = div
    __add__ = __radd__ = add

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: Any = 0.0,
    ) -> Tensor:
        """torch's, with the user's options over the model's."""
        if self.ndim != 2 or target.is_floating_point() or (size_average, reduce) != (None, None):
            self._refuse("a cross-entropy that is not over rows with labels")
        options = {"weight": weight, "label_smoothing": label_smoothing, **self.fusion.options}
        if (ignored := options.get("ignore_index")) is not None:  # the model pads with its own
            target = target.masked_fill(target == ignored, ignore_index)
        options["ignore_index"], logits = ignore_index, self
        if (cap := options.pop("softcap", None)) is not None:
            logits = logits.div(cap).tanh().mul(cap)
        logits = logits.div(options.pop("temperature", 1.0))
        if self.fusion.is_rehearsal:
            return self.input.new_zeros(target.shape if reduction == "none" else ()).float()
        # outer * tanh(scale * x) is a cap of 1 / scale, and then a temperature.
        scale, outer, place = logits.scale, logits.outer, self.input.device
        if options["weight"] is not None:
            options["weight"] = options["weight"].to(place)
        with torch.autocast(place.type, enabled=False):
            loss: Tensor = linear_cross_entropy(
                *(self.input, self.weight, target.to(place), self.bias),
                reduction=reduction,
                softcap=None if outer is None else 1 / scale,
                temperature=1 / (scale if outer is None else scale * outer),
                **options,
            )
        return loss.to(self.device)

    def float(self) -> DeferredLogits:
        return replace(self, dtype=torch.float32)


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda self, *_: self._refuse(f"`{name}`")


# Python looks these up on the class, without __getattr__.
for _name in "sub rsub neg pow rtruediv matmul setitem abs lt le gt ge".split():  # noqa: SIM905
    setattr(DeferredLogits, f"__{_name}__", _refusing(_name))

_FUNCTIONS = [
    *(
        (name, (getattr(torch, name), getattr(Tensor, name)))
        for name in ("add", "mul", "div", "tanh", "reshape", "flatten")
    ),
    ("cross_entropy", (F.cross_entropy,)),
]


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


class Deferring(torch.overrides.TorchFunctionMode):
    """While it is active, the head's linear layers onto the classes give DeferredLogits."""

    def __init__(self, fusion: Fusion, head: Any) -> None:
        super().__init__()
        self._fusion, self._head, self._classes = fusion, head, head.weight.shape[0]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear:
            return self._linear(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _is_of_the_head(self, weight: Any) -> bool:
        """One that is computed, as from an adapter, counts as the head's."""
        if type(weight) not in (Tensor, Parameter) or weight.shape[0] != self._classes:
            return False
        return type(weight) is Tensor or any(weight is each for each in self._head.parameters())

    def _linear(self, input: Any, weight: Any, bias: Tensor | None = None) -> Any:
        if not (isinstance(input, Tensor) and self._is_of_the_head(weight)):
            return F.linear(input, weight, bias)
        if torch.is_autocast_enabled(place := input.device.type) and input.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(place)
            input, weight = input.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        return DeferredLogits(self._fusion, input, weight, bias, input.dtype, input.device)


# After a graph break Dynamo would compile this alone, and take one tensor attribute for another.
private.hide(Deferring.__torch_function__)
