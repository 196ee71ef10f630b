// The focal loss with a target for each class: its mathematics on the row schedule.
//
//   loss = sum over c of weight[c] * target[c] * term(c),  term = -(1 - p)^gamma * log p
//
// A term needs the softmax's totals, and so a second sum over the row, which by then is on the chip.
// As in cross_entropy.cuh, the classes at the maximum stay out of the sums, so that a confident row
// keeps its digits.
//
// The variables are the logits, the target and, if kReads is 3, the classes' weights. Then come gamma
// and whether the check has found a bad target.
#include "math/focus.cuh"
#include "math/row_variables.cuh"

enum { kGamma = kReads, kSpoiled };

// A sum over the classes at the maximum, and over the others.
struct Parts {
  Acc top, others;

  DEVICE void add(const Parts& more) { top += more.top, others += more.others; }
  DEVICE void add(bool is_top, Acc value) { (is_top ? top : others) += value; }
};

struct Totals {
  Acc max, rest;  // the exponentials add up to 1 + rest
  Parts pull;     // how much the loss falls as each class's log p rises
};

struct Position : Row {
  using Row::Row;

  DEVICE bool kept() const { return counts && params[kSpoiled] == 0; }
  DEVICE Totals saved_totals(const Args&) const { return {}; }
};

// One class of a piece.
struct Class {
  Acc logit, weight, mass;

  template <int N>
  DEVICE Class(Piece<N>& piece, int i) : logit(piece.template vector<0>().template get<Acc>(i)), weight(1) {
    if constexpr (kReads == 3) weight = piece.template vector<kReads - 1>().template get<Acc>(i);
    mass = weight * piece.template vector<1>().template get<Acc>(i);
  }

  DEVICE Focus focus(const Totals& totals) const { return Focus(logit - totals.max, totals.rest); }
};

struct Stats {
  Acc max;  // never -inf
  Parts sum;

  static DEVICE Stats empty() { return {lowest<Acc>()}; }

  DEVICE void raise_max(Acc top) {
    if (top > max) sum = {0, (sum.others + sum.top) * exponential(max - top)}, max = top;
  }
  DEVICE void merge(const Args&, Stats other) { raise_max(other.max), other.raise_max(max), sum.add(other.sum); }
  template <int kLanes> DEVICE void merge_lanes(const Args& a) {
    *this = lanes_reduce<kLanes>(*this, [&](Stats x, const Stats& y) { return x.merge(a, y), x; });
  }

  // A row that is all -inf, or has +inf, gives NaN.
  DEVICE Totals finish(const Args&, const Position&, bool, double&) const {
    return {max, sum.top == 0 ? not_a_number<Acc>() : sum.others + (sum.top - 1) + (max - max)};
  }
};

template <int N> DEVICE void add_piece(const Args&, const Position&, Piece<N> piece, int, Stats& stats) {
  Acc top = stats.max;
#pragma unroll
  for (int i = 0; i < N; ++i) top = maximum(top, Class(piece, i).logit);
  stats.raise_max(top);
#pragma unroll
  for (int i = 0; i < N; ++i) stats.sum.add(Class(piece, i).logit == top, exponential(Class(piece, i).logit - top));
}

struct Terms {
  static constexpr bool kWanted = true;
  Acc loss;
  Parts pull;

  static DEVICE Terms empty() { return {}; }

  template <int N> DEVICE void add(const Position& at, const Totals& totals, Piece<N> piece) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Class each(piece, i);
      if (each.mass == 0) continue;  // adds nothing, even if it is masked
      const Focus focus = each.focus(totals);
      loss += each.mass * focus.loss(at.params[kGamma]);
      pull.add(each.logit == totals.max, each.mass * focus.slope(at.params[kGamma]));
    }
  }
  DEVICE void merge(const Args&, const Terms& other) { loss += other.loss, pull.add(other.pull); }
  template <int kLanes> DEVICE void merge_lanes(const Args& a) {
    *this = lanes_reduce<kLanes>(*this, [&](Terms x, const Terms& y) { return x.merge(a, y), x; });
  }

  DEVICE void finish(const Args& a, const Position& at, Totals& totals, bool writer, double& loss_sum) const {
    totals.pull = pull;
    if (writer) at.store_loss(a, at.kept() ? loss : not_a_number<Acc>(), loss_sum);
  }
};

struct Gradient {
  const Position& at;
  const Totals& totals;

  DEVICE Gradient(const Args&, const Position& at, const Totals& totals) : at(at), totals(totals) {}
};

template <int N>
DEVICE void differentiate_piece(const Args&, const Gradient& gradient, Piece<N> piece, int, Acc (&values)[kReads][N]) {
  const Totals& totals = gradient.totals;
  const Acc gamma = gradient.at.params[kGamma], scale = gradient.at.scale;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Class each(piece, i);
    const Focus focus = each.focus(totals);
    const Acc own = each.mass == 0 ? 0 : each.mass * focus.slope(gamma);
    // p * (all pull) - own, rearranged so that nothing cancels as p nears 1.
    const Acc foreign = each.logit == totals.max ? totals.pull.others + (totals.pull.top - own)
                                                 : totals.pull.top + (totals.pull.others - own);
    values[0][i] = scale * (focus.hit * foreign - focus.missed * own);
    values[1][i] = each.weight == 0 ? 0 : scale * each.weight * focus.loss(gamma);
  }
}

#include "traversal/row_tiles.cuh"

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, kResidentBlocks)
    loss(const __grid_constant__ Args a) {
  if constexpr (kRun > 0) process_tiles<Terms>(a);
  else process_rows<Terms>(a);
}
