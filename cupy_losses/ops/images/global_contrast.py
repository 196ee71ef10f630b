"""Global contrast: each pixel's squared distance to every pixel of its image."""

from __future__ import annotations

from ...engine import checks
from ...engine.positions import MAX_AXES
from ...engine.structs import structs
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Op, Outputs
from ...interop.spec import dense, memory_order
from .global_contrast_plan import FILE, Inputs, Options, plan_contrast

MAX_CHANNELS = 2**30


@operation
def global_contrast(x: Array, *, normalize: bool = False) -> Call:
    """out[b, 0, p] = sum over channels c and pixels q of (x[b, c, p] - x[b, c, q])^2.

    It takes linear time, and a large offset in the data costs no digits.

    Args:
        x: Shape (B, C, *spatial), in any float type and layout.
        normalize: Divides by C times the number of pixels.

    Returns:
        Shape (B, 1, *spatial): float64 for float64 input, and otherwise float32.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.global_contrast(np.array([[[0.0, 1.0, 3.0]]]))
    array([[[10.,  5., 13.]]])
    """
    return _GLOBAL_CONTRAST, (x,), Options(normalize), False


def _describe(inputs: Inputs, _: Options) -> Outputs:
    (x,) = inputs
    checks.require_float("x", x)
    if not 3 <= len(x.shape) <= MAX_AXES:
        raise ValueError(
            f"x must have shape (B, C, *spatial), in 3 to {MAX_AXES} dimensions, but has {x.shape}"
        )
    images, channels, *spatial = x.shape
    if channels > MAX_CHANNELS:
        raise ValueError(f"x has {channels} channels, over the limit of {MAX_CHANNELS}")
    order = [dim for dim in memory_order(x) if dim != 0]
    pixels = [dim for dim in order if dim != 1]
    is_channels_last = channels > 1 and order[-1] == 1
    dtype = checks.accumulator(x)
    return Outputs(
        (dense((images, 1, *spatial), dtype, [0, 1, *pixels]),),
        [dense(x.shape, x.dtype, [0, *order] if is_channels_last else [0, 1, *pixels])],
        {"centres": structs(FILE, "Centre", dtype, images * channels)},
    )


_GLOBAL_CONTRAST = Op("global_contrast", Inputs, Options, _describe, plan_contrast)
