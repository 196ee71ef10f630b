// Divergences between the softmaxes of two arrays of logits: their mathematics on the row schedule.
//
// With p the first array's probabilities and q the second's, a row's loss is KL(q || p) or, with
// kMixed, the Jensen-Shannon divergence beta KL(q || m) + (1 - beta) KL(p || m), where
// m = (1 - beta) p + beta q. KL is one sum, which follows the running maxima. The mixture needs both
// totals first, and so a second sum over the row, which by then is on the chip.
//
// As in cross_entropy.cuh, the classes at the maximum stay out of the sums, so that a confident row
// keeps the digits of its tiny gradient. Logarithms are in bits.
//
// The variables are the two arrays, then a weight for each row, the temperature and beta. With
// kReversed the arrays change places, which keeps beta at or below a half.
#include "math/row_variables.cuh"

enum { kMask = 2, kTemperature, kBeta };
constexpr int kP = kReversed, kQ = !kReversed;
constexpr Acc kLn2 = Acc(0.69314718055994531), kLog2E = Acc(1.4426950408889634);

// What turns a difference of logits into bits.
DEVICE Acc bits_per_logit(const Args& a) { return kLog2E * reciprocal(constant_of<kTemperature>(a)); }

// A sum over the classes, in two parts.
struct Parts {
  Acc top, others;

  DEVICE void add(const Parts& more) { top += more.top, others += more.others; }
};

struct Side {
  Acc max, rest, log_sum;  // the exponentials add up to 1 + rest
  Acc dominant;            // the logit of a class that has most of the probability, or else NaN
  Parts lead;              // of KL: see Stats; with kMixed: see MixtureSums
};
struct Totals { Side p, q; };

struct Position : Row {
  Acc bits, beta;
  Acc tilt;  // the bits by which p leads q where they have equal shares in the mixture

  DEVICE Position(const Args& a, const Offsets& offsets, bool exists)
      : Row(a, offsets, exists), bits(bits_per_logit(a)), beta(larger(params[kBeta], Acc(1e-30))) {
    if constexpr (kMixed) tilt = fast_log2(float(beta) * reciprocal(float(1 - beta)));
  }

  DEVICE bool kept() const { return counts && params[kMask] != 0; }
  DEVICE Totals saved_totals(const Args&) const { return {}; }

  DEVICE void store_loss(const Args& a, Acc bits, double& loss_sum) const {
    Row::store_loss(a, kept() ? params[kMask] * (bits < 0 ? 0 : bits * kLn2) : 0, loss_sum);
  }
};

template <int k, int N> DEVICE Acc logit(Piece<N>& piece, int i) {
  return piece.template vector<k>().template get<Acc>(i);
}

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

  DEVICE Totals finish(const Args& a, const Position& at, bool writer, double& loss_sum) const {
    Totals totals = {p.finish(), q.finish()};
    if constexpr (!kMixed) {
      // The logarithm of the sums' ratio has more digits than the difference of their logarithms.
      const Acc surplus = totals.p.rest - totals.q.rest;
      const Acc log_ratio = log_one_plus(fabs(surplus) * reciprocal(1 + smaller(totals.p.rest, totals.q.rest)));
      const Acc bits = (lead.top + lead.others) * at.bits * reciprocal(1 + totals.q.rest) +
                       (surplus < 0 ? -kLog2E : kLog2E) * log_ratio;
      if (writer) at.store_loss(a, bits, loss_sum);
      totals.q.lead = lead;
    }
    return totals;
  }
};

template <int N> DEVICE void add_piece(const Args&, const Position& at, Piece<N> piece, int, Stats& stats) {
  Acc p_top = stats.p.max, q_top = stats.q.max;
#pragma unroll
  for (int i = 0; i < N; ++i) p_top = maximum(p_top, logit<kP>(piece, i)), q_top = maximum(q_top, logit<kQ>(piece, i));
  stats.raise_max(p_top, q_top, at.bits);
  Stats more = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Acc p_below = logit<kP>(piece, i) - p_top, q_below = logit<kQ>(piece, i) - q_top;
    const Acc p = power_of_two(p_below * at.bits), q = power_of_two(q_below * at.bits), lead = q_below - p_below;
    if (p_below == 0) more.p.sum.top += 1;
    else more.p.sum.others += p;
    if (q_below == 0) more.q.sum.top += 1, more.lead.top += lead;
    else more.q.sum.others += q;
    if (q_below != 0 && q != 0) more.lead.others += q * lead;  // probability 0 adds nothing
  }
  stats.add_sums(more);
}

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

// One class's p, q, log(p / m) and log(q / m), worked out from whichever adds more to m.
struct Mixture {
  Acc p, q, p_over_m, q_over_m;

