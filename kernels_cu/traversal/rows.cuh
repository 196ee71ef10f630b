// The row schedule, for losses whose arrays have rows side by side: a group of threads per row.
//
// A group is a few lanes, a warp, a block or a cluster of blocks. Each thread reads its share of
// the row in 16-byte pieces, kHeld at a time. Until the gradient is written, the last kHeld stay in
// registers and the first `on_chip` in shared memory. Any between them are read again, newest
// first, because those are the likeliest to be still in L2.
//
// Rows may also run across planes, as the channels of (N, C, H, W) do. Then neighbouring lanes take
// neighbouring rows, and a group has threads in several warps or, if rows are few, in several blocks.
//
// From the plan it needs kThreads (a block), kGroup (threads per row), kHeld, kLooped (a thread may
// own more than kHeld pieces), kAligned (every row is a whole number of aligned pieces), kEdges (a
// thread's share of the elements outside whole pieces), kAcross, kRowsPerBlock, kExchangeBytes and
// kPieceBytes. The mathematics, defined before this file is included, are:
//   Args, Real (the first array's type), Acc, kReads (how many arrays are read)
//   row_length(a), column_stride(a, operand), wants_gradient(a), has_totals(a)
//   input_of<k>(a), operand k; gradient_of<k>(a), operand gradient_operand(k), null if not wanted
//   Piece<N>, with vector<k>(): N neighbouring elements of each array
//   Position; Stats, which merge and finish into Totals; Gradient
//   add_piece and differentiate_piece; what store_block_loss needs
// A loss with sums that need the Totals gives process_rows their type, which merges as Stats do.
#pragma once
#include "core/vector.cuh"
#include "traversal/one_pass.cuh"
#include "traversal/total.cuh"

constexpr int kWidth = 16 / sizeof(Real);
constexpr int kCluster = kGroup * kRowsPerBlock / kThreads;
constexpr int kWarps = kThreads / 32;
static_assert(kAcross || kGroup <= 32 || kGroup >= kThreads, "a row wider than a warp takes whole blocks");
static_assert((kAcross ? kThreads : 33) * sizeof(Stats) <= kExchangeBytes, "room for merge_group");

using Wide = Piece<kWidth>;
static_assert(sizeof(Wide) <= kPieceBytes, "room for the pieces that stay in shared memory");

// One thread's share of a row. Its slot s is the row's piece s * kGroup + member.
struct Share {
  Offsets row;
  int member, head, pieces, slots;

  DEVICE Share(const Args& a, const Offsets& offsets, int member, bool exists) : row(offsets), member(member) {
    // Pieces are aligned for the gradient, because narrow stores cost far more than narrow loads.
    const u64 element = u64(gradient_of<0>(a)) / sizeof(*gradient_of<0>(a)) + row.of[gradient_operand(0)];
    head = kAligned || kAcross ? 0 : smaller(int(-element % kWidth), row_length(a));
    pieces = (row_length(a) - head) / kWidth;
    slots = exists ? (pieces - member + kGroup - 1) / kGroup : 0;
  }

  // Several rounds of kHeld slots end at the last slot, so that the registers are full, and the first
  // may start below slot 0. A single round starts at slot 0, which keeps short rows' lanes in step.
  DEVICE int last_round() const { return kLooped ? slots - kHeld : 0; }
  DEVICE int first_round() const { return kLooped ? last_round() - larger(slots - 1, 0) / kHeld * kHeld : 0; }
  // For a slot of one of those rounds.
  DEVICE bool has(int slot) const { return kLooped ? slot >= 0 : slot < slots; }
  DEVICE int column_of_slot(int slot) const { return head + (slot * kGroup + member) * kWidth; }
  // `row_length(a)` or more if the thread has no such edge.
  DEVICE int column_of_edge(int edge) const {
    const int nth = edge * kGroup + member;
    return nth < head ? nth : nth + pieces * kWidth;
  }
  DEVICE i64 stride(const Args& a, int operand) const { return kAligned ? 1 : column_stride(a, operand); }
  DEVICE i64 offset(const Args& a, int operand, int c) const { return row.of[operand] + c * stride(a, operand); }
};

// Loads a vector for each i below kCount that is `wanted`. The kind of access is chosen outside the
// loops, so that all the loads are in flight before the first is used.
template <int kCount, class T, class Wanted, class Keep>
DEVICE void load_vectors(const T* from, i64 stride, Wanted wanted, bool last_use, Keep keep) {
  using Loaded = Vector<T, kWidth>;
  constexpr int kApart = kGroup * kWidth;
  const auto each = [&](auto load) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (wanted(i)) keep(i, load(i));
    }
  };
  if (kAligned || (!kAcross && stride == 1 && Loaded::is_aligned(from))) {
    each([&](int i) { return Loaded::load(from + i * kApart, last_use); });
  } else if (!kAcross && stride == 1) {
    each([&](int i) { return Loaded::load_unaligned(from, i * kApart); });
  } else {
    each([&](int i) { return Loaded::gather(from + i * kApart * stride, stride); });
  }
}

