"""Every kernel compiles for real GPUs, with the libraries in CUPY_LOSSES_TEST_NVRTC."""

import itertools
import os
import re
from unittest import mock

import numpy as np
import pytest
import torch

import cupy_losses as cl
from cupy_losses import nn
from cupy_losses.kernels_cu import simulator
from cupy_losses.kernels_cu.runtime.limits import KernelLimits
from cupy_losses.kernels_cu.runtime.sources import inline_includes, source_of
from tests.backends import TORCH_CPU
from tests.conformance.flattened import ALONE
from tests.custom.test_kernel import SOURCE
from tests.defined_ops import EVERYTHING, log_cosh, policy, scaled_distance
from tests.formula_cases import FORMULA_CASES
from tests.nvrtc import compile_cubin
from tests.schedule_cases import CASES, T4, kernel_of

LIBRARIES = os.environ.get("CUPY_LOSSES_TEST_NVRTC", "").split()
A100 = {"max_cluster": 1, "shared_per_block": 166912, "shared_per_multiprocessor": 167936}
DEVICES = {70: T4, 75: T4, 90: {}, 100: {}, 120: A100, 80: A100}
# The libraries take turns, since every pair would take twice as long. Only the first has sm_70.
TARGETS = list(zip(itertools.cycle(sorted(LIBRARIES, key=os.path.basename)), DEVICES))


def _named(value):
    return getattr(value, "name", os.path.basename(str(value)))


every_target = pytest.mark.parametrize(("library", "architecture"), TARGETS, ids=_named)


def taking_turns(name, values, groups):
    """Each value gets one of these groups of targets."""
    pairs = zip(values, itertools.cycle(groups))
    each = [(value, *target) for value, group in pairs for target in group]
    return pytest.mark.parametrize((name, "library", "architecture"), each, ids=_named)


# Each schedule has cases enough to reach every target.
@taking_turns("case", CASES, [[target] for target in TARGETS])
def test_compiles_without_a_warning(library, architecture, case):
    args, options = case.arguments()
    with TORCH_CPU.limited(**DEVICES[architecture] | case.device):
        program = kernel_of(*args, **options).program
    _, log = compile_cubin(library, source_of(program), architecture)
    assert "warning" not in log
    compiled = set(re.findall(r"Compiling entry function '(\w+)'", log))
    assert "loss" in compiled


def sources_of(function):
    """What a call compiles in the simulator."""
    sources = set()

    class Recorder(simulator.Simulator):
        def compile(self, source, name, cluster=1, is_users=False):
            sources.add(source)
            return lambda *_: None, KernelLimits(1024, 0, 0, cluster)

    with mock.patch.object(simulator, "current", Recorder(simulator.current.limits)):
        function()
    return sources


def both_ways(op, *shapes, dtype="f2", **options):
    return lambda: cl.vjp(op, *(np.ones(shape, dtype) for shape in shapes), **options)[1](1)


def labelled(op, logits, labels, **options):
    return lambda: cl.vjp(op, np.ones(logits, "f2"), np.ones(labels, "u1"), **options)[1](1)


def formula(name):
    (case,) = (case for case in FORMULA_CASES if case.name == name)
    return lambda: cl.vjp(case.kind[0], *case.arguments(), **case.options)[1](1)


