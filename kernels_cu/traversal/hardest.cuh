// Rows, where the last array has several candidate rows for each position, along the axis `a.candidates`.
//
// The first with the largest Math::loss counts, and is read again from the cache. All get a gradient of zero while they
// are compared, which the same threads then overwrite for that one.
#pragma once
#include "traversal/rows.cuh"

template <class Policy, class Math> struct Hardest {
  using Base = Rows<Policy, Math>;
  static constexpr int kLast = kArrays - 1, kItsGradient = Variable<kLast>::kGradientOperand;

  static DEVICE void run(const typename Math::Args& a) {
    Base::run(a, [&](const Offsets& offsets, int member, bool exists) {
      const auto candidate = [&](i64 number) {
        Offsets moved = offsets;
        moved.of[kLast] += number * a.candidates.stride[kLast];
        moved.of[kItsGradient] += number * a.candidates.stride[kItsGradient];
        return moved;
      };
      const typename Math::Position at(a, typename Math::Given(a, offsets), exists, 0);
      Acc largest = -infinity<Acc>();
      int chosen = 0;
#pragma unroll 1
      for (int number = 0; number < a.candidates.size; ++number) {
        const typename Base::Share share(a, candidate(number), member, exists);
        const typename Base::Edges edges(a, at, share);
        auto stats = Math::Stats::empty();
        const auto visit = [&](auto vectors, int column) {
          const auto fragment = Base::unpack(vectors, column);
          stats.add(a, at, fragment);
          const Acc zeros[fragment.kSize] = {};
          if (gradient_of<kLast>(a)) Base::template store<kLast>(a, share, column, zeros);
        };
#pragma unroll 1
        for (int first = share.first_round(); first <= share.last_round(); first += Policy::kHeld) {
          typename Base::Wide held[Policy::kHeld] = {};
          Base::load(a, share, first, 0, false, held);
#pragma unroll
          for (int i = 0; i < Policy::kHeld; ++i) {
            if (share.has(first + i)) visit(held[i], share.column_of_slot(first + i));
          }
        }
        if (exists) edges.each(a, share, visit);
        Base::merge_group(a, stats);
        if constexpr (Base::kCluster > 1) cluster_wait();  // see merge_group
        const Acc loss = Math::loss(at, stats);
        if (!(loss <= largest) && largest == largest) largest = loss, chosen = number;  // a NaN wins
      }
      return candidate(chosen);
    });
  }
};
