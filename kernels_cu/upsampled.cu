// Cross-entropy of logits that are interpolated to the labels' size, without storing them.
//
// The output rows between two input rows form a band. In both directions a thread takes one output
// column of a band: it interpolates the two input rows once, and then each output row from those.
// Forward saves each position's Totals, so that backward can take a few classes at a time.
//
// Needs what cross_entropy.cuh needs, kVolume (there is a depth to interpolate too), kBunch (classes
// at a time in forward) and kChunk (in backward).
#define OWN_MATH

// Along one dimension, output index x lies at max(x * step + shift, 0) / divisor of the input.
struct Scale {
  i64 inputs;
  i64 outputs;
  i64 step;
  i64 shift;
  i64 divisor;
  double inverse;  // of the divisor
  i64 input_stride;
  i64 label_stride;
  i64 gradient_stride;
};

struct Extra {
  Scale depth;
  Scale height;
  Scale width;
  i64 images;
  i64 input_stride;  // of the images
  i64 label_stride;
  i64 gradient_stride;
  i64 tile_rows;  // of the input, that a block takes in backward
  i64 tile_columns;
};

#include "cross_entropy.cuh"

struct Tap {
  int index;
  Acc weight;  // of the next input
};

DEVICE u32 place_of(const Scale& s, int x) { return u32(larger(x * s.step + s.shift, 0ll)); }
DEVICE Acc weight_of(const Scale& s, int x, int index) {
  return index == s.inputs - 1 ? 0 : Acc(place_of(s, x) - u32(index) * u32(s.divisor)) * Acc(s.inverse);
}
DEVICE Tap tap_of(const Scale& s, int x) {
  const int index = place_of(s, x) / u32(s.divisor);
  return {index, weight_of(s, x, index)};
}
// The first output whose tap is this input or a later one.
DEVICE int first_output(const Scale& s, int index) {
  if (index <= 0 || index >= s.inputs) return index <= 0 ? 0 : s.outputs;
  return smaller(u32(larger(index * s.divisor - s.shift + s.step - 1, 0ll)) / u32(s.step), u32(s.outputs));
}
DEVICE i64 step_from(const Scale& s, int index) { return index < s.inputs - 1 ? s.input_stride : 0; }

// A mask of -inf becomes finite, so that a weight of 0 on it gives no NaN. It is still as good as -inf.
DEVICE Acc logit_at(const Real* at) {
  const Acc x = widen(*at);
  return x < lowest<Acc>() / 4 ? lowest<Acc>() / 4 : x;
}
DEVICE Acc between(Acc from, Acc to, Acc weight) { return from + weight * (to - from); }

// One output column of a band.
struct Column {
  const Real* corner;
  i64 right, down, behind, labels, index;  // the last two of output row 0
  Acc across, deep;

  DEVICE Column(const Args& a, i64 image, int z, int band, int x) {
    const Extra& e = a.extra;
    const Tap depth = kVolume ? tap_of(e.depth, z) : Tap{}, width = tap_of(e.width, x);
    corner = a.input + image * e.input_stride + depth.index * e.depth.input_stride + band * e.height.input_stride + width.index * e.width.input_stride;
    right = step_from(e.width, width.index), down = step_from(e.height, band), behind = step_from(e.depth, depth.index);
    across = width.weight, deep = depth.weight;
    labels = image * e.label_stride + z * e.depth.label_stride + x * e.width.label_stride;
    index = (image * e.depth.outputs + z) * e.height.outputs * e.width.outputs + x;
  }

  DEVICE Acc in_row(const Real* at) const {
    const Acc front = between(logit_at(at), logit_at(at + right), across);
    return kVolume ? between(front, between(logit_at(at + behind), logit_at(at + behind + right), across), deep) : front;
  }

