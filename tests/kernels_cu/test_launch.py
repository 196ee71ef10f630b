"""Validation of launches and of kernel arguments."""

import ast
import re
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cupy_losses as cl
from cupy_losses.engine.positions import Axis, encode_axis
from cupy_losses.kernels_cu.runtime.arguments import Arguments, Slot
from cupy_losses.kernels_cu.runtime.device import Launch
from cupy_losses.kernels_cu.runtime.limits import DeviceLimits, KernelLimits, validate_launch
from cupy_losses.kernels_cu.runtime.sources import inline_includes, program_of, source_of
from cupy_losses.kernels_cu.runtime.structs import Declarations
from tests.kernels_cu.test_nvrtc import CALLS, sources_of

DEVICE = DeviceLimits("a test device")
LIGHT = KernelLimits(max_threads=1024, registers=32, static_shared=1024, cluster=1)


@pytest.mark.parametrize(
    ("grid", "block", "kernel", "message"),
    [
        ((4, 4), (64, 64), LIGHT, "4096 threads, over the limit of 1024 per block"),
        ((1,), (1025,), LIGHT, "1025 threads"),
        ((1,), (1, 1, 128), LIGHT, r"largest block extents \(1024, 1024, 64\)"),
        (
            (1,),
            (1024,),
            KernelLimits(512, 128, 0, 1),
            "1024 x 128 registers, over the limit of 65536",
        ),
        ((1,), (512,), KernelLimits(256, 32, 0, 1), "compiled kernel's limit of 256"),
        ((1, 70000), (32,), LIGHT, "largest grid extents"),
        ((2**31,), (32,), LIGHT, "largest grid extents"),
        ((0,), (32,), LIGHT, "positive extents"),
        ((1,), (1, 1, 1, 1), LIGHT, "1 to 3 positive extents"),
        ((9,), (32,), LIGHT._replace(cluster=4), "whole clusters of 4"),
    ],
)
def test_a_refusal_names_the_limit_and_a_launch_that_fits(grid, block, kernel, message):
    with pytest.raises(
        cl.LaunchConfigError, match=f"cannot launch k on a test device.*{message}"
    ) as error:
        validate_launch("k", grid, block, 0, DEVICE, kernel)
    assert isinstance(error.value, ValueError)
    advice = dict(re.findall(r"(grid|block)=(\([\d, ]+\))", str(error.value)))
    fits = {"grid": grid, "block": block} | {k: ast.literal_eval(v) for k, v in advice.items()}
    validate_launch("k", fits["grid"], fits["block"], 0, DEVICE, kernel)


def test_shared_memory_and_cluster_limits():
    room = DEVICE.shared_per_block - 1024
    validate_launch("k", (1,), (1024,), room, DEVICE, LIGHT)
    with pytest.raises(cl.LaunchConfigError, match=f"0 to {room} dynamic bytes fit"):
        validate_launch("k", (1,), (32,), room + 1, DEVICE, LIGHT)
    with pytest.raises(cl.LaunchConfigError, match="cluster of 16 blocks is over the limit of 8"):
        validate_launch("k", (16,), (32,), 0, DEVICE, LIGHT._replace(cluster=16))


def test_a_compiled_kernel_is_validated(backend):
    program = program_of("ops/total.cu", Acc="float32", Out="float32")
    with pytest.raises(cl.LaunchConfigError, match="2048 threads"):
        Launch(backend.kernel_device.kernel(program, "total"), 1, 2048, 0, {})


SOURCE = """
using Acc = f32;
constexpr int kMost = 3;
template <class T> struct Pair { i64 first; T second; };
struct Base { Pair<double> pair; };  // a comment; with a semicolon
struct alignas(4 * sizeof(Acc)) Args : Base {
  i64 sizes[kMost];
  Acc scale;
  const Acc *data, *number;
  int count, unused;

  DEVICE int twice() const { return 2 * count; }
};
extern "C" __global__ void k(const Args a) {}
"""
LAYOUT = Declarations(SOURCE).of_kernel("k")


def test_arguments_are_laid_out_as_the_source_declares():
    slots = {"count": Slot(0), "data": Slot(1) + 16, "number": Slot(2, is_float=True)}
    arguments = Arguments(LAYOUT, {"scale": 0.5, "pair": [1, 2], "sizes": [3], **slots})
    found = struct.unpack("qd3qfQdii8x", arguments.pack((7, 4096, -0.25)))
    assert found == (1, 2.0, 3, 0, 0, 0.5, 4112, -0.25, 7, 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": 1}, r"Args has no field \['size'\]"),
        ({"pair": {"third": 1}}, "Pair has no field"),
        ({"sizes": [1, 2, 3, 4]}, "sizes has 3 elements"),
        ({"sizes": [1.5]}, "sizes cannot hold 1.5"),
        ({"count": 2**31}, "count cannot hold"),
    ],
)
def test_arguments_that_do_not_match_are_refused(fields, message):
    with pytest.raises(TypeError, match=message):
        Arguments(LAYOUT, fields)


def test_the_compiler_lays_out_every_struct_as_python_has_read_it():
    sizes = []
    for source in (source for call in CALLS.values() for source in sources_of(call)):
        read = Declarations(source)
        for name in set(
            re.findall(r"__global__[^{;]*\(\s*const (?:__grid_constant__ )?(\w+)", source)
        ):
            sizes.append((name, source, read.struct(name)))
    one_of_each = {(name, tuple(found.fields)): (source, found) for name, source, found in sizes}
    assert len(one_of_each) > 20
    for source, found in one_of_each.values():
        facts = [
            f"__builtin_offsetof({found.name}, {n}) == {f.offset}" for n, f in found.fields.items()
        ]
        facts.append(f"sizeof({found.name}) == {found.size}")
        text = "\n".join([inline_includes('#include "simulator/cuda.h"'), source])
        text += "".join(f"static_assert({fact});" for fact in facts)
        command = ["c++", "-std=c++17", "-w", "-fsyntax-only", "-xc++", "-"]
        subprocess.run(command, input=text, text=True, check=True)


def test_a_served_source_carries_its_headers():
    source = source_of(program_of("math/softmax.cuh", Real="bfloat16", kSoft=True))
    assert "#include" not in source
    assert source.count("struct Positions {") == 1
    assert "using Real = bf16;\nconstexpr bool kSoft = 1;" in source


@given(size=st.integers(1, 2**62), number=st.integers(0, 2**63 - 1))
def test_division_by_multiplication_is_exact(size, number):
    magic, shift = encode_axis(Axis(size, (1,)))[1:3]
    assert magic < 2**64
    assert ((number * magic >> 64) + number) >> shift == number // size


@given(size=st.integers(1, 2**31 - 1), number=st.integers(0, 2**31 - 1))
def test_the_high_half_of_the_magic_number_divides_small_numbers(size, number):
    magic, shift = encode_axis(Axis(size, (1,)))[1:3]
    assert (half := (magic >> 32) + 1) < 2**32
    assert ((number * half >> 32) + number) >> shift == number // size
