// A loss that is a formula of a position's statistics under the softmax: its head. Dual numbers differentiate that
// once for each position, and softmax.cuh takes the derivatives back to the logits.
//
// Needs what softmax.cuh needs, and a definition of `head`.
#pragma once
#include "math/dual.cuh"
#include "math/softmax.cuh"

namespace softmax {

// What a head can name, as dual numbers that change along one of the statistics or variables, or along none.
struct Named {
  real log_prob, prob, logit, logsumexp, others, entropy, mean_logit, spread, classes, weight;
  Duals<kVariables> variables;

  DEVICE Named(const Args& a, const Position& at, const Totals& totals, const Derivatives& along = {},
               int variable = -1)
      : variables(at.variables, variable) {
    const Probability p = label_probability(a, totals);
    // A product with an addend of 0 is rounded by itself, so that equal logits stay equal.
    const auto scaled = [&](Acc z) { return kTempered ? fma(z, a.sharpness, Acc(0)) : z; };
    const Acc log_sum = log_one_plus(totals.rest), top = scaled(totals.max);
    const bool is_sure = p.missed < Acc(0.5);
    log_prob = {-p.surprise, along.log_prob};
    prob = real::_sum(is_sure ? 1 : p.hit, is_sure ? -p.missed : 0, chain(p.hit, along.log_prob));
    logit = {scaled(totals.picked), along.logit};
    logsumexp = real::_sum(top, log_sum, along.logsumexp);
    others = real::_sum(scaled(totals.others_max), log(totals.others_sum), along.others);
    entropy = {log_sum + totals.mean_gap, along.entropy};
    mean_logit = real::_sum(top, -totals.gap, along.mean_logit);
    spread = {totals.mass * log_sum + totals.gap, along.spread};
    classes = a.columns, weight = at.kept() ? class_weight(a, at.label) : 1;
  }
};

DEVICE real head(const Named& named);

// Stores the loss of a position in forward, or adds it to the thread's sum.
DEVICE void write_loss(const Args& a, const Position& at, const Totals& totals, ThreadSums& sums) {
  Acc loss = head(Named(a, at, totals)).value;
  if constexpr (kWeighted) loss += totals.rest - totals.rest;  // a weight of 0 hides no NaN
  sums.add_loss(a, at.index, at.kept() ? loss : at.label == kBad ? not_a_number<Acc>() : a.ignored_loss);
  if (a.totals) a.totals[at.index] = totals;
}

struct HeadStats : Stats {
  static DEVICE HeadStats empty() { return {Stats::empty()}; }

  DEVICE Totals finish(const Args& a, const Position& at, bool is_writer, ThreadSums& sums) const {
    const Totals found = totals(a, at);
    if (is_writer && !a.upstream) write_loss(a, at, found, sums);
    return found;
  }
};

struct HeadGradient : Gradient {
  static DEVICE Derivatives derivatives(const Args& a, const Position& at, const Totals& totals) {
    Derivatives by = {};
    const auto find = [&](bool is_named, Acc Derivatives::* statistic) {
      Derivatives along = {};
      along.*statistic = 1;
      if (is_named) by.*statistic = head(Named(a, at, totals, along)).change;
    };
    find(kLogProb, &Derivatives::log_prob), find(kLogit, &Derivatives::logit);
    find(kLogSumExp, &Derivatives::logsumexp), find(kOthers, &Derivatives::others);
    find(kEntropy, &Derivatives::entropy), find(kMeanLogit, &Derivatives::mean_logit);
    find(kSpread, &Derivatives::spread);
    // Where the label has all the probability nothing moves it, however steep the head is.
    if (!(fabs(by.log_prob) < infinity<Acc>()) && label_probability(a, totals).missed == 0) by.log_prob = 0;
    return by;
  }

  DEVICE HeadGradient() {}
  DEVICE HeadGradient(const Args& a, const Position& at, const Totals& totals, bool is_writer, ThreadSums& sums)
      : Gradient(a, at, totals, derivatives(a, at, totals)) {
    for_indices<kVariables>([&](auto k) {
      if constexpr (k >= kArrays && Variable<k>::kHasGradient) {
        if (!is_writer || !gradient_of<k>(a)) return;
        const Acc gradient = at.kept() ? at.scale * head(Named(a, at, totals, {}, k)).change : 0;
        if constexpr (kIsLearnt<k>) sums.gradient[k] += gradient;
        else put(gradient_of<k>(a) + at.index, gradient);
      }
    });
  }
};

}  // namespace softmax

struct SoftmaxLossArgs : SoftmaxOperands {
  CheckArgs check;  // forward only: all zeros, unless this kernel is to check the labels too
};

struct SoftmaxLoss : softmax::Base {
  using Args = SoftmaxLossArgs;
  using Stats = softmax::HeadStats;
  using Gradient = softmax::HeadGradient;

  template <int kCluster, bool kInFirstThread, class Body> static DEVICE void each_range(const Args& a, Body body) {
    if (a.check.header) check_in_each_block(a.check);
    MathDefaults::each_range<kCluster, kInFirstThread>(a, body);
  }
};
