// The contract between a traversal and its mathematics: see docs/architecture.md.
//
// `traverse<Policy, Math>(args)` lays threads over positions and columns, and moves the arrays. Math says what is
// computed, and sees a row only as Fragments. Besides what MathDefaults has, it defines:
//   Args       derived from Operands
//   Position   (a, given, exists, group), with kept(): the row of a position that is not kept may go unread
//   Stats      of some columns of a row: empty(), add(a, at, fragment), merge(a, other), merge_lanes<kLanes>(a),
//              and, once all are merged, finish(a, at, is_writer, sums), which stores the loss and gives the Totals
//   Totals     all that the gradient needs to know of a row
//   Gradient   (a, at, totals, is_writer, sums), with apply<kMayBeIgnored>(a, fragment, sums), which replaces each
//              value with its gradient
// One of the threads that share a position is its writer.
//
// Needs what operands.cuh needs.
#pragma once
#include "core/operands.cuh"

// N neighbouring elements of each array, as they lie in memory.
template <int N, int kCount = kArrays> struct Vectors : Vectors<N, kCount - 1> {
  Vector<typename Variable<kCount - 1>::Type, N> last;

  template <int k> DEVICE auto& of() { return static_cast<Vectors<N, k + 1>*>(this)->last; }
  DEVICE void forget_unpacked() {
    for_indices<kCount>([&](auto k) { this->template of<k>().forget_unpacked(); });
  }
};
template <int N> struct Vectors<N, 0> {};

// Up to N columns of one row: first, first + kStep, and so on. Those past `count` hold Math::padding, and `sure` is a
// part of `count` that the compiler knows. kOneOfMany says that a branch pays for what concerns one column of the row.
template <int N, int kStep, bool kOneOfMany> struct Fragment {
  static constexpr int kSize = N;
  static constexpr bool kIsOneOfMany = kOneOfMany;
  int first, count, sure;
  Acc value[kArrays][N];

  template <int kWidth> DEVICE void set(int i, Vectors<kWidth>& vectors, int element) {
    for_indices<kArrays>([&](auto k) { value[k][i] = vectors.template of<k>().template get<Acc>(element); });
  }

  DEVICE bool has(int i) const { return i < sure || i < count; }
  DEVICE int column(int i) const { return first + i * kStep; }

  // Whether element i is this column, in the bits of `compared`. Either form is one instruction.
  DEVICE bool is(int i, int column, u32 compared = ~0u) const {
    return ((N == 1 ? column ^ first : (column - first) ^ i * kStep) & compared) == 0;
  }

  // Calls visit(i, whether element i is this column), unless it is plain that none is.
  template <class Visit> DEVICE void find(int column, Visit visit) const {
    if (!kOneOfMany || u32(column - first) < u32(N * kStep)) {
#pragma unroll
      for (int i = 0; i < N; ++i) visit(i, is(i, column));
    }
  }
};

// What is loaded for a position, apart from its row. Nothing here waits, so a traversal may ask for it early.
struct Given {
  i64 index;  // in C order, as in the result of reduction "none"
  Acc upstream;
  Acc variables[kVariables];  // after the arrays' places

  DEVICE Given() {}
  DEVICE Given(const Operands& a, const Offsets& offsets) : index(offsets.of[kResult]) {
    upstream = a.upstream ? widen(*a.upstream) : a.assumed;
    if (a.upstream && a.upstream_stride) upstream = widen(a.upstream[index]);
    for_indices<kVariables>([&](auto k) {
      constexpr Kind kKind = Variable<k>::kKind;
      if constexpr (k < kArrays || kKind < kFlat) variables[k] = constant_of<k>(a);
      else variables[k] = Acc(widen(input_of<k>(a)[kKind == kFlat ? index : offsets.of[k]]));
    });
  }
};

struct PlainPosition : Given {
  bool counts;  // it exists, and backward has not dropped its loss, which may be NaN
  Acc scale;    // d(result) / d(this position's loss), times the upstream gradient

  DEVICE PlainPosition() {}
  DEVICE PlainPosition(const Operands& a, const Given& given, bool exists, int)
      : Given(given), counts(exists && upstream != 0), scale(upstream * inverse_denominator(a)) {}
  DEVICE bool kept() const { return counts; }
};

// Some positions, and which of how many blocks, or clusters, that share them this one is.
struct Range {
  int group;
  i64 begin, end, block, blocks;
};

struct MathDefaults {
  using Given = ::Given;

  static DEVICE Acc padding(int) { return 0; }

  // Gradient::apply<true> gives zeros where a position is not kept, which is cheaper than a branch around it.
  static constexpr bool kClearsIgnored = false;
  // Backward may find a row's Totals in saved_totals(a, at), if has_totals(a).
  static constexpr bool kSavesTotals = false;
  static DEVICE bool has_totals(const Operands&) { return false; }
  // SecondSums need the Totals: add(a, at, totals, fragment), merge as Stats do, and finish(a, at, totals, is_writer,
  // sums).
  static constexpr bool kSumsTwice = false;
  // What Gradient::apply leaves is not stored, but summed for each column of a range. A thread has ColumnSums for
  // kSlots columns: add(slot, at, fragment, i), and flush<kLanesApart, kAdds>(a, range, first column, step).
  static constexpr bool kSumsColumns = false;
  template <int kSlots> struct ColumnSums {};

  // The whole kernel. `body` takes a Range and the ThreadSums.
  template <int kCluster, bool kInFirstThread, class Body> static DEVICE void each_range(const Operands& a, Body body) {
    if (gradient_is_ready(a)) return;
    const u32 clusters = gridDim.x / kCluster;
    ThreadSums sums = {};
    body(Range{0, 0, a.positions.count, in_order(a, blockIdx.x / kCluster, clusters), clusters}, sums);
    sums.store<kCluster, kInFirstThread>(a);
  }
};

// Whether a traversal goes over each row again once it has the Totals.
template <class Math> DEVICE bool differentiates(const Operands& a) { return Math::kSumsColumns || wants_gradient(a); }

// A fragment's gradient, which is 0 at a position that is not kept.
template <class Math, class Args, class AnyFragment>
DEVICE void differentiate(const Args& a, bool is_kept, const typename Math::Gradient& gradient, AnyFragment& fragment,
                          ThreadSums& sums) {
  if constexpr (Math::kClearsIgnored && !AnyFragment::kIsOneOfMany) gradient.template apply<true>(a, fragment, sums);
  else if (is_kept) gradient.template apply<false>(a, fragment, sums);
  else fragment = {fragment.first, fragment.count, fragment.sure};
}

// Merges a Stats over lanes with its own `merge`, where nothing quicker is known.
template <int kLanes, class Args, class S> DEVICE void merge_over_lanes(const Args& a, S& stats) {
  stats = lanes_reduce<kLanes>(stats, [&](S mine, const S& other) { return mine.merge(a, other), mine; });
}
