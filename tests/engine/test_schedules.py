"""Every schedule against the reference. The sanitizers run this file."""

import pytest
import torch

import cupy_losses as cl
from cupy_losses.engine import positions, schedules
from tests import defined_ops, reference
from tests import language_reference as language
from tests import segmentation_reference as segmentation
from tests.backends import TORCH_CPU
from tests.conformance.flattened import ALONE
from tests.formula_cases import FORMULA_CASES, JSD, KL, POINTWISE, ROWWISE
from tests.layouts import channels_last, contiguous, offset, sliced, transposed
from tests.ops.language.test_linear_family import check_linear_stats
from tests.ops.ranking.test_metrics import measure, pools
from tests.ops.segmentation.test_dice import maps
from tests.recurrent_cases import RECURRENT_CASES
from tests.reference import assert_close, assert_same_bits, check_cross_entropy, check_op
from tests.schedule_cases import BF16, CASES, F16, F32, F64, FEW_BLOCKS, T4, TINY, kernel_of

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@every_case
def test_case_reaches_its_schedule(case):
    args, options = case.arguments()
    with TORCH_CPU.limited(**case.device):
        schedule = kernel_of(*args, **options).schedule
    found = schedule._asdict() | schedule.policy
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


def test_offsets_in_64_bits(backend, monkeypatch):
    """Which otherwise only arrays of several GB take."""
    monkeypatch.setattr(positions, "_SMALL", 0)
    logits, labels = maps(3, 19, 5, 7)
    with backend.limited():  # plans afresh
        check_cross_entropy(backend, sliced(logits), transposed(labels.view(3, 5, 7)))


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
        programs.add(kernel_of(*backend.arrays(torch.zeros(rows, classes, *rest), labels)).program)
    assert len(programs) == 1


