// A loss that is a formula of sums along each row: its mathematics on the row schedule.
//
// The first kReads variables are the arrays, and the others are params. The operands are the
// arrays, then their gradients (which share one layout), then the result.
//
// Needs kReads, kSums, terms_of(duals, terms) and value_of(sums, duals).
#include "formula.cuh"

using Real = Variable<0>::Type;

DEVICE int row_length(const Args& a) { return a.row_length; }
DEVICE i64 column_stride(const Args& a, int operand) { return a.column_stride[operand]; }
DEVICE constexpr int gradient_operand(int) { return kReads; }
DEVICE bool has_totals(const Args&) { return false; }

template <int N, int kCount = kReads> struct Piece : Piece<N, kCount - 1> {
  Pack<typename Variable<kCount - 1>::Type, N> last;

  template <int k> DEVICE auto& pack() { return static_cast<Piece<N, k + 1>*>(this)->last; }
};
template <int N> struct Piece<N, 0> {};

struct Totals { Acc of[kSums]; };

struct Position {
  i64 index;
  bool exists;
  Acc scale;
  Acc params[kVariables];  // after the arrays' places

  DEVICE Position(const Args& a, const Offsets& offsets, bool exists) : index(offsets.of[kReads + 1]), exists(exists) {
    for_indices<kVariables>([&](auto which) { params[decltype(which)::k] = constant_of<decltype(which)::k>(a); });
    scale = (a.upstream ? a.upstream[index * a.upstream_stride] : a.assumed) * inverse_denominator(a);
  }

  DEVICE bool kept() const { return exists; }
  DEVICE Totals saved_totals(const Args&) const { return {}; }

  // The terms of the sums at element i of a piece, changing along array `along`.
  template <int N> DEVICE void terms(Piece<N>& piece, int i, int along, real (&each)[kSums]) const {
    Duals variables(params);
    for_indices<kReads>([&](auto which) {
      constexpr int k = decltype(which)::k;
      variables.of[k] = real(piece.template pack<k>().template get<Acc>(i), k == along);
    });
    terms_of(variables.of, each);
  }

  DEVICE real value(const Totals& totals, int along) const { return value_of(Duals(totals.of, along).of, Duals(params).of); }
};

struct Stats : Totals {
  static DEVICE Stats empty() { return {}; }

  DEVICE void merge(const Stats& other) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) of[s] += other.of[s];
  }

  template <int kLanes> DEVICE void merge_lanes() {
    *this = lanes_reduce<kLanes>(*this, [](Stats p, const Stats& q) { return p.merge(q), p; });
  }

  DEVICE Totals finish(const Args& a, const Position& at, bool writer, double& loss_sum) const {
    if (writer && !a.upstream) {
      if (a.reduced) loss_sum += at.value(*this, -1).value;
      else static_cast<Acc*>(a.losses)[at.index] = at.value(*this, -1).value;
    }
    return *this;
  }
};

struct Gradient {
  const Position& at;
  Acc by_sum[kSums];

  DEVICE Gradient(const Args&, const Position& at, const Totals& totals) : at(at) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) by_sum[s] = at.scale * at.value(totals, s).change;
  }
};

template <int N> DEVICE void add_piece(const Args&, const Position& at, Piece<N> piece, int, Stats& stats) {
  Stats more = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    real terms[kSums];
    at.terms(piece, i, -1, terms);
#pragma unroll
    for (int s = 0; s < kSums; ++s) more.of[s] += terms[s].value;
  }
  stats.merge(more);
}

template <int N>
DEVICE void differentiate_piece(const Args& a, const Gradient& gradient, Piece<N> piece, int, Acc (&values)[kReads][N]) {
  for_indices<kReads>([&](auto which) {
    constexpr int k = decltype(which)::k;
    if (!gradient_of<k>(a)) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      real terms[kSums];
      gradient.at.terms(piece, i, k, terms);
#pragma unroll
      for (int s = 0; s < kSums; ++s) values[k][i] += chain(gradient.by_sum[s], terms[s].change);
    }
  });
}

#include "rows.cuh"

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, kResidentBlocks)
loss(const __grid_constant__ Args a) { process_rows(a); }
