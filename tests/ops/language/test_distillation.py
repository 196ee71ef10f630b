"""kl_div_with_logits and jsd_with_logits."""

import pytest
import torch

import cupy_losses as cl
from tests import language_reference as language
from tests.reference import assert_close, assert_same_bits, check_op, differentiate

JSD = cl.jsd_with_logits, language.jsd_with_logits
KL = cl.kl_div_with_logits, language.kl_div_with_logits
every_beta = pytest.mark.parametrize("beta", [0, 0.3, 1])
INF = torch.inf


def pair(*shape):
    return 3 * torch.randn(*shape, 40), 3 * torch.randn(*shape, 40)


def test_against_torchs_kl_div(backend):
    student, teacher = pair(6)
    logs = ((logits.double() / 2).log_softmax(-1) for logits in (student, teacher))
    expected = torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
    assert_close(backend.call(KL[0], student, teacher, temperature=2), expected)


@pytest.mark.parametrize("beta", [0, 1e-5, 0.5, 0.999, 1])
@pytest.mark.parametrize("temperature", [0.6, 4])
def test_betas_and_temperatures(backend, beta, temperature):
    options = {"beta": beta, "temperature": temperature, "reduction": "none"}
    check_op(backend, *JSD, pair(2, 3), (0, 1), 1e-5, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_masks(backend, dtype, reduction):
    mask = (torch.rand(5, 3) * (torch.rand(5, 3) < 0.6)).to(dtype).T
    check_op(backend, *KL, pair(3, 5), (0, 1), mask=mask, reduction=reduction)


@pytest.mark.parametrize("op", [KL[0], JSD[0]])
def test_masked_rows_are_inert(backend, op):
    (student, teacher), mask = pair(3, 5), torch.rand(3, 5) < 0.5
    clean, [expected] = backend.differentiate(op, (student, teacher), mask=mask)
    student[~mask], teacher[~mask] = torch.nan, INF
    loss, [gradient] = backend.differentiate(op, (student, teacher), mask=mask)
    assert_same_bits(loss, clean)
    assert_same_bits(gradient, expected)
    assert not gradient[~mask].any()
    loss, [gradient] = backend.differentiate(op, (student, teacher), mask=mask & False)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("beta", [0, 0.3])
@pytest.mark.parametrize("low", [-INF, -1e9, torch.finfo(torch.float32).min])
def test_classes_without_probability(backend, beta, low):
    student, teacher = (logits / 3 for logits in pair(4))
    teacher[:, :30], student[:2, :20] = low, low
    check_op(backend, *JSD, (student, teacher), (0, 1), 1e-5, beta=beta, temperature=0.9)


def test_a_class_that_only_the_teacher_allows(backend):
    args = torch.zeros(1, 40).index_fill(1, torch.tensor(1), -INF), torch.zeros(1, 40)
    loss, [gradient] = backend.differentiate(KL[0], args)
    assert loss == INF
    assert_close(gradient, args[0].softmax(1) - 1 / 40, 2e-5)
    check_op(backend, *JSD, (args[0], torch.randn(1, 40)), (0, 1))


def test_rows_that_hardly_overlap(backend):
    """JSD is near its bound, and its tiny gradient is right to float32's absolute precision."""
    args = pair(6)
    loss, [gradient] = backend.differentiate(JSD[0], args, temperature=0.1, reduction="sum")
    expected, [slopes] = differentiate(JSD[1], args, temperature=0.1, reduction="sum")
    assert_close(loss, expected)
    assert (gradient - slopes).abs().max() * 0.1 < 2e-7


@every_beta
def test_huge_offsets(backend, beta):
    student, teacher = pair(4)
    check_op(backend, *JSD, (student + 1e5, teacher - 3e4), (0, 1), beta=beta, temperature=0.7)


@every_beta
@pytest.mark.parametrize("favourite", [7, 8])
def test_confident_rows_keep_their_digits(backend, beta, favourite):
    student, teacher = (logits / 3 for logits in pair(4))
    student[:, 7], teacher[:, favourite] = 21, 19
    check_op(backend, *JSD, (student, teacher), (0, 1), 1e-5, beta=beta)


@every_beta
def test_equal_and_nearly_equal_rows(backend, beta):
    student, noise = pair(64)
    loss, [gradient] = backend.differentiate(JSD[0], (student, student), beta=beta)
    assert 0 <= loss < 1e-7
    assert gradient.abs().max() < 1e-8
    args = student, student + noise / 100
    assert (
        backend.call(JSD[0], student, student + noise / 1e6, beta=beta, reduction="none") >= 0
    ).all()
    check_op(backend, *JSD, args, (0, 1), 3e-4, beta=beta)


@every_beta
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [torch.nan, INF])
def test_rows_that_are_no_distribution(backend, beta, side, value):
    args = pair(3)
    args[side][0, 5], args[side][1] = value, -INF
    losses = backend.call(JSD[0], *args, beta=beta, reduction="none")
    assert losses.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher": torch.zeros(1, 40)}, ValueError, r"teacher must have student's shape \(3, 40"),
        ({"teacher": torch.zeros(3, 40).long()}, TypeError, "teacher must hold float"),
        ({"student": torch.zeros(3, 40).long()}, TypeError, "student must hold float"),
        ({"mask": torch.ones(3, 1)}, ValueError, r"mask must have shape \(3,\)"),
        ({"mask": 1.0}, TypeError, "mask must be a"),
        ({"temperature": 0}, ValueError, "temperature must be between"),
        ({"beta": 1.5}, ValueError, "beta must be between 0 and 1"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    arguments = dict(zip(["student", "teacher"], pair(3), strict=True))
    with pytest.raises(error, match=message):
        backend.call(JSD[0], **arguments | change)


@pytest.mark.parametrize("beta", [0.001, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("classes", [11, 9001])
@pytest.mark.parametrize(("noise", "lead"), [(0.02, 0), (1, 0), (30, 0), (1, 30)])
def test_jsd_of_half_logits_that_almost_agree_hardly_overlap_or_are_confident(
    backend, beta, classes, noise, lead
):
    student = torch.randn(6, classes).index_fill(1, torch.tensor(3), lead)
    args = student.bfloat16(), (student + noise * torch.randn(6, classes)).bfloat16()
    check_op(backend, cl.jsd_with_logits, language.jsd_with_logits, args, (0, 1), 3e-4, beta=beta)
