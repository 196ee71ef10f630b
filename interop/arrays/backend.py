"""What running an op needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np

from ...kernels_cu.runtime.device import Stream
from ..spec import Spec

Array = Any

HOST = -1  # in place of a GPU's index

# An array's entry in the key is 16 plus its misalignment (0 if it has no memory), then its traits.
# Any other value's is its type.
Inspected = tuple[tuple[Array, ...], list[Any], tuple[Hashable, ...]]


def library_of(kind: type) -> str:
    """An array type's name, for messages."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")


def place_name(place: int) -> str:
    return "the CPU" if place == HOST else f"cuda:{place}"


class Backend(ABC):
    array_type: type
    address: Callable[[Array], int]
    adds_bias = False  # whether a matrix product can add a bias at no cost
    is_in_backward: Callable[[], bool] = bool  # whether an autograd engine made this call

    retain: Callable[[Stream, bool, Sequence[Array], Sequence[Array]], None] | None = None
    """For a library that would reuse memory too soon. Called after the launches with the stream,
    whether it is capturing, the arrays read and the arrays made."""

    keeping_temporaries: Callable[[], AbstractContextManager[object]] = nullcontext
    """Does the same for all that the library itself allocates within it."""

    def adopt(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        """Turns arrays into ones that kernels can address, and leaves anything else alone."""
        return values

    def has_memory(self, array: Array) -> bool:
        return bool(self.address(array))

    def refuse_tracers(self, name: str) -> None:
        """Before work on addresses that a tracer would not see."""
        return

    def inspect(self, values: tuple[Array, ...]) -> Inspected:
        """The adopted values, their addresses, and a key with an entry for each."""
        values = self.adopt(values)
        addresses: list[Any] = []
        key: list[Any] = []
        for value in values:
            if isinstance(value, self.array_type):
                addresses.append(address := self.address(value) if self.has_memory(value) else 0)
                key.append((address and address & 15 | 16, *self.traits(value)))
            else:
                addresses.append(0 if value is None else value)
                key.append(type(value))
        return values, addresses, tuple(key)

    @abstractmethod
    def traits(self, array: Array) -> tuple[Hashable, ...]:
        """All that `describe` needs, as cheaply as the library gives it."""

    @abstractmethod
    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        """The spec and the place (HOST or a GPU's index), or an error for an unusable array."""

    @abstractmethod
    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        """Allocates arrays of a dense spec, aligned to 16 bytes, on the current stream."""

    @abstractmethod
    def stream_getter(self, place: int) -> Callable[[], Stream]:
        """Returns the caller's current stream."""

    def place_getter(self) -> Callable[[], int] | None:
        """Returns the index of the caller's current GPU. None if there is only one."""
        return None

    def made_current(self, place: int) -> AbstractContextManager[object]:
        """Makes a GPU current, for this library's allocator and for the driver."""
        raise NotImplementedError("only GPU arrays have one")

    def fill(self, array: Array, values: Array | float) -> None:
        """Of booleans, any byte but 0 becomes true."""
        if getattr(values, "dtype", None) == np.bool_:
            np.not_equal(cast(Any, values).view("uint8"), 0, out=array)
        else:
            array[...] = values

    @abstractmethod
    def matmul(self, out: Array, left: Array, right: Array, bias: Array | None = None) -> None:
        """out = left @ right, for matrices, by the library's own BLAS. `bias` needs `adds_bias`."""

    def blas_handle(self, stream: Stream) -> int:
        """The library's cuBLAS handle for this thread and the current device, set to `stream`."""
        raise NotImplementedError("only GPU arrays have one")

    def cuda_version(self) -> int:
        """The major version that the library was built for."""
        raise NotImplementedError("only GPU arrays have one")

    def allows_tf32(self, setting: str) -> bool | None:
        """Whether the library's user lets float32 products round to TF32, by one of torch's
        settings: "matmul" or "rnn". None if the handle knows."""
        raise NotImplementedError("only GPU arrays have one")

    def all_reduce(self, memory: Array, group: str) -> None:
        """Sums the doubles that these bytes hold over a torch process group, given by its name."""
        raise TypeError(f"process_group needs torch tensors, not {library_of(self.array_type)}")

    def all_gather(self, memory: Array, group: str) -> None:
        """Each process has its own equal part of these bytes, and gets the others'."""
        raise TypeError(f"process_group needs torch tensors, not {library_of(self.array_type)}")

    def is_writable(self, given: Array, adopted: Array) -> bool:
        """Whether writing to the adopted array is allowed, and reaches the one that was given."""
        return given is adopted

    def overwritten(self, array: Array) -> Array:
        """Notes that an input now holds its gradient, and returns it as that."""
        return array
