// Every hardware-specific instruction. simulator/primitives.h implements the same names.
#pragma once
#include "core/types.cuh"

#ifdef CUPY_LOSSES_SIMULATOR
#include "simulator/primitives.h"
#else

// 2^x and 1/x within 2 units in the last place, one instruction each.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-22 near 1, and 2 units in the last place elsewhere.
DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 8e-6, as measured on an H100. PTX promises only 2^-11.
DEVICE float fast_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

DEVICE float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Two floats rounded into one word. The first argument only selects the type.
DEVICE u32 narrow_pair(f16, float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %2; cvt.rn.f16.f32 h, %1; mov.b32 %0, {l, h};}"
      : "=r"(word)
      : "f"(high), "f"(low));
#endif
  return word;
}
DEVICE u32 narrow_pair(bf16, float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return bf16_bits(low) | bf16_bits(high) << 16;
#endif
}

// A word moved up by fewer than 32 bits, which come from the top of another.
DEVICE u32 shifted_in(u32 word, u32 below, u32 bits) { return __funnelshift_l(below, word, bits); }

DEVICE int count_bits(u32 word) { return __popc(word); }

// Hides a word's history, so that the compiler unpacks it again instead of keeping the unpacked
// floats alive in twice the registers.
DEVICE void keep_packed(u32& word) { asm volatile("" : "+r"(word)); }

// A pointer moved by some bytes, hidden so that the compiler does not turn steps back into indices.
template <class T> DEVICE T* advance(T* pointer, i64 bytes) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
  return pointer;
}

// Accesses marked as a last use leave the cache first, which keeps it for data that is read again.
template <class Bits> DEVICE Bits load_bits(const Bits* from, bool last_use) { return last_use ? __ldcs(from) : *from; }
template <class Bits> DEVICE void store_bits(Bits* to, Bits bits) { __stcs(to, bits); }

// Copies 16 aligned bytes to shared memory. From sm_80 on they pass through no register, so any
// number can be in flight; the thread's copies have arrived after finish_copies.
DEVICE void start_copy(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  const u32 address = u32(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
#else
  *static_cast<uint4*>(shared) = __ldcs(static_cast<const uint4*>(global));
#endif
}
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// The value of the lane whose number differs in the bits of `mask`. The whole warp must call it.
template <class T> DEVICE T lane_exchange(const T& value, int mask) {
  struct Words { u32 word[sizeof(T) / 4]; };
  Words other = bit_cast<Words>(value);
#pragma unroll
  for (u32& word : other.word) word = __shfl_xor_sync(0xffffffffu, word, mask);
  return bit_cast<T>(other);
}

// Combines a value over each aligned group of kLanes lanes, and gives every lane the result.
// The whole warp must call it, and `combine` must be commutative.
template <int kLanes, class T, class Combine> DEVICE T lanes_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value = combine(value, lane_exchange(value, distance));
  return value;
}

// Later reads see whatever other blocks wrote before they released this value.
DEVICE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// Returns the value before. It releases earlier writes, and acquires as load_acquire does.
DEVICE u64 add_in_order(u64* to, u64 more) {
  asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], %0;" : "+l"(more) : "l"(to) : "memory");
  return more;
}

DEVICE char* dynamic_shared() {
  extern __shared__ __align__(16) char dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

// Clusters (sm_90 and later). The barrier's `.aligned` form needs a converged warp.
DEVICE void cluster_arrive() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}
DEVICE void cluster_wait() {
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}
// The same place in the dynamic shared memory of another block of the cluster.
template <class T> DEVICE T* cluster_peer(T* local, int rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}
// Stores at that place, more cheaply than through the pointer.
DEVICE void store_to_peer(float* local, int rank, float value) {
  asm volatile("{.reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; st.shared::cluster.f32 [at], %2;}" ::"r"(
                   u32(__cvta_generic_to_shared(local))),
               "r"(rank), "f"(value)
               : "memory");
}
DEVICE void store_to_peer(double* local, int rank, double value) { *cluster_peer(local, rank) = value; }

#endif
