// The sigmoid focal loss's factor, on dual numbers.
#pragma once
#include "formula.cuh"

namespace formula {

// missed^gamma. Its slope is taken relative to `missed`, so that it stays finite for gamma below 1.
DEVICE real focus(real missed, real gamma) {
  const Acc value = raised(missed.value, gamma.value);
  return {value, missed.value < Acc(1e-37) ? 0 : gamma.value * value * (missed.change * reciprocal(missed.value))};
}

}  // namespace formula
