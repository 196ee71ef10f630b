// Functions for the formulas of the focal losses, on dual numbers.
#pragma once
#include "math/dual.cuh"

namespace formula {

// pow for a base from 0 to 1 and a constant power, in a few instructions. It is flat at 0, where the loss is too.
DEVICE real focus(real missed, real gamma) {
  const Acc value = raised(missed.value, gamma.value);
  return through(missed, value, missed < 1e-30 ? 0 : gamma.value * value * reciprocal(missed.value));
}

// The sigmoid focal loss, with its derivatives worked out: dual numbers take 60% more instructions. The last three
// are constants.
DEVICE real sigmoid_focal(real logit, real target, real positive, real negative, real power) {
  const Acc x = logit.value, t = target.value, gamma = power.value;
  const Acc likelier = reciprocal(1 + decay_of(x)), other = decay_of(x) * likelier;
  const Acc p = x < 0 ? other : likelier, q = x < 0 ? likelier : other;
  // Two softplus terms, which share their logarithm. One without weight adds nothing, even if infinite.
  const Acc entropy = log_one_plus_fraction(decay_of(x)) + chain(::fabs(x), x < 0 ? t : 1 - t);
  const Acc missed = (1 - t) * p + t * q, weight = t * positive.value + (1 - t) * negative.value;
  // The focus's slope is taken relative to `missed`, so that it stays finite for gamma below 1.
  const Acc focus = raised(missed, gamma), relative = missed < Acc(1e-37) ? 0 : reciprocal(missed);
  const Acc by_x = weight * focus * ((1 - t) * p - t * q + chain(entropy, p * q * relative * gamma * (1 - 2 * t)));
  const Acc by_t = chain(entropy, focus * (positive.value - negative.value + weight * gamma * (q - p) * relative)) -
                   chain(x, weight * focus);
  return {weight * focus * entropy, chain(by_x, logit.change) + chain(by_t, target.change)};
}

}  // namespace formula
