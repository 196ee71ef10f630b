// The traversal for positions that lie side by side, with their columns planes apart, as in (N, C, H, W): a thread for
// each pixel, or for a few, with its columns in registers.
//
// kSplit threads share a pixel, taking every kSplit-th column, kHeld at a time. If that does not cover the columns
// (kLooped), all but the last kHeld are read again for the gradient. A thread has more than one pixel only where such
// runs are contiguous and aligned, and the positions are in C order.
#pragma once
#include "core/contract.cuh"

template <class Policy, class Math> struct Pixels {
  using Args = typename Math::Args;
  using Stats = typename Math::Stats;
  using Gradient = typename Math::Gradient;

  static constexpr int N = Policy::kPixels, kSplit = Policy::kSplit, kHeld = Policy::kHeld;
  static constexpr int kSure = Policy::kSure;  // how many of those held are always columns
  static constexpr bool kLooped = Policy::kLooped;
  static constexpr int kLanes = Policy::kThreads / kSplit, kRound = kSplit * kHeld;
  static constexpr int kUnpacked = largest_divisor(kHeld, 10);  // columns at a time
  using ColumnSums = typename Math::template ColumnSums<kHeld>;

  static DEVICE int my_part() { return kSplit > 1 ? threadIdx.x / kLanes : 0; }

  // How many of first, first + kSplit, ... are columns.
  static DEVICE int columns_from(const Args& a, int first) { return (a.columns - first + kSplit - 1) / kSplit; }

  // Steps through a thread's columns of one operand. Adding bytes takes half the instructions of indexing.
  struct Walk {
    char* at;
    i64 bytes;

    template <class T>
    DEVICE void start(const Args& a, const T* array, int operand, const Offsets& offsets, int first) {
      at = reinterpret_cast<char*>(const_cast<T*>(array) + offsets.of[operand] + first * a.column_stride[operand]);
      bytes = a.column_stride[operand] * i64(kSplit * sizeof(T));
    }
    template <class T> DEVICE T* next() {
      T* now = reinterpret_cast<T*>(at);
      at = advance(at, bytes);
      return now;
    }
  };

  static DEVICE void load(const Args& a, const Offsets& offsets, int first, Vectors<N>* held) {
    Walk from[kArrays];
    for_indices<kArrays>([&](auto k) { from[k].start(a, input_of<k>(a), k, offsets, first); });
    const int count = columns_from(a, first);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      for_indices<kArrays>([&](auto k) {
        auto& vector = held[i].template of<k>();
        const auto* at = from[k].template next<typename Variable<k>::Type>();
        if (i < kSure || i < count) vector = vector.load(at, false);  // a hint measured slower
        else vector = vector.filled(Math::padding(k));
      });
    }
  }

  // Columns `from` to `from + kCount` of those held, of one pixel.
  template <int kCount> static DEVICE auto unpack(const Args& a, Vectors<N>* held, int first, int from, int pixel) {
    Fragment<kCount, kSplit, false> fragment = {first + from * kSplit, columns_from(a, first) - from, kSure - from};
#pragma unroll
    for (int i = 0; i < kCount; ++i) fragment.set(i, held[from + i], pixel);
    return fragment;
  }

  // As a tree, whose branches overlap their waits: the rest of the block is idle meanwhile.
  template <int kParts, class S> static DEVICE S merge_parts(const Args& a, const S* first) {
    if constexpr (kParts == 1) {
      return *first;
    } else {
      constexpr int kEach = smaller(kParts / 2, 8);
      S merged = merge_parts<kEach>(a, first);
#pragma unroll 1
      for (int part = kEach; part < kParts; part += kEach)
        merged.merge(a, merge_parts<kEach>(a, first + part * kLanes));
      return merged;
    }
  }

  // Gives each of the threads that share a pixel the statistics of all its columns, and leaves the last round held.
  // add(p, fragment) adds to those of pixel p.
  template <class S, class Add>
  static DEVICE void sum_columns(const Args& a, const Offsets& offsets, bool exists, int last_round, Vectors<N>* held,
                                 S* stats, Add add) {
    const int lane = threadIdx.x % kLanes, part = my_part();
#pragma unroll
    for (int p = 0; p < N; ++p) stats[p] = S::empty();
#pragma unroll 1
    for (int first = part; first <= last_round; first += kRound) {
      if (kLooped && exists && first != part) load(a, offsets, first, held);
#pragma unroll
      for (int from = 0; from < kHeld; from += kUnpacked) {
#pragma unroll
        for (int p = 0; p < N; ++p) add(p, unpack<kUnpacked>(a, held, first, from, p));
      }
      if (!kLooped) break;
    }
    if constexpr (kSplit > 1) {
      // The parts, then the merged statistics: the barriers also keep successive steps apart.
      const auto shared = reinterpret_cast<S(*)[kSplit + 1][kLanes]>(dynamic_shared());
#pragma unroll
      for (int p = 0; p < N; ++p) shared[p][part][lane] = stats[p];
      __syncthreads();  // every part is in place
      for (int p = part; p < N; p += kSplit) shared[p][kSplit][lane] = merge_parts<kSplit>(a, &shared[p][0][lane]);
      __syncthreads();  // every pixel is merged
#pragma unroll
      for (int p = 0; p < N; ++p) stats[p] = shared[p][kSplit][lane];
      if constexpr (Math::kSumsTwice) __syncthreads();  // the next sums have another layout
    }
  }

  static DEVICE void write(const Args& a, const Offsets& offsets, int first, const typename Math::Position* at,
                           const Gradient* gradients, Vectors<N>* held, ThreadSums& sums, ColumnSums& columns) {
    Walk to[kArrays];
    for_indices<kArrays>(
        [&](auto k) { to[k].start(a, gradient_of<k>(a), Variable<k>::kGradientOperand, offsets, first); });
    const int count = columns_from(a, first);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (!Math::kSumsColumns && i >= kSure && i >= count) break;
      held[i].forget_unpacked();
      Acc values[kArrays][N];
#pragma unroll
      for (int p = 0; p < N; ++p) {
        auto fragment = unpack<1>(a, held, first, i, p);
        differentiate<Math>(a, at[p].kept(), gradients[p], fragment, sums);
        if constexpr (Math::kSumsColumns) columns.add(i, at[p], fragment, 0);
        for_indices<kArrays>([&](auto k) { values[k][p] = fragment.value[k][0]; });
      }
      for_indices<kArrays>([&](auto k) {
        using T = typename Variable<k>::GradType;
        if (!Math::kSumsColumns && is_wanted<k>(a)) Vector<T, N>::round(values[k]).store(to[k].template next<T>());
      });
    }
  }

  static DEVICE void process_pixels(const Args& a, const Range& range, i64 number, bool exists, ThreadSums& sums,
                                    ColumnSums& columns) {
    const int part = my_part(), last_round = part + (kLooped ? (a.columns - 1) / kRound * kRound : 0);
    const Offsets offsets = locate(a.positions, number);
    const bool has_totals = kLooped && Math::has_totals(a);
    const auto is_writer = [&](int p) { return exists && part == p % kSplit; };

    // The first loads leave before the positions' own are needed, so that the two waits overlap.
    Vectors<N> held[kHeld] = {};
    if (exists) load(a, offsets, has_totals ? last_round : part, held);

    typename Math::Position at[N];
    typename Math::Totals totals[N];
#pragma unroll
    for (int p = 0; p < N; ++p) {
      Offsets own = offsets;
      for_indices<kVariables>([&](auto k) { own.of[k] += p * a.positions.axis[a.positions.rank - 1].stride[k]; });
      if (N > 1) own.of[kResult] = number + p;
      at[p] = {a, typename Math::Given(a, own), exists, range.group};
    }

    if (has_totals) {
      if constexpr (Math::kSavesTotals) for_indices<N>([&](auto p) { totals[p] = Math::saved_totals(a, at[p]); });
    } else {
      Stats stats[N];
      sum_columns(a, offsets, exists, last_round, held, stats,
                  [&](int p, const auto& some) { stats[p].add(a, at[p], some); });
#pragma unroll
      for (int p = 0; p < N; ++p) totals[p] = stats[p].finish(a, at[p], is_writer(p), sums);
    }
    if constexpr (Math::kSumsTwice) {
      typename Math::SecondSums second[N];
      if (kLooped && exists) load(a, offsets, part, held);
      for_indices<kHeld>([&](auto i) { held[i].forget_unpacked(); });
      sum_columns(a, offsets, exists, last_round, held, second,
                  [&](int p, const auto& some) { second[p].add(a, at[p], totals[p], some); });
#pragma unroll
      for (int p = 0; p < N; ++p) second[p].finish(a, at[p], totals[p], is_writer(p), sums);
    }

    if (!Math::kSumsColumns && (!wants_gradient(a) || !exists)) return;
    Gradient gradients[N];
#pragma unroll
    for (int p = 0; p < N; ++p) gradients[p] = Gradient(a, at[p], totals[p], is_writer(p), sums);
#pragma unroll 1
    for (int first = last_round; first >= 0; first -= kRound) {
      if (kLooped && exists && first != last_round) load(a, offsets, first, held);
      write(a, offsets, first, at, gradients, held, sums, columns);
      if constexpr (Math::kSumsColumns && kLooped) columns.template flush<1, true>(a, range, first, kSplit);
      if (!kLooped) break;
    }
  }

  static DEVICE void run(const Args& a) {
    Math::template each_range<1, false>(a, [&](const Range& range, ThreadSums& sums) {
      ColumnSums columns = {};
      for (i64 first = range.begin + range.block * kLanes * N; first < range.end; first += range.blocks * kLanes * N) {
        // Threads past the end still take part in their block's barriers.
        const i64 number = first + threadIdx.x % kLanes * N;
        const bool exists = number < range.end;
        process_pixels(a, range, exists ? number : first, exists, sums, columns);
      }
      if constexpr (Math::kSumsColumns && !kLooped) columns.template flush<1, false>(a, range, my_part(), kSplit);
    });
  }
};
