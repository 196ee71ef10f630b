// The traversal for short rows that follow each other without gaps, as in channels-last images.
//
// Such rows straddle 16-byte boundaries. So a block copies a tile of `on_chip` whole rows of each array to shared
// memory in wide accesses, turns each row into its gradient there, and copies the tile out again. A gradient therefore
// has the type of its array.
//
// Either kSplit neighbouring lanes hold a row in registers, each taking every kSplit-th column, or (kLooped) one thread
// goes along it in runs of kHeld, which end with one of kTail.
#pragma once
#include "core/contract.cuh"

template <class Policy, class Math> struct Tiles {
  using Args = typename Math::Args;

  static constexpr int kThreads = Policy::kThreads, kSplit = Policy::kSplit, kHeld = Policy::kHeld,
                       kTail = Policy::kTail;
  static constexpr int kRowsAtOnce = kThreads / kSplit;
  static constexpr bool kLooped = Policy::kLooped;
  using ColumnSums = typename Math::template ColumnSums<kHeld>;
  static_assert(!kLooped || (kSplit == 1 && !Math::kSumsColumns), "a thread goes along a row alone");

  // A tile's bytes are a multiple of 16, which aligns the next one.
  template <int k> static DEVICE auto* tile_of(const Args& a) {
    using T = typename Variable<k>::Type;
    if constexpr (k == 0) return reinterpret_cast<T*>(dynamic_shared());
    else return reinterpret_cast<T*>(tile_of<k - 1>(a) + a.on_chip * a.columns);
  }

  // The tile is in place after finish_copies and a barrier.
  template <class T> static DEVICE void copy_in(const T* from, T* tile, int count) {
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

  template <class T> static DEVICE void copy_out(const T* tile, T* to, int count) {
    constexpr int kWidth = 16 / sizeof(T);
    using Wide = Vector<T, kWidth>;
    const int vectors = Wide::is_aligned(to) ? count / kWidth : 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < vectors; i += kThreads)
      Wide(reinterpret_cast<const Wide*>(tile)[i]).store(to + i * kWidth);
#pragma unroll 1
    for (int i = vectors * kWidth + threadIdx.x; i < count; i += kThreads) to[i] = tile[i];
  }

  // A thread's columns of a row, which starts at element `start` of the tile.
  struct HeldRow {
    const Args& a;
    int start;
    Fragment<kHeld, kSplit, false> held;

    DEVICE HeldRow(const Args& a, int start, bool exists) : a(a), start(start) {
      held.first = threadIdx.x % kSplit, held.count = (a.columns - held.first + kSplit - 1) / kSplit,
      held.sure = Policy::kSure;
      if (!exists) return;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        for_indices<kArrays>([&](auto k) {
          held.value[k][i] = held.has(i) ? Acc(widen((tile_of<k>(a) + start)[held.column(i)])) : Math::padding(k);
        });
      }
    }

    template <class Visit> DEVICE void each(Visit visit) { visit(held); }

    template <class AnyFragment> DEVICE void store(const AnyFragment& fragment) const {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (!fragment.has(i)) break;
        for_indices<kArrays>([&](auto k) {
          if (is_wanted<k>(a)) put(tile_of<k>(a) + start + fragment.column(i), fragment.value[k][i]);
        });
      }
    }
  };

  struct LoopedRow {
    const Args& a;
    int start;

    DEVICE LoopedRow(const Args& a, int start, bool) : a(a), start(start) {}

    // N elements, with the alignment that all runs of such rows have.
    template <class T, int N> struct alignas(widest_access((kHeld | kTail | 16) * sizeof(T))) Run { T of[N]; };
    template <int k, int N> DEVICE auto& run_at(int column) const {
      return *reinterpret_cast<Run<typename Variable<k>::Type, N>*>(tile_of<k>(a) + (start + column));
    }

    template <int N, class Visit> DEVICE void visit_run(int column, Visit visit) const {
      Vectors<N> vectors;
      for_indices<kArrays>([&](auto k) {
        const auto run = this->template run_at<k, N>(column);
        vectors.template of<k>() = vectors.template of<k>().gather(run.of, 1);
      });
      Fragment<N, 1, true> fragment = {column, N, N};
#pragma unroll
      for (int i = 0; i < N; ++i) fragment.set(i, vectors, i);
      visit(fragment);
    }

    template <class Visit> DEVICE void each(Visit visit) const {
#pragma unroll 1
      for (int column = 0; column < a.columns - kTail; column += kHeld) visit_run<kHeld>(column, visit);
      if constexpr (kTail > 0) visit_run<kTail>(a.columns - kTail, visit);
    }

    template <int N> DEVICE void store(const Fragment<N, 1, true>& fragment) const {
      for_indices<kArrays>([&](auto k) {
        if (!is_wanted<k>(a)) return;
        Run<typename Variable<k>::Type, N> run;
        Vector<typename Variable<k>::Type, N>::round(fragment.value[k]).scatter(run.of, 1);
        this->template run_at<k, N>(fragment.first) = run;
      });
    }
  };

  static DEVICE void process_row(const Args& a, const typename Math::Position& at, int number, bool exists,
                                 ThreadSums& sums, ColumnSums& columns) {
    Choose<kLooped, LoopedRow, HeldRow> row(a, number * a.columns, exists);
    const bool is_writer = exists && threadIdx.x % kSplit == 0, is_read = !kLooped || at.kept();
    auto stats = Math::Stats::empty();
    if (is_read) row.each([&](const auto& fragment) { stats.add(a, at, fragment); });
    if constexpr (kSplit > 1) stats.template merge_lanes<kSplit>(a);
    auto totals = stats.finish(a, at, is_writer, sums);
    if constexpr (Math::kSumsTwice) {
      auto second = Math::SecondSums::empty();
      if (is_read) row.each([&](const auto& fragment) { second.add(a, at, totals, fragment); });
      if constexpr (kSplit > 1) second.template merge_lanes<kSplit>(a);
      second.finish(a, at, totals, is_writer, sums);
    }
    if (!differentiates<Math>(a) || !exists) return;
    const typename Math::Gradient gradient(a, at, totals, is_writer, sums);
    row.each([&](auto& fragment) {
      differentiate<Math>(a, at.kept(), gradient, fragment, sums);
      if constexpr (Math::kSumsColumns) {
#pragma unroll
        for (int i = 0; i < kHeld && fragment.has(i); ++i) columns.add(i, at, fragment, i);
      } else {
        row.store(fragment);
      }
    });
  }

  static DEVICE void process_tile(const Args& a, const Range& range, i64 first, int rows, ThreadSums& sums,
                                  ColumnSums& columns) {
    const int my_row = threadIdx.x / kSplit;
    const auto given = [&](int row) {
      const i64 number = first + smaller(row, rows - 1);
      Offsets offsets = locate(a.positions, number);
      if (Policy::kInOrder) offsets.of[kResult] = number;
      return typename Math::Given(a, offsets);
    };
    // What a position is given is asked for one step ahead, so that its wait overlaps other work.
    auto next = given(my_row);
    for_indices<kArrays>([&](auto k) { copy_in(input_of<k>(a) + first * a.columns, tile_of<k>(a), rows * a.columns); });
    finish_copies();
    __syncthreads();  // the tiles are in place
#pragma unroll 1
    for (int done = 0; done < rows; done += kRowsAtOnce) {
      // Lanes past the last row still take part in their warp's shuffles.
      const int row = done + my_row;
      const typename Math::Position at(a, next, row < rows, range.group);
      next = given(row + kRowsAtOnce);
      process_row(a, at, row, row < rows, sums, columns);
    }
    __syncthreads();  // every row is done
    if (!wants_gradient(a)) return;
    for_indices<kArrays>([&](auto k) {
      auto* to = reinterpret_cast<typename Variable<k>::Type*>(gradient_of<k>(a));
      if (is_wanted<k>(a)) copy_out(tile_of<k>(a), to + first * a.columns, rows * a.columns);
    });
    __syncthreads();  // the tiles have left before the next arrive
  }

  static DEVICE void run(const Args& a) {
    Math::template each_range<1, false>(a, [&](const Range& range, ThreadSums& sums) {
      ColumnSums columns = {};
      for (i64 first = range.begin + range.block * a.on_chip; first < range.end; first += range.blocks * a.on_chip) {
        process_tile(a, range, first, int(smaller(i64(a.on_chip), range.end - first)), sums, columns);
      }
      if constexpr (Math::kSumsColumns) columns.template flush<kSplit, false>(a, range, threadIdx.x % kSplit, kSplit);
    });
  }
};
