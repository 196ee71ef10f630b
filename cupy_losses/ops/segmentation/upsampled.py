"""Cross-entropy of small logits against a large label map."""

from __future__ import annotations

from ...engine.structs import structs
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Op, Outputs
from ...interop.spec import count, dense, memory_order
from .label_maps import label_map
from .upsampled_plan import FILE, Inputs, Options, at_full_size, plan_upsampled

MAX_SIDE = 2**15


@operation
def upsampled_cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    align_corners: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    check: str = "auto",
) -> Call:
    """`cross_entropy` after interpolating `input` to the size of `target`, at any ratio.

    The interpolation is torch's linear, bilinear or trilinear one, and its result is never stored.

    Args:
        input: Logits of shape (N, C, h, w), or with one or three spatial dimensions.
        target: Labels of shape (N, H, W) or (N, 1, H, W), and likewise.
        align_corners: As in `torch.nn.functional.interpolate`.

    >>> import numpy as np, cupy_losses as cl
    >>> logits, labels = np.zeros((1, 3, 2, 2)), np.zeros((1, 7, 5), np.uint8)
    >>> cl.upsampled_cross_entropy(logits, labels, reduction="none").shape
    (1, 7, 5)
    """
    options = Options(ignore_index, reduction, label_smoothing, check, align_corners)
    return _UPSAMPLED, (input, target, weight), options, False


def _describe(inputs: Inputs, options: Options) -> Outputs:
    input, target, _ = inputs
    labels, rank = label_map(input, target), len(input.shape)
    if not 3 <= rank <= 5 or len(labels.shape) != rank - 1 or labels.shape[0] != input.shape[0]:
        raise ValueError(
            f"input must be (N, C, ...) with 1 to 3 spatial dimensions, and target (N, ...) or "
            f"(N, 1, ...) with as many, but they have shapes {input.shape} and {target.shape}"
        )
    if not all(1 <= side <= MAX_SIDE for side in input.shape[2:] + labels.shape[1:]):
        raise ValueError(
            f"each side of input and target must be from 1 to {MAX_SIDE}, but they have shapes "
            f"{input.shape} and {target.shape}"
        )
    outputs = (loss := at_full_size(inputs, options)).describe()
    gradients = structs(FILE, "SavedGradient", loss.accumulator, count(labels.shape))
    return outputs._replace(
        gradients=(dense(input.shape, input.dtype, memory_order(input)), None, None),
        saved={"header": outputs.saved["header"], "gradients": gradients},
    )


_UPSAMPLED = Op("upsampled_cross_entropy", Inputs, Options, _describe, plan_upsampled)
