// Reductions over a block, in a fixed order so that results repeat bit for bit.
#pragma once
#include "primitives.cuh"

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
