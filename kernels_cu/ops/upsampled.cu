// Cross-entropy of logits that are interpolated to the labels' size, without storing them.
//
// The output rows between two input rows form a band. In both directions a thread takes one output
// column of a band: it interpolates the two input rows once, and then each output row from those.
// Forward saves each position's SavedGradient, so that backward can take a few classes at a time.
//
// Needs what softmax_head.cuh needs, and kVolume (there is a depth to interpolate too). For forward:
// kForwardThreads, kForwardBlocks, kUnpacked (classes at a time) and kSure (how many the last fragment has).
// For backward: kThreads, kBackwardBlocks and kChunk (classes at a time, a multiple of 4).
#include "math/softmax_head.cuh"

using Real = Variable<0>::Type;

// Along one dimension, output index x lies at max(x * step + shift, 0) / divisor of the input.
struct Scale {
  i64 inputs;
  i64 outputs;
  i64 step;
  i64 shift;
  i64 divisor;
  double inverse;  // of the divisor
  i64 input_stride;
  i64 gradient_stride;
};

// A position's Gradient for an upstream value of 1. Its `per_exp` is taken out as a common factor, which spares each
// class a multiplication.
struct alignas(16) SavedGradient {
  Acc max, factor, at_label;
  int label;

  static DEVICE SavedGradient of(const softmax::Gradient& g) {
    return {g.max, g.per_exp, g.at_label / g.per_exp, g.per_exp == 0 ? kIgnored : g.label};
  }
  DEVICE softmax::Gradient gradient(const SoftmaxOperands& a) const {
    softmax::Gradient g;
    g.label = label, g.max = max, g.per_exp = 1, g.at_label = at_label;
    g.masses = {a.uniform_share}, g.per_mass = kSpread ? -a.header->inverse / factor : 0;
    return g;
  }
};

struct ByImageAndClass { i64 image, column; };

struct Args : SoftmaxOperands {
  Scale depth;
  Scale height;
  Scale width;
  i64 images;
  ByImageAndClass input_strides, gradient_strides;
  i64 tile_rows;  // of the input, that a block takes in backward
  i64 tile_columns;
  i64 tiles;
  SavedGradient* saved;  // of each position
};

struct Tap {
  int index;
  Acc weight;  // of the next input
};

DEVICE u32 place_of(const Scale& s, int x) { return larger(x * int(s.step) + int(s.shift), 0); }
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

DEVICE Acc in_depth(const Real* at, i64 behind, Acc weight) {
  return kVolume ? between(logit_at(at), logit_at(at + behind), weight) : logit_at(at);
}

// One output column of a band, in forward.
struct Column {
  const Real* corner;
  i64 right, down, behind, index;  // the last of output row 0
  Acc across, deep;

  DEVICE Column(const Args& a, i64 image, int z, int band, int x) {
    const Tap depth = kVolume ? tap_of(a.depth, z) : Tap{}, width = tap_of(a.width, x);
    corner = input_of<0>(a) + image * a.input_strides.image + depth.index * a.depth.input_stride +
             band * a.height.input_stride + width.index * a.width.input_stride;
    right = step_from(a.width, width.index), down = step_from(a.height, band), behind = step_from(a.depth, depth.index);
    across = width.weight, deep = depth.weight;
    index = (image * a.depth.outputs + z) * a.height.outputs * a.width.outputs + x;
  }

  // For kUnpacked classes from `first` on: the logit in the band's upper input row, and its rise to the lower.
  DEVICE void load(const Args& a, int first, Acc (&upper)[kUnpacked], Acc (&rise)[kUnpacked]) const {
    const Real* at = corner + first * a.input_strides.column;
    const Real* taps[] = {at, at + right, at + down, at + down + right};
#pragma unroll
    for (int i = 0; i < kUnpacked; ++i) {
      upper[i] = -infinity<Acc>(), rise[i] = 0;
      if (i >= kSure && first + i >= a.columns) continue;
      Acc values[4];
#pragma unroll
      for (int t = 0; t < 4; ++t) values[t] = in_depth(taps[t], behind, deep), taps[t] += a.input_strides.column;
      upper[i] = between(values[0], values[1], across), rise[i] = between(values[2], values[3], across) - upper[i];
    }
  }

  DEVICE softmax::Position position(const Args& a, int y) const {
    Offsets offsets = {};
    offsets.of[kResult] = index + y * a.width.outputs;
    return {a, softmax::Given(a, offsets), true, 0};
  }
};

