"""Cosine similarity and the margin losses."""

import inspect
from math import inf

import pytest
import torch

import cupy_losses as cl
from cupy_losses import nn
from tests import reference
from tests.layouts import channels_last
from tests.reference import FLOATS, assert_close, check_op

F = torch.nn.functional
ALL = (0, 1, 2)


def randn(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize(
    "name", ["MarginRankingLoss", "TripletMarginLoss", "CosineEmbeddingLoss", "CosineSimilarity"]
)
def test_modules_take_torchs_arguments(name):
    def defaults(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.name not in ("size_average", "reduce")]

    assert defaults(nn) == defaults(torch.nn)


@pytest.mark.parametrize(
    ("first", "second", "dim"),
    [
        ((7, 5), (7, 5), 1),
        ((7, 5), (5,), -1),
        ((20, 9), (20, 9), 0),
        ((4, 1, 5), (1, 6, 5), 2),
        ((2, 5, 3, 4), (5, 1, 1), 1),
        ((3, 5, 2), (3, 1, 2), 1),
        ((5,), (5,), 0),
    ],
    ids=str,
)
def test_cosine_similarity_broadcasts_along_any_dim(backend, first, second, dim):
    args = randn(first, second)
    wrt = (0,) if second == (3, 1, 2) else (0, 1)  # that one's is 0, and rounding
    check_op(backend, cl.cosine_similarity, F.cosine_similarity, args, wrt, dim=dim)


def test_cosine_similarity_of_mixed_types_is_promoted(backend):
    x, y = randn((4, 5), (4, 5))
    for first, second in [(x.half(), y), (x.half(), y.bfloat16()), (x, y.double())]:
        result = backend.call(cl.cosine_similarity, first, second)
        assert result.dtype == torch.promote_types(first.dtype, second.dtype)
        assert_close(result, F.cosine_similarity(first.double(), second.double()))


def test_cosine_gradients_are_laid_out_like_the_inputs(torch_backend):
    for x in (torch.randn(2, 8, 5, 6), channels_last(torch.randn(2, 8, 5, 6))):
        a, b = torch_backend.arrays(x, x)
        assert {g.stride() for g in cl.vjp(cl.cosine_similarity, a, b)[1](1)} == {x.stride()}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_cosine_is_never_beyond_one(backend, sign):
    x = torch.randn(10000, 128)
    result = sign * backend.call(cl.cosine_similarity, x, sign * x)
    assert result.max() == 1
    assert result.min() > 1 - 1e-6


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_zero_vector_gives_zero_and_no_gradient(backend, dtype):
    zero, other = torch.zeros(1, 2, dtype=dtype), torch.tensor([[3, 4]], dtype=dtype)
    for args in [(zero, other), (other, zero), (zero, zero)]:
        result, gradients = backend.differentiate(cl.cosine_similarity, args, wrt=(0, 1))
        assert not result.any()
        assert not torch.cat(gradients).any()
    loss, gradients = backend.differentiate(
        cl.cosine_embedding_loss, (zero, other, torch.ones(1)), wrt=(0, 1)
    )
    assert loss == 1
    assert not torch.cat(gradients).any()


@pytest.mark.parametrize("size", [1e-12, 1e-9, 1e-6, 1e15])
def test_cosines_of_short_and_long_vectors(backend, size):
    args = [size * x for x in randn((6, 5), (6, 5))]
    check_op(backend, cl.cosine_similarity, F.cosine_similarity, args, (0, 1))


def test_a_length_that_overflows_gives_nan_rather_than_zero(backend):
    assert backend.call(cl.cosine_similarity, torch.full((1, 2), 1e20), torch.ones(1, 2)).isnan()


def test_margin_ranking_exactly_at_the_hinge(backend):
    args = torch.tensor([1.5]), torch.tensor([1.0]), torch.ones(1)
    loss, gradients = backend.differentiate(cl.margin_ranking_loss, args, wrt=(0, 1), margin=0.5)
    assert (loss, *gradients) == (0, -1, 1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_margin_ranking_broadcasts(backend, reduction):
    args = randn((6, 1), (1, 7), (6, 7))
    check_op(backend, cl.margin_ranking_loss, F.margin_ranking_loss, args, ALL, reduction=reduction)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 60, inf])
