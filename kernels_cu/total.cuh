// The kernel that adds up the losses of a main kernel's blocks. Needs the type Acc.
#pragma once
#include "reduce.cuh"

// This thread's share of sums[0 .. count), when `threads` threads take turns.
template <int kInFlight> DEVICE double sum_strided(const volatile double* sums, int count, int threads) {
  double sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * threads) {
    double parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) parts[i] = first + i * threads < count ? sums[first + i * threads] : 0;
#pragma unroll
    for (const double part : parts) sum += part;
  }
  return sum;
}

struct TotalArgs {
  i64 parts;
  double divisor;
  const double* sums;
  const Acc* denominator;  // replaces `divisor`, unless it is null
  Acc* loss;
};

extern "C" __global__ void __launch_bounds__(1024) total_loss(const TotalArgs a) {
  const double sum = block_reduce(sum_strided<16>(a.sums, int(a.parts), blockDim.x), 0.0, Sum());
  if (threadIdx.x == 0) *a.loss = Acc(sum / (a.denominator ? *a.denominator : a.divisor));
}
