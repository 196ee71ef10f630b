"""linear_token_stats, a formula's linear, linear_kl_div and linear_jsd."""

import pickle

import pytest
import torch

import cupy_losses as cl
from tests import defined_ops
from tests import language_reference as language
from tests.reference import TOLERANCE, assert_close, assert_same_bits, check_op

from .test_output_layer import BF16, F16, layer

POLICY = defined_ops.policy.linear, language.on_a_layer(defined_ops.policy_reference, 2)
KL, JSD = (cl.linear_kl_div, language.linear_kl_div), (cl.linear_jsd, language.linear_jsd)


def check_linear_stats(backend, x, matrix, tokens, bias=None, used=(0, 1, 2), **options):
    leaves = [each.double().requires_grad_() for each in (x, matrix, bias) if each is not None]
    expected = language.linear_token_stats(*leaves[:2], tokens, *leaves[2:], **options)
    upstreams = [torch.rand(e.shape) + 0.5 if k in used else None for k, e in enumerate(expected)]
    wanted = torch.autograd.grad([expected[k] for k in used], leaves, [upstreams[k] for k in used])

    arrays = backend.arrays(x, matrix, tokens, bias)
    stats, pullback = cl.vjp(cl.linear_token_stats, *arrays, **options)
    for actual, each in zip(stats[:3], expected, strict=False):
        assert_close(backend.tensor(actual), each.detach(), 1e-5)
    assert torch.equal(backend.tensor(stats.is_top1), expected[3])
    gradients = [each for each in pullback(backend.arrays(*upstreams)) if each is not None]
    for actual, each in zip(gradients, wanted, strict=True):
        assert_close(backend.tensor(actual), each, 1e-5)


def rollout(rows=40, **sizes):
    x, matrix, tokens = layer(rows, **sizes)
    return x, matrix, tokens, -torch.rand(rows) - 2, torch.rand(rows)


def pair(rows=40, dtype=torch.float32, teacher_dtype=None, classes=13):
    return *layer(rows, 9, classes, dtype)[:2], *layer(rows, 16, classes, teacher_dtype or dtype)[
        :2
    ]


@pytest.mark.parametrize("several", [(), (1,), (20,)], ids=str)
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("check", ["now", "deferred"])
def test_stats(backend, several, used, check):
    x, matrix, labels = layer()
    tokens = torch.randint(13, (40, *several)).masked_fill(torch.rand(40, *several) < 0.3, -100)
    tokens[labels < 0] = -100
    options = {"temperature": 0.7, "softcap": 2.0, "chunk_rows": 7, "check": check}
    check_linear_stats(backend, x, matrix, tokens, torch.randn(13), used, **options)


@pytest.mark.parametrize(
    "sizes",
    [{"ignored": 1}, {"ignored": 0, "features": 8}, {"rows": 0}, {"classes": 2051}],
    ids=str,
)
def test_stats_of_other_layers(backend, sizes):
    check_linear_stats(backend, *layer(**sizes))


def test_stats_of_one_row_and_of_no_tokens(backend):
    x, matrix, _ = layer()
    for rows, tokens in (
        (x[0], torch.tensor(3)),
        (x[0], torch.tensor([3, 4])),
        (x, torch.ones(40, 0)),
    ):
        check_linear_stats(backend, rows, matrix, tokens.long())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("check", ["now", "deferred"])
def test_a_formula(backend, reduction, check):
    options = {"reduction": reduction, "check": check, "chunk_rows": 7}
    args = *rollout(), torch.randn(13)
    check_op(backend, *POLICY, args, (0, 1, 3, 4, 5), softcap=2.0, temperature=0.7, **options)


def test_a_formula_with_broadcast_inputs_and_a_learnt_param(backend):
    x, matrix, tokens, old, _ = rollout()
    rows = x.view(4, 10, 9), matrix, tokens.view(4, 10)
    for advantage in (torch.rand(4, 1).bfloat16(), torch.tensor(0.5)):
        check_op(backend, *POLICY, (*rows, old[:10], advantage), (3, 4), normalizer=3)
    check_op(backend, *POLICY, (*rows, old[:10], torch.arange(10) > 3), (0, 3))

    def expected(x, matrix, tokens, bias, eps):
        return language.on_a_layer(defined_ops.poly1_reference)(x, matrix, tokens, eps=eps)

    check_op(backend, defined_ops.poly1.linear, expected, (*rows, None, torch.tensor(2.0)), (1, 4))


def test_a_formula_without_labels(backend):
    ops = cl.softmax_loss("entropy"), defined_ops.on_the_softmax(lambda s: s.entropy)
    check_op(backend, ops[0].linear, language.on_a_layer(ops[1]), (*layer()[:2], None), (0, 1))


@pytest.mark.parametrize("advantage", [1e-6, 1e6])
def test_a_formula_of_any_steepness_in_float16(backend, advantage):
    x, matrix, tokens, old, _ = rollout(dtype=F16)
    args, upstream = (x, matrix, tokens, old, torch.tensor(advantage)), torch.tensor(1 / advantage)
    formula = cl.softmax_loss("-advantage * (log_prob - old)", inputs=("old", "advantage")).linear
    _, [gradient] = backend.differentiate(formula, args, upstream)
    assert_close(gradient, backend.differentiate(cl.linear_cross_entropy, args[:3])[1][0], 3e-3)


def test_a_formulas_linear_pickles(backend):
    args, again = rollout(), pickle.loads(pickle.dumps(POLICY[0]))
    assert_same_bits(backend.call(POLICY[0], *args), backend.call(again, *args))