@pytest.mark.parametrize("swap", [False, True])
def test_triplet_norms(backend, p, swap):
    args = [10 * x for x in randn(*[(30, 37)] * 3)]  # their 60th power is past float32
    options = {"p": p, "swap": swap, "margin": 5.0, "reduction": "none"}
    check_op(backend, cl.triplet_margin_loss, F.triplet_margin_loss, args, ALL, 2e-5, **options)


def test_triplet_ties_share_the_gradient_of_the_largest_difference(backend):
    args = torch.tensor([[2.0, -2, 1]]), torch.zeros(1, 3), torch.tensor([[2.0, -2, 0]])
    check_op(backend, cl.triplet_margin_loss, F.triplet_margin_loss, args, ALL, p=inf, eps=0)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, inf])
def test_triplet_at_zero_distance(backend, p):
    x = torch.randn(3, 4)
    loss, gradients = backend.differentiate(cl.triplet_margin_loss, (x, x, x), wrt=ALL, p=p, eps=0)
    assert loss == 1
    assert not torch.cat(gradients).any()


@pytest.mark.parametrize("p", [1, 2, 3, inf])
def test_triplet_propagates_nan(backend, p):
    anchor, positive, negative = randn(*[(2, 40)] * 3)
    negative[0, 17] = torch.nan
    losses = backend.call(cl.triplet_margin_loss, anchor, positive, negative, p=p, reduction="none")
    assert losses.isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    "shapes", [[(5,)] * 3, [(4, 1, 5), (4, 1, 5), (4, 6, 5)], [(4, 5), (1, 5), (4, 1)]], ids=str
)
def test_triplet_broadcasts(backend, shapes):
    check_op(backend, cl.triplet_margin_loss, F.triplet_margin_loss, randn(*shapes), ALL, margin=9)


