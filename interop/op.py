"""The one description of an op, from which every interface derives."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from types import NoneType
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_args, get_type_hints

from .arrays.backend import Array as Array
from .plan import Plan
from .spec import Spec, Specs, padded

Number = Annotated[Spec, "or a number"]
"""An input that may also be a Python float. A new value of it makes no new plan."""

Options = tuple[Any, ...]
InputsT = TypeVar("InputsT", bound=NamedTuple)
OptionsT = TypeVar("OptionsT", bound=NamedTuple)


class Policy(Enum):
    """How backward gets the gradients."""

    RECOMPUTE = "from the inputs and the saved state"
    GUESS = """forward writes them for a guess of the upstream value, and backward's kernel computes
        them again only if that was wrong"""
    RESCALE = """forward leaves them at a scale of its choice, and backward multiplies them: for
        gradients that cost too much to compute twice"""


class Check(NamedTuple):
    """How an op that checks values on the device tells of a bad one: see checking.py."""

    mode: str  # its `check` option
    is_collective: bool = False  # other processes make the same call


class Outputs(NamedTuple):
    results: tuple[Spec, ...]
    gradients: Specs  # for each input; None if it has none
    saved: Mapping[str, Spec] = {}  # the buffers that forward writes for backward
    early: Specs = ()  # for each input, where forward can leave its gradient: see Policy
    check: Check | None = None
    guess_key: Hashable = None  # calls with equal keys, types and options share a guess

    @property
    def saved_bytes(self) -> int:
        return sum(padded(spec.nbytes) for spec in self.saved.values())


class NoOptions(NamedTuple):
    pass


def _as_tuple(*results: Array) -> tuple[Array, ...]:
    return results


def _unchecked(name: str, value: Any) -> Any:
    return value


# Compiled graphs name ops and users' kernels by these keys.
OPS: dict[str, AnyOp] = {}
KERNELS: dict[str, Callable[[Any, Sequence[Any]], None]] = {}
FORMER_OPTIONS: dict[str, Sequence[str]] = {}
"""The names of the options that version 0.4 stored, where they are not today's."""


class Op(Generic[InputsT, OptionsT]):
    """Args:
    inputs: A NamedTuple whose fields are a `Spec` or a `Number`, with `| None` if optional.
    options: A NamedTuple. A field's type may be `Annotated` with a function that takes its name
        and value, and returns that as a plain number, string or None.
    describe: Checks the shapes and types. Under torch.compile the sizes are symbolic.
    plan: Adds the steps of forward or of backward.
    autocasts: Inputs that take the type of torch's autocast, as in a matmul.
    returns: Puts several results together.
    identity: Tells apart users' ops of one name.
    """

    def __init__(
        self,
        name: str,
        inputs: type[InputsT],
        options: type[OptionsT],
        describe: Callable[[InputsT, OptionsT], Outputs],
        plan: Callable[[Plan, InputsT, OptionsT], None],
        policy: Policy = Policy.RECOMPUTE,
        *,
        autocasts: tuple[str, ...] = (),
        returns: Callable[..., Any] = _as_tuple,
        identity: str = "",
    ) -> None:
        self.name, self.inputs, self.options, self.identity = name, inputs, options, identity
        self.describe, self.plan, self.policy = describe, plan, policy
        self.autocasts, self.returns, self.names = autocasts, returns, inputs._fields
        hints = get_type_hints(inputs, include_extras=True).items()
        self.optional = tuple(name for name, hint in hints if NoneType in get_args(hint))
        self.numbers = tuple(name for name, hint in hints if Number in (hint, *get_args(hint)))
        self._checks = [
            (name, getattr(hint, "__metadata__", [_unchecked])[0])
            for name, hint in get_type_hints(options, include_extras=True).items()
        ]
        OPS.setdefault(name + identity, self)

    def check(self, options: Sequence[Any]) -> Options:
        return tuple([check(name, options[i]) for i, (name, check) in enumerate(self._checks)])

    def packed(self, results: Sequence[Array]) -> Any:
        """As the caller gets them."""
        return results[0] if len(results) == 1 else self.returns(*results)


AnyOp = Op[Any, Any]
Call = tuple[AnyOp, tuple[Array, ...], Options, bool]
"""An op, its inputs, its options as the caller gave them, and whether backward may write the first
input's gradient over that input."""
