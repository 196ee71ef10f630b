// N neighbouring elements held in registers as they lie in memory, and moved in wide accesses.
#pragma once
#include "core/numerics.cuh"

// The largest power of two that divides so many bytes, up to what one access can move.
DEVICE constexpr int widest_access(int bytes) { return smaller(bytes & -bytes, 16); }

template <class T, int N> struct Vector {
  static constexpr bool kHalf = kIsHalf<T>;
  static constexpr int kBytes = sizeof(T) * N;
  static constexpr int kAccess = widest_access(kBytes);
  static constexpr int kWords = kHalf ? (N + 1) / 2 : N;
  using Word = Choose<kHalf, u32, T>;  // half types share a word in pairs
  using Narrow = Choose<kAccess == 2, u16, u8>;
  using Bits = Choose<kAccess == 16, uint4, Choose<kAccess == 8, uint2, Choose<kAccess == 4, u32, Narrow>>>;

  alignas(kAccess < sizeof(Word) ? sizeof(Word) : kAccess) Word word[kWords];

  DEVICE T at(int i) const {
    if constexpr (kHalf) return T{u16(word[i / 2] >> i % 2 * 16)};
    else return word[i];
  }

  template <class Acc> DEVICE Acc get(int i) const {
    if constexpr (kHalf) return widen(at(i));
    else return converted<Acc>(word[i]);
  }

  template <class Acc> static DEVICE Vector round(const Acc* values) {
    Vector vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (kHalf) vector.word[w] = narrow_pair(T{}, values[2 * w], values[smaller(2 * w + 1, N - 1)]);
      else vector.word[w] = T(values[w]);
    }
    return vector;
  }

  template <class Acc> static DEVICE Vector filled(Acc value) {
    Acc values[N];
#pragma unroll
    for (Acc& each : values) each = value;
    return round(values);
  }

  DEVICE void forget_unpacked() {
    if constexpr (kHalf) {
#pragma unroll
      for (u32& pair : word) keep_packed(pair);
    }
  }

  static DEVICE bool is_aligned(const T* at) { return u64(at) % kAccess == 0; }

  // `from` must be aligned.
  static DEVICE Vector load(const T* from, bool last_use) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kBytes / kAccess; ++i) {
      const Bits bits = load_bits(reinterpret_cast<const Bits*>(from) + i, last_use);
      if constexpr (kHalf && N == 1) vector.word[0] = bits;
      else memcpy(vector.word + i * (kAccess / sizeof(Word)), &bits, kAccess);
    }
    return vector;
  }

  // Any alignment and stride. Narrow loads of neighbours meet in L1, so memory is still read once.
  static DEVICE Vector gather(const T* from, i64 stride) {
    Vector vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (!kHalf) vector.word[w] = from[w * stride];
      else
        vector.word[w] = from[2 * w * stride].bits | (2 * w + 1 < N ? u32(from[(2 * w + 1) * stride].bits) << 16 : 0);
    }
    return vector;
  }

  // Neighbours at any alignment. L1 could not keep up with a load for each half, so all but two of
  // those come in aligned pairs. `skipped` is even, so that vectors can share the test of `start`.
  static DEVICE Vector load_unaligned(const T* start, int skipped = 0) {
    const T* from = start + skipped;
    if constexpr (kHalf && N > 2) {
      const u32 is_odd = u32(u64(start)) / 2 % 2, shift = 16 * is_odd;
      const u32 single = (is_odd ? start : start + N - 2)[skipped].bits, last = from[N - 1].bits;
      u32 before = single << 16;
      Vector vector;
#pragma unroll
      for (int w = 0; w < kWords - 1; ++w) {
        const u32 pair = load_bits(reinterpret_cast<const u32*>(start + is_odd) + skipped / 2 + w, false);
        vector.word[w] = shifted_in(pair, before, shift), before = pair;
      }
      vector.word[kWords - 1] = (is_odd ? before >> 16 : single) | last << 16;
      return vector;
    } else {
      return gather(from, 1);
    }
  }

  // `to` must be aligned.
  DEVICE void store(T* to) const {
#pragma unroll
    for (int i = 0; i < kBytes / kAccess; ++i) {
      Bits bits;
      if constexpr (kHalf && N == 1) bits = u16(word[0]);
      else memcpy(&bits, word + i * (kAccess / sizeof(Word)), kAccess);
      store_bits(reinterpret_cast<Bits*>(to) + i, bits);
    }
  }

  // Any alignment and stride.
  DEVICE void scatter(T* to, i64 stride) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kHalf) to[i * stride].bits = u16(word[i / 2] >> i % 2 * 16);
      else to[i * stride] = word[i];
    }
  }
};

// Stores one value, rounded to the array's type.
template <class T, class Acc> DEVICE void put(T* to, Acc value) { Vector<T, 1>::round(&value).scatter(to, 1); }
