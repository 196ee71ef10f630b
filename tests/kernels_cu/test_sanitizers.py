"""Under `make sanitize`, shows that the sanitizers are really watching."""

import os
import subprocess
import sys

import pytest

from tests.kernels_cu.test_simulator import simulate

pytestmark = pytest.mark.skipif(
    "-fsanitize" not in os.environ.get("CUPY_LOSSES_CXXFLAGS", ""), reason="run by make sanitize"
)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("x[i + 1] = 0;", "heap-buffer-overflow"),
        ("((float*)dynamic_shared())[i] = 0;", "heap-buffer-overflow"),
        ("x[i] = 0x7fffffff + i;", "signed integer overflow"),
    ],
    ids=["global", "shared", "overflow"],
)
def test_a_planted_fault_is_found(body, report):
    script = f"from {simulate.__module__} import *; simulate({body!r}, ramp(), shared=252)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0
    assert report in done.stderr
