"""Other cards, other versions of torch and cuBLAS, and tracers that cannot see a launch."""

import ctypes
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence

import cupy_losses as cl
from cupy_losses import nn
from cupy_losses.interop.arrays import blas
from cupy_losses.interop.context import Context
from cupy_losses.interop.plan import Frame
from cupy_losses.interop.spec import dense
from cupy_losses.interop.torch import OLDEST_TORCH
from cupy_losses.interop.torch.backend import TorchBackend
from cupy_losses.kernels_cu.runtime.arguments import Slot
from cupy_losses.kernels_cu.runtime.limits import DeviceLimits, require_supported
from tests.backends import CUPY, needs_gpu
from tests.custom.test_kernel import SOURCE
from tests.reference import assert_close

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("driver", "card", "extra", "version"),
    [
        ("13.0", "9.0", "cuda13", "2.13"),
        ("13.0", "7.0", "cuda12", "2.10"),
        ("13.1", "8.6\n7.0", "cuda12", "2.10"),
        ("12.8", "12.0", "cuda12", "2.10"),
        ("13.0", "12.0", "cuda13", "2.13"),
    ],
)
def test_make_picks_by_the_driver_and_the_card(tmp_path, driver, card, extra, version):
    script = f'[ $# = 0 ] && echo "| CUDA Version: {driver} |" || echo "{card}"'
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    command = f'PATH="{tmp_path}:$PATH" MAKEFLAGS= make --dry-run --always-make test'
    planned = subprocess.check_output(command, shell=True, cwd=ROOT, text=True)
    assert f'lint,{extra}]" torch=={version}.' in planned


def test_a_card_that_is_too_old_gets_one_sentence():
    def card(*capability):
        return DeviceLimits("This card", capability)

    with pytest.raises(RuntimeError, match=r"^This card has compute capability 6.1, but .* 7.0"):
        require_supported(card(6, 1), cuda=12)
    with pytest.raises(RuntimeError, match="CUDA 13 has dropped: install the extra `cuda12`"):
        require_supported(card(7, 0), cuda=13)
    require_supported(card(7, 0), cuda=12)
    require_supported(card(7, 5), cuda=13)


def test_a_torch_that_is_too_old_gets_one_sentence():
    script = """
import torch, cupy_losses as cl
torch.__version__ = torch.torch_version.TorchVersion("2.9.1")
del torch._C._autograd._top_saved_tensors_default_hooks
for attempt in ("cl.mse_loss(torch.ones(1), torch.ones(1))", "import cupy_losses.nn"):
    try:
        exec(attempt)
    except ImportError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert (
        lines.splitlines()
        == [f"cupy-losses needs torch {OLDEST_TORCH} or later, but has 2.9.1"] * 2
    )
    assert f'"torch>={OLDEST_TORCH}"' in (ROOT / "pyproject.toml").read_text()


def test_a_handle_goes_to_the_cublas_that_made_it(tmp_path, monkeypatch):
    """Two stubs of versions that do not exist are loaded, and each tells which it is."""
    for version in (98, 99):
        name = f"libcublas.so.{version}"
        source = f'extern "C" int cublasGemmStridedBatchedEx_64() {{ return {version}; }}'
        command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc++", "-", "-o", name]
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
        ctypes.CDLL(tmp_path / name)
    square = dense((1, 2, 2), "float32")._replace(at=Slot(0))
    monkeypatch.setattr(TorchBackend, "blas_handle", lambda *_: 1)
    monkeypatch.setattr(TorchBackend, "allows_tf32", lambda *_: True)
    for version, capability in ((98, (7, 5)), (99, (8, 0))):
        monkeypatch.setattr(torch.version, "cuda", f"{version}.1")
        limits = replace(DeviceLimits("a card"), compute_capability=capability)
        context = Context(TorchBackend(), 0, SimpleNamespace(limits=limits))
        assert blas.blas_for(context, 0, "rnn").tf32 == (capability >= (8, 0))
        with pytest.raises(RuntimeError, match=f"status {version}"):
            blas.Product(context, square, square, square, False, "rnn")(Frame((0,), (), None))


@needs_gpu
def test_cupy_tf32_reaches_the_fused_layer(monkeypatch):
    arrays = CUPY.arrays(
        torch.randn(256, 256), torch.randn(512, 256) / 16, torch.randint(512, (256,))
    )
    losses = []
    for setting in "01":
        monkeypatch.setenv("CUPY_TF32", setting)
        losses.append(CUPY.tensor(cl.linear_cross_entropy(*arrays, reduction="none")))
    assert 1e-5 < (losses[0] - losses[1]).abs().max() < 1e-2


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_is_refused_where_it_would_be_wrong(torch_backend):
    lstm, axpy = (
        nn.LSTM(3, 4).to(torch_backend.device).requires_grad_(False),
        cl.Kernel(SOURCE, "axpy"),
    )
    x = torch_backend.array(torch.ones(5, 3, 3))
    for name, function in {
        "a PackedSequence": lambda x: lstm(pack_padded_sequence(x, torch.tensor([5, 3, 2])))[1],
        "value_and_grad": lambda x: cl.value_and_grad(cl.mse_loss)(x, x),
        "vjp": lambda x: cl.vjp(cl.mse_loss, x, x)[0],
        "the Kernel axpy": lambda x: axpy.for_each(45, (2.0, x, x, 45)),
    }.items():
        with pytest.raises(RuntimeError, match=f"torch.jit.trace cannot record {name}"):
            torch.jit.trace(function, x)


def test_make_fx_sees_a_kernel(torch_backend):
    def twice(x):
        cl.Kernel(SOURCE, "axpy").for_each(3, (2.0, x, y := torch.zeros_like(x), 3))
        return y

    example, x = torch_backend.arrays(torch.zeros(3), torch.arange(3.0))
    assert_close(make_fx(twice)(example)(x), [0, 2, 4])


def test_an_exported_program_loads_in_a_fresh_process(torch_backend, tmp_path):
    module = nn.LinearCrossEntropyLoss(4, 3).to(torch_backend.device)
    args = tuple(torch_backend.arrays(torch.randn(5, 4), torch.randint(3, (5,))))
    torch.export.save(torch.export.export(module, args), tmp_path / "program.pt2")
    script = f"""
import torch, cupy_losses.nn
program = torch.export.load("{tmp_path}/program.pt2")
print(program.module()(*program.example_inputs[0]).item())
"""
    found = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
    assert float(found) == module(*args).item()
