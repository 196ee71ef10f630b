"""The one description of an op, from which every interface derives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from math import nan
from typing import Any, NamedTuple, Protocol

from ..kernels_cu.runtime.device import Stream
from .arrays.backend import Array as Array
from .context import Context
from .mailbox import Ticket
from .spec import Spec

Specs = tuple[Spec | None, ...]  # one for each input; None where it was left out
Options = tuple[Any, ...]
Addresses = Sequence[Any]  # 0 for no array; an input given as a number is that float


class Check(NamedTuple):
    """How an op that checks labels or lengths tells of a bad one: see checking.py."""

    mode: str  # its `check` option
    is_collective: bool = False  # other processes make the same call


class Outputs(NamedTuple):
    result: Spec
    saved_bytes: int  # written by forward, read by backward
    gradients: Specs  # None for an input that has none
    more: tuple[Spec, ...] = ()
    """Further results. With any, the op returns a tuple, and its plan gets a list in place of the
    address of the result, of the upstream gradient (0 where there is none) and of its stride."""
    early: Specs = ()
    """Of an op that `rescales`: the arrays in which forward leaves each gradient."""
    check: Check | None = None


class Forward(NamedTuple):
    """One call of a plan, in addresses. The arrays themselves serve work that the library does."""

    stream: Stream
    inputs: Addresses
    result: Any
    gradients: Addresses
    """Those that are not 0 are written too, for an upstream value of `assumed`."""
    assumed: float = nan
    saved: int = 0
    scratch: int = 0
    ticket: Ticket | None = None  # where the check reports, if the op has one
    input_arrays: Sequence[Array] = ()
    result_array: Array = None
    state: Array = None  # the saved bytes, and then the scratch


class Backward(NamedTuple):
    stream: Stream
    inputs: Addresses
    gradients: Addresses
    upstream: Any
    upstream_stride: Any = 0
    """1 if it is laid out like the result, and 0 if it is one value."""
    assumed: float = nan
    """The upstream value that `gradients` have been written for, or NaN if they hold nothing."""
    saved: int = 0
    hint: int = 0
    """Unless 0, a double in host memory that receives a scalar upstream value."""
    input_arrays: Sequence[Array] = ()
    upstream_array: Array = None
    gradient_arrays: Sequence[Array] = ()
    state: Array = None

    @property
    def upstream_fields(self) -> tuple[int, int, int]:
        """As the kernels of one_pass.cuh take them."""
        return self.upstream, self.upstream_stride, self.hint


class Plan(Protocol):
    """The launches of an op, for one device and one set of shapes, strides and options.

    Both methods return any arrays that they made for their launches.
    """

    scratch_bytes: int
    """What forward needs besides the saved state."""

    one_pass: Collection[int]
    """The inputs whose gradient forward can write."""

    guess_key: Hashable
    """Plans of one op with equal keys share a guess of the upstream gradient."""

    only_launches: bool
    """It only launches kernels and makes arrays, so the same addresses mean the same work."""

    def forward(self, call: Forward) -> Sequence[Array] | None: ...

    def backward(self, call: Backward) -> Sequence[Array] | None: ...


class TwoPassPlan:
    """The attributes of a plan whose forward writes no gradient."""

    scratch_bytes = 0
    one_pass: Collection[int] = ()
    guess_key: Hashable = None
    only_launches = False


# Compiled graphs name ops and users' kernels by these keys.
OPS: dict[str, Op] = {}
KERNELS: dict[str, Callable[[Any, Sequence[Any]], None]] = {}


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    inputs: tuple[str, ...]
    required: int  # how many of the leading inputs cannot be None
    numbers: tuple[str, ...]  # inputs that may be a Python float
    check: Callable[[Options], Options]  # returns them as plain numbers, strings and None
    describe: Callable[[Specs, Options], Outputs]  # also checks shapes and types
    plan: Callable[[Context, Specs, Options, Outputs], Plan]
    autocasts: tuple[str, ...] = ()  # inputs that take the type of torch's autocast, as in a matmul
    rescales: bool = False  # see rescaling.py
    identity: str = ""  # tells apart users' ops of one name

    def registered(self) -> Op:
        """Equal definitions share one op, and so its plans."""
        return OPS.setdefault(self.name + self.identity, self)


Call = tuple[Op, tuple[Array, ...], Options, bool]
"""An op, its inputs, its options as the caller gave them, and whether backward may write the first
input's gradient over that input."""