  // For N classes from `first` on: the logit in the band's upper input row, and its rise to the lower.
  template <int N> DEVICE void load(const Args& a, int first, Acc (&upper)[N], Acc (&rise)[N]) const {
    const Real* at = corner + first * a.class_stride[kInput];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      upper[i] = in_row(at), rise[i] = in_row(at + down) - upper[i];
      if (first + i >= a.classes) upper[i] = -infinity<Acc>(), rise[i] = 0;
      at += first + i + 1 < a.classes ? a.class_stride[kInput] : 0;
    }
  }

  DEVICE Position position(const Args& a, int y) const {
    return Position(a, labels + y * a.extra.height.label_stride, index + y * a.extra.width.outputs, true);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kForwardBlocks) forward(const __grid_constant__ Args a) {
  constexpr int kRows = 4;
  const Extra& e = a.extra;
  const i64 count = e.images * e.depth.outputs * e.height.inputs * e.width.outputs;
  double loss_sum = 0;
  for (i64 number = i64(blockIdx.x) * kThreads + threadIdx.x; number < count; number += i64(gridDim.x) * kThreads) {
    const i64 line = number / e.width.outputs, slice = line / e.height.inputs;
    const int band = line - slice * e.height.inputs, end = first_output(e.height, band + 1);
    const Column column(a, kVolume ? slice / e.depth.outputs : slice, kVolume ? slice % e.depth.outputs : 0, band, number - line * e.width.outputs);
    for (int y = first_output(e.height, band); y < end; y += kRows) {
      Position at[kRows];
      Stats stats[kRows];
      Acc weights[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        at[r] = column.position(a, smaller(y + r, end - 1));
        stats[r] = Stats::empty(), weights[r] = weight_of(e.height, y + r, band);
      }
#pragma unroll 1
      for (int first = 0; first < a.classes; first += kBunch) {
        Acc upper[kBunch], rise[kBunch];
        column.load(a, first, upper, rise);
#pragma unroll
        for (int r = 0; r < kRows && y + r < end; ++r) {
          Bunch<kBunch, 1, false> bunch = {first, a.classes - first};
#pragma unroll
          for (int i = 0; i < kBunch; ++i) bunch.x[i] = upper[i] + weights[r] * rise[i];
          stats[r].add(a, at[r], bunch);
        }
      }
#pragma unroll
      for (int r = 0; r < kRows && y + r < end; ++r) stats[r].finish(a, at[r], true, loss_sum);
    }
  }
  store_block_loss<false>(a, loss_sum);
}

// What a column passes to the band's two input rows.
struct alignas(2 * sizeof(Acc)) Passed { Acc upper, lower; };
constexpr int kPitch = kChunk | 1;  // odd, so that neither columns nor classes meet in a bank

// Backward's block takes kChunk classes of a tile of one input slice, band after band. The bands and
// columns at the tile's edge also belong to its neighbours, which compute them again.
struct Tile {
  const Args& a;
  i64 image;
  int slice, first_class, top, bottom, left, columns;
  // In shared memory:
  Passed* passed;  // by each thread, for each class
  Acc *across, *sums;  // each thread's weight; two rows of the tile's gradient
  int* starts;         // first_output of the columns from left - 1 to left + columns

  DEVICE Tile(const Args& a, i64 number) : a(a) {
    const Extra& e = a.extra;
    const auto take = [&](i64 total, i64 each) {
      const i64 count = (total + each - 1) / each, rest = number / count, own = number - rest * count;
      return number = rest, int(own * each);
    };
    first_class = take(a.classes, kChunk);  // blocks that run together share their positions, in L2
    left = take(e.width.inputs, e.tile_columns), top = take(e.height.inputs, e.tile_rows);
    slice = take(e.depth.inputs, 1), image = number;
    columns = smaller(e.tile_columns, e.width.inputs - left), bottom = smaller(top + e.tile_rows, e.height.inputs);
    passed = reinterpret_cast<Passed*>(dynamic_shared());
    across = reinterpret_cast<Acc*>(passed + kThreads * kPitch), sums = across + kThreads;
    starts = reinterpret_cast<int*>(sums + 2 * e.tile_columns * kPitch);
  }

  DEVICE Acc* row(int index) const { return sums + (index & 1) * columns * kPitch; }

