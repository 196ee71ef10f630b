"""Compiles kernel sources for the CPU, and keeps the libraries in a disposable cache."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from functools import cache, lru_cache
from pathlib import Path

from ..sources import inline_includes

_KERNEL_NAME = re.compile(r'extern "C" __global__[^{;]*?(\w+)\([^()]*\)\s*\{')
_FLAGS: tuple[str, ...] = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-w"),
    *(
        "-fno-strict-aliasing",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fno-semantic-interposition",
    ),
)
if platform.system() == "Darwin":
    _FLAGS += ("-undefined", "dynamic_lookup")


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise RuntimeError(
            f"NumPy arrays and CPU tensors run in the simulator, which needs a C++17 compiler, but "
            f"{command[0]!r} was not found. Install one (Debian and Ubuntu: apt install g++; "
            f"Fedora: dnf install gcc-c++; macOS: xcode-select --install), or name it in CXX."
        )
    return [*command, *_FLAGS, *shlex.split(os.environ.get("CUPY_LOSSES_CXXFLAGS", ""))]


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cupy_losses"
    folder = Path(os.environ.get("CUPY_LOSSES_CACHE_DIR") or default).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _build(source: str) -> str:
    command = _compiler()
    key = hashlib.sha256(repr((platform.platform(), command, source)).encode())
    library = _cache_folder() / f"{key.hexdigest()[:32]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            Path(folder, "source.cpp").write_text(source, encoding="utf-8")
            done = subprocess.run(
                [*command, "source.cpp", "-o", library.name],
                cwd=folder,
                capture_output=True,
                text=True,
            )
            if done.returncode:
                raise RuntimeError(f"the simulator could not compile a kernel:\n{done.stderr}")
            # One rename, so that another process never loads half a file.
            Path(folder, library.name).replace(library)
    return str(library)


@cache
def _runtime() -> None:
    # Kernel libraries find the scheduler among the process's global symbols.
    ctypes.CDLL(_build(inline_includes('#include "simulator/runtime.cpp"')), ctypes.RTLD_GLOBAL)


@lru_cache(maxsize=1024)
def load(source: str) -> ctypes.CDLL:
    """A library with `simulate_<name>` for each `extern "C"` kernel of the source."""
    _runtime()
    exports = "".join(f"CUPY_LOSSES_EXPORT({name})\n" for name in _KERNEL_NAME.findall(source))
    return ctypes.CDLL(_build(inline_includes('#include "simulator/cuda.h"') + source + exports))
