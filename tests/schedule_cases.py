"""Inputs that reach each form of each schedule."""

from dataclasses import dataclass, field
from unittest import mock

import torch

import cupy_losses as cl
from cupy_losses.engine.loss_kernel import LossKernel
from cupy_losses.interop import prepare
from cupy_losses.interop.dispatch import backend_for, binders
from cupy_losses.interop.plan import Plan
from tests.layouts import channels_last, contiguous, offset, sliced, stepped, transposed

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64

T4 = {
    "max_cluster": 1,
    "shared_per_block": 65536,
    "shared_per_multiprocessor": 65536,
    "max_threads_per_multiprocessor": 1024,
}
# So small that blocks loop, the label check takes several blocks, and the sum has its own kernel.
TINY = {"max_threads_per_block": 64, "max_grid": (16, 1, 1), "multiprocessors": 1, "max_cluster": 1}
FEW_BLOCKS = {"max_grid": (8, 1, 1)}

EVERY_OPTION = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01}


@dataclass
class Case:
    name: str  # starts with the schedule
    shape: tuple
    dtype: torch.dtype
    expect: dict  # on an H100: fields of the Schedule, or of its policy
    layout: object = contiguous
    device: dict = field(default_factory=dict)
    soft: torch.dtype | None = None
    every_option: bool = False

    def arguments(self):
        """The positional arguments and the keywords."""
        rows, classes, *rest = self.shape
        logits = self.layout((3 * torch.randn(self.shape)).to(self.dtype))
        if self.soft:
            target = self.layout(torch.randn(self.shape).softmax(1).to(self.soft))
        else:
            target = torch.randint(classes, (rows, *rest))
            target.view(-1)[:3] = torch.tensor([0, classes - 1, -100])  # in the ragged ends
        weight = torch.rand(classes) + 0.5 if self.every_option else None
        return (logits, target, weight), dict(EVERY_OPTION) if self.every_option else {}


def kernel_of(*args, op=cl.cross_entropy, **kwargs):
    """The last LossKernel that a call plans. Nothing is compiled or launched."""
    call = binders[op](*args, **kwargs)
    prepare._runner.cache_clear()
    runner, init, found = prepare.prepare(backend_for(call), call)[0], LossKernel.__init__, []

    def spy(self, *args):
        found.append(self)
        init(self, *args)

    with mock.patch.object(LossKernel, "__init__", spy), mock.patch.object(Plan, "bind"):
        runner._plan_forward(())
    prepare._runner.cache_clear()
    return found[-1]


CASES = [
    Case("rows of one lane", (77, 8), F32, {"kGroup": 1}),
    Case("rows of few lanes, ragged", (45, 13), BF16, {"kGroup": 2, "kAligned": False}, sliced),
    Case("rows of a warp", (9, 1000), F32, {"kGroup": 32, "kAligned": True}),
    Case("rows of a warp, odd", (9, 1001), F16, {"kAligned": False}, every_option=True),
    Case("rows of a warp, stepped", (9, 600), F32, {"kAligned": False}, stepped),
    Case("rows of a block", (5, 2000), F32, {"kGroup": 64, "kLooped": False}),
    Case("rows of a block, float64", (5, 4099), F64, {"kLooped": True}, offset, every_option=True),
    Case("rows kept in shared memory", (4, 40000), BF16, {"kLooped": True, "cluster": 1}),
    Case("rows kept in shared memory, odd", (9, 50257), BF16, {"cluster": 1}, device=FEW_BLOCKS),
    Case("rows kept in shared memory, sliced", (9, 5003), F16, {"kLooped": True}, sliced),
    Case("rows of the largest block", (3, 128256), BF16, {"kThreads": 1024, "cluster": 1}),
    Case("rows of a cluster", (3, 262144), BF16, {"cluster": 8}, device=FEW_BLOCKS),
    Case("rows of a cluster, odd", (3, 131075), F32, {"cluster": 8}, every_option=True),
    Case("rows too long for a cluster", (3, 900001), F32, {"cluster": 8, "kThreads": 1024}),
    Case("rows streamed without clusters", (3, 131075), BF16, {"cluster": 1}, device=T4),
    Case("rows on a tiny device", (1100, 32), F32, {"kThreads": 64}, device=TINY),
    Case("rows of probabilities", (5, 9001), BF16, {"kLooped": True}, soft=F32, every_option=True),
    Case("rows of narrower probabilities", (3, 9001), F32, {"kLooped": True}, soft=BF16),
    Case("rows of aligned probabilities", (5, 512), F32, {"kAligned": True}, soft=F16),
    Case("rows across thin planes", (3, 1001, 2), F16, {"kAligned": False}, every_option=True),
    Case("rows across few pixels", (11, 16390), BF16, {"kAcross": True, "cluster": 8}, transposed),
    Case("tiles", (3, 19, 20, 17), BF16, {"kSplit": 1}, channels_last),
    Case("tiles, offset", (1301, 3), F32, {"kSplit": 1}, offset, device=TINY),
    Case(
        "tiles of shared rows", (2, 150, 9, 7), F16, {"kSplit": 8}, channels_last, every_option=True
    ),
    Case("tiles of probabilities", (301, 37), F64, {"kSplit": 2}, soft=F32, every_option=True),
    Case("pixels, packed", (3, 19, 12, 20), F32, {"kernel": "loss_packed", "kSplit": 1}),
    Case("pixels of short rows with gaps", (301, 3), F64, {"kernel": "loss"}, sliced),
    Case("pixels, odd", (3, 19, 13, 21), F32, {"kernel": "loss", "kSplit": 1}),
    Case("pixels of a volume", (2, 14, 6, 5, 4), F16, {"kernel": "loss_packed"}, every_option=True),
    Case("pixels, sliced", (2, 3, 21, 31), F64, {"kernel": "loss"}, sliced, device=TINY),
    Case(
        "pixels, split", (2, 150, 14, 30), BF16, {"kSplit": 8, "kLooped": False}, device=FEW_BLOCKS
    ),
    Case(
        "pixels, transposed",
        (70, 1000),
        F32,
        {"kLooped": True},
        transposed,
        every_option=True,
    ),
    Case("pixels with saved totals", (2, 2100, 18), BF16, {"kLooped": True, "kSplit": 128}),
    Case(
        "pixels of probabilities", (2, 45, 8, 9), BF16, {"kSplit": 2}, soft=F32, every_option=True
    ),
]
