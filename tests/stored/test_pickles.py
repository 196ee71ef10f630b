"""What version 0.3.1 stored still opens, and what is stored now names public paths only."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import cupy_losses as cl
from cupy_losses import nn
from tests.reference import assert_close

HERE = Path(__file__).parent
DEFINITIONS = pickle.loads((HERE / "definitions.pickle").read_bytes())
MODULES = torch.load(HERE / "modules.pt", weights_only=False)


def test_functions_and_classes_are_todays():
    assert len(DEFINITIONS["public"]) == 44
    for name, found in DEFINITIONS["public"].items():
        assert found is getattr(cl, name)


def test_formulas_ops_and_kernels_work():
    x, y, out = np.array([1.0, 2.0]), np.array([3.0, 5.0]), np.zeros(2)
    assert DEFINITIONS["pointwise"](x, y) == 7.5
    assert DEFINITIONS["rowwise"](x, y) == 26
    DEFINITIONS["kernel"].for_each(2, (y, out, 2))
    assert out.tolist() == [9, 25]
    assert cl.vjp(DEFINITIONS["op"], y)[1](1.0)[0].tolist() == [6, 10]


def test_results_keep_their_fields():
    metrics, timing, limits = DEFINITIONS["results"]
    assert (metrics.top1, timing.calls, limits) == (1, 1, cl.device_limits(np.ones(1)))


@pytest.mark.parametrize("stored", MODULES, ids=lambda stored: type(stored[0]).__name__)
def test_a_module_gives_what_it_gave(stored):
    module, args, expected, state = stored
    assert type(module) is getattr(nn, type(module).__name__)
    module.load_state_dict(state)
    for pair in zip(tree_leaves(module(*args)), tree_leaves(expected), strict=True):
        assert_close(*pair)


def test_they_open_before_the_package_is_imported():
    script = f"""
import pickle, torch
print(pickle.load(open("{HERE}/definitions.pickle", "rb"))["op"])
print(len(torch.load("{HERE}/modules.pt", weights_only=False)))
"""
    found = subprocess.check_output([sys.executable, "-c", script], cwd=HERE.parents[1], text=True)
    assert found.split() == ["<power(x)>", str(len(MODULES))]


def test_new_pickles_name_public_paths_only():
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    public = [getattr(package, name) for package in (cl, nn) for name in package.__all__]
    Noting(io.BytesIO(pickle.dumps([DEFINITIONS, MODULES, public]))).load()
    assert {name for name in named if "cupy_losses" in name} == {"cupy_losses", "cupy_losses.nn"}
