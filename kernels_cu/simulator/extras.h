// More of the CUDA language, for users' kernels.
#pragma once
#include <stdint.h>
#include <stdio.h>

#include "simulator/cuda.h"
#include "core/halves.cuh"

#define __host__
#define __align__(bytes) alignas(bytes)

using dim3 = cupy_losses_simulator::Index;
constexpr int warpSize = 32;

#define CUPY_LOSSES_TRIPLE(name, T) \
  struct name##3 { T x, y, z; };    \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }
#define CUPY_LOSSES_VECTORS(name, T)                                            \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }    \
  CUPY_LOSSES_TRIPLE(name, T)
CUPY_LOSSES_VECTORS(float, float)
CUPY_LOSSES_VECTORS(double, double)
CUPY_LOSSES_VECTORS(int, int)
CUPY_LOSSES_VECTORS(char, signed char)
CUPY_LOSSES_VECTORS(uchar, unsigned char)
CUPY_LOSSES_VECTORS(short, short)
CUPY_LOSSES_VECTORS(ushort, unsigned short)
CUPY_LOSSES_VECTORS(long, long)
CUPY_LOSSES_VECTORS(ulong, unsigned long)
CUPY_LOSSES_VECTORS(longlong, long long)
CUPY_LOSSES_VECTORS(ulonglong, unsigned long long)
CUPY_LOSSES_TRIPLE(uint, unsigned)  // cuda.h has the other two

using __half = cupy_losses::float16;
using half = __half;
using __nv_bfloat16 = cupy_losses::bfloat16;
inline float __half2float(__half value) { return value; }
inline __half __float2half(float value) { return value; }
inline float __bfloat162float(__nv_bfloat16 value) { return value; }
inline __nv_bfloat16 __float2bfloat16(float value) { return value; }

#define __expf expf
#define __logf logf
#define __powf powf
#define __sinf sinf
#define __cosf cosf
inline float __fdividef(float a, float b) { return a / b; }
inline int __float_as_int(float value) { return cupy_losses::bit_cast<int>(value); }
inline float __int_as_float(int bits) { return cupy_losses::bit_cast<float>(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
template <class T> T __ldg(const T* from) { return *from; }

// As on the device, a NaN loses against a number.
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a != a || b < a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a != a || b > a ? b : a; }

template <class T, class U> T atomicMin(T* at, U other) {
  return cupy_losses_simulator::atomically(at, [=](T old) { return min(old, T(other)); });
}
template <class T, class U> T atomicMax(T* at, U other) {
  return cupy_losses_simulator::atomically(at, [=](T old) { return max(old, T(other)); });
}
template <class T, class U> T atomicExch(T* at, U other) {
  return cupy_losses_simulator::atomically(at, [=](T) { return T(other); });
}

// Shuffles wait for every lane of the warp that has not exited, whatever the mask.
namespace cupy_losses_simulator {

inline int lane() { return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % 32; }

// The value of lane `from`, or the caller's own if that lies outside its group of `width`.
template <class T> T shuffle(T value, int from, int width) {
  struct Lane {
    T offered, received;
    int from;
  };
  Lane mine = {value, value, (from & -width) == (lane() & -width) ? from : lane()};
  meet_warp(&mine, [](void* const* lanes) {
    for (int i = 0; i < 32; ++i) {
      Lane* each = static_cast<Lane*>(lanes[i]);
      if (each && !lanes[each->from]) fail("a shuffle reads a lane that has exited");
      if (each) each->received = static_cast<Lane*>(lanes[each->from])->offered;
    }
  });
  return mine.received;
}

}  // namespace cupy_losses_simulator

template <class T> T __shfl_sync(unsigned, T value, int from, int width = 32) {
  return cupy_losses_simulator::shuffle(value, (cupy_losses_simulator::lane() & -width) + (from & (width - 1)), width);
}
template <class T> T __shfl_up_sync(unsigned, T value, int distance, int width = 32) {
  return cupy_losses_simulator::shuffle(value, cupy_losses_simulator::lane() - distance, width);
}
template <class T> T __shfl_down_sync(unsigned, T value, int distance, int width = 32) {
  return cupy_losses_simulator::shuffle(value, cupy_losses_simulator::lane() + distance, width);
}
template <class T> T __shfl_xor_sync(unsigned, T value, int mask, int width = 32) {
  return cupy_losses_simulator::shuffle(value, cupy_losses_simulator::lane() ^ mask, width);
}
inline void __syncwarp(unsigned) { __syncwarp(); }
