"""Seeded random shapes, strides and options, on both sides of every threshold of the schedules."""

from functools import cache
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupy_losses as cl
from cupy_losses.engine import schedules
from cupy_losses.engine.positions import Axis
from cupy_losses.engine.schedules.layout import Operand
from cupy_losses.engine.softmax import SAVES_TOTALS_FROM
from cupy_losses.kernels_cu.runtime.limits import DeviceLimits
from tests.layouts import LAYOUTS, contiguous, transposed
from tests.reference import FLOATS, assert_close, check_cross_entropy


@cache
def thresholds(itemsize, classes_innermost):
    """The class counts at which the planner changes its mind, found by asking it."""

    def form(classes):
        inner, outer = (1, classes) if classes_innermost else (64, 1)
        logits, gradient = (Operand(slot, inner, itemsize, 0) for slot in (0, 2))
        layout = schedules.Layout(
            classes, [Axis(64, (outer,) * 5)], [logits], [gradient], 8 if itemsize == 8 else 4
        )
        schedule = schedules.for_softmax(layout, DeviceLimits("H100"))
        streams = (
            schedule.name == "rows"
            and schedule.on_chip
            and (
                classes * itemsize // 16
                > schedule.policy["kGroup"] * (schedule.on_chip + schedule.policy["kHeld"])
            )
        )
        return (
            schedule.name,
            schedule.policy,
            schedule.threads,
            bool(streams),
            classes >= SAVES_TOTALS_FROM,
        )

    def between(low, high):  # of odd counts, so that alignment plays no part
        if form(low) == form(high):
            return []
        middle = (low + high) // 2 | 1
        return [high] if high - low == 2 else between(low, middle) + between(middle, high)

    ends = [2**n + 1 for n in range(1, 22)]
    return [found for pair in pairwise(ends) for found in between(*pair)]


@pytest.mark.parametrize("layout", [contiguous, transposed], ids=["rows and tiles", "pixels"])
def test_both_sides_of_every_threshold(plain_backend, layout):
    found = thresholds(4, layout is contiguous)
    assert len(found) > 10
    for threshold in found:
        for classes in (threshold - 2, threshold - 1, threshold):
            labels = torch.tensor([classes - 1, 0] * (1 if layout is contiguous else 2))
            check_cross_entropy(plain_backend, layout(torch.randn(len(labels), classes)), labels)


@st.composite
def problems(draw):
    dtype = draw(st.sampled_from(FLOATS))
    near = st.sampled_from(
        [n for inner in (True, False) for n in thresholds(dtype.itemsize, inner) if n < 10**5]
    )
    classes = max(draw(near) + draw(st.integers(-3, 2)), 2)
    positions = draw(st.lists(st.integers(1, 9 if classes < 500 else 2), min_size=1, max_size=3))
    class_dim = draw(st.integers(0, len(positions)))
    shape = (*positions[:class_dim], classes, *positions[class_dim:])
    torch.manual_seed(draw(st.integers(0, 2**16)))

    options = {"class_dim": class_dim, "reduction": draw(st.sampled_from(["mean", "sum", "none"]))}
    if draw(st.integers(0, 3)) == 3:
        target = torch.randn(shape).softmax(class_dim).to(draw(st.sampled_from(FLOATS[1:3])))
    else:
        target = torch.randint(-1, classes, positions).to(
            draw(st.sampled_from([torch.int64, torch.int32]))
        )
        target.view(-1)[0], options["ignore_index"] = classes - 1, -1
    for name, value in [
        ("label_smoothing", 0.1),
        ("softcap", 4.0),
        ("z_loss", 0.01),
        ("inplace_backward", True),
    ]:
        if draw(st.booleans()):
            options[name] = value
    layouts = st.sampled_from(LAYOUTS)
    weight = draw(layouts)(torch.rand(classes) + 0.5) if draw(st.booleans()) else None
    return draw(layouts)((2 * torch.randn(shape)).to(dtype)), draw(layouts)(target), weight, options


@settings(max_examples=50)
@given(problem=problems())
def test_random_problems_match_the_reference(plain_backend, problem):
    logits, target, weight, options = problem
    check_cross_entropy(plain_backend, logits, target, weight, **options)


@settings(max_examples=25)
@given(
    rows=st.integers(1, 40), classes=st.sampled_from([2, 19, 64, 1001]), seed=st.integers(0, 2**16)
)
def test_invariants(backend, rows, classes, seed):
    """Shifting a row changes nothing, its gradient sums to zero, and rows are independent."""
    torch.manual_seed(seed)
    logits, labels = torch.randint(-64, 64, (rows, classes)) / 16, torch.randint(classes, (rows,))
    losses, [gradient] = backend.differentiate(cl.cross_entropy, (logits, labels), reduction="none")
    assert (losses >= 0).all()
    assert (gradient.sum(1).abs() <= 1e-6 * gradient.abs().sum(1)).all()
    order, shift = torch.randperm(rows), torch.randint(-4096, 4096, (rows, 1))
    moved = backend.call(cl.cross_entropy, (logits + shift)[order], labels[order], reduction="none")
    assert_close(moved, losses[order])
