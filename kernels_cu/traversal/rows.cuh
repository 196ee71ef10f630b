// The traversal for arrays whose rows lie side by side: a group of threads for each row.
//
// A group is a few lanes, a warp, a block or a cluster of blocks. Each thread reads its share of the row in 16-byte
// vectors, kHeld at a time. Until the gradient is written, the last kHeld stay in registers and the first `on_chip` in
// shared memory. Any between them are read again, newest first, because those are the likeliest to be still in L2.
//
// Rows may also run across planes, as the channels of (N, C, H, W) do. Then neighbouring lanes take neighbouring rows,
// and a group has threads in several warps or, if rows are few, in several blocks.
#pragma once
#include "core/contract.cuh"

template <class Policy, class Math> struct Rows {
  using Args = typename Math::Args;
  using Position = typename Math::Position;
  using Stats = typename Math::Stats;
  using Totals = typename Math::Totals;
  using Gradient = typename Math::Gradient;

  static constexpr int kThreads = Policy::kThreads, kGroup = Policy::kGroup, kRowsPerBlock = Policy::kRowsPerBlock;
  static constexpr int kHeld = Policy::kHeld;
  static constexpr int kEdges = Policy::kEdges;       // a thread's share of the elements outside whole vectors
  static constexpr bool kLooped = Policy::kLooped;    // a thread may own more than kHeld vectors
  static constexpr bool kAligned = Policy::kAligned;  // every row is a whole number of aligned vectors
  static constexpr bool kAcross = Policy::kAcross;
  static constexpr int kWidth = 16 / sizeof(*input_of<0>(Operands())), kCluster = kGroup * kRowsPerBlock / kThreads;
  using Wide = Vectors<kWidth>;

  static_assert(kAcross || kGroup <= 32 || kGroup >= kThreads, "a row wider than a warp takes whole blocks");
  static_assert((kAcross ? kThreads : 33) * sizeof(Stats) <= Policy::kExchangeBytes, "room for merge_group");
  static_assert(sizeof(Wide) <= Policy::kVectorBytes, "room for the vectors that stay in shared memory");
  static_assert(!Math::kSumsColumns || (kGroup >= 32 && kCluster == 1 && !kAcross), "a warp holds a column once");

  // One thread's share of a row. Its slot s is the row's vector s * kGroup + member.
  struct Share {
    Offsets row;
    int member, head, vectors, slots;

    DEVICE Share(const Args& a, const Offsets& offsets, int member, bool exists) : row(offsets), member(member) {
      // Vectors are aligned for the gradient, because narrow stores cost far more than narrow loads. No more than 16
      // bytes count, since the order of the sums must not depend on where an allocator happens to put the gradient.
      constexpr int kPeriod = smaller(kWidth, int(16 / sizeof(*gradient_of<0>(a))));
      const u64 element = u64(gradient_of<0>(a)) / sizeof(*gradient_of<0>(a)) + row.of[Variable<0>::kGradientOperand];
      head = kAligned || kAcross ? 0 : smaller(int(-element % kPeriod), a.columns);
      vectors = (a.columns - head) / kWidth;
      slots = exists ? (vectors - member + kGroup - 1) / kGroup : 0;
    }

    // Several rounds of kHeld slots end at the last slot, so that the registers are full, and the first may start
    // below slot 0. A single round starts at slot 0, which keeps short rows' lanes in step.
    DEVICE int last_round() const { return kLooped ? slots - kHeld : 0; }
    DEVICE int first_round() const { return kLooped ? last_round() - larger(slots - 1, 0) / kHeld * kHeld : 0; }
    // For a slot of one of those rounds.
    DEVICE bool has(int slot) const { return kLooped ? slot >= 0 : slot < slots; }
    DEVICE int column_of_slot(int slot) const { return head + (slot * kGroup + member) * kWidth; }
    // `a.columns` or more if the thread has no such edge.
    DEVICE int column_of_edge(int edge) const {
      const int nth = edge * kGroup + member;
      return nth < head ? nth : nth + vectors * kWidth;
    }
    DEVICE i64 stride(const Args& a, int operand) const { return kAligned ? 1 : a.column_stride[operand]; }
    DEVICE i64 offset(const Args& a, int operand, int c) const { return row.of[operand] + c * stride(a, operand); }
  };

  // The elements before the first vector and after the last.
  struct Edges {
    Vectors<1> of[kEdges + 1] = {};

    DEVICE Edges(const Args& a, const Position& at, const Share& share) {
#pragma unroll
      for (int e = 0; e < kEdges; ++e) {
        const int c = share.column_of_edge(e);
        if (!at.kept() || c >= a.columns) continue;
        for_indices<kArrays>([&](auto k) {
          auto& vector = of[e].template of<k>();
          vector = vector.load(input_of<k>(a) + share.offset(a, k, c), false);
        });
      }
    }

    template <class Visit> DEVICE void each(const Args& a, const Share& share, Visit visit) const {
#pragma unroll
      for (int e = 0; e < kEdges; ++e) {
        if (share.column_of_edge(e) < a.columns) visit(of[e], share.column_of_edge(e));
      }
    }
  };

  template <int N> static DEVICE Fragment<N, 1, true> unpack(Vectors<N> vectors, int column) {
    Fragment<N, 1, true> fragment = {column, N, N};
#pragma unroll
    for (int i = 0; i < N; ++i) fragment.set(i, vectors, i);
    return fragment;
  }

  // Loads those of the slots first, first + 1, ... that exist, from slot `least` on.
  template <int kCount = kHeld>
  static DEVICE void load(const Args& a, const Share& share, int first, int least, bool last_use, Wide* held) {
    for_indices<kArrays>([&](auto index) {
      constexpr int k = index, kApart = kGroup * kWidth;
      using Loaded = Vector<typename Variable<k>::Type, kWidth>;
      const auto* from = input_of<k>(a) + share.offset(a, k, share.column_of_slot(first));
      const i64 stride = share.stride(a, k);
      // The kind of access is chosen outside the loop, so that all the loads are in flight before the first is used.
      const auto each = [&](auto load_one) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (kLooped ? i >= least - first : share.has(i)) held[i].template of<k>() = load_one(i * kApart);
        }
      };
      if (kAligned || (!kAcross && stride == 1 && Loaded::is_aligned(from))) {
        each([&](int skipped) { return Loaded::load(from + skipped, last_use); });
      } else if (!kAcross && stride == 1) {
        each([&](int skipped) { return Loaded::load_unaligned(from, skipped); });
      } else {
        each([&](int skipped) { return Loaded::gather(from + skipped * stride, stride); });
      }
    });
  }

  template <int k, int N>
  static DEVICE void store(const Args& a, const Share& share, int column, const Acc (&values)[N]) {
    const auto vector = Vector<typename Variable<k>::GradType, N>::round(values);
    const i64 stride = share.stride(a, Variable<k>::kGradientOperand);
    auto* to = gradient_of<k>(a) + share.offset(a, Variable<k>::kGradientOperand, column);
    if (kAligned || (!kAcross && stride == 1 && vector.is_aligned(to))) vector.store(to);
    else vector.scatter(to, stride);
  }

  // Gives every thread of a group the statistics of the whole row. A cluster must call cluster_wait before the next.
  template <class S> static DEVICE void merge_group(const Args& a, S& stats) {
    S* shared = reinterpret_cast<S*>(dynamic_shared());
    if constexpr (kAcross && kGroup > 1) {
      const int row = threadIdx.x % kRowsPerBlock;
      shared[threadIdx.x] = stats;
      __syncthreads();  // every member's are in place
      stats = S::empty();
#pragma unroll 8
      for (int member = 0; member < kGroup / kCluster; ++member) stats.merge(a, shared[member * kRowsPerBlock + row]);
      __syncthreads();  // and have been read before the next row's arrive
      if constexpr (kCluster > 1) {
        if (threadIdx.x < kRowsPerBlock) shared[threadIdx.x] = stats;
        cluster_arrive(), cluster_wait();
        stats = S::empty();
#pragma unroll
        for (int block = 0; block < kCluster; ++block) stats.merge(a, *cluster_peer(shared + row, block));
        cluster_arrive();  // see below
      }
    } else {
      stats.template merge_lanes<smaller(kGroup, 32)>(a);
      if constexpr (kGroup > 32) {
        const int lane = threadIdx.x % 32;
        if (lane == 0) shared[threadIdx.x / 32] = stats;
        __syncthreads();  // every warp's are in place
        stats = lane < kThreads / 32 ? shared[lane] : S::empty();
        stats.template merge_lanes<32>(a);
        if constexpr (kCluster > 1) {
          // One from each block, since reading another block's memory is slow.
          if (threadIdx.x == 0) shared[32] = stats;
          cluster_arrive(), cluster_wait();
          stats = lane < kCluster ? *cluster_peer(shared + 32, lane) : S::empty();
          stats.template merge_lanes<32>(a);
        }
        // No block may write its next row's statistics, or exit, while these are being read. A cluster waits for that
        // after its stores, where the wait is free.
        if constexpr (kCluster > 1) cluster_arrive();
        else __syncthreads();
      }
    }
  }

  // Goes over the row again, and leaves the registers as they are.
  static DEVICE auto second_sums(const Args& a, const Position& at, const Share& share, const Edges& edges, Wide* held,
                                 const Wide* stash, const Totals& totals) {
    auto second = Math::SecondSums::empty();
    if (at.kept()) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int slot = share.last_round() + i;
        held[i].forget_unpacked();
        if (share.has(slot)) second.add(a, at, totals, unpack(held[i], share.column_of_slot(slot)));
      }
