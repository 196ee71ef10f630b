"""Formulas of a softmax's statistics, against the same in float64 torch."""

import pickle
from decimal import Decimal, getcontext

import pytest
import torch

import cupy_losses as cl
from tests.defined_ops import (
    EVERYTHING,
    everything_reference,
    on_the_softmax,
    policy,
    policy_reference,
    poly1,
    poly1_reference,
)
from tests.reference import assert_close, assert_same_bits, check_op, cross_entropy
from tests.schedule_cases import CASES, kernel_of

F = torch.nn.functional
STATISTICS = ["log_prob", "prob", "logit", "logsumexp", "others", "entropy", "mean_logit"]
every_case = pytest.mark.parametrize("case", [c for c in CASES if not c.soft], ids=lambda c: c.name)


def problem(*shape, dtype=torch.float32):
    """With the classes in dimension 1."""
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    labels.view(-1)[1] = -100
    return (2 * torch.randn(shape) + 1).to(dtype), labels


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("transform", [{}, {"softcap": 2.0, "temperature": 0.6}], ids=str)
@pytest.mark.parametrize("shape", [(5, 7, 3), (3, 2051)], ids=str)
def test_each_statistic(backend, name, transform, shape):
    ops = cl.softmax_loss(f"square({name})"), on_the_softmax(lambda s: getattr(s, name).square())
    check_op(backend, *ops, problem(*shape), tolerance=1e-5, reduction="none", **transform)


@every_case
def test_all_of_them_on_every_schedule(backend, case):
    (logits, labels, _), _ = case.arguments()
    args = logits, labels, torch.tensor(0.25)

    def expected(logits, labels, w, **options):
        return everything_reference(logits, labels, w=w, **options)

    transform = {"softcap": 8.0, "temperature": 1.5} if case.every_option else {}
    with backend.limited(**case.device):
        check_op(backend, EVERYTHING, expected, args, (0, 2), 1e-5, **transform)
        arrays = backend.arrays(*args)
        _, early = cl.value_and_grad(EVERYTHING, (0, 2))(*arrays, **transform)
        pullback = cl.vjp(EVERYTHING, *arrays, **transform)[1]
        pullback(3.0)
        for first, second in zip(early, pullback(1.0)[::2], strict=True):
            assert_same_bits(backend.tensor(first), backend.tensor(second))


def test_only_what_is_named_is_summed():
    def flags(formula):
        source = kernel_of(*problem(3, 5), op=cl.softmax_loss(formula)).program.text
        return {name for name in ("kEntropy", "kOthers", "kMeanLogit") if f"{name} = 1" in source}

    assert flags("-log_prob // no entropy") == set()
    assert flags("entropy - others") == {"kEntropy", "kOthers"}


def test_it_can_be_cross_entropy_bit_for_bit(backend):
    args = problem(9, 300)
    ours, theirs = (
        backend.differentiate(op, args) for op in (cl.softmax_loss("-log_prob"), cl.cross_entropy)
    )
    assert_same_bits(ours[0], theirs[0])
    assert_same_bits(ours[1][0], theirs[1][0])


def test_a_z_loss_comes_after_the_cap_and_the_temperature(backend):
    def expected(logits, labels, softcap, temperature):
        return cross_entropy(softcap * (logits / softcap).tanh() / temperature, labels, z_loss=0.1)

    op = cl.softmax_loss("-log_prob + 0.1 * square(logsumexp)")
    check_op(backend, op, expected, problem(9, 30), softcap=3.0, temperature=0.5)


