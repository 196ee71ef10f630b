// Divergences between the softmaxes of two arrays of logits.
//
// With p the first array's probabilities and q the second's, a row's loss is KL(q || p) or, with
// kMixed, the Jensen-Shannon divergence beta KL(q || m) + (1 - beta) KL(p || m), where
// m = (1 - beta) p + beta q. KL is one sum, which follows the running maxima. The mixture needs both
// totals first, and so a second sum over the row, which by then is on the chip.
//
// As in softmax.cuh, the classes at the maximum stay out of the sums, so that a confident row
// keeps the digits of its tiny gradient. Logarithms are in bits.
//
// The variables are the two arrays, then a weight for each row, the temperature and beta. With kReversed the arrays
// change places, which keeps beta at or below a half. Needs those two flags, kCoarseMixture, kCapsFirst, kCapsSecond,
// and what contract.cuh and soft_cap.cuh need.
#pragma once
#include "core/contract.cuh"
#include "math/probability.cuh"
#include "math/soft_cap.cuh"

struct DivergenceArgs : Operands { SoftCap caps[2]; };

namespace divergence {

using Args = DivergenceArgs;
enum { kMask = 2, kTemperature, kBeta };
constexpr int kP = kReversed, kQ = !kReversed;
constexpr Acc kLn2 = Acc(0.69314718055994531), kLog2E = Acc(1.4426950408889634);

// What turns a difference of logits into bits.
DEVICE Acc bits_per_logit(const Args& a) { return kLog2E * reciprocal(constant_of<kTemperature>(a)); }

// A fragment after the soft caps, with their slopes.
template <class F> struct Capped {
  F logits;
  Acc slope[2][F::kSize];

  DEVICE Capped(const Args& a, const F& fragment) : logits(fragment) {
    for_indices<2>([&](auto k) {
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) {
        const Acc x = fragment.value[k][i];
        const Tanh<Acc> z = (k == 0 ? kCapsFirst : kCapsSecond) ? a.caps[k](x) : Tanh<Acc>{x, 1};
        logits.value[k][i] = z.value, slope[k][i] = z.slope;
      }
    });
  }
};

struct Side {
  Acc max, rest, log_sum;  // the exponentials add up to 1 + rest
  Acc dominant;            // the logit of a class that has most of the probability, or else NaN
  Parts lead;              // of KL: see Stats; with kMixed: see MixtureSums
};
struct Totals { Side p, q; };

struct Position : PlainPosition {
  Acc bits, beta;
  Acc tilt;       // the bits by which p leads q where they have equal shares in the mixture
  Acc series[3];  // of log2(1 - beta + beta * 2^x), after beta * x

  DEVICE Position() {}
  DEVICE Position(const Args& a, const Given& given, bool exists, int group)
      : PlainPosition(a, given, exists, group), bits(bits_per_logit(a)), beta(larger(variables[kBeta], Acc(1e-30))) {
    if constexpr (kMixed) tilt = fast_log2(float(beta) * reciprocal(float(1 - beta)));
    const Acc variance = beta * (1 - beta) * kLn2;
    series[0] = variance / 2, series[1] = variance * (1 - 2 * beta) * (kLn2 / 6);
    series[2] = variance * (kLn2 - 6 * variance) * (kLn2 / 24);
  }

  DEVICE bool kept() const { return counts && variables[kMask] != 0; }

  DEVICE void store_loss(const Args& a, Acc bits, ThreadSums& sums) const {
    if (!a.upstream) sums.add_loss(a, index, kept() ? variables[kMask] * (bits < 0 ? 0 : bits * kLn2) : 0);
  }
};

// The exponentials of some classes of one array, relative to their maximum.
struct Exponentials {
  Acc max;  // never -inf
  Parts sum;

  // Returns the rise.
  DEVICE Acc raise_max(Acc top, Acc bits) {
    const Acc rise = top - max;
    if (top > max) sum = {0, sum.others + sum.top};
    sum.others *= power_of_two(-rise * bits), max = top;
    return rise;
  }

