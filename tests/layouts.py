"""The same values, laid out in memory as users bring them. Gaps hold values that would do harm."""

import torch


def _hostile(shape, dtype):
    value = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max - 1
    return torch.full(shape, value, dtype=dtype)


def _through(view, tensor):
    view.copy_(tensor)
    return view


def contiguous(tensor):
    return tensor.contiguous()


def offset(tensor):
    """Starts one element past an aligned address."""
    return _through(_hostile((tensor.numel() + 1,), tensor.dtype)[1:].view(tensor.shape), tensor)


def transposed(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor


def sliced(tensor):
    """As `logits[:, :-1]`, in every dimension."""
    padded = _hostile([size + 1 for size in tensor.shape], tensor.dtype)
    return _through(padded[tuple(slice(size) for size in tensor.shape)], tensor)


def stepped(tensor):
    """As `logits[::2, ::2]`."""
    padded = _hostile([2 * size for size in tensor.shape], tensor.dtype)
    return _through(padded[(slice(None, None, 2),) * tensor.ndim], tensor)


LAYOUTS = [contiguous, offset, transposed, channels_last, sliced, stepped]
