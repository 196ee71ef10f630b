"""Torch tensors: CUDA ones on torch's stream and allocator, CPU ones in the simulator."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch

from ..kernels_cu.device import Stream
from .backend import HOST, Backend, library_of
from .op import Array
from .spec import Spec


def spec_of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), tuple(strides), str(dtype).removeprefix("torch."))


@cache
def _device(place: int) -> torch.device:
    return torch.device("cpu") if place == HOST else torch.device("cuda", place)


@cache
def _external_stream() -> Callable[[int], Stream]:
    from ..kernels_cu.gpu import external_stream

    return external_stream


class TorchBackend(Backend):
    array_type = torch.Tensor

    def adopt(self, value: Array) -> Array:
        return value.resolve_neg() if isinstance(value, torch.Tensor) and value.is_neg() else value

    def inspect(self, array: Array) -> tuple[int, Hashable]:
        try:
            address = array.data_ptr()
            return address, (array.shape, array.stride(), array.dtype, array.device, address == 0)
        except RuntimeError:
            return 0, f"{library_of(type(array))} with layout {array.layout}"

    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        if isinstance(traits, str):
            raise TypeError(f"{name} must be a dense tensor, but is a sparse or nested {traits}")
        shape, strides, dtype, device, is_null = traits
        if device.type not in ("cpu", "cuda"):
            raise TypeError(f"{name} is on {device}, but must be on a CUDA device or the CPU")
        if is_null and 0 not in shape:
            raise TypeError(f"{name} has no memory of its own: pass the plain tensor that it wraps")
        return spec_of(shape, strides, dtype), HOST if device.type == "cpu" else device.index

    def address(self, array: Array) -> int:
        address: int = array.data_ptr()
        return address

    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        dtype = getattr(torch, spec.dtype)
        return partial(
            torch.empty_strided, spec.shape, spec.strides, dtype=dtype, device=_device(place)
        )

    def scratch(self, size: int, place: int) -> tuple[object, int]:
        block = torch.empty(size, dtype=torch.uint8, device=_device(place))
        return block, block.data_ptr()

    def stream(self, place: int) -> Stream:
        if place == HOST:
            return None
        return _external_stream()(torch._C._cuda_getCurrentRawStream(place))

    def scalar(self, value: float, dtype: str, place: int) -> Array:
        return torch.full((), value, dtype=getattr(torch, dtype), device=_device(place))

    def contiguous(self, array: Array, dtype: str) -> Array:
        return array.detach().to(getattr(torch, dtype)).contiguous()

    def is_writable(self, array: Array) -> bool:
        return not array.is_inference()

    def overwritten(self, array: Array) -> Array:
        torch.autograd.graph.increment_version(array)
        return array.detach()


TORCH = TorchBackend()
