// Takes a few values for each row to the order of the slots (see kept_rows.cu), and back.
//
// Needs what labels.cuh needs, the types From and To, and the flag kToFloats.
#include "math/labels.cuh"

struct ValueArgs {
  Positions<1> positions;  // of the values that are gathered
  i64 count;
  i64 each;  // values of a row
  const int* rows;
  const Checked* slot_labels;
  const From* source;
  To* to;
  Acc of_bad_rows;
  const Acc* upstream;  // null for 1
};

template <class Move> DEVICE void each_value(const ValueArgs& a, Move move) {
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.count; i += i64(gridDim.x) * blockDim.x) move(i);
}
DEVICE i64 in_rows(const ValueArgs& a, i64 index) { return a.rows[index / a.each] * a.each + index % a.each; }

// Labels and booleans stay as they are.
template <class T> DEVICE void convert(From value, T* to, Acc factor = 1) {
  const Acc wide = Acc(widen(value));
  if constexpr (kToFloats) put(to, wide == 0 ? wide : wide * factor);
  else *to = T(value);
}

template <class T> DEVICE void spoil(T* to, Acc value) {
  if constexpr (kToFloats) put(to, value);
}

extern "C" __global__ void __launch_bounds__(256) gather_values(const __grid_constant__ ValueArgs a) {
  each_value(a, [&](i64 i) { convert(a.source[locate(a.positions, in_rows(a, i)).of[0]], a.to + i); });
}

extern "C" __global__ void __launch_bounds__(256) scatter_values(const __grid_constant__ ValueArgs a) {
  each_value(a, [&](i64 i) {
    const int label = a.slot_labels[i / a.each];
    To* to = a.to + in_rows(a, i);
    convert(label >= 0 ? a.source[i] : From{}, to);
    if (label == kBad) spoil(to, a.of_bad_rows);
  });
}

extern "C" __global__ void __launch_bounds__(256) scale_values(const __grid_constant__ ValueArgs a) {
  each_value(a, [&](i64 i) { convert(a.source[i], a.to + i, a.upstream ? *a.upstream : 1); });
}
