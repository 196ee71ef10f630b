// Each pixel's summed squared distance to every pixel of its image, in linear time. With d = x less
// its channel's mean, P pixels and an upstream gradient g:
//   out[p]     = sum over c of P * d[c,p]^2 + sum_q d[c,q]^2
//   grad[c,p]  = 2 * ((P * g[p] + sum_q g[q]) * d[c,p] - sum_q g[q] * d[c,q])
//
// Both directions first sum over each channel, then apply those sums to each pixel. One kernel does
// both steps, so that the second may find the image still in L2. Blocks draw numbered tickets: ticket t
// sums task t, then applies task t - lag. A block waits only for the sums of earlier tickets, which
// running blocks hold, so it cannot hang however few blocks are resident.
//
// Needs Real, Acc, kThreads, kResidentBlocks, kPlanar (pixels are innermost, not channels), kWidth
// (elements in an access), kOneAxis (of pixels), and kPixelLoads by kChannelLoads accesses in flight.
#include "core/positions.cuh"
#include "core/reduce.cuh"
#include "core/vector.cuh"

constexpr int kPixelWidth = kPlanar ? kWidth : 1, kChannelWidth = kPlanar ? 1 : kWidth;
constexpr int kPixels = kPixelWidth * kPixelLoads, kChannels = kChannelWidth * kChannelLoads;

// A channel's mean, in two parts that keep its digits under a large offset, and its sum of d^2.
struct Centre {
  Acc high, low, squares;

  DEVICE Acc deviation(Acc x) const { return x - high - low; }
  DEVICE void move(Acc by) {
    const Acc before = high, rest = low + by;
    high += rest, low = before - high + rest;
  }
};

// A channel's sums of g * d and of g.
struct Pull { Acc weighted, total; };

// How a block's threads lie over an image, in powers of two. Any others take further images.
struct Lanes {
  i64 pixels;
  i64 channels;
};

struct Args {
  Positions<1> pixels;
  i64 images;
  i64 channels;
  i64 image_stride;
  i64 channel_stride;
  Lanes summing;      // also for the gradient
  Lanes writing;      // for the result, which needs all channels of a pixel
  i64 summed_pixels;  // of a task
  i64 written_pixels;
  i64 parts;  // tasks in a group, which covers some channels of an image
  i64 groups_per_image;
  i64 groups;
  i64 lag;
  double scale;
  const Real* input;
  Centre* centres;  // of each image and channel, saved for backward
  u64* counters;    // tickets; then for each group, its finished tasks and what its readers wait for
  void* partials;
  void* output;
  Pull* pulls;          // backward only
  const Acc* upstream;  // backward only
  i64 upstream_stride;
};

// A thread's place in a task.
struct Seat {
  int pixel_lanes, channel_lanes, pixel_lane, channel_lane;
  i64 image;
  bool exists;

  DEVICE Seat(const Args& a, const Lanes& lanes, i64 images_before)
      : pixel_lanes(lanes.pixels), channel_lanes(lanes.channels) {
    pixel_lane = threadIdx.x / pixels_apart() % pixel_lanes;
    channel_lane = threadIdx.x / channels_apart() % channel_lanes;
    const u32 each = pixel_lanes * channel_lanes;
    image = images_before * (kThreads / each) + threadIdx.x / each;
    exists = image < a.images;
    image = smaller(image, a.images - 1);
  }

  DEVICE int pixels_apart() const { return kPlanar ? 1 : channel_lanes; }
  DEVICE int channels_apart() const { return kPlanar ? pixel_lanes : 1; }
  // The thread's p-th pixel and c-th channel, of a tile that starts at `first`.
  DEVICE i64 pixel(i64 first, int p) const {
    return first + ((p / kPixelWidth * pixel_lanes + pixel_lane) * kPixelWidth + p % kPixelWidth);
  }
  DEVICE int channel(int first, int c) const {
    return first + (c / kChannelWidth * channel_lanes + channel_lane) * kChannelWidth + c % kChannelWidth;
  }
  // Past the end, these stand on the last access instead, so that no load needs a branch.
  DEVICE i64 safe_pixel(const Args& a, i64 first, int p) const {
    return smaller(pixel(first, p), a.pixels.count - kPixelWidth);
  }
  DEVICE int safe_channel(const Args& a, int first, int c) const {
    return smaller(channel(first, c), int(a.channels) - kChannelWidth + c % kChannelWidth);
  }
  DEVICE i64 plane(const Args& a, int first, int c) const { return image * a.channels + safe_channel(a, first, c); }
};

