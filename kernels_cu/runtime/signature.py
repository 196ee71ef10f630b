"""Reads the parameters of a user's kernel from its source."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

_INTEGERS = {
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "long long": "int64",
}
_NAMED = {
    "bool": "bool",
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    "size_t": "uint64",
    "ptrdiff_t": "int64",
    "void": "void",
    **{f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_ELEMENTS = {
    **{name: _NAMED[name] for name in ("float", "double")},
    **{
        u + name.replace(" ", ""): u + dtype for u in ("", "u") for name, dtype in _INTEGERS.items()
    },
}
# CUDA's vector types, with their alignment.
_VECTORS = {
    f"{name}{n}": (dtype, min(np.dtype(dtype).itemsize * (1 if n == 3 else n), 16))
    for name, dtype in _ELEMENTS.items()
    for n in (2, 3, 4)
}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"}
_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ALIASES = (
    r"\btypedef\s+([\w\s:]+?)\s+{name}\s*;",
    r"\busing\s+{name}\s*=\s*([\w\s:]+?)\s*;",
    r"#\s*define\s+{name}[ \t]+([\w \t:]+)",
)


class Parameter(NamedTuple):
    name: str
    type: str  # a dtype, "void", or the name of a template parameter
    is_pointer: bool
    is_written: bool  # a pointer to something that is not const
    alignment: int = 0  # of a vector type


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    template: tuple[str, ...]  # all template parameters, in order
    types: tuple[str, ...]  # those of them that are types
    max_threads: int | None  # from __launch_bounds__


def without_comments(source: str) -> str:
    """Also without string literals."""
    return _COMMENT.sub(" ", source)


def read_signature(source: str, name: str) -> Signature:
    """Raises ValueError for a kernel that is missing, or whose arguments could not be checked."""
    code = without_comments(source)
    plain = re.sub(r"^[ \t]*#(?:.*\\\n)*.*", "", code, flags=re.MULTILINE)  # without directives
    found = []
    for match in re.finditer(rf"\b{name}\s*\(([^(){{}};]*)\)\s*\{{", plain):
        start = max(plain.rfind(mark, 0, match.start()) for mark in "{};") + 1
        if "__global__" in (head := plain[start : match.start()]):
            found.append((head, match[1]))
    if len(found) != 1:
        raise ValueError(f"source must define one __global__ function {name}, but has {len(found)}")
    [(head, listed)] = found
    declared = re.search(r"\btemplate\s*<(.*)>", head, re.DOTALL)

    template = [
        re.findall(r"\w+", part.partition("=")[0])
        for part in _split(declared[1] if declared else "")
    ]
    types = tuple(words[-1] for words in template if words[0] in ("class", "typename"))
    parameters = [_read_parameter(code, name, text, types) for text in _split(listed)]
    bounds = re.search(r"__launch_bounds__\s*\(\s*(\d+)\s*[,)]", head)
    return Signature(
        tuple(parameters), tuple(words[-1] for words in template), types, bounds and int(bounds[1])
    )


def _split(text: str) -> list[str]:
    return (
        [] if text.strip() in ("", "void") else [" ".join(part.split()) for part in text.split(",")]
    )


def _read_parameter(code: str, kernel: str, text: str, types: tuple[str, ...]) -> Parameter:
    tokens = re.findall(r"\w+|\S", re.sub(r"(\w+)\s*\[\s*\]$", r"* \1", text).replace("std::", ""))
    *before, name = tokens or [""]
    base = before[: before.index("*")] if "*" in before else before
    words = " ".join(word for word in base if word not in _QUALIFIERS)
    kind, alignment = (words, 0) if words in types else _resolve(code, words)
    is_pointer = "*" in before
    is_plain = (
        set(before[len(base) + 1 :]) <= _QUALIFIERS
        and name.isidentifier()
        and name not in _INTEGERS
    )
    if kind is None or not is_plain or (not is_pointer and (kind == "void" or alignment > 0)):
        raise ValueError(
            f"cannot check the parameter `{text}` of {kernel}: each must be named, and be a number "
            f"or a pointer to numbers"
        )
    return Parameter(name, kind, is_pointer, is_pointer and "const" not in base, alignment)


def _resolve(code: str, words: str, depth: int = 0) -> tuple[str | None, int]:
    """The dtype that a type's words stand for, through any aliases, and a vector's alignment."""
    if words.isidentifier() and depth < 8:
        found = [re.findall(alias.format(name=words), code) for alias in _ALIASES]
        meanings = {" ".join(each.replace("std::", "").split()) for some in found for each in some}
        if meanings:  # of several, the preprocessor chooses, and we cannot know which
            return _resolve(code, meanings.pop(), depth + 1) if len(meanings) == 1 else (None, 0)
    if words in _VECTORS:
        return _VECTORS[words]
    rest = [word for word in words.split() if word not in ("signed", "unsigned", "int")]
    if words and (integer := _INTEGERS.get(" ".join(rest) or "int")):
        return "u" * ("unsigned" in words.split()) + integer, 0
    return _NAMED.get(words), 0