#pragma unroll 1
      for (int slot = share.last_round() - 1; slot >= 0; --slot) {
        Wide vectors;
        if (slot < a.on_chip) vectors = stash[slot * kThreads];
        else load<1>(a, share, slot, 0, false, &vectors);
        second.add(a, at, totals, unpack(vectors, share.column_of_slot(slot)));
      }
      edges.each(a, share, [&](auto edge, int column) { second.add(a, at, totals, unpack(edge, column)); });
    }
    if constexpr (kCluster > 1) cluster_wait();  // see merge_group
    merge_group(a, second);
    return second;
  }

  static DEVICE void process_row(const Args& a, const Range& range, const Offsets& offsets, int member, bool exists,
                                 ThreadSums& sums) {
    const Position at(a, typename Math::Given(a, offsets), exists, range.group);
    const Share share(a, offsets, member, exists);
    const int first_round = share.first_round(), last_round = share.last_round();
    const bool is_writer = exists && member == 0;
    const bool keeps = (differentiates<Math>(a) || Math::kSumsTwice) && !Math::has_totals(a);
    const int stashed = kLooped && keeps ? a.on_chip : 0;
    Wide* stash = reinterpret_cast<Wide*>(dynamic_shared() + Policy::kExchangeBytes) + threadIdx.x;
    Wide held[kHeld] = {};
    const Edges edges(a, at, share);

    Totals totals;
    if (Math::has_totals(a)) {
      if constexpr (Math::kSavesTotals) totals = Math::saved_totals(a, at);
    } else {
      Stats stats = Stats::empty();
      // A long row that is ignored is never read. A short one cannot afford to wait for its label.
      constexpr bool kArraysAll = !kLooped && kGroup < 32;
      if (kArraysAll) load(a, share, 0, 0, true, held);
      if (at.kept()) {
#pragma unroll 1
        for (int first = first_round; first <= last_round; first += kHeld) {
          const bool last_use = !keeps || first == last_round || first + kHeld <= stashed;
          if (!kArraysAll) load(a, share, first, 0, last_use, held);
#pragma unroll
          for (int i = 0; i < kHeld; ++i) {
            if (!share.has(first + i)) continue;
            stats.add(a, at, unpack(held[i], share.column_of_slot(first + i)));
            if (kLooped && first + i < stashed && first != last_round) stash[(first + i) * kThreads] = held[i];
          }
        }
        edges.each(a, share, [&](auto edge, int column) { stats.add(a, at, unpack(edge, column)); });
      }
      merge_group(a, stats);
      totals = stats.finish(a, at, is_writer, sums);
      if constexpr (Math::kSumsTwice)
        second_sums(a, at, share, edges, held, stash, totals).finish(a, at, totals, is_writer, sums);
    }

    if (differentiates<Math>(a) && exists) {
      const Gradient gradient(a, at, totals, is_writer, sums);
      const auto write = [&](auto vectors, int column) {
        decltype(unpack(vectors, column)) fragment = {};
        if (at.kept()) {
          vectors.forget_unpacked();
          gradient.template apply<false>(a, fragment = unpack(vectors, column), sums);
        }
        if constexpr (Math::kSumsColumns) {
          typename Math::template ColumnSums<fragment.kSize> columns = {};
#pragma unroll
          for (int i = 0; i < fragment.kSize; ++i) columns.add(i, at, fragment, i);
          columns.template flush<32, true>(a, range, column, 1);
        } else {
          for_indices<kArrays>([&](auto k) {
            if (is_wanted<k>(a)) store<k>(a, share, column, fragment.value[k]);
          });
        }
      };
      edges.each(a, share, write);
#pragma unroll 1
      for (int first = last_round; first >= first_round; first -= kHeld) {
        if (at.kept() && (first != last_round || !keeps)) {
          load(a, share, first, stashed, true, held);
#pragma unroll
          for (int i = 0; i < kHeld; ++i) {
            if (kLooped && first + i >= 0 && first + i < stashed) held[i] = stash[(first + i) * kThreads];
          }
        }
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          if (share.has(first + i)) write(held[i], share.column_of_slot(first + i));
        }
      }
    }
    if constexpr (Math::kSumsColumns) __syncwarp();  // in the next row, another lane may have these columns
    if constexpr (kCluster > 1) {
      if (!Math::has_totals(a)) cluster_wait();  // see merge_group
    }
  }

  // `choose` may move a position's offsets to other rows.
  template <class Chooser> static DEVICE void run(const Args& a, Chooser choose) {
    constexpr bool kInFirstWarp = kAcross && kRowsPerBlock <= 32;  // are the writers
    constexpr bool kInFirstThread = kInFirstWarp || kRowsPerBlock == 1;
    Math::template each_range<kCluster, kInFirstThread>(a, [&](const Range& range, ThreadSums& sums) {
      const u32 in_cluster = blockIdx.x % kCluster * kThreads + threadIdx.x;
      const int member = kAcross ? in_cluster / kRowsPerBlock : in_cluster % kGroup;
      for (i64 first = range.begin + range.block * kRowsPerBlock; first < range.end;
           first += range.blocks * kRowsPerBlock) {
        // Groups past the end still take part in their warp's shuffles.
        const i64 row = first + (kAcross ? threadIdx.x % kRowsPerBlock : kRowsPerBlock > 1 ? threadIdx.x / kGroup : 0);
        const bool exists = kRowsPerBlock == 1 || row < range.end;
        process_row(a, range, choose(locate(a.positions, exists ? row : first), member, exists), member, exists, sums);
      }
      if constexpr (kInFirstWarp) sums.loss = lanes_reduce<32>(sums.loss, Sum());
    });
  }

  static DEVICE void run(const Args& a) {
    run(a, [](const Offsets& offsets, int, bool) { return offsets; });
  }
};