struct Task {
  i64 group, first_pixel, end;
  int first_channel;
  Seat seat;

  DEVICE Task(const Args& a, u32 number)
      : group(number / u32(a.parts)), seat(a, a.summing, u32(group) / u32(a.groups_per_image)) {
    first_channel = u32(group) % u32(a.groups_per_image) * seat.channel_lanes * kChannels;
    first_pixel = number % u32(a.parts) * a.summed_pixels;
    end = smaller(first_pixel + a.summed_pixels, a.pixels.count);
  }
};

// What a thread has in flight: kChannels by kPixels elements.
struct Tile {
  Vector<Real, kWidth> vectors[kChannelLoads][kPixelLoads];

  DEVICE Tile(const Args& a, const Seat& seat, int first_channel, i64 first_pixel, bool last_use) {
    const Real* pixels[kPixelLoads];
#pragma unroll
    for (int p = 0; p < kPixelLoads; ++p) {
      const i64 pixel = seat.safe_pixel(a, first_pixel, p * kPixelWidth);
      pixels[p] = a.input + seat.image * a.image_stride +
                  (kOneAxis ? pixel * a.pixels.axis[0].stride[0] : locate(a.pixels, pixel).of[0]);
    }
#pragma unroll
    for (int c = 0; c < kChannelLoads; ++c) {
      const i64 offset = seat.safe_channel(a, first_channel, c * kChannelWidth) * a.channel_stride;
#pragma unroll
      for (int p = 0; p < kPixelLoads; ++p) vectors[c][p] = Vector<Real, kWidth>::load(pixels[p] + offset, last_use);
    }
  }

  DEVICE Acc operator()(int c, int p) const {
    return vectors[c / kChannelWidth][p / kPixelWidth].get<Acc>(c % kChannelWidth + p % kPixelWidth);
  }
};

struct Upstream {
  Vector<Acc, kPixelWidth> vectors[kPixelLoads];

  DEVICE Upstream(const Args& a, const Seat& seat, i64 first_pixel) {
    const bool is_wide = a.upstream_stride && vectors->is_aligned(a.upstream);
#pragma unroll
    for (int p = 0; p < kPixelLoads; ++p) {
      const Acc* from = a.upstream + (seat.image * a.pixels.count + seat.safe_pixel(a, first_pixel, p * kPixelWidth)) *
                                         a.upstream_stride;
      vectors[p] = is_wide ? vectors->load(from, false) : vectors->gather(from, a.upstream_stride);
    }
  }

  DEVICE Acc operator()(int p) const { return vectors[p / kPixelWidth].word[p % kPixelWidth]; }
};

// Forward's sums, over some pixels of a thread's channels.
struct Moments {
  Acc count;
  Centre of[kChannels];

  static DEVICE Moments over(const Args& a, const Task& task, i64 first) {
    const Tile x(a, task.seat, task.first_channel, first, false);
    // A tile's few values are taken relative to the first of them.
    Moments moments = {};
#pragma unroll
    for (int p = 0; p < kPixels; p += kPixelWidth) {
      if (task.seat.pixel(first, p) >= task.end) break;
      moments.count += kPixelWidth;
#pragma unroll
      for (int e = 0; e < kPixelWidth * kChannels; ++e) {
        const Acc apart = x(e % kChannels, p + e / kChannels) - x(e % kChannels, 0);
        moments.of[e % kChannels].low += apart, moments.of[e % kChannels].squares += apart * apart;
      }
    }
    const Acc share = reciprocal(moments.count);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const Acc mean = moments.of[c].low * share;
      moments.of[c] = {x(c, 0), 0, moments.of[c].squares - moments.of[c].low * mean};
      moments.of[c].move(mean);
    }
    return moments;
  }

  // The pairwise update of Chan, Golub and LeVeque (1979).
  DEVICE void merge(const Moments& other) {
    if (count == 0) *this = other;
    else if (other.count != 0) {
      const Acc share = other.count * reciprocal(count + other.count);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const Acc apart = other.of[c].high - of[c].high + (other.of[c].low - of[c].low);
        of[c].squares += other.of[c].squares + apart * apart * (count * share);
        of[c].move(apart * share);
      }
      count += other.count;
    }
  }

  DEVICE void store(const Args& a, i64 plane, int c) const { a.centres[plane] = of[c]; }
};

