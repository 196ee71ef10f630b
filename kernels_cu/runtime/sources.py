"""CUDA sources served as self-contained strings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

_INCLUDE = re.compile(r'#include "(.+)"')

_COMPLAINT = re.compile(r"^([\w ]+)[(:](\d+)[):\d]*: (?:\w+ )?error[^:]*: (.*)", re.MULTILINE)

# NVRTC takes a generic lambda for host code unless told otherwise.
NVRTC_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")

C_TYPES = {
    "bool": "b8",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}


class CompileError(RuntimeError):
    """A kernel or a formula does not compile."""

    def quoting(self, sources: Mapping[str, str]) -> CompileError:
        """Starts the message with the first line at fault among these, by their `#line` names."""
        for label, number, problem in _COMPLAINT.findall(str(self)):
            lines = sources.get(label, "").splitlines()
            if 0 < int(number) <= len(lines):
                text = lines[int(number) - 1].strip()
                return CompileError(f"{label}, line {number}: {problem}\n    {text}\n\n{self}")
        return self


@cache
def read(name: str) -> str:
    """The text of one file, by its path in kernels_cu."""
    return files(__name__.rsplit(".", 2)[0]).joinpath(name).read_text(encoding="utf-8")


def inline_includes(text: str) -> str:
    """Replaces each `#include "file"` with the file, once.

    CuPy's disk cache does not look into included files, so a source must carry its headers.
    """
    seen: set[str] = set()

    def expand(name: str, text: str) -> list[str]:
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate(text.splitlines(), 1):
            if not (match := _INCLUDE.match(line)):
                lines.append("" if line == "#pragma once" else line)
                continue
            if match[1] not in seen:
                seen.add(match[1])
                lines += expand(match[1], read(match[1]))
            lines.append(f'#line {number + 1} "{name}"')
        return lines

    return "\n".join(expand("variant", text)) + "\n"


class Program(NamedTuple):
    """One compile variant. `cluster` is the number of blocks in a cluster, for kernels with
    CLUSTER_DIMS. `quotes` are the users' texts in it, by their `#line` names."""

    text: str
    cluster: int = 1
    quotes: tuple[tuple[str, str], ...] = ()


def constants(settings: Mapping[str, str | int], prefix: str = "") -> str:
    """A dtype's name becomes a type, and a bool or an int a constant."""
    return "".join(
        f"using {name} = {C_TYPES[value]};\n"
        if isinstance(value, str)
        else f"{prefix}constexpr {type(value).__name__} {name} = {int(value)};\n"
        for name, value in settings.items()
    )


def program_of(*parts: str, **settings: str | int) -> Program:
    """Each part is a file or generated code. `settings` are the names that the files ask for."""
    lines = [f'#include "{part}"' if part.endswith((".cu", ".cuh")) else part for part in parts]
    return Program("\n".join(['#include "core/types.cuh"', constants(settings), *lines]))


@lru_cache(maxsize=64)
def source_of(program: Program) -> str:
    dims = f"__cluster_dims__({program.cluster}, 1, 1)" if program.cluster > 1 else ""
    return inline_includes(f"#define CLUSTER_DIMS {dims}\n{program.text}")
