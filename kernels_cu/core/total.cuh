// Adds up the losses of a main kernel's blocks: in its last block, or else in total.cu.
#pragma once
#include "core/reduce.cuh"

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

// Counts a block of a grid of under 65536, in a word that no earlier launch has cleared. The first
// to come finds anything there but the mark, which is a NaN that no arithmetic makes, and the last
// removes it again.
DEVICE bool is_last_block(u64* counter) {
  constexpr u64 kMark = 0x7ff7'b10c'c0de'0000, kCount = 0xffff;
  const u64 found = *static_cast<volatile u64*>(counter);
  if ((found & ~kCount) != kMark) atomicCAS(counter, found, kMark);
  __threadfence();  // the block's sum is visible before the count
  if (atomicAdd(counter, 1ull) != kMark + gridDim.x - 1) return false;
  __threadfence();  // and the others' are read after it
  *counter = 0;
  return true;
}

// Takes a block's sum from its first thread, and leaves it in `sums`. If the grid `finishes` the sum, that has room for
// a counter too, and the block that comes last calls write(total). Which block that is changes nothing in the order.
template <class Write> DEVICE void sum_over_blocks(double sum, double* sums, bool finishes, Write write) {
  if (threadIdx.x >= 32) return;
  if (!finishes || gridDim.x > 1) {
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
    if (!finishes) return;
    const int is_last = threadIdx.x == 0 && is_last_block(reinterpret_cast<u64*>(sums + gridDim.x));
    __syncwarp();
    if (!lanes_reduce<32>(is_last, Sum())) return;
    sum = lanes_reduce<32>(sum_strided<8>(sums, gridDim.x, 32), Sum());
  }
  if (threadIdx.x == 0) write(sum);
}

// Whether gradients that were written for an assumed upstream value are right. Zero never matches, since its sign would
// not be seen.
template <class T> DEVICE bool was_guessed(T upstream, T assumed) { return upstream == assumed && upstream != 0; }
