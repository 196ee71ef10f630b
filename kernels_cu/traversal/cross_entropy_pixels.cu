// Cross-entropy where neighbouring positions lie side by side and the classes are planes apart,
// as in (N, C, H, W): a thread per pixel, or per few pixels, with its classes in registers.
//
// kSplit threads share a pixel, taking every kSplit-th class, kHeld at a time. If that does not
// cover the classes (kLooped), all but the last kHeld are read again for the gradient.
//
// Needs kSplit, kHeld, kSure (how many of those held are always classes), kLooped, kPacked (pixels per
// thread), kThreads and kResidentBlocks, and for single pixels kSingleThreads and kSingleBlocks. The
// loss is the `Math` of cross_entropy.cuh, or one that was defined before this file.
#include "math/softmax.cuh"

template <int N> constexpr int kLanes = (N > 1 ? kThreads : kSingleThreads) / kSplit;
constexpr int kRound = kSplit * kHeld;  // classes that a pixel's threads hold at once

DEVICE constexpr int bunch_of_at_most(int most) { return kHeld % most == 0 ? most : bunch_of_at_most(most - 1); }
constexpr int kBunch = bunch_of_at_most(10);  // classes that are unpacked at once

using ClassSums = Math::ClassSums<kHeld>;

template <int N> DEVICE int my_part() { return kSplit > 1 ? threadIdx.x / kLanes<N> : 0; }

// How many of first, first + kSplit, ... are classes.
DEVICE int classes_from(const Args& a, int first) { return (a.classes - first + kSplit - 1) / kSplit; }

// Steps through a thread's classes. Adding bytes takes half the instructions of indexing.
template <class T> struct Walk {
  T* at;
  i64 bytes;

  DEVICE Walk(const Args& a, T* array, Operand operand, const Offsets& offsets, int first)
      : at(array + offsets.of[operand] + first * a.class_stride[operand]),
        bytes(a.class_stride[operand] * i64(kSplit * sizeof(T))) {}
  DEVICE T* next() {
    T* now = at;
    at = advance(at, bytes);
    return now;
  }
};

template <int N> DEVICE void load_round(const Args& a, const Offsets& offsets, int first, Piece<N>* held) {
  Walk x(a, a.input, kInput, offsets, first);
  Walk y(a, a.target, kTarget, offsets, first);
  const int count = classes_from(a, first);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const Real* input = x.next();
    const Target* target = y.next();
    if (i < kSure || i < count) held[i].load(input, target, false);  // a hint measured slower
    else held[i] = Piece<N>::masked();
  }
}

// Classes `from` to `from + kCount` of those held, of one pixel.
template <int kCount, int N>
DEVICE Bunch<kCount, kSplit, false> unpack(const Args& a, const Piece<N>* held, int first, int from, int pixel) {
  Bunch<kCount, kSplit, false> bunch = {first + from * kSplit, classes_from(a, first) - from, kSure - from};
#pragma unroll
  for (int i = 0; i < kCount; ++i) bunch.set(i, held[from + i], pixel);
  return bunch;
}

template <int N>
DEVICE void store_round(const Args& a, const Offsets& offsets, int first, const Math::Gradient* gradients,
                        Piece<N>* held) {
  Walk to_x(a, a.input_grad, kInputGrad, offsets, first);
  Walk to_y(a, a.target_grad, kTargetGrad, offsets, first);
  const int count = classes_from(a, first);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (i >= kSure && i >= count) break;
    held[i].x.forget_unpacked();
    Acc x[N], y[N];
#pragma unroll
    for (int p = 0; p < N; ++p) {
      auto bunch = unpack<1>(a, held, first, i, p);
      gradients[p].apply(a, bunch);
      x[p] = bunch.x[0], y[p] = bunch.y[0];
    }
    if (!kSoft || a.input_grad) Vector<Real, N>::round(x).store(to_x.next());
    if constexpr (kSoft) {
      if (a.target_grad) Vector<Target, N>::round(y).store(to_y.next());
    }
  }
}

template <int N>
DEVICE void tally_round(const Args& a, int first, const Math::Gradient* gradients, Piece<N>* held, ClassSums& sums) {
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    held[i].x.forget_unpacked();
#pragma unroll
    for (int p = 0; p < N; ++p) {
      auto bunch = unpack<1>(a, held, first, i, p);
      gradients[p].apply(a, bunch);
      sums.add(i, bunch.x[0], bunch.y[0]);
    }
  }
}

// As a tree, whose branches overlap their waits: the rest of the block is idle meanwhile.
template <int kParts, int N> DEVICE Math::Stats merge_parts(const Args& a, const Math::Stats* first) {
  if constexpr (kParts == 1) {
    return *first;
  } else {
    constexpr int kEach = smaller(kParts / 2, 8);
    Math::Stats merged = merge_parts<kEach, N>(a, first);
#pragma unroll 1
    for (int part = kEach; part < kParts; part += kEach)
      merged.merge(a, merge_parts<kEach, N>(a, first + part * kLanes<N>));
    return merged;
  }
}

