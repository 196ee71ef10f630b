// Sums an array over some of its dimensions, in a fixed order: the gradient of a broadcast.
//
// A block is `lanes` threads across the results, by the rest of its threads across the terms. Where
// few results have many terms, `parts` blocks share each, and a second launch adds those up.
//
// Needs the types In, Out and Acc, kThreads, and kWidth: the results that a thread reads together
// where they are contiguous and aligned.
#include "core/positions.cuh"
#include "core/vector.cuh"

struct SumArgs {
  Positions<1> results;  // offsets into the input, in the order of the output
  Positions<1> terms;
  i64 lanes;
  i64 lanes_are_inner;  // whether neighbouring threads take neighbouring results, or terms
  i64 parts;
  const void* source;
  void* to;  // `parts` outputs, one after another
};

template <class From, class To, int N> DEVICE void sum(const SumArgs& a) {
  constexpr int kInFlight = 4;
  __shared__ Acc shared[N][kThreads];
  const int lanes = int(a.lanes), depth = kThreads / lanes;
  const int lane = a.lanes_are_inner ? threadIdx.x % lanes : threadIdx.x / depth;
  const int level = a.lanes_are_inner ? threadIdx.x / lanes : threadIdx.x % depth;
  const i64 groups = (a.results.count / N + lanes - 1) / lanes, step = a.parts * depth;
  for (i64 block = blockIdx.x; block < groups * a.parts; block += gridDim.x) {
    const i64 part = block / groups, result = (block % groups * lanes + lane) * N;
    const bool exists = result < a.results.count;
    const From* from = static_cast<const From*>(a.source) + locate(a.results, exists ? result : 0).of[0];
    Acc sums[N] = {};
    for (i64 first = part * depth + level; exists && first < a.terms.count; first += kInFlight * step) {
      Vector<From, N> loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const i64 term = first + i * step;
        if (term < a.terms.count) loaded[i] = loaded[i].load(from + locate(a.terms, term).of[0], false);
      }
#pragma unroll
      for (int n = 0; n < N; ++n) {
        Acc some = 0;
#pragma unroll
        for (const auto& vector : loaded) some += vector.template get<Acc>(n);
        sums[n] += some;
      }
    }

    const int below = a.lanes_are_inner ? lanes : 1;  // the distance to the thread a level down
    for (int half = depth / 2; half > 0; half /= 2) {
      // Each slot is written once, so one barrier a round is enough.
      if (level >= half && level < 2 * half) {
#pragma unroll
        for (int n = 0; n < N; ++n) shared[n][threadIdx.x] = sums[n];
      }
      __syncthreads();
      if (level < half) {
#pragma unroll
        for (int n = 0; n < N; ++n) sums[n] += shared[n][threadIdx.x + half * below];
      }
    }
    if (exists && level == 0)
      Vector<To, N>::round(sums).store(static_cast<To*>(a.to) + part * a.results.count + result);
    __syncthreads();  // the slots have been read before the next results use them
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) sum_whole(const __grid_constant__ SumArgs a) {
  sum<In, Out, kWidth>(a);
}
extern "C" __global__ void __launch_bounds__(kThreads) sum_parts(const __grid_constant__ SumArgs a) {
  sum<In, Acc, kWidth>(a);
}
extern "C" __global__ void __launch_bounds__(kThreads) join_parts(const __grid_constant__ SumArgs a) {
  sum<Acc, Out, 1>(a);
}
