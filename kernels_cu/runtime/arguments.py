"""Packs a kernel's one struct, whose fields are bound by name to constants or to slots."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .structs import Struct, size_of


@dataclass(frozen=True, slots=True)
class Slot:
    """One of the values that each call gives, such as an address, plus an offset."""

    index: int
    offset: int = 0
    is_float: bool = False

    def __add__(self, offset: int) -> Slot:
        return Slot(self.index, self.offset + offset)


Value = Slot | float | Sequence["Value"] | Mapping[str, "Value"] | None
"""None, and whatever is left out, is zero. A struct is given by name or in order. A float in the
place of a pointer is stored as a double."""


class Arguments:
    def __init__(self, layout: Struct, fields: Mapping[str, Value]) -> None:
        self._constants = bytearray(layout.size)
        self._found: list[tuple[int, str, Slot]] = []
        self._bind(layout.name, layout, None, 0, fields)

        # The constants between two slots are one string of bytes.
        self._parts: list[Any] = []
        self._slots, codes, end = [], "", 0
        for offset, code, slot in sorted(self._found, key=lambda found: found[0]):
            self._slots.append((len(self._parts) + 1, slot.index, slot.offset))
            self._parts += bytes(self._constants[end:offset]), 0
            codes, end = f"{codes}{offset - end}s{code}", offset + size_of(code)
        self._parts.append(bytes(self._constants[end:]))
        self._pack = struct.Struct(f"{codes}{layout.size - end}s").pack

    def _bind(self, name: str, kind: str | Struct, length: int | None, at: int, value: Any) -> None:
        if value is None:
            return
        if length is not None:
            if len(value) > length:
                raise TypeError(f"{name} has {length} elements, but got {len(value)}")
            step = size_of(kind)
            for index, each in enumerate(value):
                self._bind(name, kind, None, at + index * step, each)
        elif isinstance(kind, Struct):
            if not isinstance(value, dict):
                value = dict(zip(list(kind.fields)[: len(value)], value, strict=True))
            if unknown := value.keys() - kind.fields.keys():
                raise TypeError(f"{kind.name} has no field {sorted(unknown)}")
            for field, each in value.items():
                offset, its_kind, its_length = kind.fields[field]
                self._bind(field, its_kind, its_length, at + offset, each)
        elif isinstance(value, Slot):
            self._found.append((at, "d" if kind == "P" and value.is_float else kind, value))
        else:
            code = "d" if kind == "P" and isinstance(value, float) else kind
            try:
                struct.pack_into(code, self._constants, at, value)
            except struct.error as error:
                raise TypeError(f"{name} cannot hold {value!r}: {error}") from None

    def pack(self, values: Sequence[Any]) -> bytes:
        parts = self._parts.copy()
        for place, index, offset in self._slots:
            parts[place] = values[index] + offset if offset else values[index]
        return self._pack(*parts)
