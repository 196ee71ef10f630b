// Copies a recurrent layer's arrays, of any strides, into the dense and padded form that its products
// and kernels read, and the weights' gradients back out of it. A warp takes a row.
//
// Needs what labels.cuh (the labels are the lengths) and cells.cuh need, and Real.
#include "core/vector.cuh"
#include "math/cells.cuh"
#include "math/labels.cuh"

enum Parameter { kInputWeight, kRecurrentWeight, kInputBias, kRecurrentBias };
constexpr int kParameters = 8;  // those four, for each direction

struct Args {
  LabelRule rule;
  i64 row_strides[kParameters];
  i64 column_strides[kParameters];
  i64 outer_stride;  // of the input
  i64 inner_stride;
  i64 feature_stride;
  i64 length_stride;
  int inner;  // the size of the input's second dimension
  int batch_first;
  int is_packed;
  int staged_rows;  // 0 if the input is read where it lies
  int steps;
  int batch;
  int directions;
  int hidden;
  int padded;
  int features;
  int padded_features;
  u64 parameters[kParameters];  // or their gradients; 0 for none
  void* input_weights;          // Real, or for the gradients Acc
  void* recurrent_weights;
  Acc* bias;
  const Real* input;
  const Label* given_lengths;
  Real* staged_input;
  int* lengths;
};

DEVICE i64 first_row() { return (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; }
DEVICE i64 row_step() { return i64(gridDim.x) * blockDim.x / 32; }

// The first `count` of `width` elements come from `from`, and the rest are zeros.
template <class From> DEVICE void copy_row(Real* to, int width, const From* from, i64 stride, int count) {
  constexpr int kInFlight = 8;
  for (int first = threadIdx.x % 32; first < width; first += 32 * kInFlight) {
    Acc values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) values[i] = first + 32 * i < count ? widen(from[(first + 32 * i) * stride]) : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + 32 * i < width) put(to + first + 32 * i, values[i]);
    }
  }
}

// A row of the staged weights: one slot of one unit.
struct WeightRow {
  const Args& a;
  int direction, slot, unit;

  DEVICE WeightRow(const Args& a, int row)
      : a(a), direction(row / a.padded / kSlots), slot(row / a.padded % kSlots), unit(row % a.padded) {}

  DEVICE int index(Parameter which) const { return 4 * direction + which; }
  DEVICE i64 recurrent_offset() const {
    return (i64(direction * kGates + recurrent_gate(slot)) * a.padded + unit) * a.padded;
  }
  // Its row in one of the layer's own arrays, or negative if it has none.
  DEVICE int row_in(Parameter which) const {
    const bool is_input = which == kInputWeight || which == kInputBias;
    if (!a.parameters[index(which)] || unit >= a.hidden || (is_input ? slot >= kGates : slot < kFirstRecurrent))
      return -1;
    return (is_input ? input_gate(slot) : recurrent_gate(slot)) * a.hidden + unit;
  }
  DEVICE Real* at(Parameter which, i64 stride) const {
    return reinterpret_cast<Real*>(a.parameters[index(which)]) + larger(row_in(which), 0) * stride;
  }
};

DEVICE int length_of(const Args& a, int sequence) {
  return a.given_lengths ? classify(a.given_lengths[sequence * a.length_stride], a.rule) : a.steps;
}

extern "C" __global__ void __launch_bounds__(256) stage(const __grid_constant__ Args a) {
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.batch; i += 32 * row_step())
    a.lengths[i] = length_of(a, i);
  const int weight_rows = a.directions * kSlots * a.padded;
  for (i64 row = first_row(); row < weight_rows + i64(a.staged_rows); row += row_step()) {
    if (row >= weight_rows) {
      // Padding may hold anything, and a NaN there would reach the weights' gradient.
      const int number = row - weight_rows, outer = number / a.inner, inner = number % a.inner;
      const bool is_padding =
          !a.is_packed && (a.batch_first ? inner >= length_of(a, outer) : outer >= length_of(a, inner));
      const Real* from = a.input + outer * a.outer_stride + inner * a.inner_stride;
      copy_row(a.staged_input + i64(number) * a.padded_features, a.padded_features, from, a.feature_stride,
               is_padding ? 0 : a.features);
      continue;
    }
    const WeightRow w(a, row);
    const auto source = [&](Parameter which) { return w.at(which, a.row_strides[w.index(which)]); };
    const auto copy = [&](Real* to, int width, Parameter which, int count) {
      copy_row(to, width, source(which), a.column_strides[w.index(which)], w.row_in(which) < 0 ? 0 : count);
    };
    const auto bias = [&](Parameter which) { return w.row_in(which) < 0 ? 0 : Acc(widen(*source(which))); };
    if (threadIdx.x % 32 == 0) a.bias[row] = bias(kInputBias) + bias(kRecurrentBias);
    copy(static_cast<Real*>(a.input_weights) + row * a.padded_features, a.padded_features, kInputWeight, a.features);
    if (w.slot >= kFirstRecurrent)
      copy(static_cast<Real*>(a.recurrent_weights) + w.recurrent_offset(), a.padded, kRecurrentWeight, a.hidden);
  }
}

extern "C" __global__ void __launch_bounds__(256) unstage(const __grid_constant__ Args a) {
  for (i64 row = first_row(); row < a.directions * kSlots * a.padded; row += row_step()) {
    const WeightRow w(a, row);
    const auto copy = [&](Parameter which, const void* matrix, i64 offset, int count) {
      if (w.row_in(which) >= 0) copy_row(w.at(which, count), count, static_cast<const Acc*>(matrix) + offset, 1, count);
    };
    copy(kInputWeight, a.input_weights, row * a.padded_features, a.features);
    copy(kRecurrentWeight, a.recurrent_weights, w.recurrent_offset(), a.hidden);
    copy(kInputBias, a.bias, row, 1);
    copy(kRecurrentBias, a.bias, row, 1);
  }
}