@pytest.mark.parametrize(
    ("shapes", "target"),
    [
        ([(5,), (5,)], -1),
        ([(4, 5), (1, 5)], [1, -1, 0, 2]),
        ([(4, 5), (4, 5)], [-1.0]),
        ([(1, 5), (1, 5)], [1, -1, 1]),
    ],
    ids=str,
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cosine_embedding_broadcasts(backend, shapes, target, reduction):
    args, options = (*randn(*shapes), torch.tensor(target)), {"margin": -1, "reduction": reduction}
    check_op(backend, cl.cosine_embedding_loss, F.cosine_embedding_loss, args, (0, 1), **options)


@pytest.mark.parametrize(
    "shapes",
    [
        [(40, 7)] * 3,
        [(7,), (7,), (3, 7)],
        [(40, 7), (40, 7), (40, 1, 7)],
        [(40, 7), (40, 7), (1, 9, 7)],
        [(1, 7), (40, 7), (40, 4, 7)],
        [(2, 20, 7), (2, 20, 7), (2, 20, 5, 7)],
    ],
    ids=str,
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cosine_hinge(backend, shapes, reduction):
    options = {"margin": 0.5, "reduction": reduction}
    check_op(
        backend, cl.cosine_hinge_loss, reference.cosine_hinge_loss, randn(*shapes), ALL, **options
    )


def test_only_the_first_of_the_hardest_negatives_gets_a_gradient(backend):
    query, positive = torch.tensor([[1.0, 0]]), torch.tensor([[0, 1.0]])
    negative = torch.tensor([[[-1.0, 1], [3, 4], [3, 4], [0, 0]]])
    loss, [gradient] = backend.differentiate(
        cl.cosine_hinge_loss, (query, positive, negative), wrt=[2]
    )
    assert_close(loss, 0.8)
    assert gradient[0].any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("candidate", range(3))
def test_a_nan_among_the_negatives_is_not_passed_over(backend, candidate):
    args = randn((1, 4), (1, 4), (1, 3, 4))
    args[2][0, candidate, 0] = torch.nan
    assert backend.call(cl.cosine_hinge_loss, *args).isnan()


@pytest.mark.parametrize(
    ("op", "shapes", "options", "error", "message"),
    [
        (cl.cosine_similarity, [(3,), (3,)], {}, ValueError, "dim is 1, but x1 and x2 broadcast"),
        (cl.cosine_similarity, [(2, 3), (2, 4)], {}, ValueError, r"x1 \(2, 3\), x2 \(2, 4\)"),
        (cl.cosine_similarity, [(2, 3)] * 2, {"dim": 1.5}, TypeError, "dim must be an int"),
        (cl.cosine_similarity, [(2, 3)] * 2, {"eps": -1}, ValueError, "eps must be between"),
        (cl.margin_ranking_loss, [(4, 1), (4, 1), (4,)], {}, ValueError, r"equal: .*target \(4,\)"),
        (cl.margin_ranking_loss, [(4,)] * 3, {"margin": "1"}, TypeError, "margin must be a number"),
        (
            cl.triplet_margin_loss,
            [(2, 3)] * 3,
            {"margin": 0},
            ValueError,
            "margin must be positive",
        ),
        (cl.triplet_margin_loss, [(2, 3)] * 3, {"p": 0}, ValueError, "p must be positive"),
        (cl.triplet_margin_loss, [(2, 3)] * 3, {"swap": "no"}, TypeError, "swap must be True"),
        (cl.triplet_margin_loss, [(2, 3), (2, 3), (3,)], {}, ValueError, "numbers of dimensions"),
        (cl.triplet_margin_loss, [(2, 1), (2, 1), (2, 3)], {}, ValueError, "of one length"),
        (cl.cosine_embedding_loss, [(2, 3), (2, 3), (2, 1)], {}, ValueError, r"target \(2, 1\)"),
        (cl.cosine_embedding_loss, [(2, 3), (2, 3), (3,)], {}, ValueError, r"target \(3,\)"),
        (cl.cosine_embedding_loss, [(2, 3), (2, 1), (2,)], {}, ValueError, "of one length"),
        (cl.cosine_hinge_loss, [(2, 3), (2, 3), (2, 0, 3)], {}, ValueError, "1 to .* candidates"),
        (
            cl.cosine_hinge_loss,
            [(2, 3), (2, 3), (2, 3, 4)],
            {},
            ValueError,
            r"negative \(2, 3, 4\)",
        ),
        (
            cl.cosine_hinge_loss,
            [(2, 3), (2, 3), (5, 4, 3)],
            {},
            ValueError,
            r"negative \(5, 4, 3\)",
        ),
        (
            cl.cosine_hinge_loss,
            [(2, 3), (2, 1, 3), (2, 3)],
            {},
            ValueError,
            "numbers of dimensions",
        ),
        (cl.cosine_hinge_loss, [(2, 3)] * 3, {"reduction": "max"}, ValueError, "reduction must be"),
    ],
)
def test_bad_input(backend, op, shapes, options, error, message):
    with pytest.raises(error, match=message):
        backend.call(op, *randn(*shapes), **options)


@pytest.mark.parametrize(
    ("dtype", "other"), [(torch.int8, torch.float32), (torch.int64, torch.float64)], ids=str
)
@pytest.mark.parametrize("shape", [(3, 2), (3, 70), (2, 5000), (2, 40, 9)], ids=str)
def test_the_cosine_of_integers_with_floats(backend, dtype, other, shape):
    args = torch.randint(-128, 128, shape).to(dtype), torch.randn(shape, dtype=other)
    check_op(
        backend, cl.cosine_similarity, lambda a, b: F.cosine_similarity(a.double(), b), args, (1,)
    )


def test_integers_promote_in_the_other_ranking_losses(backend):
    whole, real = torch.tensor([[30, -40]], dtype=torch.int8), torch.tensor([[3.0, -4]])
    assert_close(backend.call(cl.cosine_similarity, whole, real), [1])
    assert_close(backend.call(cl.cosine_hinge_loss, whole, -real, real), 2.2)
    assert_close(backend.call(cl.margin_ranking_loss, whole, real, torch.ones(1, 2)), 18)
    with pytest.raises(TypeError, match="x1 must hold float"):
        backend.call(cl.cosine_similarity, whole, whole)


def test_near_duplicates_keep_their_order_under_autocast(torch_backend):
    query = torch.randn(1, 256).bfloat16()
    keys = (query + 0.005 * torch.arange(1, 6)[:, None] * torch.randn(256)).bfloat16()
    with torch.autocast(torch_backend.device, torch.bfloat16):
        scores = torch_backend.call(cl.cosine_similarity, query, keys)
    assert_close(scores, F.cosine_similarity(query.double(), keys.double()))
    assert (scores.diff() < 0).all()
