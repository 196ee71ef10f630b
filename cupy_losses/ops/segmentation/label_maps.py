"""What the segmentation losses share: label maps shaped (N, ...) or (N, 1, ...)."""

from __future__ import annotations

from ...engine import checks
from ...interop.spec import ITEMSIZE, Spec


def label_map(input: Spec, target: Spec) -> Spec:
    """The labels, without a channel dimension. Their sizes are for the caller to check."""
    checks.require_dtype("target", target, ITEMSIZE, "integers, booleans or floats")
    if len(target.shape) == len(input.shape) and target.shape[1:2] == (1,):
        shape, strides = ((each[0], *each[2:]) for each in target[:2])
        return target._replace(shape=shape, strides=strides)
    return target
