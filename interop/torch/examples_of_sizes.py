"""Lets an op be described for symbolic sizes without putting any condition on them.

A size that depends on data, as after `x[mask]`, cannot answer a comparison at all, and each answer
about an exported one narrows its range. So comparisons are made on an example of each size. Nothing
goes unchecked, since the op is described again when it runs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from ..spec import Spec, Specs

_UNKNOWN = 1009  # stands for every size that depends on data


class _Size:
    def __init__(self, symbolic: Any, example: int) -> None:
        self.symbolic, self.example = symbolic, example

    def __bool__(self) -> bool:
        return bool(self.example)

    def __repr__(self) -> str:
        return str(self.symbolic)


def symbolic(size: Any) -> Any:
    return size.symbolic if isinstance(size, _Size) else size


def _example(size: Any) -> Any:
    return size.example if isinstance(size, _Size) else size


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *sizes: function(*map(_example, sizes))


def _arithmetic(function: Callable[..., Any], order: int = 1) -> Callable[..., Any]:
    return lambda *sizes: _Size(
        function(*map(symbolic, sizes[::order])), function(*map(_example, sizes[::order]))
    )


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs"):
    setattr(_Size, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(_Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), order=-1))


def with_examples(specs: Specs) -> Specs | None:
    """None where the sizes can answer for themselves."""
    sizes: list[Any] = [n for spec in specs if spec for n in spec.shape + spec.strides]
    nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    if not (nodes and torch.compiler.is_exporting()) and all(n.hint is not None for n in nodes):
        return None
    known = {node.expr: node.hint for node in nodes if node.hint is not None}

    def wrapped(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        expr = size.node.expr
        values = {name: known.get(name, _UNKNOWN) for name in expr.free_symbols}
        return _Size(size, int(known.get(expr, expr.subs(values))))

    def each(spec: Spec) -> Spec:
        return Spec(tuple(map(wrapped, spec.shape)), tuple(map(wrapped, spec.strides)), spec.dtype)

    return tuple(each(spec) if spec and not spec.is_number else spec for spec in specs)
