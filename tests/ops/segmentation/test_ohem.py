"""Hard example mining against a stable sort."""

import pytest
import torch

import cupy_losses as cl
from tests import segmentation_reference as reference
from tests.reference import check_op


def check(backend, logits, labels, **options):
    check_op(
        backend, cl.ohem_cross_entropy, reference.ohem_cross_entropy, (logits, labels), **options
    )


def mostly_right(*shape, dtype=torch.float32):
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    logits = torch.randn(shape) + 5 * torch.nn.functional.one_hot(labels, shape[1]).movedim(-1, 1)
    labels[torch.rand(labels.shape) < 0.2] = -100
    return logits.to(dtype), labels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("threshold", [0, 0.7, 0.97, 1])
@pytest.mark.parametrize("min_kept", [None, 1, 900, 10**30])
def test_matches_a_sort(backend, dtype, threshold, min_kept):
    check(backend, *mostly_right(2, 3, 37, 29, dtype=dtype), threshold=threshold, min_kept=min_kept)


def test_a_volume_with_a_channel_of_labels(backend):
    logits, labels = mostly_right(2, 3, 4, 5, 6)
    check(backend, logits, labels[:, None].to(torch.int8))


@pytest.mark.parametrize("min_kept", [1, 2047, 2048, 2049, 4999])
def test_ties_go_by_index(backend, min_kept):
    logits, labels = torch.zeros(2, 2, 50, 50), torch.zeros(2, 50, 50, dtype=torch.uint8)
    options = {"threshold": 0.1, "min_kept": min_kept}
    _, [gradient] = backend.differentiate(cl.ohem_cross_entropy, (logits.mT, labels), **options)
    assert torch.equal(gradient[:, 0].flatten() != 0, torch.arange(5000) < min_kept)


def test_a_loss_of_zero_is_not_taken_for_an_ignored_position(backend):
    logits, labels = (
        torch.tensor([[0, 0], [0, -999], [0, 0], [0, -999.0]]),
        torch.tensor([9, 0, 0, 0]),
    )
    check(backend, logits, labels, min_kept=4, ignore_index=9)


def test_nothing_hard_and_all_ignored_give_zero(backend):
    logits = torch.tensor([[9.0, 0]]).repeat(8, 1)
    for label in (0, -100):
        loss, [gradient] = backend.differentiate(
            cl.ohem_cross_entropy, (logits, torch.full((8,), label))
        )
        assert loss == 0
        assert not gradient.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threshold": 1.5}, ValueError, "threshold must be between 0 and 1"),
        ({"min_kept": -1}, ValueError, "min_kept must be at least 0"),
        ({"min_kept": 0.5}, TypeError, "min_kept must be an int"),
    ],
)
def test_bad_input(backend, options, error, message):
    with pytest.raises(error, match=message):
        backend.call(cl.ohem_cross_entropy, *mostly_right(2, 3, 4, 4), **options)
