// Turns a position's number into an element offset in each of several strided arrays.
// engine/positions.py fills these structs.
#pragma once
#include "core/types.cuh"

constexpr int kMaxAxes = 8;

template <int kCount> struct Axis {
  i64 size;
  u64 magic;  // n / size == (high_half(n * magic) + n) >> shift, for n below 2^63
  i64 shift;
  i64 stride[kCount];
};

template <int kCount> struct Positions {
  i64 count;
  i64 rank;                     // at least 1
  i64 is_small;                 // there are several axes, and all numbers and offsets fit 31 bits
  Axis<kCount> axis[kMaxAxes];  // outermost first
};

template <int kCount> struct OffsetsOf { i64 of[kCount]; };

template <int kCount> DEVICE i64 quotient(i64 number, const Axis<kCount>& axis) {
  return (__umul64hi(number, axis.magic) + number) >> axis.shift;
}
template <int kCount> DEVICE int quotient(int number, const Axis<kCount>& axis) {
  const u32 magic = u32(axis.magic >> 32) + 1;
  return (u32(u64(u32(number)) * magic >> 32) + number) >> int(axis.shift);
}

template <int kCount, class Int> DEVICE OffsetsOf<kCount> locate_in(const Positions<kCount>& positions, Int number) {
  Int sums[kCount] = {};
#pragma unroll 1
  for (int d = int(positions.rank) - 1; d > 0; --d) {
    const auto& axis = positions.axis[d];
    const Int outer = quotient(number, axis), inner = number - outer * Int(axis.size);
#pragma unroll
    for (int k = 0; k < kCount; ++k) sums[k] += inner * Int(axis.stride[k]);
    number = outer;
  }
  OffsetsOf<kCount> offsets;
#pragma unroll
  for (int k = 0; k < kCount; ++k) offsets.of[k] = sums[k] + number * Int(positions.axis[0].stride[k]);
  return offsets;
}

// 32 bits take a third of the instructions.
template <int kCount> DEVICE OffsetsOf<kCount> locate(const Positions<kCount>& positions, i64 number) {
  return int(positions.is_small) ? locate_in(positions, int(number)) : locate_in(positions, number);
}
