"""Buffers whose sizes come from the structs in a CUDA source."""

from __future__ import annotations

from ..interop.spec import Spec, dense
from ..kernels_cu.runtime.structs import declarations_in


def structs(file: str, name: str, accumulator: str, count: int = 1) -> Spec:
    """So many of a struct, as a row of bytes for each."""
    return dense((count, declarations_in(file, accumulator).struct(name).size), "uint8")


def field_of(buffer: Spec, file: str, name: str, accumulator: str, field: str) -> Spec:
    """An accumulator in a buffer of one such struct, as a 0-d array."""
    offset = declarations_in(file, accumulator).struct(name).fields[field].offset
    return dense((), accumulator)._replace(at=buffer.moved(offset).at)
