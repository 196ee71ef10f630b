"""What ops that users define have in common: checked names, and the function that they get."""

from __future__ import annotations

import hashlib
import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..interop.dispatch import binders, run
from ..interop.dynamo import with_own_code
from ..interop.op import AnyOp, Array, Call

_IDENTIFIER = re.compile(r"[A-Za-z](?:_?[A-Za-z0-9])*_?")
_CPP_KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t
    class compl const const_cast constexpr continue decltype default delete do double dynamic_cast
    else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename union unsigned using virtual
    void volatile wchar_t while xor xor_eq""".split()  # noqa: SIM905
)


def check_names(what: str, names: Iterable[object], taken: set[str]) -> tuple[str, ...]:
    """Names go into source code, so each must be a plain identifier. Adds them to `taken`."""
    if isinstance(names, str):
        raise TypeError(f"{what} must be a collection of names, but is the string {names!r}")
    checked = []
    for name in names:
        if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
            raise ValueError(
                f"{what} has the name {name!r}, which is not an identifier: use ASCII letters, "
                f"digits and single underscores, starting with a letter"
            )
        if keyword.iskeyword(name) or name in _CPP_KEYWORDS or name in taken:
            raise ValueError(f"{what} has the name {name!r}, which is reserved or already in use")
        taken.add(name)
        checked.append(name)
    return tuple(checked)


def digest(*definition: object) -> str:
    """Tells definitions apart in compiled and exported graphs, which are kept on disk."""
    return hashlib.sha256(repr(definition).encode()).hexdigest()[:16]


def named_tuple(fields: Mapping[str, Any]) -> Any:
    """The type of the inputs, or of the options, of a user's op."""
    return NamedTuple("Fields", list(fields.items()))


class DefinedOp:
    """Takes the inputs, by position or by name, and then keywords. It pickles as its definition.

    The `params` among the keywords may follow the inputs by position, for `vjp` to reach them."""

    linear: DefinedOp  # of a `softmax_loss`

    def __init__(
        self,
        op: AnyOp,
        inputs: tuple[str, ...],
        defaults: Mapping[str, Any],
        to_call: Callable[[dict[str, Any]], Call],
        definition: Callable[[], DefinedOp],
        params: tuple[str, ...] = (),
    ) -> None:
        defaults, names, in_order = dict(defaults), {*inputs, *defaults}, inputs + params

        def bind(*args: Array, **kwargs: Any) -> Call:
            given = dict(zip(in_order, args))  # noqa: B905
            values = {**defaults, **given, **kwargs}
            is_once = len({**given, **kwargs}) == len(args) + len(kwargs)
            if not is_once or len(values) != len(names) or not all(n in values for n in inputs):
                raise TypeError(
                    f"{op.name} takes {signature}, but got {len(args)} by position "
                    f"and {list(kwargs)} by name"
                )
            return to_call(values)

        make = inspect.Parameter
        parameters = [
            make(
                name,
                make.POSITIONAL_OR_KEYWORD if name in in_order else make.KEYWORD_ONLY,
                default=defaults.get(name, make.empty),
            )
            for name in dict.fromkeys([*in_order, *defaults])
        ]
        signature = self.__signature__ = bind.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self._bind = binders[self] = bind
        self._definition, self.__name__ = definition, op.name
        own = {"__call__": with_own_code(DefinedOp.__call__, op.name + op.identity)}
        self.__class__ = type("DefinedOp", (DefinedOp,), own)

    def __call__(self, /, *args: Array, **kwargs: Any) -> Array:
        return run(self._bind(*args, **kwargs))

    def __reduce__(self) -> tuple[Callable[[], DefinedOp], tuple[()]]:
        return self._definition, ()

    def __deepcopy__(self, _: object) -> DefinedOp:
        return self

    def __repr__(self) -> str:
        return f"<{self.__name__}{self.__signature__}>"
