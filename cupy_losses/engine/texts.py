"""A formula's text as a function on dual numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..kernels_cu.runtime.signature import without_comments
from .mathematics import as_mathematics

# What goes around a text. A path without a return would be undefined, and gives NaN instead.
_EXPRESSION = "return ", "\n;"
_BODY = "if (true) { ", "\n} return real(NAN, NAN);"


def names_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", without_comments(text)))


def function_of(
    text: str, label: str, arguments: Mapping[str, str], is_users: bool
) -> tuple[str, str]:
    """Its definition, and a call of it.

    `label` is what compile errors call the text, and `arguments` has the expression that each name
    stands for. A user's text is read as mathematics."""
    text = as_mathematics(text, label, arguments) if is_users else text
    start, end = _BODY if "return" in names_in(text) else _EXPRESSION
    name = "_" + label.replace(" ", "_")
    parameters = ", ".join(f"[[maybe_unused]] real {each}" for each in arguments)
    definition = f'DEVICE real {name}({parameters}) {{\n#line 1 "{label}"\n{start}{text}{end}\n}}'
    call = f"formula::{name}({', '.join(arguments.values())})"
    return f"namespace formula {{\n{definition}\n}}\n", call
