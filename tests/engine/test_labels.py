"""Labels of every type, and what a bad one does."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import tensor

import cupy_losses as cl
from tests.conformance.flattened import ALONE
from tests.layouts import transposed
from tests.reference import assert_close, check_cross_entropy

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def call(backend, labels, classes=3, **options):
    logits = torch.zeros(labels.shape[0], classes, *labels.shape[1:])
    return backend.call(cl.cross_entropy, logits, labels, **options)


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED)
def test_any_integer_type(backend, dtype):
    labels = tensor([0, 2, 100, 1], dtype=dtype)
    check_cross_entropy(backend, torch.randn(4, 3), labels, ignore_index=100)


@pytest.mark.parametrize(
    ("dtype", "label", "ignore_index"),
    [
        (torch.uint8, 156, -100),
        (torch.int8, -1, 255),
        (torch.uint64, 2**64 - 100, -100),
        (torch.int64, 2**32, -100),
        (torch.int64, 2**32 + 5, 5),
        (torch.int32, 5, 2**32 + 5),
        (torch.int64, 5, 2**64 + 5),
        (torch.int64, -(2**63), -100),
    ],
)
def test_labels_compare_by_value(backend, dtype, label, ignore_index):
    with pytest.raises(IndexError, match=rf"target\[1\] is {label},"):
        call(backend, tensor([0, label], dtype=dtype), ignore_index=ignore_index)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label", [-1, 3])
def test_a_bad_label_raises_and_the_next_call_works(backend, reduction, label):
    with pytest.raises(IndexError, match=rf"target\[2\] is {label}, out of range for 3 classes"):
        call(backend, tensor([0, 1, label, 7]), weight=torch.ones(3), reduction=reduction)
    assert call(backend, tensor([0, 1, 2]), reduction=reduction).isfinite().all()


@pytest.mark.parametrize("shape", [(1, 32, 64), (3, 100, 200)], ids=["one block", "several"])
def test_the_first_bad_label_is_named(backend, shape):
    labels = torch.randint(19, shape)
    labels[0, 0], labels[-1, 20, 7], labels[-1, 21:, :5] = 255, 21, 19
    message = re.escape(f"target[{shape[0] - 1}, 20, 7] is 21, out of range for 19 classes")
    with pytest.raises(IndexError, match=message):
        call(backend, transposed(labels), 19, ignore_index=255, reduction="none")


@pytest.mark.parametrize("classes", [2**7, 2**7 + 1, 2**15, 2**15 + 1])
def test_the_last_class_where_the_saved_labels_change_type(backend, classes):
    check_cross_entropy(backend, torch.randn(3, classes), tensor([classes - 1, -100, 0]))


def test_a_bad_label_of_one_dimensional_input(backend):
    with pytest.raises(IndexError, match="target is 3,"):
        backend.call(cl.cross_entropy, torch.zeros(3), tensor(3))


def test_any_label_is_bad_without_classes(backend):
    with pytest.raises(IndexError, match="for 0 classes"):
        call(backend, tensor([0]), classes=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
@pytest.mark.parametrize(
    ("classes", "ignore_index"), [(3, 1), (3, 255), (128, -100), (129, 0), (19, -1)]
)
def test_every_byte_is_a_class_or_ignored_or_bad(backend, dtype, classes, ignore_index):
    labels = torch.arange(-256, 256).to(dtype)
    values = labels.long()
    options = {"ignore_index": ignore_index, "check": "deferred"}
    losses = call(backend, labels, classes, reduction="none", **options)
    with pytest.raises(IndexError):
        cl.raise_pending_errors()
    is_bad = (values != ignore_index) & ((values < 0) | (values >= classes))
    assert torch.equal(losses.isnan(), is_bad)
    assert torch.equal(losses == 0, values == ignore_index)
    good = labels[~is_bad].repeat(20)
    check_cross_entropy(backend, torch.randn(len(good), classes), good, ignore_index=ignore_index)


@pytest.mark.parametrize("position", [0, 15, 16, 17, 991, 992, 1002])
def test_the_first_bad_byte_is_named_in_a_pack_or_after_the_last(backend, position):
    labels = torch.zeros(1003, dtype=torch.uint8)
    labels[position:] = 7
    with pytest.raises(IndexError, match=rf"target\[{position}\] is 7"):
        backend.call(cl.cross_entropy, torch.zeros(1003, 2), labels)


MAP_LOSSES = [
    cl.focal_loss,
    cl.dice_cross_entropy,
    cl.ohem_cross_entropy,
    cl.upsampled_cross_entropy,
]
every_map_loss = pytest.mark.parametrize("op", MAP_LOSSES, ids=lambda op: op.__name__)


@every_map_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_class_numbers_in_a_float_map(backend, op, dtype):
    logits, labels = torch.randn(2, 3, 40, 30), torch.randint(3, (2, 1, 40, 30))
    labels[0, 0, :9] = 255
    expected = backend.differentiate(op, (logits, labels), ignore_index=255)
    loss, [gradient] = backend.differentiate(op, (logits, labels.to(dtype)), ignore_index=255)
    assert loss == expected[0]
    assert torch.equal(gradient, expected[1][0])
    for value, shown in (
        (1.5, "1.5"),
        (-0.5, "-0.5"),
        (3, "3"),
        (torch.nan, "nan"),
        (torch.inf, "inf"),
    ):
        bad = labels.to(dtype).index_put(
            (tensor(1), tensor(0), tensor(7), tensor(2)), tensor(value, dtype=dtype)
        )
        with pytest.raises(IndexError, match=rf"target\[1, 7, 2\] is {shown}, .* a whole number"):
            backend.call(op, logits, bad, ignore_index=255)


def test_bools_as_pillow_gives_them(backend):
    mask = torch.from_numpy(
        np.array(Image.fromarray(np.array([[255, 0]] * 64, np.uint8)).convert("1"))
    )
    assert mask.view(torch.uint8).max() == 255
    assert_close(
        backend.call(cl.binary_cross_entropy_with_logits, torch.ones(64, 2), mask), 0.8133, 1e-4
    )
    logits, clean = torch.randn(1, 2, 64, 2), mask.view(torch.uint8)[None] // 255
    assert backend.call(cl.dice_loss, logits, mask[None]) == backend.call(
        cl.dice_loss, logits, clean
    )
    assert (
        backend.call(lambda *arrays: cl.ranking_metrics(*arrays).mrr, torch.ones(64, 2), mask)
        == 0.5
    )


@every_map_loss
def test_a_mean_over_ignored_pixels_is_0_unless_torch_has_that_loss(backend, op):
    args = torch.randn(2, 3, 40, 30), torch.full((2, 40, 30), -100)
    loss, [gradient] = backend.differentiate(op, args)
    assert loss.isnan() if op is cl.upsampled_cross_entropy else loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("count", [0, tensor(0)], ids=["number", "array"])
def test_a_count_of_0_with_every_label_ignored_gives_0(backend, count):
    logits, ignored = torch.randn(4, 3), torch.full((4,), -100)
    for op, args, options in (
        (cl.causal_lm_loss, (logits, ignored), {"num_items_in_batch": count}),
        (cl.cross_entropy, (logits, ignored), {"normalizer": count}),
        (cl.linear_cross_entropy, (logits, logits, ignored), {"normalizer": count}),
        (
            cl.vocab_parallel_cross_entropy,
            (logits, ignored),
            {"normalizer": count, "process_group": ALONE},
        ),
    ):
        loss, [gradient] = backend.differentiate(op, args, **options)
        assert loss == 0
        assert not gradient.any()
    assert backend.call(cl.cross_entropy, logits, ignored).isnan()
    assert backend.call(cl.cross_entropy, logits, 0 * ignored, normalizer=count).isinf()


@pytest.mark.parametrize("op", [cl.kl_div_with_logits, cl.jsd_with_logits], ids=["kl", "jsd"])
@pytest.mark.parametrize("multiprocessors", [1, 132], ids=["a launch for the sum", "without"])
def test_a_mean_over_masked_rows_is_0(backend, op, multiprocessors):
    args = torch.randn(2, 2000, 8)
    with backend.limited(multiprocessors=multiprocessors):
        loss, [gradient] = backend.differentiate(op, args, mask=torch.zeros(2000).bool())
        assert backend.call(cl.mse_loss, *args, weight=torch.zeros(8)).isnan()  # as in torch
    assert loss == 0
    assert not gradient.any()
