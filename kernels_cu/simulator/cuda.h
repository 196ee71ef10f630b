// The part of the CUDA language that the kernels use, for a host compiler.
#pragma once
#include "simulator/runtime.h"

#define CUPY_LOSSES_SIMULATOR

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
// A CPU thread runs one block at a time, except in a cluster, which must use dynamic shared memory.
#define __shared__ static __thread

#define threadIdx cupy_losses_simulator::running.thread
#define blockIdx cupy_losses_simulator::running.block
#define blockDim cupy_losses_simulator::running.block_size
#define gridDim cupy_losses_simulator::running.grid_size

// Declared here because <cmath> would double the compile time.
extern "C" {
void* memcpy(void*, const void*, __SIZE_TYPE__) noexcept;
double exp(double) noexcept, log1p(double) noexcept, tanh(double) noexcept, fabs(double) noexcept;
float log1pf(float) noexcept, fabsf(float) noexcept, copysignf(float, float) noexcept;
}
__forceinline__ float fmaxf(float a, float b) { return a != a ? b : b > a ? b : a; }
__forceinline__ double fmax(double a, double b) { return a != a ? b : b > a ? b : a; }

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

template <class T> T atomicAdd(T* at, int more) { return __atomic_fetch_add(at, more, __ATOMIC_RELAXED); }
template <class T> T atomicCAS(T* at, T expected, T desired) {
  return __sync_val_compare_and_swap(at, expected, desired);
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

#define CUPY_LOSSES_EXPORT(kernel)                                                          \
  extern "C" const char* simulate_##kernel(void* const* arguments, const unsigned* shape) { \
    using namespace cupy_losses_simulator;                                                  \
    return launch([](void* const* each) { invoke(kernel, each); }, arguments, shape);       \
  }
