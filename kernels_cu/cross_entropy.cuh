// The mathematics of cross-entropy, shared by its three schedules.
//
// A position has logits z (after the soft cap) and puts a mass a[c] on each class:
//   labels:         a[c] = weight[c] * ((1 - smoothing) * (c == label) + smoothing / classes)
//   probabilities:  a[c] = weight[c] * ((1 - smoothing) * target[c]    + smoothing / classes)
//   loss = sum a[c] * (logsumexp - z[c]) + z_loss * logsumexp^2
//
// The sum of exp(z - max) is kept as 1 + rest, never added up, so that a confident position keeps
// the digits of its tiny loss and gradient.
//
// Needs what labels.cuh needs, the types Real and Target, and the flags kSoft (the target holds
// probabilities), kSmoothed and kCapped.
#pragma once
#include "labels.cuh"
#include "pack.cuh"

constexpr bool kSpread = kSoft || kSmoothed;  // every class may have mass

enum Operand { kInput, kTarget, kInputGrad, kTargetGrad, kResult };

// All that the gradient needs to know of a position. Forward saves it for long rows.
struct alignas(16) Totals { Acc max, rest, picked, mass; };

struct Args {
  Positions positions;
  LabelRule rule;
  i64 class_stride[kOperands];
  i64 weight_stride;
  Acc target_share;   // 1 - smoothing
  Acc uniform_share;  // smoothing / classes
  Acc cap;
  Acc inverse_cap;
  Acc z_loss;
  int classes;
  int reduced;       // 0 for reduction "none"
  int saves_totals;  // a Totals for each position follows the header
  int on_chip;       // rows: pieces per thread in shared memory; tiles: positions per tile
  const Real* input;
  const Target* target;
  const Weight* weight;
  Header* saved;
  Real* input_grad;     // null if not wanted
  Target* target_grad;  // null if not wanted
  double assumed;       // the upstream value that forward writes, or wrote, the gradient for
  void* losses;         // forward only: a double for each block, or an Acc for each position
  const Acc* upstream;  // backward only
  i64 upstream_stride;  // 0 or 1
  double* hint;         // backward only: where the host learns the upstream value
};

// In backward: whether forward has already written this very gradient. `assumed` is NaN if it
// wrote none. Zero never matches, since its sign would not be seen.
DEVICE bool gradient_is_ready(const Args& a) {
  if (!a.upstream || !a.reduced) return false;
  const Acc upstream = *a.upstream;
  if (a.hint && blockIdx.x == 0 && threadIdx.x == 0) *a.hint = upstream;
  return upstream == Acc(a.assumed) && upstream != 0;
}

DEVICE bool wants_gradient(const Args& a) { return a.input_grad || (kSoft && a.target_grad); }
DEVICE bool has_totals(const Args& a) { return a.upstream && a.saves_totals; }

DEVICE Acc class_weight(const Args& a, int c) {
  if constexpr (kWeighted) return Acc(widen(a.weight[c * a.weight_stride]));
  else return 1;
}

// The mass of a class, less the part that a label puts on its own class.
DEVICE Acc spread_mass(const Args& a, int c, Acc probability) {
  return class_weight(a, c) * (kSoft ? a.target_share * probability + a.uniform_share : a.uniform_share);
}

DEVICE Tanh<Acc> capped(const Args& a, Acc x) {
  if constexpr (!kCapped) return {x, 1};
  const Tanh<Acc> t = hyperbolic_tangent(x * a.inverse_cap);
  return {x == -infinity<Acc>() ? x : a.cap * t.value, t.slope};
}

// N neighbouring elements of the input and, if it holds probabilities, of the target.
struct NoPack {};
template <int N> struct SoftPart { Pack<Target, N> y; };
template <int N> struct Piece : Choose<kSoft, SoftPart<N>, NoPack> {
  Pack<Real, N> x;

  DEVICE void load(const Args& a, i64 input_offset, i64 target_offset, bool last_use) {
    x = Pack<Real, N>::load(a.input + input_offset, last_use);
    if constexpr (kSoft) this->y = Pack<Target, N>::load(a.target + target_offset, last_use);
  }

  DEVICE void forget_unpacked() {
    x.forget_unpacked();
    if constexpr (kSoft) this->y.forget_unpacked();
  }
};