// Backward's.
struct Pulls {
  Acc total, weighted[kChannels];

  static DEVICE Pulls over(const Args& a, const Task& task, i64 first) {
    const Tile x(a, task.seat, task.first_channel, first, false);
    const Upstream g(a, task.seat, first);
    const auto has = [&](int p) { return task.seat.pixel(first, p / kPixelWidth * kPixelWidth) < task.end; };
    Pulls pulls = {};
#pragma unroll
    for (int p = 0; p < kPixels; ++p) pulls.total += has(p) ? g(p) : 0;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const Centre centre = a.centres[task.seat.plane(a, task.first_channel, c)];
#pragma unroll
      for (int p = 0; p < kPixels; ++p) pulls.weighted[c] += has(p) ? g(p) * centre.deviation(x(c, p)) : 0;
    }
    return pulls;
  }

  DEVICE void merge(const Pulls& other) {
    total += other.total;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) weighted[c] += other.weighted[c];
  }

  DEVICE void store(const Args& a, i64 plane, int c) const { a.pulls[plane] = {weighted[c], total}; }
};

DEVICE u64* finished_tasks(const Args& a, i64 group) { return a.counters + 1 + 2 * group; }
DEVICE u64* finished_groups(const Args& a, i64 group) { return a.counters + 2 + 2 * group; }

// Forward needs all the groups of an image, which count at its first. Backward needs one.
template <bool kForward> DEVICE u64* awaited(const Args& a, u32 group) {
  return finished_groups(a, kForward ? group - group % u32(a.groups_per_image) : group);
}

template <bool kForward> DEVICE void sum_task(const Args& a, u32 number) {
  using Sums = Choose<kForward, Moments, Pulls>;
  const Task task(a, number);
  const Seat& seat = task.seat;
  Sums sums = {};
#pragma unroll 1
  for (i64 first = task.first_pixel; first < task.end; first += seat.pixel_lanes * kPixels)
    sums.merge(Sums::over(a, task, first));
  merge_across<kThreads>(sums, seat.pixels_apart(), seat.pixel_lanes);

  // The block that comes last merges a group's parts, in an order that does not depend on that.
  if (a.parts > 1) {
    Sums* partials = static_cast<Sums*>(a.partials) + seat.channel_lane;  // such a block has one image
    if (seat.pixel_lane == 0) partials[i64(number) * seat.channel_lanes] = sums;
    if (count_block(finished_tasks(a, task.group)) != a.parts - 1) return;
    sums = {};
    constexpr int kInFlight = smaller(larger(int(128 / sizeof(Sums)), 1), 4);
#pragma unroll 1
    for (i64 first = seat.pixel_lane; first < a.parts; first += kInFlight * seat.pixel_lanes) {
      Sums loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const i64 part = first + i * seat.pixel_lanes;
        if (part < a.parts) loaded[i] = partials[(task.group * a.parts + part) * seat.channel_lanes];
      }
#pragma unroll
      for (const Sums& each : loaded) sums.merge(each);
    }
    merge_across<kThreads>(sums, seat.pixels_apart(), seat.pixel_lanes);
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    if (seat.exists && seat.pixel_lane == 0 && seat.channel(task.first_channel, c) < a.channels) {
      sums.store(a, seat.plane(a, task.first_channel, c), c);
    }
  }
  count_block(awaited<kForward>(a, task.group));
}

struct Distances {
  Acc of[kPixels], squares;

  DEVICE void merge(const Distances& other) {
    squares += other.squares;
#pragma unroll
    for (int p = 0; p < kPixels; ++p) of[p] += other.of[p];
  }
};

