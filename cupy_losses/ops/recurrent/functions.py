"""Recurrent layers, as functions of torch's parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

from ...engine import checks
from ...interop.dynamo import with_own_code
from ...interop.op import Array
from ...interop.transforms import composites
from .stack import Stack

P = ParamSpec("P")


def _stacked(bind: Callable[P, Stack]) -> Callable[P, tuple[Array, Any]]:
    """As `operation` does for one op."""

    def function(*args: P.args, **kwargs: P.kwargs) -> tuple[Array, Any]:
        return bind(*args, **kwargs).run()

    function = functools.update_wrapper(with_own_code(function, bind.__name__), bind)
    signature = inspect.signature(bind).replace(return_annotation="tuple[Array, Any]")
    function.__signature__ = signature  # type: ignore[attr-defined]
    composites[function] = lambda *args, **kwargs: bind(*args, **kwargs).vjp(len(args))
    return function


@_stacked
def lstm(
    input: Array,
    params: Mapping[str, Array],
    hx: tuple[Array, Array] | None = None,
    *,
    lengths: Array | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    generator: Any = None,
    check: str = "auto",
) -> Stack:
    """The layers of `torch.nn.LSTM`. Returns `output, (h_n, c_n)`.

    Args:
        input: Shape (steps, batch, features), or (steps, features) for one sequence.
        params: Arrays by the keys of torch's `state_dict`, such as "weight_ih_l0". The keys say how
            many layers and directions there are, and whether they have a bias.
        hx: The initial `(h_0, c_0)`, each of shape (layers * directions, batch, hidden), or zeros.
        lengths: Integers of shape (batch). Later steps of a sequence are padding: they may hold
            anything, their output is zero, and the final state is that of the last real step.
        batch_first: The input and the output are (batch, steps, features).
        dropout: The share of each layer's outputs, but the last's, that is set to zero.
        generator: A random generator of the arrays' library, in place of its global one.
        check: For `lengths`, as `cross_entropy` checks its labels.

    Under `vjp`, the pullback takes `(output, (h_n, c_n))`'s gradients, with None for any that has
    none, and returns gradients arranged like `input`, `params` and `hx`.

    >>> import numpy as np, cupy_losses as cl
    >>> params = {"weight_ih_l0": np.ones((4, 3)), "weight_hh_l0": np.ones((4, 1))}
    >>> (output, (h_n, c_n)), pullback = cl.vjp(cl.lstm, np.ones((5, 2, 3)), params)
    >>> to_input, to_params = pullback((np.ones_like(output), None))
    >>> output.shape, to_params["weight_hh_l0"].shape
    ((5, 2, 1), (4, 1))
    """
    return Stack("lstm", input, params, hx, lengths, batch_first, dropout, generator, check)


@_stacked
def gru(
    input: Array,
    params: Mapping[str, Array],
    hx: Array | None = None,
    *,
    lengths: Array | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    generator: Any = None,
    check: str = "auto",
) -> Stack:
    """The layers of `torch.nn.GRU`, with the arguments of `lstm`. Returns `output, h_n`.

    >>> import numpy as np, cupy_losses as cl
    >>> params = {"weight_ih_l0": np.zeros((3, 1)), "weight_hh_l0": np.zeros((3, 1))}
    >>> cl.gru(np.zeros((2, 1)), params, np.array([[8.0]]))[0].ravel()
    array([4., 2.])
    """
    return Stack("gru", input, params, hx, lengths, batch_first, dropout, generator, check)


@_stacked
def rnn(
    input: Array,
    params: Mapping[str, Array],
    hx: Array | None = None,
    *,
    nonlinearity: str = "tanh",
    lengths: Array | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    generator: Any = None,
    check: str = "auto",
) -> Stack:
    """The layers of `torch.nn.RNN`, with the arguments of `lstm`. Returns `output, h_n`.

    `nonlinearity` is "tanh" or "relu".

    >>> import numpy as np, cupy_losses as cl
    >>> params = {"weight_ih_l0": np.ones((1, 1)), "weight_hh_l0": np.ones((1, 1))}
    >>> cl.rnn(np.ones((3, 1)), params, nonlinearity="relu")[0].ravel()
    array([1., 2., 3.])
    """
    cell = checks.one_of("nonlinearity", nonlinearity, ("tanh", "relu"))
    return Stack(cell, input, params, hx, lengths, batch_first, dropout, generator, check)