// Loads those of the slots first, first + 1, ... that exist, from slot `least` on.
template <int kCount = kHeld>
DEVICE void load_held(const Args& a, const Share& share, int first, int least, bool last_use, Wide* held) {
  const auto wanted = [&](int i) { return kLooped ? i >= least - first : share.has(i); };
  for_indices<kReads>([&](auto index) {
    constexpr int k = decltype(index)::k;
    load_vectors<kCount>(input_of<k>(a) + share.offset(a, k, share.column_of_slot(first)), share.stride(a, k), wanted,
                         last_use, [&](int i, const auto& vector) { held[i].template vector<k>() = vector; });
  });
}

template <int N, class T> DEVICE void store_vector(T* to, i64 stride, const Acc* values) {
  const auto vector = Vector<T, N>::round(values);
  if (kAligned || (!kAcross && stride == 1 && vector.is_aligned(to))) vector.store(to);
  else vector.scatter(to, stride);
}

template <int N>
DEVICE void store_gradient(const Args& a, const Share& share, const Position& at, const Gradient& gradient,
                           Piece<N> piece, int column) {
  Acc values[kReads][N] = {};
  if (at.kept()) {
    for_indices<kReads>([&](auto index) { piece.template vector<decltype(index)::k>().forget_unpacked(); });
    differentiate_piece(a, gradient, piece, column, values);
  }
  for_indices<kReads>([&](auto index) {
    constexpr int k = decltype(index)::k, operand = gradient_operand(k);
    if (kReads == 1 || gradient_of<k>(a)) {
      store_vector<N>(gradient_of<k>(a) + share.offset(a, operand, column), share.stride(a, operand), values[k]);
    }
  });
}

// Gives every thread of a group the statistics of the whole row.
template <class S> DEVICE void merge_group(const Args& a, S& stats) {
  if constexpr (kAcross && kGroup > 1) {
    S* of_thread = reinterpret_cast<S*>(dynamic_shared());
    of_thread[threadIdx.x] = stats;
    __syncthreads();  // every member's are in place
    stats = S::empty();
#pragma unroll 8
    for (int member = 0; member < kGroup / kCluster; ++member)
      stats.merge(a, of_thread[member * kRowsPerBlock + threadIdx.x % kRowsPerBlock]);
    __syncthreads();  // and have been read before the next row's arrive
    if constexpr (kCluster > 1) {
      if (threadIdx.x < kRowsPerBlock) of_thread[threadIdx.x] = stats;
      cluster_arrive(), cluster_wait();
      stats = S::empty();
#pragma unroll
      for (int block = 0; block < kCluster; ++block)
        stats.merge(a, *cluster_peer(of_thread + threadIdx.x % kRowsPerBlock, block));
      cluster_arrive();  // see below
    }
    return;
  }
  stats.template merge_lanes<(kGroup < 32 ? kGroup : 32)>(a);
  if constexpr (kGroup > 32) {
    S* of_warp = reinterpret_cast<S*>(dynamic_shared());
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = stats;
    __syncthreads();  // every warp's are in place
    stats = threadIdx.x % 32 < kWarps ? of_warp[threadIdx.x % 32] : S::empty();
    stats.template merge_lanes<32>(a);
    if constexpr (kCluster > 1) {
      // One from each block, since reading another block's memory is slow.
      S* of_block = of_warp + 32;
      if (threadIdx.x == 0) *of_block = stats;
      cluster_arrive(), cluster_wait();
      stats = threadIdx.x % 32 < kCluster ? *cluster_peer(of_block, threadIdx.x % 32) : S::empty();
      stats.template merge_lanes<32>(a);
    }
    // No block may write its next row's statistics, or exit, while these are being read. A cluster
    // waits for that after its stores, where the wait is free.
    if constexpr (kCluster > 1) cluster_arrive();
    else __syncthreads();
  }
}

// The elements before the first piece and after the last.
struct Edges {
  Piece<1> of[kEdges + 1] = {};

  DEVICE Edges(const Args& a, const Position& at, const Share& share) {
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      const int c = share.column_of_edge(e);
      if (at.kept() && c < row_length(a)) {
        for_indices<kReads>([&](auto index) {
          constexpr int k = decltype(index)::k;
          auto& vector = of[e].template vector<k>();
          vector = vector.load(input_of<k>(a) + share.offset(a, k, c), false);
        });
      }
    }
  }

  template <class Visit> DEVICE void each(const Args& a, const Share& share, Visit visit) const {
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      if (share.column_of_edge(e) < row_length(a)) visit(of[e], share.column_of_edge(e));
    }
  }
};

struct NoSecondSums { static constexpr bool kWanted = false; };

// Goes over the row again, and leaves the registers as they are.
template <class Second>
DEVICE void sum_again(const Args& a, const Position& at, const Share& share, const Edges& edges, Wide* held,
                      const Wide* stash, Totals& totals, bool writer, double& loss_sum) {
  Second sums = Second::empty();
  if (at.kept()) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      for_indices<kReads>([&](auto index) { held[i].template vector<decltype(index)::k>().forget_unpacked(); });
      if (share.has(share.last_round() + i)) sums.add(at, totals, held[i]);
    }