DEVICE void write_result(const Args& a, u32 number) {
  const u32 per_image = a.parts * a.groups_per_image;
  const Seat seat(a, a.writing, number / per_image);
  const i64 start = number % per_image * a.written_pixels, end = smaller(start + a.written_pixels, a.pixels.count);
  if (start >= end) return;
  await_count(awaited<true>(a, number / u32(a.parts)), a.groups_per_image);
#pragma unroll 1
  for (i64 first = start; first < end; first += seat.pixel_lanes * kPixels) {
    Distances sums = {};
#pragma unroll 1
    for (int first_channel = 0; first_channel < a.channels; first_channel += seat.channel_lanes * kChannels) {
      const Tile x(a, seat, first_channel, first, true);
      Centre centres[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) centres[c] = a.centres[seat.plane(a, first_channel, c)];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (seat.channel(first_channel, c / kChannelWidth * kChannelWidth) >= a.channels) break;
        sums.squares += centres[c].squares;
#pragma unroll
        for (int p = 0; p < kPixels; ++p) sums.of[p] += centres[c].deviation(x(c, p)) * centres[c].deviation(x(c, p));
      }
    }
    merge_across<kThreads>(sums, seat.channels_apart(), seat.channel_lanes);
#pragma unroll
    for (Acc& sum : sums.of) sum = Acc(a.scale * a.pixels.count) * sum + Acc(a.scale) * sums.squares;
#pragma unroll
    for (int p = 0; p < kPixels; p += kPixelWidth) {
      if (!seat.exists || seat.channel_lane != 0 || seat.pixel(first, p) >= end) break;
      Vector<Acc, kPixelWidth>::round(sums.of + p)
          .store(static_cast<Acc*>(a.output) + seat.image * a.pixels.count + seat.pixel(first, p));
    }
  }
}

DEVICE void write_gradient(const Args& a, u32 number) {
  const Task task(a, number);
  const Seat& seat = task.seat;
  await_count(awaited<false>(a, task.group), 1);
  Real* image = static_cast<Real*>(a.output) + seat.image * a.channels * a.pixels.count;
  Centre centres[kChannels];
  Pull pulls[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    centres[c] = a.centres[seat.plane(a, task.first_channel, c)];
    pulls[c] = a.pulls[seat.plane(a, task.first_channel, c)];
  }
#pragma unroll 1
  for (i64 first = task.first_pixel; seat.exists && first < task.end; first += seat.pixel_lanes * kPixels) {
    const Tile x(a, seat, task.first_channel, first, true);
    const Upstream g(a, seat, first);
#pragma unroll
    for (int c = 0; c < kChannels; c += kChannelWidth) {
      const i64 channel = seat.channel(task.first_channel, c);
#pragma unroll
      for (int p = 0; p < kPixels; p += kPixelWidth) {
        Acc values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const int ci = c + i % kChannelWidth, pi = i % kPixelWidth;
          const Acc weight = Acc(a.pixels.count) * g(p + pi) + pulls[0].total;
          values[i] = Acc(2 * a.scale) * (weight * centres[ci].deviation(x(ci, p + pi)) - pulls[ci].weighted);
        }
        const i64 pixel = seat.pixel(first, p);
        if (channel < a.channels && pixel < task.end) {
          Vector<Real, kWidth>::round(values).store(
              image + (kPlanar ? channel * a.pixels.count + pixel : pixel * a.channels + channel));
        }
      }
    }
  }
}

template <bool kForward> DEVICE void draw_tickets(const Args& a) {
  const u64 tasks = a.groups * a.parts;
  for (u64 ticket; (ticket = count_block<false>(a.counters)) < tasks + a.lag;) {
    if (ticket < tasks) sum_task<kForward>(a, ticket);
    if (ticket < a.lag) continue;
    if constexpr (kForward) write_result(a, ticket - a.lag);
    else write_gradient(a, ticket - a.lag);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) clear_counters(const __grid_constant__ Args a) {
  for (i64 i = i64(blockIdx.x) * kThreads + threadIdx.x; i <= 2 * a.groups; i += i64(gridDim.x) * kThreads)
    a.counters[i] = 0;
}
extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) forward(const __grid_constant__ Args a) {
  draw_tickets<true>(a);
}
extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) backward(const __grid_constant__ Args a) {
  draw_tickets<false>(a);
}
