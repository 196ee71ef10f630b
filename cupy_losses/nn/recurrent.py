"""The recurrent layers as torch modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..engine import checks
from ..ops.recurrent.stack import Stack

_CELLS = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}


class _Recurrent(torch.nn.RNNBase):
    """Torch's base class has the parameters, their names and their initialisation."""

    def __init__(self, mode: str, *args: Any, **kwargs: Any) -> None:
        if proj_size := args[7] if len(args) > 7 else kwargs.get("proj_size"):
            raise ValueError(f"proj_size is not supported, and must be 0, but is {proj_size!r}")
        super().__init__(mode, *args, **kwargs)

    def flatten_parameters(self) -> None:
        """Does nothing, since the parameters may lie anywhere."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        *,
        lengths: Tensor | Sequence[int] | None = None,
        check: str = "auto",
    ) -> tuple[Any, Any]:
        """`lengths`, on any device, marks the rest of each sequence of a batch as padding."""
        if not isinstance(input, PackedSequence):
            if lengths is not None:
                lengths = torch.as_tensor(lengths).to(input.device, non_blocking=input.is_cuda)
            return self._run(input, hx, lengths, check)
        if lengths is not None:
            raise ValueError("lengths is for a padded batch, but input is a PackedSequence")
        if torch._C._get_tracing_state():  # which would keep the example's batch sizes
            raise RuntimeError(
                "torch.jit.trace cannot record a PackedSequence: pass lengths instead"
            )
        lengths, offsets = _lengths_and_offsets(input)
        if input.sorted_indices is not None:
            hx = _reordered(hx, input.sorted_indices)
        output, last = self._run(input.data, hx, lengths, check, offsets)
        if input.unsorted_indices is not None:
            last = _reordered(last, input.unsorted_indices)
        return PackedSequence(output, *input[1:]), last

    def _run(
        self, input: Tensor, hx: Any, lengths: Any, check: str, offsets: Tensor | None = None
    ) -> tuple[Any, Any]:
        params = {name: getattr(self, name) for name in self._flat_weights_names}
        options = bool(self.batch_first), self.dropout if self.training else 0.0, None, check
        return Stack(_CELLS[self.mode], input, params, hx, lengths, *options, offsets).run()


def _lengths_and_offsets(packed: PackedSequence) -> tuple[Tensor, Tensor]:
    """Checked here, since the kernels trust them."""
    data, sizes = packed.data, packed.batch_sizes.long()
    is_sound = data.ndim == 2 and len(sizes) and sizes[-1] > 0 and sizes.sum() == len(data)
    if not is_sound or (sizes.diff() > 0).any():
        raise ValueError(
            f"input's batch_sizes must be positive, never grow, and add up to the rows of its 2-D "
            f"data, which has shape {tuple(data.shape)}"
        )
    lengths = torch.searchsorted(-sizes, -torch.arange(int(sizes[0]), device="cpu"))
    both = torch.cat([sizes.new_zeros(1), sizes.cumsum(0), lengths])
    both = both.to(data.device, non_blocking=True)
    return both[len(sizes) + 1 :], both[: len(sizes) + 1]


def _reordered(state: Any, order: Tensor) -> Any:
    if isinstance(state, tuple | list):
        return tuple(_reordered(each, order) for each in state)
    # One of the wrong shape is left for the layer to refuse.
    fits = isinstance(state, Tensor) and state.shape[1:2] == order.shape
    return state.index_select(1, order) if fits else state


class LSTM(_Recurrent):
    """Replaces `torch.nn.LSTM`, with its arguments, outputs and `state_dict`, less `proj_size`.

    >>> import torch
    >>> from cupy_losses import nn
    >>> output, (h_n, c_n) = nn.LSTM(3, 4, bidirectional=True)(torch.ones(5, 2, 3), lengths=[5, 2])
    >>> output.shape, bool(output[2:, 1].any())
    (torch.Size([5, 2, 8]), False)
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)


class GRU(_Recurrent):
    """Replaces `torch.nn.GRU`, with its arguments, outputs and `state_dict`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class RNN(_Recurrent):
    """Replaces `torch.nn.RNN`, with its arguments, outputs and `state_dict`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.nonlinearity = checks.one_of("nonlinearity", nonlinearity, ("tanh", "relu"))
        mode = f"RNN_{nonlinearity.upper()}"
        super().__init__(mode, input_size, hidden_size, num_layers, *args, **kwargs)