@pytest.mark.parametrize("beta", [0, 0.001, 0.5, 0.9, 1])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("caps", [{}, {"softcap": 2.0, "teacher_softcap": 1.0}], ids=str)
def test_divergences(backend, beta, reduction, caps):
    args, mask = (*pair(), torch.randn(13), torch.randn(13)), torch.rand(40) < 0.6
    options = {"beta": beta, "reduction": reduction, "temperature": 0.7, "chunk_rows": 7}
    check_op(backend, *JSD, args, (0, 1, 4), 1e-5, mask=mask, **options, **caps)


@pytest.mark.parametrize(
    "mask", [None, torch.arange(40) % 3, torch.rand(40).half(), torch.arange(40).byte()], ids=type
)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_mask_weighs_the_rows(backend, mask, reduction):
    check_op(backend, *KL, pair(), (0, 1), mask=mask, reduction=reduction, student_softcap=1.0)


@pytest.mark.parametrize("dtypes", [(BF16, torch.float32), (torch.float32, F16), (F16, BF16)])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_teacher_of_another_type(backend, dtypes, beta):
    tolerance = 3 * max(TOLERANCE[each] for each in dtypes)
    check_op(backend, *JSD, pair(40, *dtypes), (0, 1), tolerance, beta=beta)


@pytest.mark.parametrize("heaviest", [1e-6, 1e6])
def test_a_divergence_in_float16_under_any_mask(backend, heaviest):
    mask = heaviest * torch.rand(40)
    check_op(backend, *KL, pair(dtype=F16), (0, 1), 3e-3, mask=mask, temperature=0.5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_masked_rows_are_inert(backend, dtype):
    args, mask = pair(), (torch.arange(40) % 2).to(dtype)
    clean = backend.differentiate(KL[0], args, wrt=(0, 1), mask=mask)
    args[0][::2], args[2][::2] = torch.nan, torch.nan
    for kept, expected in (
        (mask, clean),
        (mask * False, (0 * clean[0], [0 * g for g in clean[1]])),
    ):
        loss, gradients = backend.differentiate(KL[0], args, wrt=(0, 1), mask=kept)
        for actual, wanted in zip((loss, *gradients), (expected[0], *expected[1]), strict=True):
            assert torch.equal(actual, wanted)


def test_the_teacher_has_no_gradient(torch_backend):
    arrays = [each.requires_grad_() for each in torch_backend.arrays(*pair())]
    cl.linear_kl_div(*arrays).backward()
    assert [each.grad is not None for each in arrays] == [True, True, False, False]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_how_many_products(backend, is_frozen, multiplications):
    x, matrix, tokens, old, advantage = rollout(256, ignored=0)
    tokens[torch.randperm(256)[:128]] = -100
    for op, rest, options, products in [
        (POLICY[0], {"target": tokens, "old": old, "advantage": advantage}, {}, 3),
        (cl.linear_token_stats, {"tokens": tokens}, {}, 4),
        (cl.linear_jsd, {"teacher_input": x, "teacher_weight": matrix}, {"mask": tokens >= 0}, 4),
    ]:
        name = "student_weight" if op is cl.linear_jsd else "linear_weight"
        args, keywords = ((x,), {name: matrix}) if is_frozen else ((x, matrix), {})
        args, keywords = backend._arguments(args, keywords | rest | options)
        multiplications.clear()
        cl.vjp(op, *args, **keywords)[1](1.0)
        assert multiplications == [128 * 9 * 13] * (products - is_frozen)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher_input": torch.zeros(39, 16)}, ValueError, r"teacher_input .* rows \(40,\)"),
        ({"teacher_weight": torch.zeros(12, 16)}, ValueError, "as many classes.* 13 and 12"),
        ({"teacher_weight": torch.zeros(13, 9)}, ValueError, r"teacher_weight .* \(classes, 16\)"),
        ({"teacher_bias": torch.zeros(13).half()}, TypeError, "teacher_bias .* like teacher_input"),
        ({"student_bias": torch.zeros(3)}, ValueError, r"student_bias must have shape \(13,\)"),
        ({"mask": torch.ones(4)}, ValueError, r"mask must have shape \(40,\)"),
        ({"teacher_softcap": 0}, ValueError, "teacher_softcap must be between"),
        ({"beta": 2}, ValueError, "beta must be between"),
        (
            {
                "teacher_input": torch.zeros(40, 1).double(),
                "teacher_weight": torch.zeros(13, 1).double(),
            },
            TypeError,
            "teacher_input holds float64",
        ),
    ],
)
def test_bad_divergences(backend, change, error, message):
    names = "student_input", "student_weight", "teacher_input", "teacher_weight"
    with pytest.raises(error, match=message):
        backend.call(cl.linear_jsd, **dict(zip(names, pair(), strict=True)) | change)


def test_bad_tokens_and_inputs(backend):
    x, matrix, tokens, old, advantage = rollout()
    with pytest.raises(ValueError, match=r"tokens must have shape \(40,\)"):
        backend.call(cl.linear_token_stats, x, matrix, tokens[:4])
    with pytest.raises(ValueError, match=r"target must have shape \(40,\)"):
        backend.call(POLICY[0], x, matrix, tokens[:4], old, advantage)
    with pytest.raises(ValueError, match=r"old has shape \(4,\), which does not broadcast"):
        backend.call(POLICY[0], x, matrix, tokens, old[:4], advantage)
    with pytest.raises(TypeError, match="target is None, but the formula names log_prob"):
        backend.call(POLICY[0], x, matrix, None, old, advantage)
