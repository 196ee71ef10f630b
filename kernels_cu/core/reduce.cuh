// Reductions over a block, in a fixed order so that results repeat bit for bit.
#pragma once
#include "core/primitives.cuh"

struct Sum {
  template <class T> DEVICE T operator()(const T& a, const T& b) const { return a + b; }
};

// Every thread calls it, once per kernel, and the first warp gets the result.
template <class T, class Combine> DEVICE T block_reduce(T value, T identity, Combine combine) {
  __shared__ T of_warp[32];
  value = lanes_reduce<32>(value, combine);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();  // every warp's value is in place
  if (threadIdx.x >= 32) return identity;
  return lanes_reduce<32>(threadIdx.x < blockDim.x / 32 ? of_warp[threadIdx.x] : identity, combine);
}

// Merges the values of `count` threads, `apart` from each other, into the first of them. Both are
// powers of two. Every thread of the block calls it.
template <int kBlock, class T> DEVICE void merge_across(T& value, int apart, int count) {
  __shared__ T of_thread[kBlock];
  const int end = apart * count;
#pragma unroll 1
  for (; apart < smaller(end, 32); apart *= 2) value.merge(lane_exchange(value, apart));
  if (apart >= end) return;
  of_thread[threadIdx.x] = value;
  __syncthreads();  // every warp's values are in place
  if ((threadIdx.x & (end - 1)) < apart) {
#pragma unroll 1
    for (int other = apart; other < end; other += apart) value.merge(of_thread[threadIdx.x + other]);
  }
  __syncthreads();  // and have been read before the next call
}

// Adds one to a counter that blocks share, and gives every thread its value before. With kOrdered,
// whoever reads a count also sees what the counted blocks wrote before they were counted.
template <bool kOrdered = true> DEVICE u64 count_block(u64* counter) {
  __shared__ u64 before;
  __syncthreads();  // the block's writes are done, and so are its reads of `before`
  if (threadIdx.x == 0) before = kOrdered ? add_in_order(counter, 1) : atomicAdd(counter, 1ull);
  __syncthreads();
  return before;
}

// Waits for blocks that are known to be running, or done.
DEVICE void await_count(const u64* counter, u64 count) {
  if (threadIdx.x == 0) {
    while (load_acquire(counter) < count) {
    }
  }
  __syncthreads();
}
