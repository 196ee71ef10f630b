// Turns a position's number into an element offset in each of several strided arrays.
// cupy_losses/_positions.py fills these structs.
//
// Needs kOperands, the number of arrays.
#pragma once
#include "core/types.cuh"

constexpr int kMaxAxes = 8;

struct Axis {
  i64 size;
  u64 magic;  // n / size == (high_half(n * magic) + n) >> shift, for n below 2^63
  i64 shift;
  i64 stride[kOperands];
};

struct Positions {
  i64 count;
  i64 rank;             // at least 1
  i64 is_small;         // there are several axes, and all numbers and offsets fit 31 bits
  Axis axis[kMaxAxes];  // outermost first
};

struct Offsets { i64 of[kOperands]; };

DEVICE i64 quotient(i64 number, const Axis& axis) { return (__umul64hi(number, axis.magic) + number) >> axis.shift; }
DEVICE int quotient(int number, const Axis& axis) {
  const u32 magic = u32(axis.magic >> 32) + 1;
  return (u32(u64(u32(number)) * magic >> 32) + number) >> int(axis.shift);
}

template <class Int> DEVICE Offsets locate_in(const Positions& positions, Int number) {
  Int sums[kOperands] = {};
#pragma unroll 1
  for (int d = int(positions.rank) - 1; d > 0; --d) {
    const Axis& axis = positions.axis[d];
    const Int outer = quotient(number, axis), inner = number - outer * Int(axis.size);
#pragma unroll
    for (int k = 0; k < kOperands; ++k) sums[k] += inner * Int(axis.stride[k]);
    number = outer;
  }
  Offsets offsets;
#pragma unroll
  for (int k = 0; k < kOperands; ++k) offsets.of[k] = sums[k] + number * Int(positions.axis[0].stride[k]);
  return offsets;
}

// 32 bits take a third of the instructions.
DEVICE Offsets locate(const Positions& positions, i64 number) {
  return int(positions.is_small) ? locate_in(positions, int(number)) : locate_in(positions, number);
}
