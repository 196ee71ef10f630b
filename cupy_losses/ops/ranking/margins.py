"""Similarities and margin losses for ranking, each a formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ...engine import checks
from ...engine.formula import Formula, broadcast
from ...engine.formula_op import Dims, Reducing, View, formula_op
from ...interop.dispatch import is_autocast, operation
from ...interop.op import Array, Call, Number
from ...interop.spec import Spec

MAX_NEGATIVES = 2**30
_HEADER = "math/ranking.cuh"


def _products(first: str, second: str) -> tuple[tuple[str, str], ...]:
    return ("ab", f"{first} * {second}"), ("aa", f"square({first})"), ("bb", f"square({second})")


def _require_one_rank(names: Sequence[str], specs: Sequence[Spec]) -> None:
    """As torch does, since (N, 1) against (N) is a common mistake."""
    named = dict(zip(names, specs, strict=False))
    if any(len(spec.shape) != len(specs[0].shape) for spec in named.values()):
        raise ValueError(f"the numbers of dimensions must be equal: {checks.listed(named)}")


def _require_one_length(names: Sequence[str], specs: Sequence[Spec]) -> None:
    named = dict(zip(names, specs, strict=False))
    if any(not spec.shape or spec.shape[-1:] != specs[0].shape[-1:] for spec in named.values()):
        raise ValueError(f"the last axes must be of one length: {checks.listed(named)}")


# Cosine similarity


class _Vectors(NamedTuple):
    x1: Spec
    x2: Spec
    eps: Number


class _SimilarityOptions(NamedTuple):
    dim: checks.Integer
    widens: bool  # under autocast


@operation
def cosine_similarity(x1: Array, x2: Array, dim: int = 1, eps: float = 1e-8) -> Call:
    """The cosine of the angle between x1 and x2 along `dim`, after they are broadcast.

    Each length counts as at least `eps`. The result lies between -1 and 1, and keeps the inputs'
    type, except that under torch's autocast it is at least float32. Against a zero vector it is 0,
    and so are the gradients.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.cosine_similarity(np.array([[3.0, 4.0], [0.0, 0.0]]), np.array([1.0, 0.0])).round(4)
    array([0.6, 0. ])
    """
    inputs = x1, x2, checks.number("eps", eps, 0, inf)
    return _COSINE_SIMILARITY, inputs, _SimilarityOptions(dim, is_autocast(x1)), False


def _view_similarity(specs: _Vectors, options: _SimilarityOptions) -> View:
    (x1, x2, _), (dim, widens) = specs, options
    rank = max(len(broadcast({"x1": x1, "x2": x2})), 1)
    if not -rank <= dim < rank:
        raise ValueError(f"dim is {dim}, but x1 and x2 broadcast to {rank} dimensions")
    order = [*(each for each in range(rank) if each != dim % rank), dim % rank]

    def dims(missing: int) -> Dims:
        return [each - missing if each >= missing else None for each in order]

    formula = replace(_SIMILARITY, keeps_type=not widens)
    return View(formula, "none", [dims(rank - len(spec.shape)) for spec in (x1, x2)])


_SIMILARITY = Formula(
    "cosine(ab, aa, bb, eps)",
    ("x1", "x2"),
    ("eps",),
    _products("x1", "x2"),
    header=_HEADER,
    promotes=True,
)
_COSINE_SIMILARITY = formula_op("cosine_similarity", _Vectors, _SimilarityOptions, _view_similarity)


# Margin ranking


class _Pairs(NamedTuple):
    input1: Spec
    input2: Spec
    target: Spec
    margin: Number


@operation
def margin_ranking_loss(
    input1: Array, input2: Array, target: Array, margin: float = 0.0, *, reduction: str = "mean"
) -> Call:
    """max(0, margin - target * (input1 - input2)), where a target of 1 ranks input1 higher.

    The three arrays have one number of dimensions, and broadcast.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.margin_ranking_loss(np.array([1.0, 3.0]), np.full(2, 2.0), np.ones(2), reduction="none")
    array([1., 0.])
    """
    inputs = (input1, input2, target, checks.number("margin", margin))
    return _MARGIN_RANKING, inputs, Reducing(reduction), False


def _view_margin(specs: _Pairs, options: Reducing) -> View:
    _require_one_rank(_MARGIN.inputs, specs)
    return View(_MARGIN, options.reduction)


_MARGIN = Formula(
    "hinge(margin - target * (input1 - input2))",
    ("input1", "input2", "target"),
    ("margin",),
    header=_HEADER,
    promotes=True,
)
_MARGIN_RANKING = formula_op("margin_ranking_loss", _Pairs, Reducing, _view_margin)


# Triplet margin


class _Triplets(NamedTuple):
    anchor: Spec
    positive: Spec
    negative: Spec
    margin: Number
    eps: Number
    p: Number


class _TripletOptions(NamedTuple):
    reduction: checks.ReductionName
    p: float
    swap: checks.Flag


@operation
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Call:
    """max(0, margin + d(anchor, positive) - d(anchor, negative)), along the last axis.

    d(x, y) is the p-norm of x - y + eps, for any positive `p` up to infinity. With `swap`,
    d(positive, negative) replaces the second distance where it is smaller. The three arrays have
    one number of dimensions, and broadcast.

    >>> import numpy as np, cupy_losses as cl
    >>> anchor, positive, negative = np.zeros((1, 2)), np.array([[3.0, 4.0]]), np.array([[0, 2.0]])
    >>> float(cl.triplet_margin_loss(anchor, positive, negative, eps=0))
    4.0
    """
    margin, p = checks.positive("margin", margin), checks.positive("p", p)
    inputs = (anchor, positive, negative, margin, checks.number("eps", eps), p)
    return _TRIPLET_MARGIN, inputs, _TripletOptions(reduction, p, swap), False


def _triplet(p: float, swap: bool) -> Formula:
    """The two common norms are plain sums."""
    term, distance = {1.0: ("abs", ""), 2.0: ("square", "length")}.get(p, ("", ""))
    pairs = {"ap": "anchor - positive", "an": "anchor - negative"}
    pairs |= {"pn": "positive - negative"} if swap else {}
    nearest = f"min({distance}(an), {distance}(pn))" if swap else f"{distance}(an)"
    return Formula(
        f"hinge(margin + ({distance}(ap) - {nearest}))",
        ("anchor", "positive", "negative"),
        ("margin", "eps", "p"),
        tuple((name, f"{term}({difference} + eps)") for name, difference in pairs.items()),
        header=_HEADER,
        promotes=True,
        norms=not term,
    )


def _view_triplet(specs: _Triplets, options: _TripletOptions) -> View:
    reduction, p, swap = options
    formula = _triplet(p, swap)
    _require_one_rank(formula.inputs, specs)
    # Torch broadcasts each pair alone, so two axes of 1 would not stretch to the third.
    if sum(1 for spec in specs[:3] if spec.shape[-1:] == (1,)) == 2:
        _require_one_length(formula.inputs, specs)
    return View(formula, reduction)


_TRIPLET_MARGIN = formula_op("triplet_margin_loss", _Triplets, _TripletOptions, _view_triplet)


# Cosine embedding


@operation
def cosine_embedding_loss(
    input1: Array, input2: Array, target: Array, margin: float = 0.0, *, reduction: str = "mean"
) -> Call:
    """1 - cos(input1, input2) where the target is 1, and max(0, cos - margin) where it is -1.

    The inputs have shape (N, D) and the target (N), or (D) and (). As in torch, any other target
    gives a loss of 0.

    >>> import numpy as np, cupy_losses as cl
    >>> x, y = np.array([[3.0, 4.0]]), np.array([[1.0, 0.0]])
    >>> cl.cosine_embedding_loss(x, y, np.array([1, -1]), reduction="none").round(4)
    array([0.4, 0.6])
    """
    inputs = (input1, input2, target, checks.number("margin", margin))
    return _COSINE_EMBEDDING, inputs, Reducing(reduction), False


def _view_embedding(specs: _Pairs, options: Reducing) -> View:
    input1, input2, target, _ = specs
    rank = len(target.shape) + 1
    named = {"input1": input1, "input2": input2, "target": target}
    rows = [
        spec.shape[0] for spec in named.values() if rank == 2 and spec.shape[:1] not in ((), (1,))
    ]
    if rank > 2 or {len(input1.shape), len(input2.shape)} != {rank} or rows[1:] != rows[:-1]:
        raise ValueError(
            f"the inputs must have shape (N, D) and target (N), or (D) and (): "
            f"{checks.listed(named)}"
        )
    _require_one_length(_EMBEDDING.inputs, specs)
    return View(_EMBEDDING, options.reduction, [range(rank), range(rank), [*range(rank - 1), None]])


# Torch adds 1e-12 to both sums of squares. A zero vector stays zero, and so gets no gradient.
_EMBEDDING = Formula(
    """real c = cosine(ab, aa == 0 ? aa : aa + 1e-12f, bb == 0 ? bb : bb + 1e-12f, 0);
    return target == 1 ? 1 - c : target == -1 ? hinge(c - margin) : real();""",
    ("input1", "input2"),
    ("target", "margin"),
    _products("input1", "input2"),
    header=_HEADER,
    promotes=True,
    labels=("target",),
)
_COSINE_EMBEDDING = formula_op("cosine_embedding_loss", _Pairs, Reducing, _view_embedding)


# Cosine hinge


class _Candidates(NamedTuple):
    query: Spec
    positive: Spec
    negative: Spec
    margin: Number


@operation
def cosine_hinge_loss(
    query: Array, positive: Array, negative: Array, *, margin: float = 0.2, reduction: str = "mean"
) -> Call:
    """max(0, margin - cos(query, positive) + cos(query, negative)), for answer selection.

    Args:
        query: Shape (*, D).
        positive: Shape (*, D).
        negative: Shape (*, D), or (*, K, D) for K candidates. Then the hardest counts, which is
            the one with the largest cosine, and the first of those that tie.
        margin: By how much the positive's cosine should lead.
        reduction: "none", "sum" or "mean".

    The leading axes broadcast. Cosines are as `cosine_similarity` gives them.

    >>> import numpy as np, cupy_losses as cl
    >>> query, positive = np.array([[1.0, 0.0]]), np.array([[3.0, 4.0]])
    >>> round(float(cl.cosine_hinge_loss(query, positive, np.array([[[0, 1.0], [4, 3]]]))), 4)
    0.4
    """
    inputs = (query, positive, negative, checks.number("margin", margin))
    return _COSINE_HINGE, inputs, Reducing(reduction), False


def _view_hinge(specs: _Candidates, options: Reducing) -> View:
    query, positive, negative, _ = specs
    _require_one_length(_HINGE.inputs, specs)
    rank = len(query.shape)
    if len(negative.shape) != rank + 1:
        _require_one_rank(_HINGE.inputs, specs)
        return View(_HINGE, options.reduction)
    _require_one_rank(_HINGE.inputs, (query, positive))
    if not 1 <= negative.shape[-2] <= MAX_NEGATIVES:
        raise ValueError(
            f"negative must have 1 to {MAX_NEGATIVES} candidates, but has shape {negative.shape}"
        )
    dims = [*range(rank - 1), None, rank - 1]
    return View(replace(_HINGE, hardest=True), options.reduction, [dims, dims])


_HINGE = Formula(
    "hinge(margin + (cosine(qn, qq, nn, 1e-8) - cosine(qp, qq, pp, 1e-8)))",
    ("query", "positive", "negative"),
    ("margin",),
    (
        *(("qq", "square(query)"), ("pp", "square(positive)"), ("nn", "square(negative)")),
        *(("qp", "query * positive"), ("qn", "query * negative")),
    ),
    header=_HEADER,
    promotes=True,
)
_COSINE_HINGE = formula_op("cosine_hinge_loss", _Candidates, Reducing, _view_hinge)
