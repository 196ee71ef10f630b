"""What is timed: an op on some inputs, beside the same in plain torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
_SHORT = {BF16: "bf16", FP16: "fp16", FP32: "fp32", FP64: "fp64"}

Function = Callable[..., Tensor]


def label(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{'x'.join(map(str, shape))} {_SHORT[dtype]}"


def option_words(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in options.items() if name != "process_group"]


class Workload(ABC):
    group: str
    ours: Function
    in_torch: Function
    differentiated: int = 1  # how many of the leading inputs get a gradient; with 0, no backward
    is_one_op: bool = True  # and so runs on CuPy arrays too
    least_calls: int = 40  # in a batch that is timed

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def inputs(self) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def floor_bytes(self, *inputs: Tensor) -> float | None:
        """The fewest bytes that a step must move, unless arithmetic bounds it."""

    def keywords(self) -> dict[str, Any]:
        return {}

    def upstreams(self, *inputs: Tensor) -> list[Tensor]:
        """The upstream gradients that steps take in turn. With none, it is 1."""
        return []

    def peers(self) -> dict[str, Function]:
        """Other libraries' versions. Each imports its library when it is called."""
        return {}
