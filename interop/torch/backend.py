"""Torch tensors: CUDA ones on torch's stream and allocator, CPU ones in the simulator."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from ...kernels_cu.runtime.device import Stream
from ..arrays.backend import HOST, Backend, Inspected
from ..dynamo import call_hidden
from ..op import Array
from ..spec import Spec
from . import private

_PLAIN = Tensor, torch.nn.Parameter


def spec_of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), tuple(strides), str(dtype).removeprefix("torch."))


def _stored(tensor: Any) -> Any:
    """A plain tensor whose memory holds this one's values, if there can be one."""
    if type(tensor) not in _PLAIN:
        if hasattr(type(tensor), "trigger_wait"):  # the result of a functional collective
            tensor = tensor.trigger_wait()
        elif type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            # Such as MONAI's MetaTensor, which runs its own Python for every attribute.
            with private.without_torch_function():
                tensor = tensor.as_subclass(Tensor)
    return tensor.resolve_neg()  # a negated view is stored with the other sign


class TorchBackend(Backend):
    array_type = Tensor
    adds_bias = True
    address = staticmethod(Tensor.data_ptr)
    is_in_backward = staticmethod(private.is_in_backward)

    def adopt(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(_stored(v) if isinstance(v, Tensor) else v for v in values)

    def has_memory(self, array: Array) -> bool:
        """Without it, as in a wrapper or torch's own zeros, an address is 0 plus the offset."""
        return bool(array.data_ptr() != array.storage_offset() * array.element_size())

    def refuse_tracers(self, name: str) -> None:
        if private.is_jit_tracing():
            raise RuntimeError(f"torch.jit.trace cannot record {name}: use torch.compile")

    def inspect(self, values: tuple[Array, ...]) -> Inspected:
        """The same as the general one, without its calls, for the usual inputs."""
        addresses: list[Any] = []
        key: list[Any] = []
        for value in values:
            if value is None:
                addresses.append(0)
                key.append(NoneType)
            elif type(value) in _PLAIN and not value.is_neg():
                address = value.data_ptr()
                if value.storage_offset() and not self.has_memory(value):
                    address = 0
                addresses.append(address)
                alignment = address and address & 15 | 16
                key.append((alignment, value.shape, value.stride(), value.dtype, value.device))
            elif type(value) is float:
                addresses.append(value)
                key.append(float)
            else:
                return super().inspect(values)
        return values, addresses, tuple(key)

    def traits(self, array: Array) -> tuple[Hashable, ...]:
        return array.shape, array.stride(), array.dtype, array.device

    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        shape, strides, dtype, device = traits
        if device.type not in ("cpu", "cuda"):
            raise TypeError(f"{name} is on {device}, but must be on a CUDA device or the CPU")
        return spec_of(shape, strides, dtype), HOST if device.type == "cpu" else device.index

    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        empty = private.empty_strided_on_cpu if place == HOST else private.empty_strided_on_gpu
        return partial(empty, spec.shape, spec.strides, getattr(torch, spec.dtype))

    def stream_getter(self, place: int) -> Callable[[], Stream]:
        return (lambda: 0) if place == HOST else private.stream_getter(place)

    def place_getter(self) -> Callable[[], int] | None:
        # Not the driver's, which torch leaves on another GPU while its own has no context.
        return private.device_getter() if torch.cuda.device_count() > 1 else None

    def made_current(self, place: int) -> AbstractContextManager[object]:
        return torch.cuda.device(place)

    def fill(self, array: Array, values: Array | float) -> None:
        if isinstance(values, Tensor):
            array.copy_(
                values.view(torch.uint8) != 0 if values.dtype == torch.bool else values.detach()
            )
        else:
            array.fill_(values)  # assigning a number would copy it from the host, and wait

    def matmul(self, out: Array, left: Array, right: Array, bias: Array | None = None) -> None:
        if torch.is_grad_enabled():  # under vjp, which records nothing
            with torch.no_grad():
                self.matmul(out, left, right, bias)
        elif bias is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(bias, left, right, out=out)

    def blas_handle(self, stream: Stream) -> int:
        return private.blas_handle()

    def cuda_version(self) -> int:
        return int(str(torch.version.cuda).partition(".")[0])

    def allows_tf32(self, setting: str) -> bool | None:
        return None if setting == "matmul" else private.float32_precision("cuda", setting) == "tf32"

    def all_reduce(self, memory: Array, group: str) -> None:
        torch.distributed.all_reduce(memory.view(torch.float64), group=private.group_named(group))

    def all_gather(self, memory: Array, group: str) -> None:
        found = private.group_named(group)
        parts = list(memory.chunk(found.size()))
        torch.distributed.all_gather(parts, parts[found.rank()], group=found)

    def is_writable(self, given: Array, adopted: Array) -> bool:
        is_same = given.data_ptr() == adopted.data_ptr()
        return is_same and (torch.is_inference_mode_enabled() or not given.is_inference())

    def overwritten(self, array: Array) -> Array:
        torch.autograd.graph.increment_version(array)
        return array.detach()


TORCH = TorchBackend()
private.hide(call_hidden)
