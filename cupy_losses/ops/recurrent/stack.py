"""A stack of recurrent layers, with dropout between them, and its pullback."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...engine import checks
from ...interop.arrays.compose import concatenate, dropout_mask
from ...interop.dispatch import backend_of, operation
from ...interop.dynamo import untraced
from ...interop.op import Array, Call, Op
from ...interop.transforms import vjp
from .layer import KINDS, Inputs, Options, describe
from .plan import plan_layer

MAX_LAYERS = 256

_NAMES = [
    [f"{kind}_l{number}{end}" for end in ("", "_reverse") for kind in KINDS]
    for number in range(MAX_LAYERS)
]
_LAYER = Op("recurrent", Inputs, Options, describe, plan_layer, autocasts=Inputs._fields)


@operation
def _layer(*inputs: Array, options: Options) -> Call:
    return _LAYER, inputs, options, False


def _names_by_layer(params: object) -> list[list[str]]:
    """Each layer's names in the order of `Inputs`, whether or not it has them all."""
    if not isinstance(params, dict | Mapping):
        raise TypeError(
            f"params must map torch's names, such as 'weight_ih_l0', to arrays, but is a "
            f"{type(params).__name__}"
        )
    count = 1
    while count < MAX_LAYERS and _NAMES[count][0] in params:
        count += 1
    layers, first = _NAMES[:count], _NAMES[0]
    kinds, ends = 4 if first[2] in params else 2, (0, 4) if first[4] in params else (0,)
    needed = [name for names in layers for end in ends for name in names[end : end + kinds]]
    if missing := [name for name in needed if params.get(name) is None]:
        raise ValueError(f"params lacks {missing}")
    if len(params) != len(needed):
        extra = [name for name in params if name not in needed]
        raise ValueError(f"params has {extra}, which fit none of up to {MAX_LAYERS} such layers")
    return layers


def _shape_of(name: str, array: object) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise TypeError(f"{name} must be an array, but is a {type(array).__name__}")
    return tuple(array.shape)


def _parts(name: str, value: Any, count: int) -> Sequence[Any]:
    """None stands for every part."""
    if value is None or count == 1:
        return [value] * count
    if not isinstance(value, tuple | list) or len(value) != count:
        raise TypeError(f"{name} must be a pair, but is a {type(value).__name__}")
    return value