LAYER = np.ones((2, 3), "f2"), np.ones((4, 3), "f2")
FORMULAS = ["summed down columns", "mixed types", "rows out of step", "rows across, streamed"]
CALLS = {
    **{
        name: formula(name)
        for name in [*FORMULAS, "hardest of a cluster", "norms", "tiles, offset"]
    },
    "linear": both_ways(cl.linear, (2, 3), (8, 3), (8,)),
    "contrast": both_ways(cl.global_contrast, (2, 3, 8), dtype="f4"),
    "contrast, most pixels": both_ways(cl.global_contrast, (2, 1, 8)),
    "contrast, widest sums": both_ways(cl.global_contrast, (2, 2, 8), dtype="f8"),
    "info_nce": both_ways(cl.info_nce_loss, (2, 8), (3, 8), symmetric=True),
    "lstm": lambda: nn.LSTM(3, 200, dtype=torch.bfloat16)(torch.ones(2, 3, dtype=torch.bfloat16)),
    "gru": lambda: nn.GRU(3, 20)(torch.ones(2, 3)),
    "dice": labelled(cl.dice_cross_entropy, (2, 30, 4, 4), (2, 4, 4)),
    "dice, float mask": both_ways(
        cl.dice_loss, (2, 3, 4), (2, 3, 4), activation=None, reduction="none"
    ),
    "dice, bool labels": lambda: cl.dice_loss(np.ones((2, 2, 4), "f2"), np.ones((2, 4), bool)),
    "soft focal": both_ways(cl.focal_loss, (2, 30), (2, 30)),
    "lgamma": both_ways(cl.pointwise_loss("1/2 * lgamma(x)", inputs=["x"]), (2,), dtype="f8"),
    "ohem": labelled(cl.ohem_cross_entropy, (2, 3, 4, 4), (2, 4, 4)),
    "upsampled": labelled(cl.upsampled_cross_entropy, (2, 3, 4, 4), (2, 8, 8)),
    "output layer": lambda: cl.linear_cross_entropy(
        np.ones((2, 3), "f2"), np.ones((4, 3), "f2"), np.ones(2, int), weight=np.ones(4)
    ),
    "layer stats": lambda: cl.vjp(cl.linear_token_stats, *LAYER, np.ones((2, 2), "u1"))[1](1),
    "layer policy": lambda: cl.vjp(policy.linear, *LAYER, np.ones(2, int), *LAYER[0].T[:2])[1](1),
    "layer jsd": lambda: cl.linear_jsd(*LAYER, *LAYER, mask=np.ones(2, bool), softcap=30),
    "kl": both_ways(cl.kl_div_with_logits, (2, 30), (2, 30), dtype="f8"),
    "jsd": both_ways(cl.jsd_with_logits, (1, 100001), (1, 100001)),
    "log-probabilities": labelled(cl.token_log_probs, (2, 64), (2,), temperature=2),
    "token stats": labelled(cl.token_stats, (2, 5000), (2, 3), softcap=30),
    "every statistic": labelled(EVERYTHING, (2, 19, 4), (2, 4), temperature=2, w=np.ones((), "f4")),
    "dice of long rows": lambda: cl.dice_loss(np.ones((2, 4, 999), "f2").mT, np.ones((2, 4), int)),
    "learnt, by rows": both_ways(scaled_distance, (2, 9000), (2, 9000), scale=np.ones(())),
    "learnt": both_ways(log_cosh, (2, 9), (2, 9), scale=np.ones(())),
    "causal": labelled(cl.causal_lm_loss, (2, 64), (2,)),
    "sharded": labelled(cl.vocab_parallel_cross_entropy, (2, 64), (2,), process_group=ALONE),
    "metrics": lambda: cl.ranking_metrics(np.ones((2, 3)), np.ones((2, 3), bool), np.ones(2, int)),
}


# Each pair has both libraries.
@taking_turns("name", CALLS, [TARGETS[0:4:3], TARGETS[1:3], TARGETS[4:]])
def test_other_kernels_compile_without_a_warning(library, architecture, name):
    with TORCH_CPU.limited(**DEVICES[architecture]):
        sources = sources_of(CALLS[name])
    assert sources
    for source in sources:
        assert "warning" not in compile_cubin(library, source, architecture)[1]


@every_target
def test_half_types_for_users_templates_compile(library, architecture):
    headers = '#include "core/standard_names.cuh"\n#include "core/halves.cuh"'
    halves = ("cupy_losses::float16", "cupy_losses::bfloat16")
    uses = [f"template __global__ void axpy({t}, const {t}*, {t}*, size_t);" for t in halves]
    source = "\n".join([inline_includes(headers), SOURCE, *uses])
    assert compile_cubin(library, source, architecture)[1].count("entry function '_Z4axpy") == 2