extern "C" __global__ void __launch_bounds__(kForwardThreads, kForwardBlocks) forward(const __grid_constant__ Args a) {
  constexpr int kRows = 4;
  const i64 count = a.images * a.depth.outputs * a.height.inputs * a.width.outputs;
  ThreadSums sums = {};
  for (i64 number = i64(blockIdx.x) * kForwardThreads + threadIdx.x; number < count;
       number += i64(gridDim.x) * kForwardThreads) {
    const i64 line = number / a.width.outputs, slice = line / a.height.inputs;
    const int band = line - slice * a.height.inputs, end = first_output(a.height, band + 1);
    const Column column(a, kVolume ? slice / a.depth.outputs : slice, kVolume ? slice % a.depth.outputs : 0, band,
                        number - line * a.width.outputs);
    for (int y = first_output(a.height, band); y < end; y += kRows) {
      softmax::Position at[kRows];
      softmax::HeadStats stats[kRows];
      Acc weights[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        at[r] = column.position(a, smaller(y + r, end - 1));
        stats[r] = softmax::HeadStats::empty(), weights[r] = weight_of(a.height, y + r, band);
      }
#pragma unroll 1
      for (int first = 0; first < a.columns; first += kUnpacked) {
        Acc upper[kUnpacked], rise[kUnpacked];
        column.load(a, first, upper, rise);
#pragma unroll
        for (int r = 0; r < kRows && y + r < end; ++r) {
          Fragment<kUnpacked, 1, false> fragment = {first, a.columns - first};
#pragma unroll
          for (int i = 0; i < kUnpacked; ++i) fragment.value[0][i] = upper[i] + weights[r] * rise[i];
          stats[r].add(a, at[r], fragment);
        }
      }
#pragma unroll
      for (int r = 0; r < kRows && y + r < end; ++r) {
        const SoftmaxTotals totals = stats[r].finish(a, at[r], true, sums);
        a.saved[at[r].index] = SavedGradient::of(softmax::HeadGradient(a, at[r], totals, true, sums));
      }
    }
  }
  sums.store<1, false>(a);
}

// Backward's block takes kChunk classes of a tile of one input slice, band after band. The bands and
// columns at the tile's edge also belong to its neighbours, which compute them again. For each band:
//  1. It copies the band's two input rows to shared memory.
//  2. A thread takes an output column, and sums what its pixels pass to each of the two rows.
//  3. A thread takes four classes of an input column, and sums what the output columns near it pass.
constexpr int kQuads = kChunk / 4;
struct alignas(16) Quad { Acc of[4]; };
struct Line { Quad upper[kQuads], lower[kQuads], padding; };  // which keeps neighbours in other banks

struct Tile {
  const Args& a;
  i64 image;
  int slice, first_class, top, bottom, left, columns;

  DEVICE Tile(const Args& a, i64 number) : a(a) {
    const auto take = [&](i64 total, i64 each) {
      const i64 count = (total + each - 1) / each, rest = number / count, own = number - rest * count;
      return number = rest, int(own * each);
    };
    first_class = take(a.columns, kChunk);  // blocks that run together share their positions, in L2
    left = take(a.width.inputs, a.tile_columns), top = take(a.height.inputs, a.tile_rows);
    slice = take(a.depth.inputs, 1), image = number;
    columns = smaller(a.tile_columns, a.width.inputs - left), bottom = smaller(top + a.tile_rows, a.height.inputs);
  }

  // Shared memory: a line for each thread, its weight, and a line for each column from left - 1 on.
  static DEVICE Line* passed() { return reinterpret_cast<Line*>(dynamic_shared()); }
  static DEVICE Acc* across() { return reinterpret_cast<Acc*>(passed() + kThreads); }
  static DEVICE Line* staged() { return reinterpret_cast<Line*>(across() + kThreads); }

  DEVICE void stage(const Tap& depth, int band) const {
    const Real* from = input_of<0>(a) + image * a.input_strides.image + depth.index * a.depth.input_stride +
                       band * a.height.input_stride;
    const i64 down = step_from(a.height, band), behind = step_from(a.depth, depth.index);
    for (int j = threadIdx.x % 32; j < columns + 2; j += 32) {
      const Real* at = from + smaller(larger(left - 1 + j, 0), int(a.width.inputs) - 1) * a.width.input_stride;
#pragma unroll
      for (int k = 0; k < kChunk; k += kThreads / 32) {
        const int i = k + threadIdx.x / 32;
        if (kChunk % (kThreads / 32) != 0 && i >= kChunk) break;
        const Real* own = at + smaller(first_class + i, a.columns - 1) * a.input_strides.column;
        reinterpret_cast<Acc*>(staged()[j].upper)[i] = in_depth(own, behind, depth.weight);
        reinterpret_cast<Acc*>(staged()[j].lower)[i] = in_depth(own + down, behind, depth.weight);
      }
    }
  }

