"""The base of modules that only keep a function's options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..interop.dynamo import with_own_code
from ..interop.op import Array


class OfFunction(torch.nn.Module):
    """Takes the function's arguments after its `arrays`, and keeps each as an attribute. A
    `weight` is a buffer, and may be given as a list."""

    function: ClassVar[Callable[..., Array]]
    arrays: ClassVar[int] = 2

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("cupy_losses."):
            cls.forward = with_own_code(cls.forward, "forward")  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        bound = inspect.signature(type(self).function).bind(*[None] * self.arrays, *args, **kwargs)
        bound.apply_defaults()
        self._names = list(bound.arguments)[self.arrays :]
        for name in self._names:
            value = bound.arguments[name]
            if name != "weight":
                setattr(self, name, value)
            elif value is None or isinstance(value, Tensor):
                self.register_buffer(name, value)
            else:
                self.register_buffer(name, torch.tensor(value, dtype=torch.get_default_dtype()))

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def forward(self, input: Tensor, target: Tensor) -> Array:
        return self.function(input, target, **self.options())
