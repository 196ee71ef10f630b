"""Every kernel compiles for every supported GPU, with each library in CUPY_LOSSES_TEST_NVRTC."""

import os
import re

import pytest

from cupy_losses.kernels_cu.sources import source_of

from .backends import TORCH_CPU
from .nvrtc import compile_cubin
from .schedule_cases import CASES, T4, plan_of

LIBRARIES = os.environ.get("CUPY_LOSSES_TEST_NVRTC", "").split()
A100 = {"max_cluster": 1, "shared_per_block": 166912, "shared_per_multiprocessor": 167936}
DEVICES = {75: T4, 80: A100, 90: {}, 100: {}}


@pytest.mark.parametrize("library", LIBRARIES, ids=os.path.basename)
@pytest.mark.parametrize("architecture", DEVICES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_compiles_without_a_warning(library, architecture, case):
    args, options = case.arguments()
    with TORCH_CPU.limited(**DEVICES[architecture] | case.device):
        program = plan_of(*args, **options).program
    _, log = compile_cubin(library, source_of(program), architecture)
    assert "warning" not in log
    compiled = set(re.findall(r"Compiling entry function '(\w+)'", log))
    assert compiled >= {"check_labels", "merge_checks", "cross_entropy", "total_loss"}
