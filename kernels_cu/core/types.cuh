// Scalar types and constants. NVRTC has no standard headers, so they are spelled out here.
#pragma once

#define DEVICE __device__ __forceinline__

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
using f32 = float;
using f64 = double;

// A bool in memory, where any byte but 0 is true: Pillow writes 255. C++ would read that as a number.
struct b8 {
  u8 bits;

  b8() = default;
  template <class Number> DEVICE explicit b8(Number value) : bits(value != 0) {}
};

template <bool kFirst, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool kFirst, class A, class B> using Choose = typename Choice<kFirst, A, B>::Type;

// A base class that is left out unless it is wanted.
template <class Part> struct Without {};
template <bool kWanted, class Part> using If = Choose<kWanted, Part, Without<Part>>;

template <class A, class B> constexpr bool kIsSame = false;
template <class T> constexpr bool kIsSame<T, T> = true;
template <class T> constexpr bool kIsBool = kIsSame<T, b8>;
template <class T> constexpr bool kIsHalf = kIsSame<T, f16> || kIsSame<T, bf16>;

// Calls visit(Index<0>()) up to visit(Index<kCount - 1>()), for loops over things of different types.
template <int kValue> struct Index {
  DEVICE constexpr operator int() const { return kValue; }
};
template <int kCount, class Visit> DEVICE void for_indices(Visit visit) {
  if constexpr (kCount > 0) {
    for_indices<kCount - 1>(visit);
    visit(Index<kCount - 1>());
  }
}

template <class To, class From> DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T> DEVICE T infinity() { return T(bit_cast<float>(0x7f800000u)); }
template <class T> DEVICE T not_a_number() { return T(bit_cast<float>(0x7fc00000u)); }
template <class T> DEVICE T lowest() { return T(sizeof(T) == 8 ? -1.7976931348623157e308 : -3.4028234663852886e38); }

template <class T> DEVICE constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T larger(T a, T b) { return a < b ? b : a; }
DEVICE constexpr int largest_divisor(int n, int most) { return n % most == 0 ? most : largest_divisor(n, most - 1); }

// For a struct whose fields are all of type T.
template <class T, class S> struct Fields { T of[sizeof(S) / sizeof(T)]; };
template <class T, class S> DEVICE S add_fields(const S& a, const S& b) {
  auto sum = bit_cast<Fields<T, S>>(a);
  const auto more = bit_cast<Fields<T, S>>(b);
#pragma unroll
  for (int i = 0; i < sizeof(S) / sizeof(T); ++i) sum.of[i] += more.of[i];
  return bit_cast<S>(sum);
}
// Unlike 0, adding to -0 takes no instruction.
template <class T, class S> DEVICE S negative_zeros() {
  Fields<T, S> zeros;
#pragma unroll
  for (T& field : zeros.of) field = -T(0);
  return bit_cast<S>(zeros);
}

// Round to nearest even without the sm_80 instruction.
DEVICE u32 bf16_bits(float value) {
  const u32 bits = bit_cast<u32>(value);
  return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
