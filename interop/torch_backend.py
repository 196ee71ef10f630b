"""Torch tensors: CUDA ones on torch's stream and allocator, CPU ones in the simulator."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from ..kernels_cu.device import Stream
from .backend import HOST, Backend
from .op import Array
from .spec import Spec


def spec_of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), tuple(strides), str(dtype).removeprefix("torch."))


class TorchBackend(Backend):
    array_type = torch.Tensor
    address = staticmethod(torch.Tensor.data_ptr)

    def adopt(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        for value in values:
            if isinstance(value, torch.Tensor) and value.is_neg():  # stored with the other sign
                return tuple(v.resolve_neg() if isinstance(v, torch.Tensor) else v for v in values)
        return values

    def traits(self, array: Array) -> Hashable:
        return array.shape, array.stride(), array.dtype, array.device

    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        shape, strides, dtype, device = traits
        if device.type not in ("cpu", "cuda"):
            raise TypeError(f"{name} is on {device}, but must be on a CUDA device or the CPU")
        return spec_of(shape, strides, dtype), HOST if device.type == "cpu" else device.index

    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        device = torch.device("cpu") if place == HOST else torch.device("cuda", place)
        dtype = getattr(torch, spec.dtype)
        return partial(torch.empty_strided, spec.shape, spec.strides, dtype=dtype, device=device)

    def stream_getter(self, place: int) -> Callable[[], Stream]:
        if place == HOST:
            return lambda: None
        from ..kernels_cu.gpu import external_stream

        handle = torch._C._cuda_getCurrentRawStream
        return lambda: external_stream(handle(place))

    def fill(self, array: Array, values: Array | float) -> None:
        if isinstance(values, torch.Tensor):
            array.copy_(values.detach())
        else:
            array.fill_(values)  # assigning a number would copy it from the host, and wait

    def is_writable(self, array: Array) -> bool:
        return not array.is_inference()

    def overwritten(self, array: Array) -> Array:
        torch.autograd.graph.increment_version(array)
        return array.detach()


TORCH = TorchBackend()