@pytest.mark.parametrize("case", FORMULA_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_formulas_match_the_reference(backend, case, reduction):
    with backend.limited(**case.device):
        options = {"reduction": reduction, **case.options}
        check_op(backend, *case.kind, case.arguments(), case.wrt, 1e-6, **options)


@pytest.mark.parametrize("case", FORMULA_CASES, ids=lambda case: case.name)
def test_formulas_give_the_same_bits_in_one_pass_and_two(backend, case):
    arrays, op = backend.arrays(*case.arguments()), case.kind[0]
    with backend.limited(**case.device):
        _, early = cl.value_and_grad(op, case.wrt)(*arrays, **case.options)
        _, pullback = cl.vjp(op, *arrays, **case.options)
        pullback(3.0)
        for first, second in zip(early, pullback(1.0), strict=True):
            assert_same_bits(backend.tensor(first), backend.tensor(second))


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((3, 6, 100, 92), F32, contiguous),  # several parts and groups, each with a ragged end
        ((301, 6, 2, 2), F32, contiguous),  # several images in a block
        ((2, 601, 4, 3), F32, contiguous),  # many channels of few pixels
        ((2, 3, 149, 151), BF16, offset),  # planes too large for a block
        ((2, 24, 70, 61), F16, channels_last),
        ((2, 70, 31, 30), F64, channels_last),
        ((3, 2, 50, 41), F64, transposed),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.parametrize("device", [{}, TINY | T4], ids=["whole", "tiny"])
def test_global_contrast(backend, shape, dtype, layout, device):
    x = layout((torch.randn(shape) + 3).to(dtype))
    with backend.limited(**device):
        check_op(backend, cl.global_contrast, reference.closed_contrast, [x], normalize=True)


def test_info_nce(backend):
    args = torch.randn(37, 9), torch.randn(1101, 9)
    with backend.limited(**TINY):
        check_op(backend, cl.info_nce_loss, reference.info_nce_loss, args, (0, 1), symmetric=True)


def test_ranking_metrics(backend):
    args = pools(3, 5001, share=0.7)
    assert_close(measure(backend, *args), reference.ranking_metrics(*args))


@pytest.mark.parametrize("case", RECURRENT_CASES, ids=lambda case: case.name)
def test_recurrent_layers(backend, case):
    case.check(backend)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "options"),
    [
        ((3, 14, 40, 42), F32, contiguous, {}),
        ((3, 50, 9, 7), F16, offset, {"squared_pred": True}),  # threads share a pixel
        ((2, 401, 6, 6), F32, contiguous, {"batch": True}),  # and take its classes in rounds
        ((3, 50, 21, 19), BF16, channels_last, {}),
        ((3, 601, 5, 3), F32, channels_last, {}),  # a warp for each pixel
        ((3, 8, 21, 19), F64, channels_last, {"activation": "sigmoid"}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_dice(backend, shape, dtype, layout, options):
    logits, labels = maps(*shape)
    with backend.limited(**FEW_BLOCKS, multiprocessors=1):
        args = layout(logits.to(dtype)), labels
        check_op(backend, cl.dice_cross_entropy, segmentation.dice_cross_entropy, args, **options)


def test_hard_mining(backend):
    args, options = maps(3, 4, 61, 63), {"threshold": 0.01, "min_kept": 5000}
    check_op(backend, cl.ohem_cross_entropy, segmentation.ohem_cross_entropy, args, **options)


@pytest.mark.parametrize("sizes", [[(9, 45), (31, 190)], [(3, 4, 2), (5, 3, 150)]], ids=str)
def test_upsampled(backend, sizes):
    args = torch.randn(2, 19, *sizes[0]), maps(2, 19, *sizes[1])[1]
    with backend.limited(**FEW_BLOCKS):
        check_op(backend, cl.upsampled_cross_entropy, segmentation.upsampled_cross_entropy, args)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_output_layer(backend, reduction):
    """Several blocks and rounds of the list, a ragged chunk, and rows with ragged ends."""
    labels = torch.randint(37, (3, 301)).masked_fill(torch.rand(3, 301) < 0.4, -100)
    args = offset(torch.randn(3, 301, 21)), torch.randn(37, 21) / 4, labels, torch.randn(37)
    ops = cl.linear_cross_entropy, language.linear_cross_entropy
    with backend.limited(**TINY | {"multiprocessors": 3}):
        check_op(backend, *ops, args, (0, 1, 3), reduction=reduction, chunk_rows=200)


def test_the_family_of_output_layers(backend):
    labels = torch.randint(37, (3, 301)).masked_fill(torch.rand(3, 301) < 0.4, -100)
    layer = offset(torch.randn(3, 301, 21)), torch.randn(37, 21) / 4
    old, advantage = -torch.rand(3, 301) - 3, torch.rand(3, 1)
    policy = defined_ops.policy.linear, language.on_a_layer(defined_ops.policy_reference, 2)
    jsd, teacher = (
        (cl.linear_jsd, language.linear_jsd),
        (torch.randn(3, 301, 5), torch.randn(37, 5)),
    )
    with backend.limited(**TINY | {"multiprocessors": 3}):
        check_op(backend, *policy, (*layer, labels, old, advantage), (0, 1, 3, 4), chunk_rows=200)
        check_op(backend, *jsd, (*layer, *teacher), (0, 1), mask=labels >= 0, chunk_rows=200)
        tokens = torch.stack([labels, labels.flip(0)], -1)
        check_linear_stats(backend, *layer, tokens, chunk_rows=200)
        few = torch.randn(70, 100), torch.randn(37, 100) / 9, labels[0, :70]
        check_op(backend, cl.linear_cross_entropy, language.linear_cross_entropy, few, (0, 1))


def test_one_shard(backend):
    args = torch.randn(3, 70001), torch.tensor([70000, -100, 0])
    options = {"process_group": ALONE, "label_smoothing": 0.1}
    check_op(backend, cl.vocab_parallel_cross_entropy, reference.cross_entropy, args, **options)


def test_one_shard_of_many_rows(backend):
    logits, labels = torch.randn(1500, 3), torch.randint(3, (1500,))
    ops = cl.vocab_parallel_cross_entropy, reference.cross_entropy
    with backend.limited(**TINY | {"multiprocessors": 3}):
        check_op(backend, *ops, (logits, labels), process_group=ALONE)
        labels[1400] = 3
        with pytest.raises(IndexError, match=r"target\[1400\] is 3"):
            backend.call(ops[0], logits, labels, process_group=ALONE)


@pytest.mark.parametrize(
    "case", [c for c in FORMULA_CASES if c.kind in (POINTWISE, ROWWISE)], ids=lambda c: c.name
)
def test_learnt_params_on_every_path(backend, case):
    scaled = defined_ops.scaled_distance, defined_ops.scaled_distance_reference
    op, expected = POINTWISE if case.kind is POINTWISE else scaled
    args, wrt = [*case.arguments(), torch.tensor(0.75)], (0, 2)
    with backend.limited(**case.device):
        check_op(backend, op, expected, args, wrt, 1e-5)
        check_op(backend, op, expected, args, (2,), 1e-5, reduction="none")
        _, early = cl.value_and_grad(op, wrt)(*backend.arrays(*args))
        _, late = backend.differentiate(op, args, wrt=wrt)
    for first, second in zip(early, late, strict=True):
        assert_same_bits(backend.tensor(first), second)


@pytest.mark.parametrize(
    ("shape", "layout", "traversal"),
    [
        ((3, 19, 12, 20), contiguous, "pixels"),
        ((2, 150, 5, 7), contiguous, "pixels"),
        ((2, 1000, 70), contiguous, "pixels"),
        ((3, 19, 7, 5), channels_last, "tiles"),
        ((2, 150, 3, 3), channels_last, "tiles"),
        ((5, 1000), contiguous, "rows"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_any_mathematics_runs_on_any_traversal(backend, monkeypatch, shape, layout, traversal):
    """Those of formulas, here on the schedules that a softmax gets."""
    monkeypatch.setattr(schedules, "for_formula", schedules.for_softmax)
    pair = [layout(torch.randn(shape)) for _ in range(2)]
    last = [each.movedim(1, -1) for each in pair]
    with backend.limited():  # plans afresh
        assert kernel_of(*backend.arrays(*last), op=JSD[0]).schedule.name == traversal
        for kind in (JSD, KL, ROWWISE):
            check_op(backend, *kind, last, (0, 1), 1e-5)
        check_op(backend, cl.focal_loss, segmentation.focal_loss, (pair[0], pair[1].sigmoid()))
