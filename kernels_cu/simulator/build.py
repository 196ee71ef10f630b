"""Compiles kernel sources for the CPU, and keeps the libraries in a disposable cache."""

from __future__ import annotations

import ctypes
import fcntl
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
from typing import Any

from ..runtime.sources import CompileError, inline_includes

_KERNEL_NAME = re.compile(r'extern "C" __global__[^{;]*?(\w+)\([^()]*\)\s*\{')
_DYNAMIC_SHARED = re.compile(
    r"extern\s+__shared__\s+(?:__align__\(\w+\)\s+)?([\w: \t]+?)\s+(\w+)\s*\[\s*\]"
)
_AS_POINTER = r"\1* const \2 = reinterpret_cast<\1*>(cupy_losses_simulator::running.shared)"
_HALF_HEADERS = re.compile(r'#include\s*[<"]cuda_(?:fp16|bf16)\.h[>"]')
_C_HEADERS = "#define _GLIBCXX_BITS_SPECFUN_H\n#include <math.h>\n#include <string.h>\n"
_FLAGS: tuple[str, ...] = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-w"),
    *(
        "-fno-strict-aliasing",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fno-semantic-interposition",
    ),
    "-fvisibility=hidden",  # or the `__shared__` arrays of like-named templates would be one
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


def _build(source: str, *flags: str, suffix: str = ".so") -> str:
    command = [*_compiler(), *flags]
    key = hashlib.sha256(repr((platform.platform(), command, source)).encode())
    built = _cache_folder() / f"{key.hexdigest()[:32]}{suffix}"
    if built.exists():
        return str(built)
    # Processes that start together want the same kernels, and one compiles them for all.
    with open(lock := built.with_suffix(".lock"), "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not built.exists():
            with tempfile.TemporaryDirectory(dir=built.parent) as folder:
                Path(folder, "source.cpp").write_text(source, encoding="utf-8")
                done = subprocess.run(
                    [*command, "source.cpp", "-o", built.name],
                    cwd=folder,
                    capture_output=True,
                    text=True,
                )
                if done.returncode:
                    raise CompileError(done.stderr)
                # One rename, so that another process never loads half a file.
                Path(folder, built.name).replace(built)
        lock.unlink(missing_ok=True)
    return str(built)


def _precompiled() -> list[str]:
    """The flags that bring in C's headers, whose parsing would be a fifth of a small compile."""
    compiled = Path(_build(_C_HEADERS, "-x", "c++-header", suffix=".h.gch"))
    if not (header := compiled.with_suffix("")).exists():
        header.touch()  # for a compiler that declines the other, and then reads them in cuda.h
    return ["-include", str(header)]


@cache
def _runtime() -> None:
    # Kernel libraries find the scheduler among the process's global symbols.
    ctypes.CDLL(_build(inline_includes('#include "simulator/runtime.cpp"')), ctypes.RTLD_GLOBAL)


@lru_cache(maxsize=1024)
def _load(header: str, source: str, kernels: tuple[str, ...]) -> ctypes.CDLL:
    _runtime()
    exports = [f"CUPY_LOSSES_EXPORT(simulate_{n}, {kernel})" for n, kernel in enumerate(kernels)]
    whole = "\n".join([inline_includes(f'#include "{header}"'), source, *exports])
    # The runtime has loaded the C and C++ libraries, so the linker need not read them.
    return ctypes.CDLL(_build(whole, *_precompiled(), "-nodefaultlibs"))


def entry_point(source: str, name: str, is_users: bool) -> Any:
    """The function that launches a kernel. It returns None, or what went wrong."""
    if is_users:
        source = _HALF_HEADERS.sub("", _DYNAMIC_SHARED.sub(_AS_POINTER, source))
        header, kernels = "simulator/extras.h", (name,)
    else:
        header, kernels = "simulator/cuda.h", tuple(_KERNEL_NAME.findall(source))
    entry = _load(header, source, kernels)[f"simulate_{kernels.index(name)}"]
    entry.restype = ctypes.c_char_p
    return entry
