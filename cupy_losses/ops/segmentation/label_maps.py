"""What the segmentation losses share: label maps shaped (N, ...) or (N, 1, ...)."""

from __future__ import annotations

from ...engine import checks
from ...engine.labels import Labels
from ...engine.softmax import class_axis, require_labels_shape
from ...interop.spec import ITEMSIZE, Spec, viewed


def label_map(input: Spec, target: Spec) -> Spec:
    """The labels, without a channel dimension. Their sizes are for the caller to check."""
    checks.require_dtype("target", target, ITEMSIZE, "integers, booleans or floats")
    if len(target.shape) == len(input.shape) and target.shape[1:2] == (1,):
        return viewed(target, [0, *range(2, len(target.shape))])
    return target


def labels_of(input: Spec, target: Spec, ignore_index: int) -> Labels:
    """Of logits (N, C, ...), with the shapes of both checked."""
    classes, labels = input.shape[class_axis(input, 1)], label_map(input, target)
    require_labels_shape(labels, input, 1)
    return Labels(labels, classes, ignore_index)
