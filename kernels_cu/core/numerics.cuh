// Elementary functions in the accumulator types, float and double.
#pragma once
#include "core/primitives.cuh"

DEVICE float widen(bf16 value) { return bit_cast<float>(u32(value.bits) << 16); }
DEVICE u8 widen(b8 value) { return value.bits != 0; }
template <class T> DEVICE T widen(T value) { return value; }

// The instruction that converts a byte would compete with the exponentials.
template <class Acc, class T> DEVICE Acc converted(T value) {
  if constexpr (kIsBool<T>) return value.bits ? 1 : 0;
  else if constexpr (sizeof(T) == 1 && T(-1) > 0 && sizeof(Acc) == 4)
    return bit_cast<float>(0x4b000000u | value) - 8388608.f;
  else return Acc(value);
}

// The Taylor series of e^r. In constant memory its terms cost no instructions, as literals two each.
static __constant__ double kSeries[] = {1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800,
                                        1. / 362880,     1. / 40320,     1. / 5040,     1. / 720,
                                        1. / 120,        1. / 24,        1. / 6};
constexpr double kRounder = 0x1.8p52 + 1023;  // leaves a biased exponent in the low bits

// 2^n e^r, for |r| up to ln(2) / 2. Unlike the library's exponential it has no branch, so that several
// overlap. Like float's, it flushes to zero.
DEVICE double scaled_exponential(double rounded_n, double r) {
  double sum = kSeries[0];
#pragma unroll
  for (int k = 1; k < 11; ++k) sum = fma(sum, r, kSeries[k]);
  return fma(fma(fma(sum, r, 0.5), r, 1.), r, 1.) * bit_cast<double>(bit_cast<u64>(rounded_n) << 52);
}
DEVICE double within(double x, double low, double high) {
  const double floored = x < low ? low : x;
  return floored > high ? high : floored;
}

DEVICE float exponential(float x) { return fast_exp2(x * 1.4426950408889634f); }
DEVICE double exponential(double x) {
  x = within(x, -709, 710);
  const double rounded = fma(x, 1.4426950408889634, kRounder), n = rounded - kRounder;
  return scaled_exponential(rounded, fma(n, -2.3190468138462996e-17, fma(n, -0.69314718055994529, x)));
}

DEVICE float power_of_two(float x) { return fast_exp2(x); }
DEVICE double power_of_two(double x) {
  x = within(x, -1023, 1024);
  return scaled_exponential(x + kRounder, (x - (x + kRounder - kRounder)) * 0.69314718055994529);
}

DEVICE float reciprocal(float x) { return fast_reciprocal(x); }
DEVICE double reciprocal(double x) { return 1 / x; }

// base^power for a base that is not negative, with 0^0 = 1.
DEVICE float raised(float base, float power) { return power == 0 ? 1 : fast_exp2(power * fast_log2(base)); }
DEVICE double raised(double base, double power) { return pow(base, power); }

// log(1 + u) for u from 0 to 1, as 2 atanh(s), in half the instructions of the general function.
DEVICE float log_one_plus_fraction(float u) {
  const float s = u * fast_reciprocal(2 + u), q = s * s;
  return s * (2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9 + q * (2.f / 11 + q * (2.f / 13)))))));
}
DEVICE double log_one_plus_fraction(double u) { return log1p(u); }

// For x from 0 on, or -1.
DEVICE float log_one_plus(float x) { return fabsf(x) < 1 ? log_one_plus_fraction(x) : 0.69314718f * fast_log2(1 + x); }
DEVICE double log_one_plus(double x) { return log1p(x); }

// A NaN loses against a number.
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
DEVICE double maximum(double a, double b) { return fmax(a, b); }

// tanh and its derivative. Both keep their digits in saturation, where 1 - tanh^2 would cancel.
template <class T> struct Tanh { T value, slope; };

DEVICE Tanh<float> hyperbolic_tangent(float x) {
  const float decay = fast_exp2(fabsf(x) * -2.8853900817779268f);  // exp(-2|x|)
  const float share = fast_reciprocal(1 + decay);
  // 1 - decay cancels near 0, where the Taylor series takes over.
  const float s = x * x;
  const float series = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return {s < 0.09f ? series : copysignf(share - decay * share, x), 4 * decay * share * share};
}
DEVICE Tanh<double> hyperbolic_tangent(double x) {
  const double decay = exponential(-2 * fabs(x));
  return {tanh(x), 4 * decay / ((1 + decay) * (1 + decay))};
}
