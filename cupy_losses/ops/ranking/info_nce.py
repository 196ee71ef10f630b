"""InfoNCE: cross-entropy over the cosines of a batch."""

from __future__ import annotations

from ...engine import checks
from ...engine.softmax import MAX_CLASSES
from ...interop.dispatch import is_autocast, operation
from ...interop.op import Array, Call, Op, Outputs
from ...interop.spec import count, dense
from .info_nce_plan import Inputs, Options, plan_info_nce, saved_buffers

MAX_SCALE = 1e4  # leaves room in float16


@operation
def info_nce_loss(
    query: Array, keys: Array, *, scale: float | Array = 20.0, symmetric: bool = False
) -> Call:
    """The mean cross-entropy of scale * cos(query[i], keys[j]) over j, where key i answers query i.

    Args:
        query: Shape (N, D).
        keys: Shape (M, D), with M at least N. Those after the first N are further negatives.
        scale: The inverse of the temperature: a number, or an array of one float, which has a
            gradient under autograd.
        symmetric: Averages with the loss of finding each of the first N keys' query.

    For half inputs, and under torch's autocast, the unit vectors and the logits are float16.

    >>> import numpy as np, cupy_losses as cl
    >>> round(float(cl.info_nce_loss(np.eye(2), 3 * np.eye(2), scale=1.0)), 4)
    0.3133
    """
    if scale is None or checks.is_number(scale):
        scale = checks.number("scale", scale, 0, MAX_SCALE)
    return _INFO_NCE, (query, keys, scale), Options(symmetric, is_autocast(query)), False


def _describe(inputs: Inputs, options: Options) -> Outputs:
    query, keys, scale = inputs
    checks.require_float("query", query)
    checks.require_float("keys", keys)
    if (len(query.shape), len(keys.shape)) != (2, 2) or query.shape[1] != keys.shape[1]:
        raise ValueError(
            f"query must have shape (N, D) and keys (M, D), but they have {query.shape} and "
            f"{keys.shape}"
        )
    if not query.shape[0] <= keys.shape[0] <= MAX_CLASSES:
        raise ValueError(
            f"keys must have a row for each of the {query.shape[0]} queries, and at most "
            f"{MAX_CLASSES}, but has {keys.shape[0]}"
        )
    if not scale.is_number:
        checks.require_float("scale", scale)
        if count(scale.shape) != 1:
            raise ValueError(f"scale must be one value, but has shape {scale.shape}")
    gradients = [None if spec.is_number else dense(spec.shape, spec.dtype) for spec in inputs]
    result = dense((), checks.accumulator(query, keys))
    return Outputs((result,), gradients, saved_buffers(inputs, options))


_INFO_NCE = Op("info_nce_loss", Inputs, Options, _describe, plan_info_nce)