  // A row that is all -inf, or has +inf, gives NaN.
  DEVICE Side finish() const {
    const Acc rest = sum.top == 0 ? not_a_number<Acc>() : sum.others + (sum.top - 1);
    return {max, rest, log_one_plus(rest) * kLog2E, rest < Acc(0.5) ? max : not_a_number<Acc>()};
  }
};

struct Stats {
  Exponentials p, q;
  Parts lead;  // q's exponentials, each times how much nearer its logit is to the maximum than p's

  static DEVICE Stats empty() { return {{lowest<Acc>()}, {lowest<Acc>()}}; }

  DEVICE void raise_max(Acc p_top, Acc q_top, Acc bits) {
    if (q_top > q.max) lead = {0, lead.others + lead.top};
    const Acc p_rise = p.raise_max(p_top, bits), q_rise = q.raise_max(q_top, bits);
    if constexpr (kMixed) return;
    lead.top += q.sum.top == 0 ? 0 : q.sum.top * p_rise;
    lead.others = q.sum.others == 0 ? 0 : lead.others * power_of_two(-q_rise * bits) + q.sum.others * (p_rise - q_rise);
  }

  DEVICE void add_sums(const Stats& other) {
    p.sum.add(other.p.sum), q.sum.add(other.q.sum);
    if constexpr (!kMixed) lead.add(other.lead);
  }

  template <class F> DEVICE void add(const Args& a, const Position& at, const F& given) {
    const F fragment = Capped<F>(a, given).logits;
    Acc p_top = p.max, q_top = q.max;
#pragma unroll
    for (int i = 0; i < F::kSize; ++i)
      p_top = maximum(p_top, fragment.value[kP][i]), q_top = maximum(q_top, fragment.value[kQ][i]);
    raise_max(p_top, q_top, at.bits);
    Stats more = {};
#pragma unroll
    for (int i = 0; i < F::kSize; ++i) {
      const Acc p_below = fragment.value[kP][i] - p_top, q_below = fragment.value[kQ][i] - q_top;
      const Acc p_exp = power_of_two(p_below * at.bits), q_exp = power_of_two(q_below * at.bits),
                ahead = q_below - p_below;
      if (p_below == 0) more.p.sum.top += 1;
      else more.p.sum.others += p_exp;
      if (q_below == 0) more.q.sum.top += 1, more.lead.top += ahead;
      else more.q.sum.others += q_exp;
      if (q_below != 0 && q_exp != 0) more.lead.others += q_exp * ahead;  // probability 0 adds nothing
    }
    add_sums(more);
  }

  DEVICE void merge(const Args& a, Stats other) {
    raise_max(maximum(p.max, other.p.max), maximum(q.max, other.q.max), bits_per_logit(a));
    other.raise_max(p.max, q.max, bits_per_logit(a));
    add_sums(other);
  }

  template <int kLanes> DEVICE void merge_lanes(const Args& a) {
    if constexpr (kLanes > 1) {
      const auto top = [](Acc mine) { return lanes_reduce<kLanes>(mine, [](Acc x, Acc y) { return maximum(x, y); }); };
      const Acc p_top = top(p.max), q_top = top(q.max);
      raise_max(p_top, q_top, bits_per_logit(a));
      *this = lanes_reduce<kLanes>(*this, [](Stats x, const Stats& y) { return x.add_sums(y), x; });
    }
  }

  DEVICE Totals finish(const Args& a, const Position& at, bool is_writer, ThreadSums& sums) const {
    Totals totals = {p.finish(), q.finish()};
    if constexpr (!kMixed) {
      // The logarithm of the sums' ratio has more digits than the difference of their logarithms.
      const Acc surplus = totals.p.rest - totals.q.rest;
      const Acc log_ratio = log_one_plus(fabs(surplus) * reciprocal(1 + smaller(totals.p.rest, totals.q.rest)));
      const Acc bits = (lead.top + lead.others) * at.bits * reciprocal(1 + totals.q.rest) +
                       (surplus < 0 ? -kLog2E : kLog2E) * log_ratio;
      if (is_writer) at.store_loss(a, bits, sums);
      totals.q.lead = lead;
    }
    return totals;
  }
};