// Up to N classes of one position: first, first + kStep, and so on. Past `count`, x is -inf.
template <int N, int kStep = 1> struct Bunch {
  static constexpr int kSize = N;
  int first, count;
  Acc x[N], y[N];

  template <class AnyPiece> DEVICE void set(int i, const AnyPiece& piece, int element) {
    x[i] = i < count ? piece.x.template get<Acc>(element) : -infinity<Acc>();
    if constexpr (kSoft) y[i] = piece.y.template get<Acc>(element);
    else y[i] = 0;
  }

  DEVICE int class_of(int i) const { return first + i * kStep; }
  DEVICE bool may_hold(int label) const { return !kSoft && u32(label - first) < u32(N * kStep); }
};

struct Position {
  i64 index;   // in C order, as in the result of reduction "none"
  int label;   // a class (0 for probabilities), kIgnored or kBad
  Acc scale;   // d(result) / d(this position's loss), times the upstream gradient

  DEVICE Position() {}
  DEVICE Position(const Args& a, i64 target_offset, i64 result_offset, bool exists) : index(result_offset) {
    const Header header = *a.saved;
    if constexpr (kSoft) label = a.classes > 0 ? 0 : kIgnored;
    else label = classify(reinterpret_cast<const Label*>(a.target)[target_offset], a.rule);
    if (header.spoiled != 0) label = kBad;
    if (!exists) label = kIgnored;
    scale = (a.upstream ? a.upstream[index * a.upstream_stride] : Acc(a.assumed)) * header.inverse;
  }

  DEVICE bool kept() const { return label >= 0; }
  DEVICE Totals& saved_totals(const Args& a) const { return reinterpret_cast<Totals*>(a.saved + 1)[index]; }

  // The mass that the label puts on its own class.
  DEVICE Acc label_mass(const Args& a) const {
    return kSoft || !kept() ? 0 : a.target_share * class_weight(a, label);
  }
};

// Sums over some classes of a position, relative to a maximum kept beside them.
struct SpreadSums {
  Acc mass;  // sum of spread_mass
  Acc gap;   // sum of spread_mass * (max - z)
};
struct Sums : Choose<kSpread, SpreadSums, NoPack> {
  Acc ties;    // how many z equal the maximum
  Acc below;   // sum of exp(z - max) over the others
  Acc picked;  // z of the label's class, or 0 if it is not among them
};

template <class S> DEVICE S add_sums(S a, const S& b) {
  a.ties += b.ties, a.below += b.below, a.picked += b.picked;
  if constexpr (kSpread) a.mass += b.mass, a.gap += b.gap;
  return a;
}

// Statistics of some classes of a position. Those of disjoint classes merge.
template <class S> struct StatsOf {
  Acc max;  // never -inf, so that a masked class gives exp(-inf) and not exp(NaN)
  S sums;

  static DEVICE StatsOf empty() { return {lowest<Acc>(), {}}; }

  DEVICE void raise_max(Acc top) {
    if (!(top > max)) return;
    sums.below = (sums.below + sums.ties) * exponential(max - top);
    sums.ties = 0;
    if constexpr (kSpread) sums.gap += sums.mass != 0 ? sums.mass * (top - max) : 0;
    max = top;
  }

  template <int N, int kStep> DEVICE void add(const Args& a, int label, const Bunch<N, kStep>& bunch) {
    Acc z[N], top = max;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      z[i] = capped(a, bunch.x[i]).value;
      top = maximum(top, z[i]);
    }
    raise_max(top);
    S more = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Acc e = exponential(z[i] - max);
      if (z[i] == max) sums.ties += 1;
      else more.below += e;
      if constexpr (kSpread) {
        const Acc mass = i < bunch.count ? spread_mass(a, bunch.class_of(i), bunch.y[i]) : 0;
        more.mass += mass;
        if (mass != 0) more.gap += mass * (max - z[i]);  // no mass on a masked class adds nothing
      }
    }
    sums.below += more.below;
    if constexpr (kSpread) sums.mass += more.mass, sums.gap += more.gap;
    if (bunch.may_hold(label)) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums.picked = bunch.class_of(i) == label ? z[i] : sums.picked;
    }
  }

  DEVICE void merge(StatsOf other) {
    raise_max(other.max);
    other.raise_max(max);
    sums = add_sums(sums, other.sums);
  }

  template <int kLanes> DEVICE void merge_lanes() {
    if constexpr (kLanes > 1) {
      raise_max(lanes_reduce<kLanes>(max, [](Acc p, Acc q) { return maximum(p, q); }));
      sums = lanes_reduce<kLanes>(sums, [](const S& p, const S& q) { return add_sums(p, q); });
    }
  }

  // With all classes merged. One thread per position is its `writer`: in forward it stores the
  // position's loss, or adds that to `loss_sum`.
  DEVICE Totals finish(const Args& a, const Position& at, bool writer, double& loss_sum) const {
    // max - max turns a logit of +inf into NaN, as in torch.
    Totals totals = {max, sums.below + (sums.ties - 1) + (max - max), sums.picked, 0};
    if constexpr (kSpread) totals.mass = sums.mass;
    if (!writer || a.upstream) return totals;

    const Acc log_sum = log_one_plus(totals.rest), label_mass = at.label_mass(a);
    Acc loss = (label_mass + totals.mass) * log_sum;
    if (label_mass != 0) loss += label_mass * (max - totals.picked);
    if constexpr (kSpread) loss += sums.gap;
    if (a.z_loss != 0) loss += a.z_loss * (max + log_sum) * (max + log_sum);
    if (!at.kept()) loss = at.label == kBad ? not_a_number<Acc>() : 0;

    if (a.reduced) loss_sum += loss;
    else static_cast<Acc*>(a.losses)[at.index] = loss;
    if (a.saves_totals) at.saved_totals(a) = totals;
    return totals;
  }
};
using Stats = StatsOf<Sums>;

