"""NVRTC through ctypes. It needs no driver, so kernels can be compiled where they cannot run."""

import ctypes
import re
from functools import cache
from pathlib import Path

from cupy_losses.kernels_cu.runtime.sources import NVRTC_OPTIONS


@cache
def _library(path):
    # NVRTC opens its built-ins by bare name, which finds them only if they are already loaded.
    for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(path)


def _fetch(nvrtc, program, what):
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def compile_cubin(path, source, architecture):
    """The cubin and the log, with the register report, under the options that CuPy would pass."""
    nvrtc, program = _library(path), ctypes.c_void_p()
    flags = [*NVRTC_OPTIONS, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    options = (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
    failed = nvrtc.nvrtcCompileProgram(program, len(flags), options)
    log = _fetch(nvrtc, program, "ProgramLog").decode()
    log = re.sub(r"nvrtc: warning: Architectures prior to .*", "", log)  # is not about the source
    assert not failed, log
    cubin = _fetch(nvrtc, program, "CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return cubin, log
