"""The ranking metrics against a sort in plain Python."""

import pytest
import torch

import cupy_losses as cl
from cupy_losses import nn
from tests.backends import TORCH_CUDA, needs_gpu
from tests.layouts import LAYOUTS
from tests.reference import FLOATS, assert_close, assert_same_bits
from tests.reference import ranking_metrics as by_sorting


def measure(backend, *args, **options):
    return torch.stack(
        list(map(backend.tensor, cl.ranking_metrics(*backend.arrays(*args), **options)))
    )


def pools(*shape, share=0.2, dtype=torch.float32):
    """With many ties."""
    scores = (torch.randn(shape) * shape[-1] / 8).round().to(dtype)
    return scores, torch.rand(shape) < share, torch.randint(shape[-1] + 1, shape[:-1])


@pytest.mark.parametrize(
    ("shape", "share"),
    [((50, 7), 0.2), ((3, 4, 100), 0.02), ((30,), 0.5), ((3, 500), 0.9), ((2, 9000), 0.6)],
    ids=str,
)
def test_matches_a_sort(backend, shape, share):
    args = pools(*shape, share=share)
    assert_close(measure(backend, *args[:2]), by_sorting(*args[:2]))
    assert_close(measure(backend, *args), by_sorting(*args))
    assert_same_bits(measure(backend, *args), measure(backend, *args))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64], ids=str)
def test_every_dtype(backend, dtype):
    scores, relevant, lengths = pools(20, 30, dtype=dtype)
    args = scores, (2 * relevant).to(dtype), lengths.to(torch.uint8)
    assert_close(measure(backend, *args), by_sorting(*args))


@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=lambda layout: layout.__name__)
def test_every_layout(backend, layout):
    scores, relevant, lengths = pools(4, 5, 30)
    args = scores, relevant.long(), lengths
    assert_close(measure(backend, *map(layout, args)), by_sorting(*args))


def test_a_lesser_device(backend):
    args = pools(40, 700, share=0.7)
    with backend.limited(max_threads_per_block=64, max_grid=(8, 1, 1)):
        assert_close(measure(backend, *args), by_sorting(*args))


def test_a_model_that_scores_all_alike_gains_nothing_from_the_order(backend):
    relevant = torch.tensor([[1, 0, 0, 0]])
    assert measure(backend, torch.zeros(1, 4), relevant).tolist() == [0, 0.25, 0.25]


def test_infinite_scores_are_ranked(backend):
    scores = torch.tensor([[-torch.inf, -torch.inf, 0], [torch.inf, 0, -torch.inf]])
    relevant = torch.tensor([[1, 0, 0], [1, 0, 1]])
    assert_close(measure(backend, scores, relevant), by_sorting(scores, relevant))


def test_nan_propagates_unless_it_is_padding(backend):
    scores, relevant = torch.tensor([[1, 0, torch.nan]]), torch.tensor([[1, 0, 0]])
    assert measure(backend, scores, relevant).isnan().all()
    assert measure(backend, scores, relevant, torch.tensor([2])).tolist() == [1, 1, 1]


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (4, 4)], ids=str)
def test_nothing_relevant_gives_nan(backend, shape):
    assert measure(backend, torch.zeros(shape), torch.zeros(shape)).isnan().all()


@pytest.mark.parametrize("length", [-1, 8, 2**40])
def test_a_bad_length(backend, length):
    scores, relevant, lengths = pools(5, 7)
    lengths[3] = length
    message = rf"lengths\[3\] is {length}, but a length must be from 0 to the padded length, 7"
    with pytest.raises(IndexError, match=message):
        measure(backend, scores, relevant, lengths)
    assert measure(backend, scores, relevant, lengths, check="deferred").isnan().all()
    with pytest.raises(IndexError, match=message):
        cl.raise_pending_errors()


def test_the_module_compiles_and_takes_scores_that_require_grad(torch_backend):
    args = pools(20, 9)
    scores, *rest = torch_backend.arrays(*args)
    module = nn.RankingMetrics()
    for function in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        found = function(scores.requires_grad_(), *rest)
        assert not found.mrr.requires_grad
        assert_close(torch.stack([found.top1, found.mrr, found.map]), by_sorting(*args))


@needs_gpu
def test_in_a_graph():
    static = TORCH_CUDA.arrays(*pools(20, 9))
    cl.ranking_metrics(*static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = cl.ranking_metrics(*static)
    for tensor, fresh in zip(static, args := pools(20, 9), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_close(torch.stack(found), by_sorting(*args))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((torch.zeros(3, 4), torch.zeros(3)), ValueError, "relevant must mark each candidate"),
        ((torch.zeros(()), torch.zeros(())), ValueError, "scores must have 1 to 8 dimensions"),
        ([torch.zeros(1).expand(2**24 + 1)] * 2, ValueError, "at most 16777216 candidates"),
        ((*pools(3, 4)[:2], torch.ones(3)), TypeError, "lengths must hold integers"),
        ((*pools(3, 4)[:2], torch.ones(4).long()), ValueError, r"lengths must have shape \(3,\)"),
    ],
)
def test_bad_input(backend, args, error, message):
    with pytest.raises(error, match=message):
        measure(backend, *args)
