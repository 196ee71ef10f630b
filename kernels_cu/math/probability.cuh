// A class's probability under the softmax and what it lacks of 1, with the digits of each. Needs the type Acc.
#pragma once
#include "core/numerics.cuh"

struct Probability {
  Acc below, hit, missed, surprise;  // surprise: -log(hit)

  // From its logit less the maximum, where the exponentials of those add up to 1 + rest.
  DEVICE Probability(Acc below, Acc rest) : below(below) {
    const Acc e = exponential(below), share = reciprocal(1 + rest);
    hit = e * share, missed = (rest + (1 - e)) * share;
    surprise = log_one_plus(rest) - below;
  }
};

// A sum over the classes at the maximum, and over the others.
struct Parts {
  Acc top, others;

  DEVICE void add(const Parts& more) { top += more.top, others += more.others; }
  DEVICE void add(bool is_top, Acc value) { (is_top ? top : others) += value; }
};
