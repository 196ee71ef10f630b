// A loss that is a formula of sums along each row: its mathematics on the row schedule.
//
// Needs kReads, kSums, kNorms (each "sum" is a p-norm, with p the last variable), kHardest (see
// below), terms_of(duals, terms) and value_of(sums, duals).
#include "math/row_variables.cuh"
#include "math/tally.cuh"

using Tally = Choose<kNorms, Norm, PlainSum>;
struct Totals { Tally of[kSums]; };

struct Position : Row {
  using Row::Row;

  DEVICE bool kept() const { return counts; }
  DEVICE Totals saved_totals(const Args&) const { return {}; }

  // The terms of the sums at element i of a piece, changing along array `along`.
  template <int N> DEVICE void terms(Piece<N>& piece, int i, int along, real (&each)[kSums]) const {
    Duals variables(params);
    for_indices<kReads>([&](auto which) {
      constexpr int k = decltype(which)::k;
      variables.of[k] = real(piece.template vector<k>().template get<Acc>(i), k == along);
    });
    terms_of(variables.of, each);
  }

  DEVICE real value(const Totals& totals, int along) const {
    real sums[kSums];
#pragma unroll
    for (int s = 0; s < kSums; ++s) sums[s] = real(totals.of[s].value(), s == along);
    return value_of(sums, Duals(params).of);
  }
};

struct Stats : Totals {
  static DEVICE Stats empty() { return {}; }

  DEVICE void merge(const Args&, const Stats& other) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) of[s].merge(other.of[s]);
  }

  template <int kLanes> DEVICE void merge_lanes(const Args& a) {
    *this = lanes_reduce<kLanes>(*this, [&](Stats p, const Stats& q) { return p.merge(a, q), p; });
  }

  DEVICE Totals finish(const Args& a, const Position& at, bool writer, double& loss_sum) const {
    if (writer && !a.upstream) at.store_loss(a, at.value(*this, -1).value, loss_sum);
    return *this;
  }
};

struct Gradient {
  const Position& at;
  Tally::Slope by_term[kSums];

  DEVICE Gradient(const Args&, const Position& at, const Totals& totals) : at(at) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) by_term[s] = totals.of[s].slope(at.scale * at.value(totals, s).change);
  }
};

template <int N> DEVICE void add_piece(const Args& a, const Position& at, Piece<N> piece, int, Stats& stats) {
  Stats more = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    real terms[kSums];
    at.terms(piece, i, -1, terms);
#pragma unroll
    for (int s = 0; s < kSums; ++s) more.of[s].merge(Tally::of(terms[s].value, at.params[kVariables - 1]));
  }
  stats.merge(a, more);
}

template <int N>
DEVICE void differentiate_piece(const Args& a, const Gradient& gradient, Piece<N> piece, int,
                                Acc (&values)[kReads][N]) {
  for_indices<kReads>([&](auto which) {
    constexpr int k = decltype(which)::k;
    if (!gradient_of<k>(a)) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      real terms[kSums];
      gradient.at.terms(piece, i, k, terms);
#pragma unroll
      for (int s = 0; s < kSums; ++s) {
        const Acc sum = values[k][i] + gradient.by_term[s](terms[s].value) * terms[s].change;
        values[k][i] = terms[s].change == 0 ? values[k][i] : sum;  // as in `chain`
      }
    }
  });
}

#include "traversal/row_tiles.cuh"

// With kHardest, the last array has several candidate rows for each position. The first with the
// largest loss counts, and is read again from the cache. All get a gradient of zero here, which the
// same threads then overwrite for that one.
struct Hardest {
  static constexpr int kLast = kReads - 1, kItsGradient = gradient_operand(kLast);

  static DEVICE Offsets candidate(const Args& a, Offsets offsets, i64 number) {
    offsets.of[kLast] += number * a.candidates.stride[kLast];
    offsets.of[kItsGradient] += number * a.candidates.stride[kItsGradient];
    return offsets;
  }

  template <int N>
  static DEVICE void visit(const Args& a, const Position& at, const Share& share, Piece<N> piece, int column,
                           Stats& stats) {
    add_piece(a, at, piece, column, stats);
    const Acc zeros[N] = {};
    if (auto* to = gradient_of<kLast>(a))
      store_vector<N>(to + share.offset(a, kItsGradient, column), share.stride(a, kItsGradient), zeros);
  }

  DEVICE Offsets operator()(const Args& a, const Offsets& offsets, int member, bool exists) const {
    const Position at(a, offsets, exists);
    Acc largest = -infinity<Acc>();
    int chosen = 0;
#pragma unroll 1
    for (int number = 0; number < a.candidates.size; ++number) {
      const Share share(a, candidate(a, offsets, number), member, exists);
      const Edges edges(a, at, share);
      Stats stats = Stats::empty();
#pragma unroll 1
      for (int first = share.first_round(); first <= share.last_round(); first += kHeld) {
        Wide held[kHeld] = {};
        load_held(a, share, first, 0, false, held);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          if (share.has(first + i)) visit(a, at, share, held[i], share.column_of_slot(first + i), stats);
        }
      }
      if (exists)
        edges.each(a, share, [&](const Piece<1>& edge, int column) { visit(a, at, share, edge, column, stats); });
      merge_group(a, stats);
      if constexpr (kCluster > 1) cluster_wait();  // see merge_group
      const Acc loss = at.value(stats, -1).value;
      if (!(loss <= largest) && largest == largest) largest = loss, chosen = number;  // a NaN wins
    }
    return candidate(a, offsets, chosen);
  }
};

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, kResidentBlocks)
    loss(const __grid_constant__ Args a) {
  if constexpr (kRun > 0) process_tiles(a);
  else process_rows(a, Choose<kHardest, Hardest, AsLocated>());
}