// Gives each of the threads that share a pixel the statistics of all its classes.
template <int N> DEVICE void merge_split(const Args& a, Math::Stats* stats) {
  if constexpr (kSplit > 1) {
    const int lane = threadIdx.x % kLanes<N>, part = my_part<N>();
    // The parts, then the merged statistics: the barriers also keep successive steps apart.
    const auto shared = reinterpret_cast<Math::Stats(*)[kSplit + 1][kLanes<N>]>(dynamic_shared());
#pragma unroll
    for (int p = 0; p < N; ++p) shared[p][part][lane] = stats[p];
    __syncthreads();  // every part is in place
    for (int p = part; p < N; p += kSplit) shared[p][kSplit][lane] = merge_parts<kSplit, N>(a, &shared[p][0][lane]);
    __syncthreads();  // every pixel is merged
#pragma unroll
    for (int p = 0; p < N; ++p) stats[p] = shared[p][kSplit][lane];
  }
}

template <int N>
DEVICE void process_pixels(const Args& a, const Range& range, i64 number, bool exists, double& loss_sum,
                           ClassSums& sums) {
  const int part = my_part<N>();
  const int last_round = part + (kLooped ? (a.classes - 1) / kRound * kRound : 0);
  const Offsets offsets = locate(a.positions, number);

  // The first loads leave before the labels are needed, so that the two waits overlap.
  Piece<N> held[kHeld] = {};
  if (exists) load_round(a, offsets, kLooped && has_totals(a) ? last_round : part, held);

  Position at[N];
  Math::Totals totals[N];
#pragma unroll
  for (int p = 0; p < N; ++p) {
    at[p] = Position(a, (N > 1 ? number : offsets.of[kResult]) + p, exists);
    at[p].group = range.group;
  }

  if (kLooped && has_totals(a)) {
#pragma unroll
    for (int p = 0; p < N; ++p) totals[p] = {at[p].saved_totals(a)};
  } else {
    Math::Stats stats[N];
#pragma unroll
    for (int p = 0; p < N; ++p) stats[p] = Math::Stats::empty();
#pragma unroll 1
    for (int first = part; first <= last_round; first += kRound) {
      if (kLooped && exists && first != part) load_round(a, offsets, first, held);
#pragma unroll
      for (int from = 0; from < kHeld; from += kBunch) {
#pragma unroll
        for (int p = 0; p < N; ++p) stats[p].add(a, at[p], unpack<kBunch>(a, held, first, from, p));
      }
      if (!kLooped) break;
    }
    merge_split<N>(a, stats);
#pragma unroll
    for (int p = 0; p < N; ++p) totals[p] = stats[p].finish(a, at[p], exists && part == p % kSplit, loss_sum);
  }

  if (!Math::kTallies && (!wants_gradient(a) || !exists)) return;
  Math::Gradient gradients[N];
#pragma unroll
  for (int p = 0; p < N; ++p) gradients[p] = Math::Gradient(a, at[p], totals[p]);
#pragma unroll 1
  for (int first = last_round; first >= 0; first -= kRound) {
    if (kLooped && exists && first != last_round) load_round(a, offsets, first, held);
    if constexpr (Math::kTallies) {
      tally_round(a, first, gradients, held, sums);
      if (kLooped) sums.hand_in<1, true>(a, range, first, kSplit);
    } else {
      store_round(a, offsets, first, gradients, held);
    }
    if (!kLooped) break;
  }
}

template <int N> DEVICE void process_all(const Args& a) {
  Math::each_range(a, [&](const Range& range, double& loss_sum) {
    ClassSums sums = {};
    for (i64 first = range.begin + range.block * kLanes<N> * N; first < range.end;
         first += range.blocks * kLanes<N> * N) {
      // Threads past the end still take part in their block's barriers.
      const i64 number = first + threadIdx.x % kLanes<N> * N;
      const bool exists = number < range.end;
      process_pixels<N>(a, range, exists ? number : first, exists, loss_sum, sums);
    }
    if (!kLooped) sums.hand_in<1, false>(a, range, my_part<N>(), kSplit);
  });
}

// Both forms are compiled together, so that a new image size never waits for the compiler.

// Where every run of kPacked pixels is contiguous and aligned, and the positions are in C order.
extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    cross_entropy_packed(const __grid_constant__ Args a) {
  process_all<kPacked>(a);
}

// Any strides.
extern "C" __global__ void __launch_bounds__(kSingleThreads, kSingleBlocks)
    cross_entropy(const __grid_constant__ Args a) {
  process_all<1>(a);
}
