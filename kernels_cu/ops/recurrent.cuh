// One unit of one sequence on its way through time, for both schedules of a recurrent layer.
//
// Forward and backward each take steps + 1 turns. After a turn a unit offers some values, and before
// the next it receives their product with the recurrent weights:
//   forward   offers h, and receives a sum for each gate. Its first turn only reads the initial state.
//   backward  offers each gate's gradient, and receives h's. Its last turn only writes the initial state's.
//
// Arrays have a row for each step of each sequence, and within it each direction. The units are padded
// to whole 16-byte vectors, for the matrix products. Padding, of either kind, gets zeros.
//
// Needs Real, Acc, kCell, and kPadded (the padded units, or 0 to take them from the arguments).
#pragma once
#include "core/vector.cuh"
#include "math/cells.cuh"

struct Strides {
  i64 direction;
  i64 sequence;
  i64 unit;
};

struct Args {
  Strides first_h_strides;
  Strides first_c_strides;
  int steps;
  int batch;
  int directions;
  int hidden;
  int padded;
  int step_rows;  // rows from a step to the next, and from a sequence to the next
  int sequence_rows;
  int tile;  // persistent: sequences that a cluster takes together
  const Real* weights;
  const Acc* bias;
  const int* lengths;  // negative where a length is bad
  const i64* offsets;  // of packed sequences, the first row of each step; else null
  Acc* slots;          // the input's projection, which forward replaces
  Acc* before;
  Real* matrix;  // for the weights' gradient: forward writes each step's last h, and backward the slots' gradients
  // The layer's own arrays, or in backward their gradients. All but forward's results may be null.
  Real* output;
  Real* first_h;
  Real* first_c;
  Real* last_h;
  Real* last_c;
  int output_stride;  // 0 for an upstream gradient of one value, else 1
  int last_h_stride;
  int last_c_stride;
  int turn;  // this and the rest are for the schedule with a launch for each turn
  Real* offered;
  const Acc* received;
  State* states;
};

DEVICE int padded(const Args& a) { return kPadded ? kPadded : a.padded; }

// The steps of a sequence, in the order in which they are taken.
struct Span {
  int first, count;

  DEVICE bool has(int step) const { return u32(step - first) < u32(count); }
};

template <bool kForward> struct Unit {
  static constexpr int kOffers = kForward ? 1 : kGates, kReceives = kForward ? kGates : 1;

  const Args& a;
  int direction, sequence, unit;
  Span span;
  bool is_bad;
  State state;
  // Of the coming turn. Loads are issued a turn before they are used, and `later_row` two.
  int row, later_row;
  Acc slots[kSlots], before;
  Vector<Real, 1> upstream;
  Acc last_h;  // from advance to store

  DEVICE Unit(const Args& a, int direction, int sequence, int unit)
      : a(a), direction(direction), sequence(sequence), unit(unit) {
    const int length = a.lengths[sequence];
    span = {is_reversed() ? a.steps - length : 0, unit < a.hidden ? larger(length, 0) : 0};
    is_bad = length < 0;
  }

  DEVICE bool is_reversed() const { return direction == kForward; }
  DEVICE i64 in_state() const { return (i64(direction) * a.batch + sequence) * a.hidden + unit; }
  DEVICE i64 in_row(int width) const { return (i64(row) * a.directions + direction) * width + unit; }

  // Negative if the turn has none.
  DEVICE int row_of(int turn) const {
    const int step = turn - kForward, time = is_reversed() ? a.steps - 1 - step : step;
    if (u32(step) >= u32(a.steps)) return -1;
    if (!a.offsets) return time * a.step_rows + sequence * a.sequence_rows;
    const int row = int(a.offsets[time]) + sequence;
    return row < a.offsets[time + 1] ? row : -1;
  }

  DEVICE void start() {
    const auto read = [&](const Real* from, i64 at) { return from && unit < a.hidden ? Acc(widen(from[at])) : 0; };
    const auto at = [&](const Strides& s) { return direction * s.direction + sequence * s.sequence + unit * s.unit; };
    if constexpr (kForward) state = {read(a.first_h, at(a.first_h_strides)), read(a.first_c, at(a.first_c_strides))};
    else state = {read(a.last_h, in_state() * a.last_h_stride), read(a.last_c, in_state() * a.last_c_stride)};
    if (is_bad) state.h = state.c = kForward ? not_a_number<Acc>() : 0;
  }

  DEVICE void load(int turn) {
    if (!span.has(turn - kForward)) return;
    const Acc* from = a.slots + in_row(kSlots * padded(a));
#pragma unroll
    for (int s = 0; s < kSlots; ++s) slots[s] = !kForward || s < kGates ? from[s * padded(a)] : 0;
    if constexpr (!kForward) {
      if (kNeedsBefore) before = a.before[in_row(padded(a))];
      upstream = a.output ? upstream.gather(a.output + in_row(a.hidden) * a.output_stride, 1) : Vector<Real, 1>{};
    }
  }

  // `received` counts only after a step that the sequence has. `bias` is the unit's, `stride` apart.
  DEVICE void advance(int turn, const Acc (&received)[kReceives], const Acc* bias, int stride, Acc (&offers)[kOffers]) {
    const bool is_step = span.has(turn - kForward);
    if constexpr (kForward) {
      before = needed_before(state), last_h = state.h;
      if (is_step) {
#pragma unroll
        for (int s = 0; s < kSlots; ++s)
          slots[s] += bias[s * stride] + (s < kFirstRecurrent ? 0 : received[larger(recurrent_gate(s), 0)]);
        cell_forward(slots, state);
      }
      offers[0] = state.h;
    } else {
      if (span.has(turn - 1)) state.h += received[0];
      if (is_step) {
        state.h += upstream.template get<Acc>(0);
        cell_backward(slots, before, state);
      }
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        if (!is_step) slots[s] = 0;
        if (s >= kFirstRecurrent) offers[larger(recurrent_gate(s), 0)] = slots[s];
      }
    }
  }

  DEVICE void store(int turn) const {
    if (row < 0) return;
    if constexpr (kForward) {
      const bool is_step = span.has(turn - 1);
      put(a.matrix + in_row(padded(a)), is_step ? last_h : 0);
      if (unit < a.hidden) put(a.output + in_row(a.hidden), is_step || is_bad ? state.h : 0);
      if (!is_step) return;
      if (kNeedsBefore) a.before[in_row(padded(a))] = before;
#pragma unroll
      for (int s = 0; s < kSlots; ++s) a.slots[in_row(kSlots * padded(a)) + s * padded(a)] = slots[s];
    } else {
#pragma unroll
      for (int s = 0; s < kSlots; ++s) put(a.matrix + in_row(kSlots * padded(a)) + s * padded(a), slots[s]);
    }
  }

  DEVICE void finish() const {
    Real *h = kForward ? a.last_h : a.first_h, *c = kForward ? a.last_c : a.first_c;
    if (h && unit < a.hidden) put(h + in_state(), state.h);
    if (c && unit < a.hidden) put(c + in_state(), state.c);
  }
};
