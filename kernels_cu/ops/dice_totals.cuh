// From Dice's sums to its loss, and from the upstream gradient to the loss's derivatives by those sums.
//
// A row of sums has an Overlap for each class, and then an Entropy. For a class,
//   loss = 1 - (2 both + smooth_nr) / (2 (both + alpha (predicted - both) + beta (actual - both)) + smooth_dr)
//
// Needs what labels.cuh needs.
#pragma once
#include "math/labels.cuh"

template <class T> struct Overlap {
  T both, predicted, actual;

  DEVICE void merge(const Overlap& other) { both += other.both, predicted += other.predicted, actual += other.actual; }
};
template <class T> struct Entropy { T loss, denominator, spoiled; };
struct alignas(2 * sizeof(Acc)) BySums { Acc by_predicted, by_both; };

DEVICE i64 row_width(i64 classes) { return 3 * classes + 3; }

struct DiceTotalsArgs {
  i64 groups;
  i64 classes;
  i64 first_class;   // 1 without the background
  i64 first_weight;  // the class that `weight` starts at
  i64 weight_stride;
  i64 reduced;
  i64 skip_empty;
  double alpha;
  double beta;
  double smooth_nr;
  double smooth_dr;
  double dice_share;     // of a class's loss in the result
  double entropy_share;  // likewise; 0 if there is no such term
  double per_label;      // how many terms of the entropy's mean a label stands for; 0 for a sum
  double replicas;       // processes whose gradients will be averaged
  const double* sums;    // a row for each group
  const Weight* weight;
  Acc* result;
  const Acc* upstream;  // of an unreduced loss
  i64 upstream_stride;
  Header* header;  // for the gradient's kernel: its `inverse` is the factor of the entropy
  BySums* derivatives;
};

struct ClassLoss {
  double value = 0, by_predicted = 0, by_both = 0;

  DEVICE ClassLoss(const DiceTotalsArgs& a, i64 group, i64 c) {
    const auto sums = reinterpret_cast<const Overlap<double>*>(a.sums + group * row_width(a.classes))[c];
    if (c < a.first_class || (a.skip_empty && sums.actual == 0)) return;
    const bool is_weighted = kWeighted && a.classes - a.first_class > 1;  // as in MONAI
    const double share = a.dice_share * (is_weighted ? widen(a.weight[(c - a.first_weight) * a.weight_stride]) : 1);
    const double below =
        2 * (sums.both + a.alpha * (sums.predicted - sums.both) + a.beta * (sums.actual - sums.both)) + a.smooth_dr;
    const double inverse = below == 0 ? 0 : 1 / below, score = below == 0 ? 0 : (2 * sums.both + a.smooth_nr) / below;
    value = share * (1 - score);
    by_predicted = share * 2 * a.alpha * score * inverse;
    by_both = sums.actual == 0 ? 0 : share * 2 * ((1 - a.alpha - a.beta) * score - 1) * inverse;
  }

  DEVICE BySums derivatives(double upstream) const {
    return upstream == 0 ? BySums{} : BySums{Acc(upstream * by_predicted), Acc(upstream * by_both)};
  }
};

DEVICE const Entropy<double>& entropy_of(const DiceTotalsArgs& a, i64 group) {
  return *reinterpret_cast<const Entropy<double>*>(a.sums + group * row_width(a.classes) + 3 * a.classes);
}
// The first group has the denominator and the flag of the whole call.
DEVICE bool is_spoiled(const DiceTotalsArgs& a) { return a.groups && entropy_of(a, 0).spoiled != 0; }
DEVICE double entropy_factor(const DiceTotalsArgs& a) {
  const double terms = a.per_label == 0 ? 1 : a.groups ? a.per_label * entropy_of(a, 0).denominator : 0;
  return terms == 0 ? 0 : a.entropy_share / terms;
}
DEVICE i64 in_result(const DiceTotalsArgs& a, i64 group, i64 c) {
  return group * (a.classes - a.first_class) + c - a.first_class;
}

// The derivatives of a reduced loss are for an upstream value of 1, and forward saves them.
extern "C" __global__ void __launch_bounds__(1024) dice_result(const DiceTotalsArgs a) {
  if (threadIdx.x == 0) *a.header = {1, Acc(a.replicas * entropy_factor(a)), Acc(is_spoiled(a))};
  struct Terms { double dice, entropy; } terms = {};
  const double spoiled = is_spoiled(a) ? not_a_number<double>() : 0;
  for (i64 i = threadIdx.x; i < a.groups * a.classes; i += blockDim.x) {
    const i64 group = i / a.classes, c = i - group * a.classes;
    const ClassLoss of_class(a, group, c);
    const double loss = of_class.value + spoiled;
    a.derivatives[i] = of_class.derivatives(a.replicas);
    terms.dice += loss, terms.entropy += c == 0 ? entropy_of(a, group).loss : 0;
    if (!a.reduced && c >= a.first_class) a.result[in_result(a, group, c)] = Acc(loss);
  }
  terms = block_reduce(terms, Terms{},
                       [](const Terms& p, const Terms& q) { return Terms{p.dice + q.dice, p.entropy + q.entropy}; });
  // An empty mean has an infinite share.
  if (a.reduced && threadIdx.x == 0)
    *a.result = Acc(terms.dice + 0 * a.dice_share + (a.entropy_share != 0 ? terms.entropy * entropy_factor(a) : 0));
}

// Those of an unreduced one follow its upstream gradient. After them comes whether that is 0 for all
// of a group's classes.
extern "C" __global__ void __launch_bounds__(1024) dice_derivatives(const DiceTotalsArgs a) {
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.groups * a.classes; i += i64(gridDim.x) * blockDim.x) {
    const i64 group = i / a.classes, c = i - group * a.classes;
    const auto upstream = [&](i64 c) {
      return c < a.first_class ? 0 : a.upstream[in_result(a, group, c) * a.upstream_stride];
    };
    a.derivatives[i] = ClassLoss(a, group, c).derivatives(a.replicas * upstream(c));
    if (c != 0) continue;
    i64 dropped = 0;
    while (dropped < a.classes && upstream(dropped) == 0) ++dropped;
    a.derivatives[a.groups * a.classes + group].by_both = dropped == a.classes;
  }
}