// log2(rest + share * ratio), where rest is 1 - share and the ratio is 2^-gap. Series keep the digits
// near 1, where the two distributions almost agree.
DEVICE float log_of_mixture(float share, float rest, float ratio, float gap) {
  const float series = gap * (-0.69314718f + gap * (0.24022651f + gap * (-5.5504109e-2f + gap * 9.6181291e-3f)));
  const float y = share * (fabsf(gap) < 0.08f ? series : ratio - 1);
  return fabsf(y) < 0.03f ? y * (1.4426950f + y * (-0.72134752f + y * (0.48089835f + y * -0.36067376f)))
                          : fast_log2(rest + share * ratio);
}
DEVICE double log_of_mixture(double share, double rest, double ratio, double gap) {
  const double y = share * expm1(-gap * kLn2);
  return y > -0.5 ? log1p(y) * kLog2E : log2(rest + share * ratio);
}

// One class's p, q, log(p / m) and log(q / m).
struct Mixture {
  Acc p, q, p_over_m, q_over_m;

  template <class F> DEVICE Mixture(const Position& at, const Totals& totals, const F& fragment, int i) {
    const Acc p_log = (fragment.value[kP][i] - totals.p.max) * at.bits - totals.p.log_sum;
    const Acc q_log = (fragment.value[kQ][i] - totals.q.max) * at.bits - totals.q.log_sum;
    if constexpr (kCoarseMixture) from_p(at, p_log, q_log);
    else from_the_larger(at, p_log, q_log);
  }

  // Exact to about 1e-7, or to the last digit where the two almost agree, in two thirds of the instructions. That
  // suits half types, unless beta is tiny.
  DEVICE void from_p(const Position& at, Acc p_log, Acc q_log) {
    const Acc x = fmin(maximum(q_log - p_log, Acc(-1e30)), Acc(40));  // finite, so that a probability of 0 adds nothing
    const Acc near = x * (at.beta + x * (at.series[0] + x * (at.series[1] + x * at.series[2])));
    const Acc log_m = fabs(x) < Acc(0.125) ? near : fast_log2(float(1 - at.beta + at.beta * power_of_two(x)));
    p = power_of_two(p_log), q = power_of_two(q_log), p_over_m = -log_m, q_over_m = x - log_m;
  }

  // From whichever adds more to m.
  DEVICE void from_the_larger(const Position& at, Acc p_log, Acc q_log) {
    const Acc lead = p_log - q_log;
    const bool p_leads = lead > at.tilt;
    // Finite, also where one is -inf or both are, so that a probability of 0 adds nothing.
    const Acc gap = -maximum(p_leads ? -lead : lead, Acc(-1e30));
    const Acc major = power_of_two(p_leads ? p_log : q_log), ratio = power_of_two(-gap), minor = major * ratio;
    const Acc log_m = log_of_mixture(p_leads ? at.beta : 1 - at.beta, p_leads ? 1 - at.beta : at.beta, ratio, gap);
    p = p_leads ? major : minor, p_over_m = p_leads ? -log_m : -log_m - gap;
    q = p_leads ? minor : major, q_over_m = p_leads ? -log_m - gap : -log_m;
  }
};

// For p: log(p / m) of the dominant class, and the sum of p log(p / m) over the others. Likewise for q.
struct MixtureSums {
  Parts p, q;

  static DEVICE MixtureSums empty() { return {}; }

  template <class F> DEVICE void add(const Args& a, const Position& at, const Totals& totals, const F& given) {
    const F fragment = Capped<F>(a, given).logits;
    Acc p_more = 0, q_more = 0;
#pragma unroll
    for (int i = 0; i < F::kSize; ++i) {
      const Mixture mixture(at, totals, fragment, i);
      if (fragment.value[kP][i] == totals.p.dominant) p.top = mixture.p_over_m;
      else p_more += mixture.p * mixture.p_over_m;
      if (fragment.value[kQ][i] == totals.q.dominant) q.top = mixture.q_over_m;
      else q_more += mixture.q * mixture.q_over_m;
    }
    p.others += p_more, q.others += q_more;
  }

  DEVICE void merge(const Args&, const MixtureSums& other) { p.add(other.p), q.add(other.q); }