  template <int N> DEVICE Mixture(const Position& at, const Totals& totals, Piece<N>& piece, int i) {
    const Acc p_log = (logit<kP>(piece, i) - totals.p.max) * at.bits - totals.p.log_sum;
    const Acc q_log = (logit<kQ>(piece, i) - totals.q.max) * at.bits - totals.q.log_sum;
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
  static constexpr bool kWanted = kMixed;
  Parts p, q;

  static DEVICE MixtureSums empty() { return {}; }

  template <int N> DEVICE void add(const Position& at, const Totals& totals, Piece<N> piece) {
    Acc p_more = 0, q_more = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Mixture mixture(at, totals, piece, i);
      if (logit<kP>(piece, i) == totals.p.dominant) p.top = mixture.p_over_m;
      else p_more += mixture.p * mixture.p_over_m;
      if (logit<kQ>(piece, i) == totals.q.dominant) q.top = mixture.q_over_m;
      else q_more += mixture.q * mixture.q_over_m;
    }
    p.others += p_more, q.others += q_more;
  }

  DEVICE void merge(const Args&, const MixtureSums& other) { p.add(other.p), q.add(other.q); }

  template <int kLanes> DEVICE void merge_lanes(const Args& a) {
    *this = lanes_reduce<kLanes>(*this, [&](MixtureSums x, const MixtureSums& y) { return x.merge(a, y), x; });
  }

  static DEVICE Acc divergence(const Side& side) {
    return side.lead.top * reciprocal(1 + side.rest) + side.lead.others;
  }

  DEVICE void finish(const Args& a, const Position& at, Totals& totals, bool writer, double& loss_sum) const {
    const Acc poison = 0 * (totals.p.rest + totals.q.rest);  // NaN if either row holds one
    totals.p.lead = {p.top, p.others + poison}, totals.q.lead = {q.top, q.others + poison};
    if (writer) at.store_loss(a, (1 - at.beta) * divergence(totals.p) + at.beta * divergence(totals.q), loss_sum);
  }
};

// But for KL's gradient by p, each is a probability times its logarithm's excess over the mean.
struct Slope {
  Acc factor, mean, dominant;
  Acc of_dominant;  // its excess, in a form where nothing cancels

  DEVICE Slope(const Side& side, Acc factor) : factor(factor), dominant(side.dominant) {
    const Acc share = reciprocal(1 + side.rest), others = side.lead.others * (kMixed ? 1 : share);
    mean = side.lead.top * share + others, of_dominant = side.lead.top * share * side.rest - others;
  }

  DEVICE Acc operator()(Acc logit, Acc probability, Acc logarithm) const {
    return factor * probability * (logit == dominant ? of_dominant : logarithm - mean);
  }
};

struct Gradient {
  const Position& at;
  const Totals& totals;
  Acc scale;
  Slope by_p, by_q;

  DEVICE Gradient(const Args&, const Position& at, const Totals& totals)
      : at(at), totals(totals),
        scale(at.scale * at.params[kMask] * at.bits * kLn2 * (kMixed ? 1 : reciprocal(1 + totals.q.rest))),
        by_p(totals.p, scale * (kMixed ? kLn2 * (1 - at.beta) : reciprocal(1 + totals.p.rest))),
        by_q(totals.q, scale * kLn2 * (kMixed ? at.beta : at.bits + 0 * totals.p.rest)) {}

  template <int k, int N> DEVICE Acc of(Piece<N>& piece, int i) const {
    const Acc p_logit = logit<kP>(piece, i), q_logit = logit<kQ>(piece, i);
    if constexpr (kMixed) {
      const Mixture mixture(at, totals, piece, i);
      return k == kP ? by_p(p_logit, mixture.p, mixture.p_over_m) : by_q(q_logit, mixture.q, mixture.q_over_m);
    } else {
      const Acc p_below = p_logit - totals.p.max, q_below = q_logit - totals.q.max;
      const Acc p = power_of_two(p_below * at.bits), q = power_of_two(q_below * at.bits);
      // The difference of the probabilities, rearranged so that nothing cancels as both near 1.
      if constexpr (k == kP) return by_p.factor * ((p - q) + p * totals.q.rest - q * totals.p.rest);
      else return by_q(q_logit, q, q == 0 ? 0 : q_below - p_below);
    }
  }
};

template <int N>
DEVICE void differentiate_piece(const Args& a, const Gradient& gradient, Piece<N> piece, int,
                                Acc (&values)[kReads][N]) {
  for_indices<kReads>([&](auto which) {
    constexpr int k = decltype(which)::k;
    if (!gradient_of<k>(a)) return;
#pragma unroll
    for (int i = 0; i < N; ++i) values[k][i] = gradient.of<k>(piece, i);
  });
}

#include "traversal/row_tiles.cuh"

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, kResidentBlocks)
    loss(const __grid_constant__ Args a) {
  if constexpr (kRun > 0) process_tiles<MixtureSums>(a);
  else process_rows<MixtureSums>(a);
}