  DEVICE void pass_column(int z, Acc share, int band, int x, int first_row, int end_row) const {
    const i64 index = ((image * a.depth.outputs + z) * a.height.outputs + first_row) * a.width.outputs + x;
    const SavedGradient* saved = a.saved + index;
    const Acc* upstream = a.upstream + index * a.upstream_stride;
    const i64 saved_step = a.width.outputs * sizeof(SavedGradient),
              upstream_step = a.width.outputs * a.upstream_stride * sizeof(Acc);
    SavedGradient next = *saved;
    Acc next_upstream = *upstream;

    const Tap tap = tap_of(a.width, x);
    const Line* taps = staged() + (tap.index - left + 1);
    Acc upper[kChunk], rise[kChunk], whole[kChunk] = {}, lower[kChunk] = {};
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const Quad corners[] = {taps[0].upper[q], taps[1].upper[q], taps[0].lower[q], taps[1].lower[q]};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        upper[4 * q + i] = between(corners[0].of[i], corners[1].of[i], tap.weight);
        rise[4 * q + i] = between(corners[2].of[i], corners[3].of[i], tap.weight) - upper[4 * q + i];
      }
    }
#pragma unroll 1
    for (int y = first_row; y < end_row; ++y) {
      const auto gradient = next.gradient(a);
      const Acc factor = next.factor * next_upstream * share;
      const bool is_dropped = next_upstream == 0;  // and may be NaN
      if (y + 1 < end_row) {                       // these arrive while this row is worked on
        next = *(saved = advance(saved, saved_step)), next_upstream = *(upstream = advance(upstream, upstream_step));
      }
      if (gradient.label < 0 || is_dropped) continue;
      const Acc weight = weight_of(a.height, y, band);
      Fragment<kChunk, 1, true> fragment = {first_class, a.columns - first_class};
#pragma unroll
      for (int i = 0; i < kChunk; ++i) fragment.value[0][i] = upper[i] + weight * rise[i];
      ThreadSums none;
      gradient.apply<false>(a, fragment, none);
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        whole[i] += factor * fragment.value[0][i], lower[i] += (weight * factor) * fragment.value[0][i];
    }
    across()[threadIdx.x] = tap.weight;
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      Quad to_upper, to_lower;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        to_upper.of[i] = whole[4 * q + i] - lower[4 * q + i], to_lower.of[i] = lower[4 * q + i];
      passed()[threadIdx.x].upper[q] = to_upper, passed()[threadIdx.x].lower[q] = to_lower;
    }
  }

  // From the threads `begin` to `end`, of which those before `own` have the column as their second tap.
  static DEVICE void gather(int begin, int own, int end, Quad& upper, Quad& lower) {
#pragma unroll 1
    for (int x = larger(begin, 0); x < smaller(end, kThreads); ++x) {
      const Acc weight = x < own ? across()[x] : 1 - across()[x];
      const Quad to_upper = passed()[x].upper[threadIdx.x % kQuads], to_lower = passed()[x].lower[threadIdx.x % kQuads];
#pragma unroll
      for (int i = 0; i < 4; ++i) upper.of[i] += weight * to_upper.of[i], lower.of[i] += weight * to_lower.of[i];
    }
  }

  DEVICE void store(int row, int column, const Quad& sums) const {
    const int first = first_class + threadIdx.x % kQuads * 4;
    Real* to = gradient_of<0>(a) + image * a.gradient_strides.image + slice * a.depth.gradient_stride +
               row * a.height.gradient_stride + column * a.width.gradient_stride + first * a.gradient_strides.column;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < a.columns) put(to + i * a.gradient_strides.column, sums.of[i]);
    }
  }

  DEVICE void process() const {
    const int first_x = first_output(a.width, left - 1), end_x = first_output(a.width, left + columns);
    const int column = left + threadIdx.x / kQuads;
    const bool gathers = column < left + columns;
    const int begin = first_output(a.width, column - 1), own = first_output(a.width, column),
              end = gathers ? first_output(a.width, column + 1) : 0;
    Quad upper = {}, lower = {};
    for (int band = larger(top - 1, 0), first_row = first_output(a.height, band); band < bottom; ++band) {
      const int end_row = first_output(a.height, band + 1);
      const int end_z = first_row == end_row ? 0 : kVolume ? first_output(a.depth, slice + 1) : 1;
      for (int z = kVolume ? first_output(a.depth, slice - 1) : 0; z < end_z && first_x < end_x; ++z) {
        const Tap depth = kVolume ? tap_of(a.depth, z) : Tap{};
        stage(depth, band);
        for (int first = first_x; first < end_x; first += kThreads) {
          __syncthreads();  // the rows are in place, and the last lines have been gathered
          const int x = first + threadIdx.x;
          if (x < end_x)
            pass_column(z, depth.index == slice || !kVolume ? 1 - depth.weight : depth.weight, band, x, first_row,
                        end_row);
          __syncthreads();  // the lines are in place, and the rows have been read
          gather(begin - first, own - first, end - first, upper, lower);
        }
      }
      if (gathers && band >= top) store(band, column, upper);
      upper = lower, lower = {}, first_row = end_row;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kBackwardBlocks) backward(const __grid_constant__ Args a) {
  for (i64 number = blockIdx.x; number < a.tiles; number += gridDim.x) Tile(a, number).process();
}
