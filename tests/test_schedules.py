"""Every schedule against the reference. The sanitizers run this file."""

import pytest
import torch

import cupy_losses as cl

from .backends import TORCH_CPU
from .formula_cases import FORMULA_CASES
from .reference import assert_same_bits, check_cross_entropy, check_op
from .schedule_cases import CASES, plan_of

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@every_case
def test_case_reaches_its_schedule(case):
    args, options = case.arguments()
    with TORCH_CPU.limited(**case.device):
        schedule = plan_of(*args, **options).schedule
    found = schedule._asdict() | schedule.settings
    assert case.name.startswith(schedule.name)
    assert {name: found[name] for name in case.expect} == case.expect


@every_case
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_matches_the_reference(backend, case, reduction):
    args, options = case.arguments()
    with backend.limited(**case.device):
        check_cross_entropy(backend, *args, reduction=reduction, **options)


@every_case
def test_one_pass_and_two_passes_give_the_same_bits(backend, case):
    args, options = case.arguments()
    arrays = backend.arrays(*args)
    with backend.limited(**case.device):
        loss, early = cl.value_and_grad(cl.cross_entropy)(*arrays, **options)
        again, pullback = cl.vjp(cl.cross_entropy, *arrays, **options)
        pullback(3.0)  # takes any buffer that forward wrote
        late = pullback(1.0)[0]
    assert_same_bits(backend.tensor(loss), backend.tensor(again))
    assert_same_bits(backend.tensor(early), backend.tensor(late))


@every_case
def test_in_place(backend, case):
    args, options = case.arguments()
    with backend.limited(**case.device):
        check_cross_entropy(backend, *args, inplace_backward=True, **options)


@pytest.mark.parametrize("case", [case for case in CASES if not case.soft], ids=lambda c: c.name)
def test_ignored_and_bad_positions_are_inert(backend, case):
    (logits, target, weight), options = case.arguments()
    options |= {"reduction": "none", "check": "deferred"}
    first = (0,) * target.ndim
    with backend.limited(**case.device):
        clean, [expected] = backend.differentiate(
            cl.cross_entropy, (logits, target, weight), **options
        )
        logits.movedim(1, -1)[target == -100] = torch.nan
        target[first] = 2**40
        losses, [gradient] = backend.differentiate(
            cl.cross_entropy, (logits, target, weight), **options
        )
    with pytest.raises(IndexError, match=str(2**40)):
        cl.raise_pending_errors()
    assert losses[first].isnan()
    assert not losses[target == -100].any()
    assert_same_bits(losses.flatten()[1:], clean.flatten()[1:])
    expected.movedim(1, -1)[first] = 0
    assert_same_bits(gradient, expected)
    assert not gradient.movedim(1, -1)[target == -100].any()


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 1000), (7, 1000), (300, 1000)],
        [(1, 50257), (2, 50257)],
        [(1, 19, 8, 8), (3, 19, 13, 7), (2, 19, 32, 64), (2, 19, 4, 4, 4)],
        [(1, 10), (5, 10), (3000, 10)],
    ],
)
def test_batch_and_image_size_do_not_recompile(backend, shapes):
    programs = set()
    for rows, classes, *rest in shapes:
        labels = torch.zeros(rows, *rest, dtype=torch.long)
        programs.add(plan_of(*backend.arrays(torch.zeros(rows, classes, *rest), labels)).program)
    assert len(programs) == 1


@pytest.mark.parametrize("case", FORMULA_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_formulas_match_the_reference(backend, case, reduction):
    with backend.limited(**case.device):
        check_op(backend, *case.kind, case.arguments(), (0, 1), 1e-6, reduction=reduction)


@pytest.mark.parametrize("case", FORMULA_CASES, ids=lambda case: case.name)
def test_formulas_give_the_same_bits_in_one_pass_and_two(backend, case):
    arrays, op = backend.arrays(*case.arguments()), case.kind[0]
    with backend.limited(**case.device):
        _, early = cl.value_and_grad(op, (0, 1))(*arrays)
        _, pullback = cl.vjp(op, *arrays)
        pullback(3.0)
        for first, second in zip(early, pullback(1.0), strict=True):
            assert_same_bits(backend.tensor(first), backend.tensor(second))
