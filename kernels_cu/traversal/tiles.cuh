// A block's copies of a run of elements to and from shared memory, in wide accesses. Needs kThreads.
#pragma once
#include "core/vector.cuh"

// The tile is in place after finish_copies and a barrier.
template <class T> DEVICE void copy_in(const T* from, T* tile, int count) {
  constexpr int kWidth = 16 / sizeof(T);
  using Wide = Vector<T, kWidth>;
  const int vectors = count / kWidth;
  if (Wide::is_aligned(from)) {
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += kThreads) start_copy(tile + i * kWidth, from + i * kWidth);
  } else {
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += kThreads)
      reinterpret_cast<Wide*>(tile)[i] = Wide::load_unaligned(from, i * kWidth);
  }
  if (const int i = vectors * kWidth + threadIdx.x; i < count) tile[i] = from[i];
}

template <class T> DEVICE void copy_out(const T* tile, T* to, int count) {
  constexpr int kWidth = 16 / sizeof(T);
  using Wide = Vector<T, kWidth>;
  const int vectors = Wide::is_aligned(to) ? count / kWidth : 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < vectors; i += kThreads) {
    const Wide vector = reinterpret_cast<const Wide*>(tile)[i];
    vector.store(to + i * kWidth);
  }
#pragma unroll 1
  for (int i = vectors * kWidth + threadIdx.x; i < count; i += kThreads) to[i] = tile[i];
}
