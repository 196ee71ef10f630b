"""Each refusal names the argument and the cause."""

import functools

import numpy as np
import pytest
import torch

import cupy_losses as cl
from tests.backends import BACKENDS, NUMPY, TORCH_CPU
from tests.reference import assert_close

LOGITS, LABELS = torch.zeros(4, 3), torch.zeros(4, dtype=torch.long)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": LOGITS.long()}, TypeError, "input must hold float16.*int64"),
        ({"input": LOGITS.cfloat()}, TypeError, "input must hold.*complex64"),
        ({"input": torch.zeros(())}, ValueError, "input must have 1 to 9 dimensions, but has 0"),
        ({"input": torch.zeros((1,) * 10)}, ValueError, "input must have 1 to 9 dimensions"),
        ({"input": torch.zeros(1).expand(4, 2**30 + 1)}, ValueError, "classes, over the limit"),
        ({"input": [[0.0]]}, TypeError, "input must be a CuPy, torch or NumPy array.*list"),
        ({"target": LABELS[:3]}, ValueError, r"target must have shape \(4,\).*has \(3,\)"),
        ({"target": LABELS[:, None]}, ValueError, r"target must have shape \(4,\)"),
        ({"target": LABELS.float()}, ValueError, "labels need an integer dtype"),
        ({"target": LABELS.bool()}, TypeError, "target must hold.*bool"),
        ({"target": [0, 0, 0, 0]}, TypeError, "target must be a .* but is list"),
        ({"target": None}, TypeError, "target must be a .* but is NoneType"),
        ({"target": 1.0}, TypeError, "target must be a .* but is float"),
        ({"target": LOGITS, "ignore_index": 1}, ValueError, "ignore_index needs class labels"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must have shape \(3,\)"),
        ({"weight": LABELS[:3]}, TypeError, "weight must hold float16"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index must be an int"),
        ({"ignore_index": [1]}, TypeError, "ignore_index must be an int"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of.*'avg'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between 0 and 1"),
        ({"label_smoothing": float("nan")}, ValueError, "label_smoothing must be between"),
        ({"label_smoothing": "0.1"}, TypeError, "label_smoothing must be a number"),
        ({"label_smoothing": torch.tensor(0.1)}, TypeError, "label_smoothing must be a number"),
        ({"normalizer": -1}, ValueError, "normalizer must be between"),
        ({"normalizer": torch.ones(2)}, ValueError, "normalizer must be one value"),
        ({"normalizer": "4"}, TypeError, "normalizer must be"),
        ({"normalizer": 4, "reduction": "sum"}, ValueError, "normalizer needs reduction='mean'"),
        ({"softcap": 0}, ValueError, "softcap must be between"),
        ({"softcap": float("inf")}, ValueError, "softcap must be between"),
        ({"z_loss": -1}, ValueError, "z_loss must be between"),
        ({"class_dim": 2}, ValueError, "class_dim is 2, but input has 2 dimensions"),
        ({"inplace_backward": "no"}, TypeError, "inplace_backward must be True or False"),
        ({"check": "never"}, ValueError, "check must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(backend, changes, error, message):
    with pytest.raises(error, match=message):
        backend.call(cl.cross_entropy, **{"input": LOGITS, "target": LABELS, **changes})


@pytest.mark.parametrize("other", BACKENDS, ids=lambda backend: backend.name)
def test_mixed_libraries_and_devices(backend, other):
    logits, labels, weight = backend.arrays(LOGITS, LABELS, torch.ones(3))
    if other is backend:
        assert backend.tensor(cl.cross_entropy(logits, labels, weight)).isfinite()
        return
    with pytest.raises((TypeError, ValueError), match=r"^target .* input"):
        cl.cross_entropy(logits, other.array(LABELS))
    with pytest.raises((TypeError, ValueError), match=r"^weight .* input"):
        cl.cross_entropy(logits, labels, other.array(torch.ones(3)))
    with pytest.raises((TypeError, ValueError), match=r"^upstream "):
        cl.vjp(cl.cross_entropy, logits, labels)[1](other.array(torch.ones(())))


def test_tensors_without_plain_memory():
    with pytest.raises(TypeError, match="input must be a plain dense array"):
        cl.cross_entropy(LOGITS.to_sparse(), LABELS)
    with pytest.raises(TypeError, match="input is on meta"):
        cl.cross_entropy(LOGITS.to("meta"), LABELS.to("meta"))


@pytest.mark.parametrize("name", ["weight", "normalizer"])
def test_autograd_never_reads_a_missing_gradient_as_zero(torch_backend, name):
    value = torch_backend.array(torch.ones(3 if name == "weight" else 1)).requires_grad_()
    with pytest.raises(ValueError, match=f"{name} requires grad"):
        cl.cross_entropy(*torch_backend.arrays(LOGITS, LABELS), **{name: value})


def test_a_masked_array_is_refused():
    labels = np.ma.masked_equal([0, 1, 2, 2], 2)
    with pytest.raises(TypeError, match="target is a masked array"):
        cl.cross_entropy(LOGITS.numpy(), labels)


def test_numpy_arrays_in_any_byte_order_or_alignment():
    logits, labels = np.random.default_rng(0).normal(size=(4, 3)), np.array([0, 2, 1, 1])
    records = np.zeros(4, [("tag", "u1"), ("logits", "f8", 3), ("label", ">i4")])
    records["logits"], records["label"] = logits, labels
    expected = cl.cross_entropy(logits, labels)
    assert cl.cross_entropy(records["logits"], records["label"]) == expected
    assert cl.cross_entropy(logits.astype(">f8"), labels) == expected


def test_numpy_scalars_as_options_and_labels():
    logits = np.array([1.0, 2, 3])
    options = {
        "ignore_index": np.int32(7),
        "label_smoothing": np.float32(0),
        "normalizer": np.int64(2),
    }
    assert_close(NUMPY.tensor(cl.cross_entropy(logits, np.int64(2), **options)), 0.2038, 1e-4)


def test_a_tensor_stored_with_the_other_sign():
    logits = torch.randn(4, 3, dtype=torch.cfloat).conj().imag
    assert logits.is_neg()
    assert cl.cross_entropy(logits, LABELS) == cl.cross_entropy(logits.resolve_neg(), LABELS)


def test_an_upstream_zero_without_memory():
    logits = TORCH_CPU.array(LOGITS).requires_grad_()
    cl.cross_entropy(logits, LABELS).sgn().backward()
    assert not logits.grad.any()


def test_only_one_op_is_differentiated():
    @functools.wraps(cl.cross_entropy)
    def doubled(*args):
        return 2 * cl.cross_entropy(*args)

    for composition in (doubled, functools.partial(doubled), "cross_entropy"):
        with pytest.raises(TypeError, match="op must be one cupy_losses op"):
            cl.value_and_grad(composition)
        with pytest.raises(TypeError, match="op must be one cupy_losses op"):
            cl.vjp(composition, LOGITS, LABELS)
