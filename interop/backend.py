"""What running an op needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..kernels_cu.device import Stream
from .op import Array, Queue
from .spec import Spec

HOST = -1  # in place of a GPU's index


def library_of(kind: type) -> str:
    """An array type's name, for messages."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")


class Backend(ABC):
    array_type: type

    def adopt(self, value: Array) -> Array:
        """An array that kernels can address, with the same values. Anything else is left alone."""
        return value

    @abstractmethod
    def inspect(self, array: Array) -> tuple[int, Hashable]:
        """An array's address, and everything else about it that `describe` needs."""

    @abstractmethod
    def describe(self, name: str, traits: Any) -> tuple[Spec, int]:
        """The spec and the place (HOST or a GPU's index), or an error for an unusable array."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def allocator(self, spec: Spec, place: int) -> Callable[[], Array]:
        """Allocates arrays of a dense spec, aligned to 16 bytes, on the current stream."""

    @abstractmethod
    def scratch(self, size: int, place: int) -> tuple[object, int]:
        """An owner of `size` bytes, and their address."""

    @abstractmethod
    def stream(self, place: int) -> Stream: ...

    @abstractmethod
    def scalar(self, value: float, dtype: str, place: int) -> Array: ...

    @abstractmethod
    def contiguous(self, array: Array, dtype: str) -> Array: ...

    def is_writable(self, array: Array) -> bool:
        return True

    def overwritten(self, array: Array) -> Array:
        """Notes that an input now holds its gradient, and returns it as that."""
        return array

    def retain(  # noqa: B027
        self, queue: Queue, read: Sequence[object], made: Sequence[object]
    ) -> None:
        """Called after the launches, to keep memory that the library would reuse too soon."""