  template <int kLanes> DEVICE void merge_lanes(const Args& a) { merge_over_lanes<kLanes>(a, *this); }

  static DEVICE Acc from_mixture(const Side& side) {
    return side.lead.top * reciprocal(1 + side.rest) + side.lead.others;
  }

  DEVICE void finish(const Args& a, const Position& at, Totals& totals, bool is_writer, ThreadSums& sums) const {
    const Acc poison = 0 * (totals.p.rest + totals.q.rest);  // NaN if either row holds one
    totals.p.lead = {p.top, p.others + poison}, totals.q.lead = {q.top, q.others + poison};
    if (is_writer) at.store_loss(a, (1 - at.beta) * from_mixture(totals.p) + at.beta * from_mixture(totals.q), sums);
  }
};

// But for KL's gradient by p, each is a probability times its logarithm's excess over the mean.
struct ByLogit {
  Acc factor, mean, dominant;
  Acc of_dominant;  // its excess, in a form where nothing cancels

  DEVICE ByLogit() {}
  DEVICE ByLogit(const Side& side, Acc factor) : factor(factor), dominant(side.dominant) {
    const Acc share = reciprocal(1 + side.rest), others = side.lead.others * (kMixed ? 1 : share);
    mean = side.lead.top * share + others, of_dominant = side.lead.top * share * side.rest - others;
  }

  DEVICE Acc operator()(Acc logit, Acc probability, Acc logarithm) const {
    return factor * probability * (logit == dominant ? of_dominant : logarithm - mean);
  }
};

struct Gradient {
  Position at;
  Totals totals;
  Acc scale;
  ByLogit by_p, by_q;

  DEVICE Gradient() {}
  DEVICE Gradient(const Args&, const Position& at, const Totals& totals, bool, ThreadSums&)
      : at(at), totals(totals),
        scale(at.scale * at.variables[kMask] * at.bits * kLn2 * (kMixed ? 1 : reciprocal(1 + totals.q.rest))),
        by_p(totals.p, scale * (kMixed ? kLn2 * (1 - at.beta) : reciprocal(1 + totals.p.rest))),
        by_q(totals.q, scale * kLn2 * (kMixed ? at.beta : at.bits + 0 * totals.p.rest)) {}

  template <int k, class F> DEVICE Acc of(const F& fragment, int i) const {
    const Acc p_logit = fragment.value[kP][i], q_logit = fragment.value[kQ][i];
    if constexpr (kMixed) {
      const Mixture mixture(at, totals, fragment, i);
      return k == kP ? by_p(p_logit, mixture.p, mixture.p_over_m) : by_q(q_logit, mixture.q, mixture.q_over_m);
    } else {
      const Acc p_below = p_logit - totals.p.max, q_below = q_logit - totals.q.max;
      const Acc p = power_of_two(p_below * at.bits), q = power_of_two(q_below * at.bits);
      // The difference of the probabilities, rearranged so that nothing cancels as both near 1.
      if constexpr (k == kP) return by_p.factor * ((p - q) + p * totals.q.rest - q * totals.p.rest);
      else return by_q(q_logit, q, q == 0 ? 0 : q_below - p_below);
    }
  }

  template <bool, class F> DEVICE void apply(const Args& a, F& fragment, ThreadSums&) const {
    const Capped<F> given(a, fragment);
    for_indices<kArrays>([&](auto k) {
      for (Acc& each : fragment.value[k]) each = 0;
      if (!is_wanted<k>(a)) return;
#pragma unroll
      for (int i = 0; i < F::kSize; ++i)
        fragment.value[k][i] = this->template of<k>(given.logits, i) * given.slope[k][i];
    });
  }
};

}  // namespace divergence

struct Divergence : MathDefaults {
  using Args = DivergenceArgs;
  using Position = divergence::Position;
  using Stats = divergence::Stats;
  using Totals = divergence::Totals;
  using SecondSums = divergence::MixtureSums;
  using Gradient = divergence::Gradient;

  static constexpr bool kSumsTwice = kMixed;
  static DEVICE Acc padding(int) { return -infinity<Acc>(); }
};
