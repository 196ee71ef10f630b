"""Keeps what users have stored readable, whatever the package's files are called."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import ModuleType

from .custom.kernel import Kernel
from .interop.op import FORMER_OPTIONS

# The modules that pickles of versions up to 0.4 name.
_FORMER_MODULES = """classification contrast contrastive diagnostics dice distillation elementwise
    focal formulas gradient_check hard_mining kernel layers metrics output_layer ranking recurrent
    tokens upsampled vocab_parallel kernels_cu.limits kernels_cu.sources"""

# The options, in order, in programs that version 0.4 exported. "_" is one that meant nothing.
_ENTROPY = "ignore_index reduction label_smoothing softcap z_loss _ check"
_FORMER_OPTIONS = {
    "causal_lm_loss": f"{_ENTROPY} vocab_size",
    "causal_lm_loss with shift_labels": f"{_ENTROPY} vocab_size",
    "linear_cross_entropy": f"{_ENTROPY} chunk_rows",
    "token_log_probs": "ignore_index _ _ _ _ _ check temperature",
    "upsampled_cross_entropy": "ignore_index reduction label_smoothing _ _ _ check align_corners",
    "vocab_parallel_cross_entropy": f"{_ENTROPY} group processes process",
}


def publish(package: str) -> None:
    """Makes pickles name each public function and class by its public path."""
    module = sys.modules[package]
    for name in module.__all__:
        getattr(module, name).__module__ = package


def _rebuild_kernel(source: str, name: str, constants: Mapping[str, int]) -> Kernel:
    return Kernel(source, name, constants=constants)


def answer_for_former_names() -> None:
    FORMER_OPTIONS.update({op: names.split() for op, names in _FORMER_OPTIONS.items()})
    package, former = sys.modules["cupy_losses"], ModuleType("cupy_losses.former")
    vars(former).update({name: getattr(package, name) for name in package.__all__})
    vars(former)["_rebuild"] = _rebuild_kernel
    vars(package.custom)["define_op"] = package.define_op  # that module is now a folder
    for name in _FORMER_MODULES.split():
        sys.modules[f"cupy_losses.{name}"] = former
