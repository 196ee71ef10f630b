// Turns a position's number into an element offset in each of several strided arrays.
// cupy_losses/_positions.py fills these structs.
//
// Needs kOperands, the number of arrays.
#pragma once
#include "types.cuh"

constexpr int kMaxAxes = 8;

struct Axis {
  i64 size;
  u64 magic;  // n / size == (high_half(n * magic) + n) >> shift, for n below 2^63
  i64 shift;
  i64 stride[kOperands];
};

struct Positions {
  i64 count;
  i64 rank;  // at least 1
  Axis axis[kMaxAxes];  // outermost first
};

struct Offsets { i64 of[kOperands]; };

DEVICE Offsets locate(const Positions& positions, i64 number) {
  Offsets offsets = {};
#pragma unroll 1
  for (int d = int(positions.rank) - 1; d > 0; --d) {
    const Axis& axis = positions.axis[d];
    const i64 outer = (__umul64hi(number, axis.magic) + number) >> axis.shift;
    const i64 inner = number - outer * axis.size;
#pragma unroll
    for (int k = 0; k < kOperands; ++k) offsets.of[k] += inner * axis.stride[k];
    number = outer;
  }
#pragma unroll
  for (int k = 0; k < kOperands; ++k) offsets.of[k] += number * positions.axis[0].stride[k];
  return offsets;
}
