"""Packs a kernel's arguments, checked against the declaration in its source.

Each of the library's kernels takes one struct, because a launch costs less with one argument than
with many. Its layout is read from the source, so Python and CUDA cannot drift apart.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

_CODES = {"int": "i", "i64": "q", "u64": "Q", "f32": "f", "f64": "d", "double": "d"}
_FIELD = re.compile(r"(?:const )?(\w+)(\*?) (\w+)(?:\[(\w+)\])?")

Value = int | float | Sequence[float]


class Packer(NamedTuple):
    """`head + pack(*values)` is the whole struct."""

    head: bytes
    pack: Callable[..., bytes]


class Arguments:
    """The struct that the kernel `kernel` in `source` takes."""

    def __init__(self, source: str, kernel: str) -> None:
        self._source = re.sub(r"//.*", "", source)
        self._kernel = kernel
        name = self._find(rf"\b{kernel}\(const (?:__grid_constant__ )?(\w+) \w+\)", "the kernel")
        self._nested: set[str] = set()
        self._fields = self._read_struct(name)

    def _find(self, pattern: str, what: str) -> str:
        if match := re.search(pattern, self._source):
            return match[1]
        raise TypeError(f"{self._kernel}: cannot find {what} in the source")

    def _read_struct(self, name: str) -> dict[str, str]:
        """Field names with their `struct` codes, a letter for each scalar."""
        fields = {}
        for line in self._find(rf"struct {name} \{{([^}}]*)\}}", name).split(";")[:-1]:
            if not (match := _FIELD.fullmatch(" ".join(line.split()))):
                raise TypeError(f"{self._kernel}: cannot read the field {line.strip()!r} of {name}")
            kind, pointer, field, length = match.groups()
            count = int(self._find(rf"constexpr int {length} = (\d+)", length)) if length else 1
            fields[field] = ("Q" if pointer else self._codes_of(kind)) * count
            if not pointer and f"struct {kind} " in self._source:
                self._nested.add(field)
        return fields

    def _codes_of(self, kind: str) -> str:
        if kind in _CODES:
            return _CODES[kind]
        if alias := re.search(rf"using {kind} = (\w+);", self._source):
            return self._codes_of(alias[1])
        codes = "".join(self._read_struct(kind).values())
        _require_words(self._kernel, f"the nested struct {kind}", codes)
        return codes

    def bind(self, fixed: Mapping[str, Value], per_call: Sequence[str], **slots: str) -> Packer:
        """Packs the leading fields now, and names the others in the order they will be given.

        An array or nested struct is given as a flat sequence, which is padded with zeros. `slots`
        gives other codes to a per-call array of `u64`, such as "Qd" for an address and a double.
        A nested struct at the very end is given as bytes, or else is all zeros.
        """
        names, ending = list(self._fields), ""
        if names[-1] in self._nested and names[-1] not in fixed:
            last = names.pop()
            is_given = last in per_call[-1:]
            ending = f"0q{struct.calcsize(self._fields[last])}{'s' if is_given else 'x'}"
            per_call = per_call[:-1] if is_given else per_call
        leading = names[: len(fixed)]
        if set(leading) != set(fixed) or names[len(fixed) :] != list(per_call):
            raise TypeError(f"{self._kernel} takes {names}, but got {[*fixed, *per_call]}")
        values: list[int | float] = []
        for name in leading:
            value = fixed[name]
            if isinstance(value, int | float):
                values.append(value)
            else:
                values += [*value, *[0] * (len(self._fields[name]) - len(value))]
        head = "".join(self._fields[name] for name in leading)
        tail = "".join(slots.get(name, self._fields[name]) for name in per_call)
        for name, codes in slots.items():
            if codes.replace("d", "Q") != self._fields[name]:
                raise TypeError(f"{self._kernel}: {name} cannot hold {codes!r}")
        _require_words(self._kernel, "the first per-call field", tail[:1])
        try:
            return Packer(
                struct.pack(f"{head}0q", *values), struct.Struct(f"{tail}{ending}0q").pack
            )
        except struct.error as error:
            raise TypeError(f"{self._kernel}: cannot pack {leading}: {error}") from None


def _require_words(kernel: str, what: str, codes: str) -> None:
    # Parts that are packed separately line up only if they start and end on 8 bytes.
    if set(codes) - set("qQd"):
        raise TypeError(f"{kernel}: {what} must consist of 8-byte values")
