// Cross-entropy where neighbouring positions lie side by side and the classes are planes apart,
// as in (N, C, H, W): a thread per pixel, or per few pixels, with its classes in registers.
//
// kSplit threads share a pixel, taking every kSplit-th class, kHeld at a time. If that does not
// cover the classes (kLooped), all but the last kHeld are read again for the gradient.
//
// Needs kThreads, kSplit, kHeld, kLooped, kPacked (pixels per thread) and kResidentBlocks.
#include "cross_entropy.cuh"

constexpr int kLanes = kThreads / kSplit;
constexpr int kRound = kSplit * kHeld;              // classes that a pixel's threads hold at once
constexpr int kBunch = kHeld % 4 == 0 ? 4 : kHeld;  // classes that are unpacked at once

// How many of first, first + kSplit, ... are classes.
DEVICE int classes_from(const Args& a, int first) { return (a.classes - first + kSplit - 1) / kSplit; }

template <int N>
DEVICE void load_round(const Args& a, const Offsets& offsets, int first, bool last_use, Piece<N>* held) {
  i64 x = offsets.of[kInput] + first * a.class_stride[kInput];
  i64 y = offsets.of[kTarget] + first * a.class_stride[kTarget];
  const int count = classes_from(a, first);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (i < count) held[i].load(a, x, y, last_use);
    x += kSplit * a.class_stride[kInput];
    y += kSplit * a.class_stride[kTarget];
  }
}

template <int N> DEVICE Bunch<kBunch, kSplit> unpack(const Args& a, const Piece<N>* pieces, int pixel, int first) {
  Bunch<kBunch, kSplit> bunch = {first, classes_from(a, first)};
#pragma unroll
  for (int i = 0; i < kBunch; ++i) bunch.set(i, pieces[i], pixel);
  return bunch;
}

template <int N>
DEVICE void store_round(const Args& a, const Offsets& offsets, int first, const Gradient* gradients, Piece<N>* held) {
  i64 to_x = offsets.of[kInputGrad] + first * a.class_stride[kInputGrad];
  i64 to_y = offsets.of[kTargetGrad] + first * a.class_stride[kTargetGrad];
  const int count = classes_from(a, first);
#pragma unroll
  for (int b = 0; b < kHeld; b += kBunch) {
    if (b >= count) break;
    Acc x[kBunch][N], y[kBunch][N];
#pragma unroll
    for (int i = 0; i < kBunch; ++i) held[b + i].forget_unpacked();
#pragma unroll
    for (int p = 0; p < N; ++p) {
      auto bunch = unpack(a, held + b, p, first + b * kSplit);
      gradients[p].apply(a, bunch);
#pragma unroll
      for (int i = 0; i < kBunch; ++i) x[i][p] = bunch.x[i], y[i][p] = bunch.y[i];
    }
#pragma unroll
    for (int i = 0; i < kBunch; ++i) {
      if (b + i < count) {
        if (!kSoft || a.input_grad) Pack<Real, N>::round(x[i]).store(a.input_grad + to_x);
        if constexpr (kSoft) {
          if (a.target_grad) Pack<Target, N>::round(y[i]).store(a.target_grad + to_y);
        }
      }
      to_x += kSplit * a.class_stride[kInputGrad];
      to_y += kSplit * a.class_stride[kTargetGrad];
    }
  }
}

// Gives each of the threads that share a pixel the statistics of all its classes.
template <int N> DEVICE void merge_split(Stats* stats) {
  if constexpr (kSplit > 1) {
    const int lane = threadIdx.x % kLanes, part = threadIdx.x / kLanes;
    const auto shared = reinterpret_cast<Stats(*)[kSplit][kLanes]>(dynamic_shared());
#pragma unroll
    for (int p = 0; p < N; ++p) shared[p][part][lane] = stats[p];
    __syncthreads();  // every part is in place
    for (int p = part; p < N; p += kSplit) {
      Stats merged = shared[p][0][lane];
#pragma unroll
      for (int other = 1; other < kSplit; ++other) merged.merge(shared[p][other][lane]);
      shared[p][0][lane] = merged;
    }
    __syncthreads();  // every pixel is merged
#pragma unroll
    for (int p = 0; p < N; ++p) stats[p] = shared[p][0][lane];
    __syncthreads();  // all have read before the next pixels' parts arrive
  }
}

template <int N> DEVICE void process_pixels(const Args& a, i64 number, bool exists, double& loss_sum) {
  const int part = threadIdx.x / kLanes;
  const int last_round = part + (kLooped ? (a.classes - 1) / kRound * kRound : 0);
  const Offsets offsets = locate(a.positions, number);

  // The first loads leave before the labels are needed, so that the two waits overlap.
  Piece<N> held[kHeld] = {};
  const bool reads_once = !kLooped || !wants_gradient(a) || has_totals(a);
  if (exists) load_round(a, offsets, has_totals(a) ? last_round : part, reads_once, held);

  const i64* next = a.positions.axis[a.positions.rank - 1].stride;
  Position at[N];
  Totals totals[N];
#pragma unroll
  for (int p = 0; p < N; ++p) {
    at[p] = Position(a, offsets.of[kTarget] + p * next[kTarget], offsets.of[kResult] + p * next[kResult], exists);
  }

  if (kLooped && has_totals(a)) {
#pragma unroll
    for (int p = 0; p < N; ++p) totals[p] = at[p].saved_totals(a);
  } else {
    Stats stats[N];
#pragma unroll
    for (int p = 0; p < N; ++p) stats[p] = Stats::empty();
#pragma unroll 1
    for (int first = part; first <= last_round; first += kRound) {
      if (exists && first != part) load_round(a, offsets, first, reads_once, held);
#pragma unroll
      for (int b = 0; b < kHeld; b += kBunch) {
        if (first + b * kSplit >= a.classes) break;
#pragma unroll
        for (int p = 0; p < N; ++p) stats[p].add(a, at[p].label, unpack(a, held + b, p, first + b * kSplit));
      }
    }
    merge_split<N>(stats);
#pragma unroll
    for (int p = 0; p < N; ++p) totals[p] = stats[p].finish(a, at[p], exists && part == p % kSplit, loss_sum);
  }

  if (!wants_gradient(a) || !exists) return;
  Gradient gradients[N];
#pragma unroll
  for (int p = 0; p < N; ++p) gradients[p] = Gradient(a, at[p], totals[p]);
#pragma unroll 1
  for (int first = last_round; first >= 0; first -= kRound) {
    if (first != last_round) load_round(a, offsets, first, true, held);
    store_round(a, offsets, first, gradients, held);
    if (!kLooped) break;
  }
}

template <int N> DEVICE void process_all(const Args& a) {
  if (gradient_is_ready(a)) return;
  double loss_sum = 0;
  const i64 step = i64(gridDim.x) * kLanes * N;
  for (i64 first = i64(blockIdx.x) * kLanes * N; first < a.positions.count; first += step) {
    // Threads past the end still take part in their block's barriers.
    const i64 number = first + threadIdx.x % kLanes * N;
    const bool exists = number < a.positions.count;
    process_pixels<N>(a, exists ? number : first, exists, loss_sum);
  }
  store_block_loss<false>(a, loss_sum);
}

// Both forms are compiled together, so that a new image size never waits for the compiler.

// Where every run of kPacked pixels is contiguous and aligned.
extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
cross_entropy_packed(const __grid_constant__ Args a) { process_all<kPacked>(a); }

// Any strides.
extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
cross_entropy(const __grid_constant__ Args a) { process_all<1>(a); }
