// The schedule for layers whose weights do not fit on the chip: a launch for each turn, with a thread
// for each unit, and a matrix product between one launch and the next.
#include "ops/recurrent.cuh"

template <bool kForward> DEVICE void take_turn(const Args& a) {
  using Walker = Unit<kForward>;
  const i64 count = i64(a.directions) * a.batch * a.padded;
  for (i64 number = i64(blockIdx.x) * blockDim.x + threadIdx.x; number < count; number += i64(gridDim.x) * blockDim.x) {
    const u32 line = number / a.padded;
    Walker unit(a, line / a.batch, line % a.batch, number - i64(line) * a.padded);
    Acc received[Walker::kReceives] = {}, offers[Walker::kOffers];
    unit.row = unit.row_of(a.turn);
    if (a.turn == 0) {
      unit.start();
    } else {
      unit.state = a.states[number];
#pragma unroll
      for (int g = 0; g < Walker::kReceives; ++g)
        received[g] = a.received[(i64(line) * Walker::kReceives + g) * a.padded + unit.unit];
    }
    unit.load(a.turn);
    unit.advance(a.turn, received, a.bias + unit.direction * kSlots * a.padded + unit.unit, a.padded, offers);
#pragma unroll
    for (int g = 0; g < Walker::kOffers; ++g)
      put(a.offered + (i64(line) * Walker::kOffers + g) * a.padded + unit.unit, offers[g]);
    unit.store(a.turn);
    if (a.turn == a.steps) unit.finish();
    else a.states[number] = unit.state;
  }
}

extern "C" __global__ void __launch_bounds__(256) forward(const __grid_constant__ Args a) { take_turn<true>(a); }
extern "C" __global__ void __launch_bounds__(256) backward(const __grid_constant__ Args a) { take_turn<false>(a); }