class Stack:
    """One call. With `offsets`, the input holds packed sequences."""

    def __init__(
        self,
        cell: str,
        input: Array,
        params: Mapping[str, Array],
        hx: Any,
        lengths: Array | None,
        batch_first: bool,
        dropout: float,
        generator: Any,
        check: str,
        offsets: Array | None = None,
    ) -> None:
        self._names, shape = _names_by_layer(params), _shape_of("input", input)
        if len(shape) not in (2, 3):
            raise ValueError(f"input must have 2 or 3 dimensions, but has shape {shape}")
        self._cell, self._params, self._check = cell, params, check
        self._dropout, self._generator = checks.number("dropout", dropout, 0, 1), generator
        self._is_unbatched = len(shape) == 2 and offsets is None
        self._batch_first = checks.flag("batch_first", batch_first) and len(shape) == 3
        self._directions = 2 if "weight_ih_l0_reverse" in params else 1
        self._states = _parts("hx", hx, 2 if cell == "lstm" else 1)

        units = _shape_of("weight_hh_l0", params["weight_hh_l0"])
        for _, name, *_ in self._names[1:]:
            if (found := _shape_of(name, params[name])) != units:
                raise ValueError(f"{name} must have shape {units}, as in layer 0, but has {found}")
        batch: tuple[int, ...] = (
            () if self._is_unbatched else (shape[0 if self._batch_first else 1],)
        )
        batch = batch if offsets is None else _shape_of("lengths", lengths)
        expected = (len(self._names) * self._directions, *batch, *units[-1:])
        for state in self._states:
            if state is not None and (found := _shape_of("hx", state)) != expected:
                raise ValueError(f"hx must have shape {expected}, but has {found}")
        if self._is_unbatched and lengths is not None:
            raise ValueError(f"lengths needs a batch, but input has shape {shape}")
        self._input, self._lengths = input, (lengths, offsets)

    def _batched(self, array: Any) -> Any:
        """Numbers and None pass through."""
        return array[:, None] if self._is_unbatched and getattr(array, "shape", None) else array

    def _as_given(self, array: Any) -> Any:
        return array[:, 0] if self._is_unbatched and array is not None else array

    def _of_layer(self, number: int, states: Sequence[Any]) -> list[Any]:
        if len(self._names) > 1:
            part = slice(number * self._directions, (number + 1) * self._directions)
            states = [state[part] if getattr(state, "shape", None) else state for state in states]
        return [self._batched(state) for state in states] if self._is_unbatched else list(states)

    def _joined(self, by_layer: Sequence[Sequence[Array]]) -> Any:
        """h, or for an LSTM (h, c), of all layers."""
        if len(by_layer) == 1 and not self._is_unbatched:  # the usual case, in less time
            return tuple(by_layer[0][:2]) if len(self._states) == 2 else by_layer[0][0]
        each = [[layer[i] for layer in by_layer] for i in range(len(self._states))]
        states = [
            None if parts[0] is None else self._as_given(concatenate(parts)) for parts in each
        ]
        return tuple(states) if len(states) == 2 else states[0]

    def run(self, tape: list[Any] | None = None) -> tuple[Array, Any]:
        """Given a tape, appends each layer's pullback and the mask before it."""
        if hasattr(self._input, "__torch_function__"):  # torch's own graphs keep their memory
            return self._run(tape)
        with backend_of("input", self._input).keeping_temporaries():
            return self._run(tape)

    def _run(self, tape: list[Any] | None) -> tuple[Array, Any]:
        x, finals = self._batched(self._input), []
        for number, names in enumerate(self._names):
            mask = None
            if number and self._dropout:
                mask = dropout_mask(x, self._dropout, self._generator)
                x = x * mask
            states = (*self._of_layer(number, self._states), None)[:2]
            inputs = (x, *[self._params.get(name) for name in names], *states, *self._lengths)
            options = Options(self._cell, number, self._batch_first, self._check)
            if tape is None:
                x, *final = _layer(*inputs, options=options)
            else:
                (x, *final), pullback = vjp(_layer, *inputs, options=options)
                tape.append((pullback, mask))
            finals.append(final)
        return self._as_given(x), self._joined(finals)

    def vjp(self, positional: int) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
        tape: list[Any] = []
        result = self.run(tape)
        shape = _parts("hx", result[1], len(self._states))[0].shape

        def pullback(upstream: Any) -> tuple[Any, ...]:
            to_x, to_last = _parts("upstream", upstream, 2)
            to_last = _parts("upstream[1]", to_last, len(self._states))
            for each in to_last:
                if getattr(each, "shape", shape) != shape:
                    raise ValueError(f"upstream has shape {each.shape}, but the state has {shape}")
            to_x = self._batched(to_x)
            to_params: dict[str, Array] = {}
            to_first: list[Sequence[Array]] = []
            for number, (layer_pullback, mask) in reversed(list(enumerate(tape))):
                to_x, *rest = layer_pullback((to_x, *self._of_layer(number, to_last)))
                to_params.update(zip(self._names[number], rest, strict=False))
                to_first.insert(0, rest[len(self._names[number]) :])
                to_x = to_x if mask is None else to_x * mask
            has_hx = any(state is not None for state in self._states)
            by_name = {name: to_params[name] for name in self._params}
            gradients = self._as_given(to_x), by_name, self._joined(to_first) if has_hx else None
            return gradients[:positional]

        @untraced
        def keeping(upstream: Any) -> tuple[Any, ...]:
            with backend_of("input", self._input).keeping_temporaries():
                return pullback(upstream)

        return result, keeping