  DEVICE void pass_column(int z, Acc share, int band, int x, int first_row, int end_row) const {
    const Column column(a, image, z, band, x);
    Position next = column.position(a, first_row);
    Totals its = next.saved_totals(a);
    Acc upper[kChunk], rise[kChunk], whole[kChunk] = {}, lower[kChunk] = {};
    column.load(a, first_class, upper, rise);
#pragma unroll 1
    for (int y = first_row; y < end_row; ++y) {
      next.scale *= share;
      const Gradient gradient(a, next, its);
      next = column.position(a, smaller(y + 1, end_row - 1)), its = next.saved_totals(a);  // arrive while this row is worked on
      if (gradient.label < 0) continue;
      const Acc weight = weight_of(a.extra.height, y, band);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        Bunch<1, 1, false> bunch = {first_class + i, a.classes - first_class - i, {upper[i] + weight * rise[i]}};
        gradient.apply<false>(a, bunch);
        whole[i] += bunch.x[0], lower[i] += weight * bunch.x[0];
      }
    }
    across[threadIdx.x] = column.across;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) passed[threadIdx.x * kPitch + i] = {whole[i] - lower[i], lower[i]};
  }

  // Adds what the output columns from `first` on have passed to the input columns.
  DEVICE void gather(int band, int first) const {
    for (int item = threadIdx.x; item < columns * kChunk; item += kThreads) {
      const int j = item / kChunk, i = item % kChunk, own = starts[j + 1] - first;
      Passed sum = {};
      for (int x = larger(starts[j] - first, 0), end = smaller(starts[j + 2] - first, kThreads); x < end; ++x) {
        const Acc weight = x < own ? across[x] : 1 - across[x];
        sum.upper += weight * passed[x * kPitch + i].upper, sum.lower += weight * passed[x * kPitch + i].lower;
      }
      row(band)[j * kPitch + i] += sum.upper, row(band + 1)[j * kPitch + i] += sum.lower;
    }
  }

  // Also clears the row, for the band after next.
  DEVICE void store_row(int index) const {
    const Extra& e = a.extra;
    Real* to = a.input_grad + image * e.gradient_stride + slice * e.depth.gradient_stride + index * e.height.gradient_stride;
    const bool by_classes = a.class_stride[kInputGrad] == 1;
    const u32 inverse = (1u << 20) / columns + 1;  // exact for so few items
    for (int item = threadIdx.x; item < columns * kChunk; item += kThreads) {
      const int i = by_classes ? item % kChunk : item * inverse >> 20, j = by_classes ? item / kChunk : item - i * columns;
      Acc& sum = row(index)[j * kPitch + i];
      if (index >= top && first_class + i < a.classes) {
        Pack<Real, 1>::round(&sum).scatter(to + (first_class + i) * a.class_stride[kInputGrad] + (left + j) * e.width.gradient_stride, 1);
      }
      sum = 0;
    }
  }

  DEVICE void process() const {
    const Extra& e = a.extra;
    for (int j = threadIdx.x; j < columns + 2; j += kThreads) starts[j] = first_output(e.width, left - 1 + j);
    for (int i = threadIdx.x; i < 2 * columns * kPitch; i += kThreads) sums[i] = 0;
    __syncthreads();
    for (int band = larger(top - 1, 0); band < bottom; ++band) {
      const int first_row = first_output(e.height, band), end_row = first_output(e.height, band + 1);
      const int end_z = first_row == end_row ? 0 : kVolume ? first_output(e.depth, slice + 1) : 1;
      for (int z = kVolume ? first_output(e.depth, slice - 1) : 0; z < end_z; ++z) {
        const Tap tap = kVolume ? tap_of(e.depth, z) : Tap{};
        for (int first = starts[0]; first < starts[columns + 1]; first += kThreads) {
          const int x = first + threadIdx.x;
          if (x < starts[columns + 1]) pass_column(z, tap.index == slice ? 1 - tap.weight : tap.weight, band, x, first_row, end_row);
          __syncthreads();  // the columns are in place, and the last row has been cleared
          gather(band, first);
          __syncthreads();  // and have been gathered
        }
      }
      store_row(band);
    }
    __syncthreads();  // before the next tile
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kBackwardBlocks) backward(const __grid_constant__ Args a) {
  for (i64 number = blockIdx.x; number < a.positions.count; number += gridDim.x) Tile(a, number).process();  // counts tiles here
}
