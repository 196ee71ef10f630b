"""What running an op needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..kernels_cu.device import Stream
from .op import Array
from .spec import Spec

HOST = -1  # in place of a GPU's index


def library_of(kind: type) -> str:
    """An array type's name, for messages."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")


def place_name(place: int) -> str:
    return "the CPU" if place == HOST else f"cuda:{place}"


class Backend(ABC):
    array_type: type
    address: Callable[[Array], int]

    retain: Callable[[Stream, bool, Sequence[Array], Sequence[Array]], None] | None = None
    """For a library that would reuse memory too soon. Called after the launches with the stream,
    whether it is capturing, the arrays read and the arrays made."""

    def adopt(self, values: tuple[Array, ...]) -> tuple[Array, ...]:
        """Turns arrays into ones that kernels can address, and leaves anything else alone."""
        return values

    @abstractmethod
    def traits(self, array: Array) -> Hashable:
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

    def fill(self, array: Array, values: Array | float) -> None:
        array[...] = values

    def is_writable(self, array: Array) -> bool:
        return True

    def overwritten(self, array: Array) -> Array:
        """Notes that an input now holds its gradient, and returns it as that."""
        return array
