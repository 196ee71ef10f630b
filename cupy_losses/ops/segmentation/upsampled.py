"""Cross-entropy of small logits against a large label map."""

from __future__ import annotations

from ...engine import checks
from ...engine.softmax import Settings, totals_end
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Op, Options, Outputs, Specs
from ...interop.spec import count, dense, memory_order
from ..classification import CROSS_ENTROPY
from .label_maps import label_map
from .upsampled_plan import UpsampledPlan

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
    align_corners = checks.flag("align_corners", align_corners)
    options = (ignore_index, reduction, label_smoothing, None, 0.0, 1, check, align_corners)
    return _UPSAMPLED, (input, target, weight), options, False


def _describe(specs: Specs, options: Options) -> Outputs:
    input, target, weight = specs
    assert input is not None
    assert target is not None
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
    large = dense((*input.shape[:2], *labels.shape[1:]), input.dtype)
    outputs = CROSS_ENTROPY.describe(
        (large, labels, weight, None), Settings(*options[:-1])._replace(is_label_map=True)
    )
    gradient = dense(input.shape, input.dtype, memory_order(input))
    saved = totals_end(input, count(labels.shape))  # the Slopes are as large as Totals
    return outputs._replace(saved_bytes=saved, gradients=(gradient, None, None))


_UPSAMPLED = Op(
    "upsampled_cross_entropy",
    inputs=("input", "target", "weight"),
    required=2,
    numbers=(),
    check=lambda options: (*CROSS_ENTROPY.check(options[:-1]), options[-1]),
    describe=_describe,
    plan=UpsampledPlan,
).registered()
