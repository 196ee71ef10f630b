"""linear_cross_entropy."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cupy_losses as cl
from cupy_losses import nn
from cupy_losses.engine.chunked import chunk_sizes, default_rows
from cupy_losses.interop.context import Context
from cupy_losses.interop.spec import dense
from tests import language_reference as language
from tests import reference
from tests.backends import uses_inductor
from tests.layouts import contiguous, transposed
from tests.reference import assert_close, assert_same_bits, check_op

OPS = cl.linear_cross_entropy, language.linear_cross_entropy
BF16, F16 = torch.bfloat16, torch.float16


def layer(rows=40, features=9, classes=13, dtype=torch.float32, ignored=0.3):
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    matrix = torch.randn(classes, features) / max(features, 1) ** 0.5
    return torch.randn(rows, features).to(dtype), matrix.to(dtype), labels


def by_matrix(backend, *args, upstream=None, **options):
    loss, [gradient] = backend.differentiate(OPS[0], args, upstream, (1,), **options)
    return loss, gradient.flatten()


@pytest.mark.parametrize("chunk_rows", [None, 1, 7])
@pytest.mark.parametrize("check", ["now", "deferred"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_options(backend, reduction, check, chunk_rows):
    options = {"label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01, "weight": torch.rand(13)}
    options |= {
        "reduction": reduction,
        "check": check,
        "chunk_rows": chunk_rows,
        "temperature": 0.7,
    }
    check_op(backend, *OPS, (*layer(), torch.randn(13)), (0, 1, 3), **options)


@pytest.mark.parametrize("layout", [contiguous, transposed])
@pytest.mark.parametrize("classes", [1025, 1031])
def test_an_odd_vocabulary(backend, classes, layout):
    x, matrix, labels = layer(classes=classes)
    labels[:8] = torch.arange(classes - 8, classes)
    args = x, layout(matrix), labels, torch.randn(classes)
    check_op(backend, *OPS, args, (0, 1, 3), chunk_rows=17)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, F16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_rows_that_are_used_where_they_lie(backend, reduction, dtype):
    """With nothing ignored and whole 16-byte pieces, no row is gathered."""
    args, tolerance = layer(features=8, dtype=dtype, ignored=0), 3 * reference.TOLERANCE[dtype]
    check_op(backend, *OPS, args, (0, 1), tolerance, reduction=reduction, chunk_rows=17)
    _, pullback = backend.vjp(OPS[0], backend.arrays(*args), reduction="none", chunk_rows=17)
    [gradient] = pullback(backend.array(torch.ones(1).expand(40)))
    assert_close(
        backend.tensor(gradient),
        reference.differentiate(OPS[1], args, reduction="sum")[1][0],
        tolerance,
    )


def test_normalizer_and_ignore_index(backend):
    x, matrix, labels = layer(ignored=0)
    for normalizer in (5, torch.tensor(5)):
        check_op(backend, *OPS, (x, matrix, labels), (0, 1), normalizer=normalizer, ignore_index=3)
    check_op(backend, *OPS, (x[0], matrix, labels[0]), (0, 1))


def test_each_row_takes_its_own_upstream_value(backend):
    args, upstream = (torch.ones(2, 1), torch.zeros(2, 1), torch.tensor([0, 1])), torch.arange(2.0)
    assert_close(by_matrix(backend, *args, upstream=upstream, reduction="none")[1], [0.5, -0.5])


@pytest.mark.parametrize("dtype", [torch.float32, BF16, F16], ids=str)
def test_a_second_backward_is_not_scaled_twice(backend, dtype):
    arrays = backend.arrays(
        torch.ones(1, 1).to(dtype), torch.zeros(2, 1).to(dtype), torch.tensor([0])
    )
    _, pullback = backend.vjp(OPS[0], arrays, (1,))
    found = [pullback(backend.array(torch.tensor(value)))[0] for value in (2.0, 3.0)]
    assert [backend.tensor(each).tolist() for each in found] == [[[-1], [1]], [[-1.5], [1.5]]]


def test_autocast_narrows_the_layer_alone(torch_backend):
    x, matrix, labels, weight = torch_backend.arrays(
        torch.ones(1, 1), torch.zeros(2, 1), torch.tensor([0]), torch.tensor([1.001, 1])
    )
    with torch.autocast(torch_backend.device, BF16):
        loss = OPS[0](x, matrix.requires_grad_(), labels)
        weighted = OPS[0](x, matrix, labels, weight=weight, normalizer=weight[0] + 1)
    assert loss.grad_fn.saved_tensors[1].dtype == BF16
    assert_close(loss, 0.69314718)
    assert_close(weighted, 0.69314718 * 1.001 / 2.001)
    assert_close(torch.autograd.grad(loss, matrix)[0], [[-0.5], [0.5]])


def test_many_chunks_do_not_stall_the_sum(backend):
    args = torch.ones(1024, 1, dtype=BF16), torch.zeros(2, 1, dtype=BF16), torch.zeros(1024).long()
    assert by_matrix(backend, *args, chunk_rows=1)[1].tolist() == [-0.5, 0.5]


def test_bias(backend):
    args = torch.ones(1, 4), torch.zeros(3, 4), torch.tensor([2])
    assert_close(backend.call(OPS[0], *args, linear_bias=torch.tensor([1.0, 2, 3])), 0.40760596)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("chunks", [2, 4, 5, 128])
def test_chunks_at_most_double_the_error(backend, dtype, chunks):
    """The logits are exact in either type, so that only the gradient's roundings count."""
    x, matrix, labels = layer(512, 16, 50, ignored=0)
    args = ((x + 0.5).mul(2).round() / 2).to(dtype), (matrix.mul(4).round() / 4).to(dtype), labels
    upstream = torch.tensor(300.0)
    [exact] = reference.differentiate(OPS[1], args, upstream, (1,))[1]
    _, [slopes] = reference.differentiate(
        reference.cross_entropy, (args[0].float() @ args[1].float().T, labels), upstream
    )
    unchunked = (slopes.to(dtype).double().T @ args[0].double()).to(dtype)
    ours = by_matrix(backend, *args, upstream=upstream, chunk_rows=-(-512 // chunks))[1]
    assert (ours - exact.flatten()).norm() <= 2 * (unchunked - exact).norm()


@pytest.mark.parametrize("heaviest", [None, 1e-6, 1e6])
def test_float16_under_a_loss_scaler(backend, heaviest):
    """Unscaled, the gradient of a class that is no label would be far below float16's least."""
    x, matrix, _ = layer(256, 8, 8000, F16)
    args, upstream = (x, matrix / 8, torch.arange(256) % 7), torch.tensor(65536.0)
    options = {"weight": heaviest * torch.linspace(0.5, 1, 8000)} if heaviest else {}
    _, (to_x, to_matrix) = backend.differentiate(OPS[0], args, upstream, (0, 1), **options)
    _, expected = reference.differentiate(OPS[1], args, upstream, (0, 1), **options)
    assert_close(to_x, expected[0], 1e-3)
    assert_close(to_matrix[:7], expected[1][:7], 1e-3)
    assert_close(to_matrix[7:], expected[1][7:], 1e-3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_cost_no_matrix_work(backend, reduction, multiplications):
    x, matrix, labels = layer(1024, ignored=0)
    labels[torch.randperm(1024)[:768]] = -100
    for check, rows in (("now", 256), ("deferred", 1024)):
        multiplications.clear()
        backend.differentiate(
            OPS[0], (x, matrix, labels), None, (0, 1), reduction=reduction, check=check
        )
        assert multiplications == [rows * 9 * 13] * (3 if reduction == "mean" else 4)


@pytest.mark.parametrize(("reduction", "products"), [("mean", 2), ("none", 3)])
@pytest.mark.parametrize("compiled", [False, True])
@uses_inductor
def test_a_frozen_weight_skips_its_product(
    torch_backend, compiled, reduction, products, multiplications
):
    x, matrix, labels = torch_backend.arrays(*layer(128, ignored=0))
    labels[:64] = -100
    function = torch.compile(OPS[0], fullgraph=True) if compiled else OPS[0]
    function(x.requires_grad_(), matrix, labels, reduction=reduction).sum().backward()
    assert multiplications == [64 * 9 * 13] * products
    with torch.no_grad():
        function(x, matrix, labels, reduction=reduction)
    assert len(multiplications) == products + 1


@pytest.mark.parametrize("check", ["now", "deferred"])
def test_ignored_rows_are_inert(backend, check):
    x, matrix, labels = layer()
    runs = []
    for _ in range(2):
        loss, gradients = backend.differentiate(
            OPS[0], (x, matrix, labels), None, (0, 1), check=check
        )
        runs.append([loss, *gradients])
        x[labels == -100] = torch.nan
    for clean, spoiled in zip(*runs, strict=True):
        assert_same_bits(clean, spoiled)
    assert not gradients[0][labels == -100].any()


@pytest.mark.parametrize("dtype", [torch.float32, F16], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [{"ignored": 1}, {"rows": 0}, {"features": 0}, {"classes": 1}, {"features": 1}],
    ids=str,
)
def test_degenerate_layers(backend, sizes, dtype):
    x, matrix, labels = layer(dtype=dtype, **sizes)
    check_op(backend, *OPS, (x, matrix, labels), (0, 1), 2e-3 * (dtype == F16))


@pytest.mark.parametrize("dtype", [torch.float32, BF16, F16], ids=str)
@pytest.mark.parametrize("chunk_rows", [None, 8])
@pytest.mark.parametrize("ignored", [0, 0.7])
def test_few_rows(backend, dtype, chunk_rows, ignored):
    args, tolerance = layer(100, 808, dtype=dtype, ignored=ignored), 3 * reference.TOLERANCE[dtype]
    check_op(backend, *OPS, args, (0, 1), tolerance, chunk_rows=chunk_rows)


@pytest.mark.parametrize("chunk_rows", [None, 2])
def test_few_rows_hold_no_weight_gradient_until_backward(backend, chunk_rows, monkeypatch):
    made, allocator = [], Context.allocator
    monkeypatch.setattr(
        Context, "allocator", lambda *args: made.append(args[1]) or allocator(*args)
    )
    x, matrix, labels = backend.arrays(*layer(4, 256, 1000))
    with backend.limited():  # plans afresh
        backend.vjp(OPS[0], (x, matrix, labels), (0, 1), chunk_rows=chunk_rows)
    assert 0 < sum(spec.nbytes for spec in made) < matrix.nbytes / 10


@pytest.mark.parametrize("compiled", [False, True])
def test_few_rows_take_three_products_of_the_kept_ones(torch_backend, compiled, multiplications):
    args = layer(128, 200, ignored=0)
    args[2][:64] = -100
    x, matrix, labels = torch_backend.arrays(*args)
    function = torch.compile(OPS[0], fullgraph=True, backend="aot_eager") if compiled else OPS[0]
    function(x.requires_grad_(), matrix.requires_grad_(), labels).backward()
    assert multiplications == [64 * 200 * 13] * 3
    assert_close(matrix.grad, reference.differentiate(OPS[1], args, wrt=(1,))[1][0])


def test_float16_at_a_low_temperature(backend):
    x, matrix, labels = layer(dtype=F16)
    exact = (x * 4).round() / 256, (matrix * 16).round() / 16, labels
    check_op(backend, *OPS, exact, (0, 1), 2e-3, temperature=1 / 64)


def test_no_classes(backend):
    args = torch.ones(2, 3), torch.ones(0, 3), torch.tensor([-100, -100])
    loss, [gradient] = backend.differentiate(OPS[0], args, reduction="sum")
    assert loss == 0
    assert gradient.tolist() == [[0] * 3] * 2


@given(st.integers(1, 10**5), st.integers(0, 10**5), st.integers(50, 10**4))
def test_chunks_cover_the_kept_rows(kept, ignored, most):
    sizes = chunk_sizes(kept, kept + ignored, most)
    assert kept <= sum(sizes) <= min(kept + ignored, kept + 63)
    assert 0 < min(sizes) <= max(sizes) == sizes[0] <= most
    assert len(sizes) == -(-kept // most)


def test_default_chunks():
    rows = [default_rows(dense((classes, 4096), "bfloat16")) for classes in (32000, 128256, 262144)]
    assert rows == [4096, 4096, 2048]


def test_the_module_has_the_state_of_torchs(torch_backend):
    if not hasattr(torch.nn, "LinearCrossEntropyLoss"):
        pytest.skip("needs torch 2.13")
    options = {"bias": True, "weight": torch.rand(13), "label_smoothing": 0.1, "ignore_index": 2}
    theirs = torch.nn.LinearCrossEntropyLoss(9, 13, **options)
    ours = nn.LinearCrossEntropyLoss(9, 13, **options)
    ours.load_state_dict(theirs.state_dict())
    x, _, labels = layer(ignored=0)
    expected = theirs(x, labels).detach()
    assert_close(ours.to(torch_backend.device)(*torch_backend.arrays(x, labels)), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"linear_weight": torch.zeros(13, 8)}, ValueError, r"linear_weight .* \(classes, 9\)"),
        ({"linear_weight": torch.zeros(13, 2, 9)}, ValueError, "linear_weight must have shape"),
        (
            {"linear_weight": torch.zeros(13, 9).half()},
            TypeError,
            "linear_weight must hold float32",
        ),
        ({"linear_bias": torch.zeros(12)}, ValueError, r"linear_bias must have shape \(13,\)"),
        ({"target": torch.zeros(39).long()}, ValueError, r"target must have shape \(40,\)"),
        ({"target": torch.zeros(40, 13)}, TypeError, "target must hold integer labels"),
        ({"weight": torch.zeros(9)}, ValueError, r"weight must have shape \(13,\)"),
        ({"chunk_rows": 0}, ValueError, "chunk_rows must be positive"),
        ({"chunk_rows": 2.5}, TypeError, "chunk_rows must be an int"),
        ({"normalizer": 2, "reduction": "sum"}, ValueError, "normalizer needs reduction='mean'"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    arguments = dict(zip(["input", "linear_weight", "target"], layer(), strict=True))
    with pytest.raises(error, match=message):
        backend.call(OPS[0], **arguments | change)