// The gradient of one position, class by class.
struct Gradient {
  int label;
  Acc max, scale;
  Acc per_exp;   // multiplies exp(z - max)
  Acc at_label;  // labels: the whole gradient of the label's class
  Acc mass, pull, rest, top_scale, log_sum;  // probabilities

  DEVICE Gradient() {}
  DEVICE Gradient(const Args& a, const Position& at, const Totals& totals)
      : label(at.label), max(totals.max), scale(at.scale), mass(totals.mass), rest(totals.rest) {
    log_sum = kSoft || a.z_loss != 0 ? log_one_plus(rest) : 0;
    pull = 2 * a.z_loss * (max + log_sum);
    top_scale = scale * reciprocal(1 + rest);
    const Acc label_mass = at.label_mass(a);
    per_exp = top_scale * (label_mass + mass + pull);
    // (all mass) * p - (own mass), rearranged so that nothing cancels as p nears 1.
    const Acc own_spread = kSmoothed && at.kept() ? spread_mass(a, label, 0) : 0;
    const Acc e = exponential(totals.picked - max);
    const Acc others = totals.picked == max ? rest : 1 + rest - e;
    at_label = top_scale * ((mass - own_spread + pull) * e - (label_mass + own_spread) * others);
  }

  // Replaces x and y with their gradients. Those of an ignored position are 0 whatever it holds.
  template <int N, int kStep> DEVICE void apply(const Args& a, Bunch<N, kStep>& bunch) const {
    Acc cap_slope[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Tanh<Acc> z = capped(a, bunch.x[i]);
      cap_slope[i] = z.slope;
      bunch.x[i] = per_exp * exponential(z.value - max);
      if (kSpread && i < bunch.count) {
        const Acc own = spread_mass(a, bunch.class_of(i), bunch.y[i]);
        bunch.x[i] -= scale * own;
        if constexpr (kSoft) {
          if (z.value == max) bunch.x[i] = top_scale * (mass - own + pull - own * rest);
          const Acc share = a.target_share * class_weight(a, bunch.class_of(i));
          bunch.y[i] = share != 0 ? scale * share * (log_sum + (max - z.value)) : 0;
        }
      }
    }
    if (bunch.may_hold(label)) {
#pragma unroll
      for (int i = 0; i < N; ++i) bunch.x[i] = bunch.class_of(i) == label ? at_label : bunch.x[i];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) bunch.x[i] = label >= 0 ? bunch.x[i] * cap_slope[i] : 0;
  }
};

// Ends forward: the block's share of a reduced loss goes to total_loss.
template <bool kOnlyFirstThread> DEVICE void store_block_loss(const Args& a, double loss_sum) {
  if (a.upstream || !a.reduced) return;
  if constexpr (!kOnlyFirstThread) loss_sum = block_reduce(loss_sum, 0.0, Sum());
  if (threadIdx.x == 0) static_cast<double*>(a.losses)[blockIdx.x] = loss_sum;
}
