"""Reads the layout of a struct from CUDA source, so that Python and CUDA cannot drift apart."""

from __future__ import annotations

import re
import struct
from functools import cache
from math import prod
from typing import NamedTuple

from .sources import program_of, source_of

_CODES = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d", "double": "d"}
_DECLARATION = re.compile(r"(?:const )?(\w+)(?:<(\w+)>)?(\*?) (.+)")
_DECLARATOR = re.compile(r"(\*?)(\w+)(?:\[(\w+)\])?")


class Field(NamedTuple):
    offset: int
    kind: str | Struct  # a code of Python's `struct`, or a nested one
    length: int | None  # of an array


class Struct(NamedTuple):
    name: str
    size: int
    alignment: int
    fields: dict[str, Field]


def size_of(kind: str | Struct) -> int:
    return struct.calcsize(kind) if isinstance(kind, str) else kind.size


class Declarations:
    """Of plain structs: numbers, pointers, arrays and other structs, before any function. One may
    have a base, and one template parameter."""

    def __init__(self, source: str) -> None:
        self._source = re.sub(r"//.*", "", source)
        self.struct = cache(self._struct)

    def _find(self, pattern: str, what: str) -> re.Match[str]:
        if match := re.search(pattern, self._source):
            return match
        raise TypeError(f"cannot find {what} in the source")

    def of_kernel(self, kernel: str) -> Struct:
        """Its one argument: a launch costs less with that than with many."""
        pattern = rf"\b{kernel}\(\s*const (?:__grid_constant__ )?(\w+) \w+\)"
        return self.struct(self._find(pattern, f"the kernel {kernel}")[1])

    def constant(self, text: str) -> int:
        if "*" in text:
            return prod(self.constant(factor.strip()) for factor in text.split("*"))
        if text.startswith("sizeof("):
            return size_of(self._kind(text[7:-1]))
        return int(text if text.isdecimal() else self._find(rf"\b{text} = (\d+)[,;]", text)[1])

    def _kind(self, name: str, argument: str | None = None) -> str | Struct:
        if name in _CODES:
            return _CODES[name]
        alias = re.search(rf"^using {name} = (\w+);", self._source, re.MULTILINE)
        return self._kind(alias[1]) if alias else self.struct(name, argument)

    def _struct(self, name: str, argument: str | None = None) -> Struct:
        head = (
            rf"(?m)^(?:template <\w+ (\w+)> )?struct (?:alignas\((.+)\) )?{name}(?: : (\w+))? \{{"
        )
        parameter, aligned, base, body = self._find(rf"{head}([^(}}]*)", f"struct {name}").groups()
        body = re.sub(rf"\b{parameter}\b", argument, body) if argument else body
        _, end, alignment, fields = self.struct(base) if base else Struct("", 0, 1, {})
        fields = dict(fields)
        for line in (" ".join(each.split()) for each in body.split(";")[:-1]):
            declared = _DECLARATION.fullmatch(line)
            for declarator in declared[4].split(", ") if declared else [""]:
                if not declared or not (match := _DECLARATOR.fullmatch(declarator)):
                    raise TypeError(f"cannot read the field {line!r} of {name}")
                kind = "P" if declared[3] or match[1] else self._kind(declared[1], declared[2])
                step = size_of(kind) if isinstance(kind, str) else kind.alignment
                length = self.constant(match[3]) if match[3] else None
                fields[match[2]] = Field(end + -end % step, kind, length)
                end += -end % step + size_of(kind) * (length or 1)
                alignment = max(alignment, step)
        alignment = max(alignment, self.constant(aligned or "1"))
        return Struct(name, end + -end % alignment, alignment, fields)


@cache
def declarations_in(file: str, accumulator: str = "float32") -> Declarations:
    return Declarations(source_of(program_of(file, Acc=accumulator)))
