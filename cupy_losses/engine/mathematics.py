"""Makes a user's formula mean in C++ what it means in mathematics, or refuses it.

Where C++ has another reading it usually does not compile. This is for the cases in which it does.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from ..kernels_cu.runtime.sources import CompileError

_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/|\#\s*pragma[^\n]*|"(?:\\.|[^"\\\n])*")
      | (?P<number>\.?\d(?:[eEpP][+-]|[\w.'])*)
      | (?P<name>\w+_cast\s*<[\w\s]*>|\w+)
      | <<=?|>>=?|[-+*/%&|^<>=!]=|&&|\|\||\S""",
    re.VERBOSE | re.DOTALL,
)
_COMPARISONS = {"<", ">", "<=", ">=", "==", "!=", "not_eq"}
_ENDS_A_COMPARISON = {*"?:,;&|^=", "&&", "||", "and", "or", "xor", "+=", "-=", "*=", "/="}
_INTEGER_TYPES = re.compile(r"int|long|short|char|signed|unsigned|size_t|u?int\d+_t")
_NEEDS_INTEGERS = {*"%&|", "%=", "&=", "|=", "<<", ">>", "<<=", ">>=", "for", "switch", "case"}
_KEYWORDS = {"return", "else", "and", "or", "not"}


@dataclass
class _Bracket:
    """What has been read since it opened."""

    kind: str  # "call", "if", "group", "index" or "block"
    is_compared: bool = False
    is_negated: bool = False
    is_returned: bool = False
    is_integer: bool = False  # within the declaration of one


def as_mathematics(text: str, label: str, names: Collection[str]) -> str:
    """The text with real numbers and real division, except in indices and declarations of integers.

    It keeps its lines. `names` are the variables.
    """
    matches = list(_TOKEN.finditer(text))
    code = [match for match in matches if match.lastgroup != "comment"]
    words = [match[0] for match in code]

    def refuse(match: re.Match[str], problem: str) -> CompileError:
        number = text.count("\n", 0, match.start())
        line = text.split("\n")[number].strip()
        return CompileError(f"{label}, line {number + 1}: {problem}\n    {line}")

    for last, match in pairwise(matches):
        if match[0].startswith("//") and _is_floor_division(last, match[0][2:], names):
            raise refuse(match, "`//` starts a comment: write floor(a / b)")

    brackets = [_Bracket("block", is_returned="return" not in words)]
    parts: list[str] = []
    padded, ended = ("", "", *words, ""), (*words, ";")
    done, needs_integers = 0, _needs_integers(ended, 0)
    for i, (match, word) in enumerate(zip(code, words, strict=True)):
        before, after = padded[i : i + 2], padded[i + 3]
        if problem := _problem(brackets[-1], before, word, after):
            raise refuse(match, problem)
        _follow(brackets, before[1], word)
        keeps_integers = any(each.is_integer or each.kind == "index" for each in brackets)
        if word == "/" and not keeps_integers:
            word = "* _as_real() /"
        elif match.lastgroup == "number":
            word = _number(word, keeps_integers or needs_integers)
        elif word == ";":
            needs_integers = _needs_integers(ended, i + 1)
        parts += text[done : match.start()], word
        done = match.end()
    return "".join(parts) + text[done:]


def _needs_integers(words: tuple[str, ...], start: int) -> bool:
    """Of the statement from `start` to the next semicolon."""
    return not _NEEDS_INTEGERS.isdisjoint(words[start : words.index(";", start)])


def _is_floor_division(before: re.Match[str], comment: str, names: Collection[str]) -> bool:
    """Whether arithmetic goes on after an operand and `//`, as it would in Python."""
    follows_operand = before.lastgroup in ("number", "name") or before[0] == ")"
    terms = [m for m in _TOKEN.finditer(comment) if m.lastgroup]
    return (
        follows_operand
        and bool(terms)
        and all(m.lastgroup == "number" or m[0] in names for m in terms)
    )


def _number(word: str, stays_integer: bool) -> str:
    if re.fullmatch(r"[\d']+", word):
        decimal = word.lstrip("0'") or "0"  # C++ reads 010 as 8
        return decimal if stays_integer else f"{decimal}.0"
    return word if word[:2].lower() == "0x" else word.rstrip("fF")  # which would round it to float


def _problem(inside: _Bracket, before: tuple[str, ...], word: str, after: str) -> str | None:
    if word in _COMPARISONS and inside.is_compared:
        return "comparisons do not chain: write a < b && b < c, or use parentheses"
    if word in _COMPARISONS and inside.is_negated:
        return "a negation applies before a comparison: write !(a < b)"
    if word == "^" and (before[1], after) != (")", "("):
        return "`^` is no power: write pow(a, b)"
    if word == "~":
        return "`~` flips the bits of an integer: write !(a < b)"
    is_statement = inside.kind == "block" and not inside.is_returned
    if word == "," and (inside.kind in ("group", "if") or inside.is_returned):
        return "a comma here drops the value before it: write 0.5 or 1000"
    if word == "," and is_statement and after[:1].isdigit():
        return "a comma here drops the value after it: write 0.5 or 1000"
    is_declaration = before[0].isidentifier() and before[0] not in _KEYWORDS
    if word == "=" and (inside.kind == "if" or inside.is_returned) and not is_declaration:
        return "`=` assigns: write == to compare"
    return None


def _follow(brackets: list[_Bracket], before: str, word: str) -> None:
    inside = brackets[-1]
    if word == "(":
        is_call = bool(re.match(r"[^\W\d]|[)\]]", before)) and before not in _KEYWORDS
        brackets.append(_Bracket("if" if before == "if" else "call" if is_call else "group"))
    elif word == "[":
        brackets.append(_Bracket("index"))
    elif word == "{":
        is_list = before in ("=", ":", ",", "]") or (before == "{" and inside.kind == "call")
        is_named = before.isidentifier() and before not in ("else", "do")
        brackets.append(_Bracket("call" if is_list or is_named else "block"))
    elif word in (")", "]", "}") and len(brackets) > 1:
        brackets.pop()
    elif word in _COMPARISONS:
        inside.is_compared = True
    elif word in ("!", "not"):
        inside.is_negated = True
    elif word == "return":
        inside.is_returned = True
    elif _INTEGER_TYPES.fullmatch(word):
        inside.is_integer = True
    elif word in _ENDS_A_COMPARISON:
        inside.is_compared = inside.is_negated = False
        if word == ";":
            inside.is_returned = inside.is_integer = False