@pytest.mark.parametrize(
    ("formula", "exact"),
    [
        ("-log_prob", lambda rest: (1 + rest).ln()),
        ("1 - prob", lambda rest: rest / (1 + rest)),
        ("-log_prob + (1 - prob)", lambda rest: (1 + rest).ln() + rest / (1 + rest)),
        ("logsumexp - logit", lambda rest: (1 + rest).ln()),
        ("softplus(others - logit)", lambda rest: (1 + rest).ln()),
        ("entropy", lambda rest: (1 + rest).ln() - rest / (1 + rest) * (rest / 6).ln()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("lead", [12, 40])
def test_a_confident_position_keeps_its_digits(backend, formula, exact, lead):
    getcontext().prec = 80

    def loss_at(gap):
        return exact(6 * (-gap).exp())

    step = Decimal(10) ** -20
    slope = float((loss_at(lead + step) - loss_at(lead - step)) / (2 * step))
    logits = torch.full((1, 7), 100.0).index_fill(1, torch.tensor(2), 100 + lead)
    loss, [gradient] = backend.differentiate(cl.softmax_loss(formula), (logits, torch.tensor([2])))
    assert_close(loss, float(loss_at(Decimal(lead))), 1e-5)
    assert_close(gradient[0, 2], slope, 1e-5)
    assert_close(gradient[0, 0], -slope / 6, 1e-5)


def test_masked_classes(backend):
    logits, labels = problem(4, 9)
    logits[:, 3], labels = -torch.inf, labels.masked_fill(labels == 3, 0)
    ops = (
        cl.softmax_loss("entropy + others - log_prob"),
        on_the_softmax(lambda s: s.entropy + s.others - s.log_prob),
    )
    for transform in ({}, {"softcap": 3.0}):
        check_op(backend, *ops, (logits, labels), **transform)


@pytest.mark.parametrize("shape", [(6, 5), (2, 5, 3, 4), (5,)], ids=str)
def test_no_labels(backend, shape):
    ops = (
        cl.softmax_loss("entropy / log(classes)"),
        on_the_softmax(lambda s: s.entropy / torch.tensor(s.classes).double().log()),
    )
    for reduction in ("mean", "none"):
        check_op(backend, *ops, (torch.randn(shape), None), reduction=reduction)


@pytest.mark.parametrize("shapes", [[(4, 3), (4, 3)], [(3,), (4, 1)], [(), (1, 1)]], ids=str)
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"normalizer": 7}], ids=str)
def test_inputs_broadcast_and_have_gradients(backend, shapes, options):
    logits, labels = problem(4, 11, 3)
    old, advantage = -torch.rand(shapes[0]).double(), torch.rand(shapes[1]).bfloat16()
    args = logits, labels, old.float(), advantage
    check_op(backend, policy, policy_reference, args, (0, 2, 3), temperature=0.7, **options)


def test_inputs_may_be_integers_or_masks_and_anything_where_ignored(backend):
    logits, labels = problem(6, 11)
    old = -torch.rand(6)
    for advantage in (torch.arange(6), torch.arange(6) > 2):
        check_op(backend, policy, policy_reference, (logits, labels, old, advantage), (0, 2))
    clean = backend.differentiate(policy, (logits, labels, old, advantage), wrt=(0, 2))
    old[1], logits[1] = torch.nan, torch.nan
    loss, gradients = backend.differentiate(policy, (logits, labels, old, advantage), wrt=(0, 2))
    for actual, expected in zip((loss, *gradients), (clean[0], *clean[1]), strict=True):
        assert_same_bits(actual, expected)


def test_the_mean_of_nothing_kept_is_zero(backend):
    loss, [gradient] = backend.differentiate(poly1, (torch.randn(3, 5), torch.full((3,), -100)))
    assert loss == 0
    assert not gradient.any()


def test_another_ignore_index_and_class_dim(backend):
    args = torch.randn(2, 3, 5), torch.randint(5, (2, 3)).byte()
    check_op(backend, poly1, poly1_reference, args, eps=3.0, ignore_index=2, class_dim=-1)


def test_it_pickles(backend):
    args = problem(3, 5)
    assert_same_bits(
        *(backend.call(op, *args) for op in (poly1, pickle.loads(pickle.dumps(poly1))))
    )


def test_bad_definitions():
    for names in (["entropy"], ["temperature"], ["logits"], ["a", "a"]):
        with pytest.raises(
            ValueError, match=f"inputs has the name '{names[0]}', which is reserved"
        ):
            cl.softmax_loss("1", inputs=names)
    with pytest.raises(TypeError, match="formula must be a string"):
        cl.softmax_loss(None)


def test_bad_calls(backend):
    logits, labels = problem(4, 5)
    for args, options, error, text in [
        ((logits, None), {}, TypeError, "labels is None, but the formula names log_prob"),
        ((logits, labels[:3]), {}, ValueError, r"labels must have shape \(4,\)"),
        ((logits, labels.float()), {}, TypeError, "labels must hold integer"),
        ((logits.long(), labels), {}, TypeError, "logits must"),
        ((logits, labels), {"eps": torch.ones(3)}, ValueError, r"eps.*\(3,\)"),
        ((logits, labels), {"temperature": 0}, ValueError, "temperature must"),
        ((logits, labels), {"softcap": -1}, ValueError, "softcap must"),
        ((logits, labels), {"class_dim": 2}, ValueError, "class_dim is 2"),
        ((logits, labels), {"epsilon": 1}, TypeError, "softmax_loss takes"),
        ((logits, labels.clamp_min(5)), {}, IndexError, r"labels\[0\] is 5, out of range"),
    ]:
        with pytest.raises(error, match=text):
            backend.call(poly1, *args, **options)
    with pytest.raises(cl.CompileError, match="formula, line 1"):
        backend.call(cl.softmax_loss("-log_prob * weight"), logits, labels)


def test_an_option_of_the_wrong_type_is_refused_on_a_warm_cache_too(backend):
    args = problem(4, 5)
    for op in (poly1, cl.cross_entropy):
        backend.call(op, *args, class_dim=1)
        with pytest.raises(TypeError, match="class_dim must be an int"):
            backend.call(op, *args, class_dim=1.0)
