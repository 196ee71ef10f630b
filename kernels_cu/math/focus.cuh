// A class's probability under the softmax and what it lacks of 1, with the digits of each, and the
// focal loss of that class. Needs the type Acc.
#pragma once
#include "core/numerics.cuh"

struct Focus {
  Acc hit, missed, surprise;  // surprise: -log(hit)

  // From its logit less the maximum, where the exponentials of those add up to 1 + rest.
  DEVICE Focus(Acc below, Acc rest) {
    const Acc e = exponential(below), share = reciprocal(1 + rest);
    hit = e * share, missed = (rest + (1 - e)) * share;
    surprise = log_one_plus(rest) - below;
  }

  DEVICE Acc loss(Acc gamma) const { return raised(missed, gamma) * surprise; }

  // The focal loss's gradient over cross-entropy's. As `missed` nears 0, so does `surprise`.
  DEVICE Acc slope(Acc gamma) const {
    const Acc ratio = hit == 0 ? 0 : missed < Acc(1e-30) ? 1 : hit * surprise * reciprocal(missed);
    return raised(missed, gamma) * (1 + gamma * ratio);
  }
};
