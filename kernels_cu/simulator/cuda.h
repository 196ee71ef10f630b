// The part of the CUDA language that the kernels use, for a host compiler.
#pragma once
#define _GLIBCXX_BITS_SPECFUN_H  // leaves out functions that CUDA lacks, and a quarter of the compile time
#include <math.h>
#include <string.h>

#include "simulator/runtime.h"

#define CUPY_LOSSES_SIMULATOR

#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
// A CPU thread runs one block at a time, except in a cluster, which must use dynamic shared memory.
#define __shared__ static __thread

#define threadIdx cupy_losses_simulator::running.thread
#define blockIdx cupy_losses_simulator::running.block
#define blockDim cupy_losses_simulator::running.block_size
#define gridDim cupy_losses_simulator::running.grid_size

// The C library's is a call, in the innermost loops.
__forceinline__ float inline_fmaxf(float a, float b) { return a != a ? b : b > a ? b : a; }
#define fmaxf inline_fmaxf

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

inline void __syncthreads() {
  using namespace cupy_losses_simulator;
  arrive(Scope::kBlock);
  wait(Scope::kBlock);
}
inline void __syncwarp() { cupy_losses_simulator::meet_warp(nullptr, nullptr); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

namespace cupy_losses_simulator {
template <class T, class Change> T atomically(T* at, Change change) {
  T old, changed;
  __atomic_load(at, &old, __ATOMIC_RELAXED);
  do changed = change(old);
  while (!__atomic_compare_exchange(at, &old, &changed, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}
}  // namespace cupy_losses_simulator

template <class T, class U> T atomicAdd(T* at, U more) {
  return cupy_losses_simulator::atomically(at, [=](T old) { return old + T(more); });
}
template <class T, class U, class V> T atomicCAS(T* at, U expected, V desired) {
  return cupy_losses_simulator::atomically(at, [=](T old) { return old == T(expected) ? T(desired) : old; });
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

namespace cupy_losses_simulator {

// Calls a kernel as the driver does, from an array of pointers to its arguments.
template <class... Parameters> struct Signature {
  template <class Kernel, class... Done> static void call(Kernel kernel, void* const*, const Done&... done) {
    kernel(done...);
  }
};
template <class First, class... Rest> struct Signature<First, Rest...> {
  template <class Kernel, class... Done> static void call(Kernel kernel, void* const* arguments, const Done&... done) {
    Signature<Rest...>::call(kernel, arguments + 1, done..., *static_cast<const First*>(*arguments));
  }
};
template <class... Parameters> void invoke(void (*kernel)(Parameters...), void* const* arguments) {
  Signature<Parameters...>::call(kernel, arguments);
}

}  // namespace cupy_losses_simulator

#define CUPY_LOSSES_EXPORT(symbol, ...)                                                                         \
  extern "C" [[gnu::visibility("default")]] const char* symbol(void* const* arguments, const unsigned* shape) { \
    const auto body = [](void* const* each) { cupy_losses_simulator::invoke(&::__VA_ARGS__, each); };           \
    return cupy_losses_simulator::launch(body, arguments, shape);                                               \
  }
