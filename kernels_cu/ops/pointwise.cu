// A loss that is a formula of each element, with its gradients, in one pass.
//
// Positions are numbered in the order of the result, which all gradients share. A thread takes
// kUnroll runs of kWidth positions at a time. The result's operand counts along the innermost axis.
//
// Needs kThreads, kResidentBlocks, kWidth, kUnroll, kSteps (of a block, before it strides), what operands.cuh needs,
// and a definition of loss_of.
#include "core/operands.cuh"
#include "math/dual.cuh"

DEVICE real loss_of(const real* variables);

template <int k, int N> DEVICE auto load_run(const Operands& a, i64 first, const Offsets& offsets) {
  using Loaded = Vector<typename Variable<k>::Type, N>;
  if constexpr (Variable<k>::kKind == kFlat) {
    return Loaded::load(input_of<k>(a) + first, true);
  } else if constexpr (Variable<k>::kKind == kVectors) {
    return Loaded::load(input_of<k>(a) + offsets.of[k], false);
  } else if constexpr (Variable<k>::kKind == kRuns) {
    return Loaded::load_unaligned(input_of<k>(a) + offsets.of[k]);
  } else {
    const auto& inner = a.positions.axis[a.positions.rank - 1];
    const auto* from = input_of<k>(a) + offsets.of[k];
    const int left = int(smaller(inner.size - offsets.of[kResult], i64(N)));
    if (left == N) return inner.stride[k] == 1 ? Loaded::load_unaligned(from) : Loaded::gather(from, inner.stride[k]);
    // The run crosses the end of the innermost axis, and of a short one perhaps several times.
    typename Variable<k>::Type elements[N];
    if (inner.size >= N - 1) {
      const auto* next = input_of<k>(a) + locate(a.positions, first + left).of[k];
#pragma unroll
      for (int i = 0; i < N; ++i) elements[i] = (i < left ? from : next)[(i < left ? i : i - left) * inner.stride[k]];
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) elements[i] = input_of<k>(a)[locate(a.positions, first + i).of[k]];
    }
    return Loaded::gather(elements, 1);
  }
}

// A run of each variable that differs from position to position, as it was loaded.
template <int N, int kCount = kVariables> struct Runs : Runs<N, kCount - 1> {
  static constexpr int k = kCount - 1;
  static constexpr bool kVaries = Variable<k>::kKind >= kFlat;
  Vector<typename Variable<k>::Type, N> run;

  DEVICE void load(const Operands& a, i64 first) { load(a, first, locate(a.positions, first)); }
  DEVICE void load(const Operands& a, i64 first, const Offsets& offsets) {
    Runs<N, k>::load(a, first, offsets);
    if constexpr (kVaries) run = load_run<k, N>(a, first, offsets);
  }
  DEVICE void get(int i, Acc (&values)[kVariables]) const {
    Runs<N, k>::get(i, values);
    if constexpr (kVaries) values[k] = run.template get<Acc>(i);
  }
};
template <int N> struct Runs<N, 0> {
  DEVICE void load(const Operands&, i64, const Offsets&) {}
  DEVICE void get(int, Acc (&)[kVariables]) const {}
};

// What is the same for all of a thread's positions.
struct Constants {
  Acc values[kVariables], scale;

  DEVICE explicit Constants(const Operands& a) {
    for_indices<kVariables>([&](auto k) { values[k] = constant_of<k>(a); });
    scale = (a.upstream && !a.upstream_stride ? *a.upstream : a.assumed) * inverse_denominator(a);
  }
};

// What a few runs add to the ThreadSums.
struct RunSums {
  Acc loss, gradient[kVariables];

  DEVICE void add_to(ThreadSums& sums) const {
    sums.loss += loss;
    for_indices<kVariables>([&](auto k) { sums.gradient[k] += gradient[k]; });
  }
};

template <int N>
DEVICE void process_run(const Operands& a, Constants constants, const Runs<N>& runs, i64 first, RunSums& sums) {
  Vector<Acc, N> upstream;
#pragma unroll
  for (Acc& each : upstream.word) each = constants.scale;
  if (a.upstream_stride) {
    const Acc* from = a.upstream + first;
    upstream = upstream.is_aligned(from) ? upstream.load(from, true) : upstream.gather(from, 1);
  }

  // The first variable comes last, and its pass also yields the losses and the learnt parameters' gradients, which
  // share its work. So no intermediate value has to stay in a register from one pass to the next.
  Acc losses[N];
  for_indices<kVariables>([&](auto index) {
    constexpr int k = kVariables - 1 - index;
    if (k != 0 && (!gradient_of<k>(a) || kIsLearnt<k>)) return;
    Acc gradients[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      runs.get(i, constants.values);
      const real loss = loss_of(Duals(constants.values, k).of);
      losses[i] = loss.value, gradients[i] = upstream.word[i] * loss.change;
      for_indices<k == 0 ? kVariables : 0>([&](auto learnt) {
        if (!kIsLearnt<learnt>) return;
        sums.gradient[learnt] += chain(loss_of(Duals(constants.values, learnt).of).change, upstream.word[i]);
      });
    }
    if (!gradient_of<k>(a) || kIsLearnt<k>) return;
    Vector<typename Variable<k>::GradType, N>::round(gradients).store(gradient_of<k>(a) + first);
    if (a.reduced) return;
    // A dropped loss may be NaN. Mending that afterwards costs a reduced loss no instruction.
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (upstream.word[i] == 0 && gradients[i] != 0) put(gradient_of<k>(a) + first + i, Acc(0));
    }
  });

  if (!a.upstream && !a.reduced) Vector<Acc, N>::round(losses).store(static_cast<Acc*>(a.losses) + first);
  Acc sum = 0;
#pragma unroll
  for (const Acc loss : losses) sum += loss;
  sums.loss += sum;
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) loss(const __grid_constant__ Operands a) {
  if (gradient_is_ready(a)) return;
  constexpr int kApart = kThreads * kWidth, kStep = kUnroll * kApart;
  const Constants constants(a);
  const i64 whole = a.positions.count / kWidth * kWidth;
  ThreadSums sums = {};
  for (i64 block = in_order(a, blockIdx.x, gridDim.x); block * kSteps * kStep < whole; block += gridDim.x) {
    RunSums some = {};
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const i64 first = (block * kSteps + step) * kStep + threadIdx.x * kWidth;
      Runs<kWidth> runs[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (first + u * kApart < whole) runs[u].load(a, first + u * kApart);
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (first + u * kApart < whole) process_run(a, constants, runs[u], first + u * kApart, some);
      }
    }
    some.add_to(sums);
  }
  if (const i64 last = whole + threadIdx.x; blockIdx.x == 0 && last < a.positions.count) {
    Runs<1> one;
    one.load(a, last);
    RunSums some = {};
    process_run(a, constants, one, last, some);
    some.add_to(sums);
  }
  sums.store<1, false>(a);
}
