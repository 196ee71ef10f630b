// A block's copies of a run of elements to and from shared memory, in wide accesses. Needs kThreads.
#pragma once
#include "pack.cuh"

// The tile is in place after finish_copies and a barrier.
template <class T> DEVICE void copy_in(const T* from, T* tile, int count) {
  constexpr int kWidth = 16 / sizeof(T);
  using Wide = Pack<T, kWidth>;
  const int packs = count / kWidth;
  if (Wide::is_aligned(from)) {
#pragma unroll 4
    for (int i = threadIdx.x; i < packs; i += kThreads) start_copy(tile + i * kWidth, from + i * kWidth);
  } else {
#pragma unroll 4
    for (int i = threadIdx.x; i < packs; i += kThreads) reinterpret_cast<Wide*>(tile)[i] = Wide::load_unaligned(from, i * kWidth);
  }
  if (const int i = packs * kWidth + threadIdx.x; i < count) tile[i] = from[i];
}

template <class T> DEVICE void copy_out(const T* tile, T* to, int count) {
  constexpr int kWidth = 16 / sizeof(T);
  using Wide = Pack<T, kWidth>;
  const int packs = Wide::is_aligned(to) ? count / kWidth : 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < packs; i += kThreads) {
    const Wide pack = reinterpret_cast<const Wide*>(tile)[i];
    pack.store(to + i * kWidth);
  }
#pragma unroll 1
  for (int i = packs * kWidth + threadIdx.x; i < count; i += kThreads) to[i] = tile[i];
}
