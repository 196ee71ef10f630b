// The mathematics of one unit of a recurrent layer, for one step.
//
// A unit has kSlots sums, each of a bias, the input's projection (the first kGates slots) and the
// last state's (the last kGates). Forward replaces them with what backward needs, and backward
// replaces that with their gradients. Needs the type Acc, and kCell.
#pragma once
#include "core/numerics.cuh"

enum Cell { kLstm, kGru, kTanh, kRelu };
constexpr int kGates = kCell == kLstm ? 4 : kCell == kGru ? 3 : 1;
constexpr int kSlots = kGates > 1 ? 4 : 1;
constexpr int kFirstRecurrent = kSlots - kGates;

// The gate in torch's weights that feeds a slot. The GRU keeps the two halves of its last gate apart,
// in its first slot and its last.
DEVICE constexpr int input_gate(int slot) { return kCell == kGru ? (slot + 2) % 3 : slot; }
DEVICE constexpr int recurrent_gate(int slot) { return slot - kFirstRecurrent; }

// In backward, the gradients of these.
struct State { Acc h, c; };

// What backward needs of the state before a step.
constexpr bool kNeedsBefore = kGates > 1;
DEVICE Acc needed_before(const State& state) { return kCell == kLstm ? state.c : state.h; }

DEVICE Acc logistic(Acc x) { return reciprocal(1 + exponential(-x)); }
DEVICE Acc squashed(Acc x) { return hyperbolic_tangent(x).value; }

DEVICE void cell_forward(Acc* slots, State& state) {
  if constexpr (kCell == kLstm) {
    Acc &input = slots[0], &forget = slots[1], &update = slots[2], &output = slots[3];
    input = logistic(input), forget = logistic(forget), update = squashed(update), output = logistic(output);
    state.c = forget * state.c + input * update;
    state.h = output * squashed(state.c);
  } else if constexpr (kCell == kGru) {
    Acc &fresh = slots[0], &reset = slots[1], &keep = slots[2];
    reset = logistic(reset), keep = logistic(keep), fresh = squashed(fresh + reset * slots[3]);
    state.h = fresh + keep * (state.h - fresh);
  } else {
    state.h = slots[0] = kCell == kTanh ? squashed(slots[0]) : slots[0] < 0 ? 0 : slots[0];
  }
}

// Leaves in `to` the gradient of the state before, less what reaches it through the weights.
DEVICE void cell_backward(Acc* slots, Acc before, State& to) {
  if constexpr (kCell == kLstm) {
    const Acc input = slots[0], forget = slots[1], update = slots[2], output = slots[3];
    const Tanh<Acc> cell = hyperbolic_tangent(forget * before + input * update);
    const Acc to_cell = to.c + to.h * output * cell.slope;
    slots[0] = to_cell * update * input * (1 - input);
    slots[1] = to_cell * before * forget * (1 - forget);
    slots[2] = to_cell * input * (1 - update * update);
    slots[3] = to.h * cell.value * output * (1 - output);
    to = {0, to_cell * forget};
  } else if constexpr (kCell == kGru) {
    const Acc fresh = slots[0], reset = slots[1], keep = slots[2];
    slots[0] = to.h * (1 - keep) * (1 - fresh * fresh);
    slots[1] = slots[0] * slots[3] * reset * (1 - reset);
    slots[2] = to.h * (before - fresh) * keep * (1 - keep);
    slots[3] = slots[0] * reset;
    to.h *= keep;
  } else {
    slots[0] = kCell == kTanh ? to.h * (1 - slots[0] * slots[0]) : slots[0] <= 0 ? 0 : to.h;
    to.h = 0;
  }
}