#pragma unroll 1
    for (int slot = share.last_round() - 1; slot >= 0; --slot) {
      Wide piece;
      if (slot < a.on_chip) piece = stash[slot * kThreads];
      else load_held<1>(a, share, slot, 0, false, &piece);
      sums.add(at, totals, piece);
    }
    edges.each(a, share, [&](const Piece<1>& edge, int) { sums.add(at, totals, edge); });
  }
  if constexpr (kCluster > 1) cluster_wait();  // see merge_group
  merge_group(a, sums);
  sums.finish(a, at, totals, writer, loss_sum);
}

template <class Second>
DEVICE void process_row(const Args& a, const Offsets& offsets, int member, bool exists, double& loss_sum) {
  const Position at(a, offsets, exists);
  const Share share(a, offsets, member, exists);
  Wide* stash = reinterpret_cast<Wide*>(dynamic_shared() + kExchangeBytes) + threadIdx.x;

  const int first_round = share.first_round(), last_round = share.last_round();
  const bool keeps = (wants_gradient(a) || Second::kWanted) && !has_totals(a);
  const int stashed = kLooped && keeps ? a.on_chip : 0;

  Wide held[kHeld] = {};
  const Edges edges(a, at, share);

  Totals totals;
  if (has_totals(a)) {
    totals = at.saved_totals(a);
  } else {
    Stats stats = Stats::empty();
    // A long row that is ignored is never read. A short one cannot afford to wait for its label.
    constexpr bool kReadsAll = !kLooped && kGroup < 32;
    if (kReadsAll) load_held(a, share, 0, 0, true, held);
    if (at.kept()) {
#pragma unroll 1
      for (int first = first_round; first <= last_round; first += kHeld) {
        const bool last_use = !keeps || first == last_round || first + kHeld <= stashed;
        if (!kReadsAll) load_held(a, share, first, 0, last_use, held);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          if (!share.has(first + i)) continue;
          add_piece(a, at, held[i], share.column_of_slot(first + i), stats);
          if (kLooped && first + i < stashed && first != last_round) stash[(first + i) * kThreads] = held[i];
        }
      }
      edges.each(a, share, [&](const Piece<1>& edge, int column) { add_piece(a, at, edge, column, stats); });
    }
    merge_group(a, stats);
    totals = stats.finish(a, at, exists && member == 0, loss_sum);
    if constexpr (Second::kWanted)
      sum_again<Second>(a, at, share, edges, held, stash, totals, exists && member == 0, loss_sum);
  }

  if (wants_gradient(a) && exists) {
    const Gradient gradient(a, at, totals);
    edges.each(a, share,
               [&](const Piece<1>& edge, int column) { store_gradient(a, share, at, gradient, edge, column); });
#pragma unroll 1
    for (int first = last_round; first >= first_round; first -= kHeld) {
      if (at.kept() && (first != last_round || !keeps)) {
        load_held(a, share, first, stashed, true, held);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          if (kLooped && first + i >= 0 && first + i < stashed) held[i] = stash[(first + i) * kThreads];
        }
      }
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (share.has(first + i)) store_gradient(a, share, at, gradient, held[i], share.column_of_slot(first + i));
      }
    }
  }
  if constexpr (kCluster > 1) {
    if (!has_totals(a)) cluster_wait();  // see merge_group
  }
}

struct AsLocated {
  DEVICE Offsets operator()(const Args&, const Offsets& offsets, int, bool) const { return offsets; }
};

// The whole kernel. `choose` may move a position's offsets to other rows.
template <class Second = NoSecondSums, class Chooser = AsLocated>
DEVICE void process_rows(const Args& a, Chooser choose = {}) {
  if (gradient_is_ready(a)) return;
  const u32 in_cluster = blockIdx.x % kCluster * kThreads + threadIdx.x;
  const int member = kAcross ? in_cluster / kRowsPerBlock : in_cluster % kGroup;
  const i64 step = i64(gridDim.x / kCluster) * kRowsPerBlock;
  double loss_sum = 0;
  const i64 start = in_order(a, blockIdx.x / kCluster, gridDim.x / kCluster) * kRowsPerBlock;
  for (i64 first = start; first < a.positions.count; first += step) {
    // Groups past the end still take part in their warp's shuffles.
    const i64 row = first + (kAcross ? threadIdx.x % kRowsPerBlock : kRowsPerBlock > 1 ? threadIdx.x / kGroup : 0);
    const bool exists = kRowsPerBlock == 1 || row < a.positions.count;
    process_row<Second>(a, choose(a, locate(a.positions, exists ? row : first), member, exists), member, exists,
                        loss_sum);
  }
  constexpr bool kInFirstWarp = kAcross && kRowsPerBlock <= 32;  // are the threads that have losses
  if constexpr (kInFirstWarp) loss_sum = lanes_reduce<32>(loss_sum, Sum());
  store_block_loss<kInFirstWarp || kRowsPerBlock == 1>(a, loss_sum);
}
