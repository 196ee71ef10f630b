// Dual numbers: evaluating a formula on them gives its value and its derivative along one input.
// docs/kernels.md lists these functions and their derivatives at kinks. Needs the type Acc.
#pragma once
#include "core/sigmoid.cuh"
#include "core/standard_names.cuh"

// The chain rule, where no change stays no change: an infinite slope, such as that of a square
// root at 0, must not spoil an input that it does not depend on. For constants this folds away.
DEVICE Acc chain(Acc slope, Acc change) { return change == 0 ? 0 : slope * change; }

// The derivative of lgamma: its asymptotic series from 10 on, and its recurrence and reflection below.
DEVICE Acc digamma(Acc x) {
  constexpr Acc kPi = Acc(3.141592653589793);
  Acc sum = 0;
  if (x <= 0) sum = -kPi / tan(kPi * (x - rint(x))), x = 1 - x;
#pragma unroll 1
  for (; x < 10; x += 1) sum -= 1 / x;
  const Acc s = 1 / (x * x);
  const Acc tail = Acc(1. / 240) - s * (Acc(1. / 132) - s * (Acc(691. / 32760) - s * Acc(1. / 12)));
  return sum + log(x) - Acc(0.5) / x - s * (Acc(1. / 12) - s * (Acc(1. / 120) - s * (Acc(1. / 252) - s * tail)));
}

namespace formula {

// value + correction, which costs nothing where the compiler knows that to be 0.
DEVICE Acc corrected(Acc value, Acc correction) { return correction == 0 ? value : value + correction; }

struct real {
  Acc value, change;
  // What rounding has taken from a number that the library gives, such as a probability near 1. Sums and logarithms
  // use it, so that 1 - prob keeps its digits.
  Acc residual = 0;

  DEVICE real() : value(0), change(0) {}
  DEVICE real(Acc value, Acc change) : value(value), change(change) {}
  template <class Number, class = decltype(Acc(Number()))>
  DEVICE real(Number constant) : value(Acc(constant)), change(0) {}
  DEVICE explicit operator bool() const { return value != 0; }

  static DEVICE real _sum(Acc large, Acc small, Acc change) {
    real sum(large + small, change);
    sum.residual = ::fabs(sum.value) < infinity<Acc>() ? large - sum.value + small : 0;
    return sum;
  }
};

// A function of one argument, given its value and its slope there.
DEVICE real through(real x, Acc value, Acc slope) { return {value, chain(slope, x.change)}; }

DEVICE real operator+(real a) { return a; }
DEVICE real operator-(real a) { return a.value = negated(a.value), a.change = -a.change, a.residual = -a.residual, a; }
DEVICE real operator+(real a, real b) {
  return {corrected(a.value + b.value, a.residual + b.residual), a.change + b.change};
}
DEVICE real operator-(real a, real b) {
  return {corrected(a.value - b.value, a.residual - b.residual), a.change - b.change};
}
DEVICE real operator*(real a, real b) {
  return {a.value * b.value, chain(b.value, a.change) + chain(a.value, b.change)};
}
DEVICE real operator/(real a, real b) {
  const Acc quotient = a.value / b.value;
  return {quotient, chain(reciprocal(b.value), a.change - chain(quotient, b.change))};
}
// A user's `a / b` arrives as `a * _as_real() / b`, so that it never divides integers.
struct _as_real {};
DEVICE real operator*(real a, _as_real) { return a; }
DEVICE constexpr double operator*(double a, _as_real) { return a; }
DEVICE real& operator+=(real& a, real b) { return a = a + b; }
DEVICE real& operator-=(real& a, real b) { return a = a - b; }
DEVICE real& operator*=(real& a, real b) { return a = a * b; }
DEVICE real& operator/=(real& a, real b) { return a = a / b; }

DEVICE bool operator<(real a, real b) { return a.value < b.value; }
DEVICE bool operator>(real a, real b) { return a.value > b.value; }
DEVICE bool operator<=(real a, real b) { return a.value <= b.value; }
DEVICE bool operator>=(real a, real b) { return a.value >= b.value; }
DEVICE bool operator==(real a, real b) { return a.value == b.value; }
DEVICE bool operator!=(real a, real b) { return a.value != b.value; }

DEVICE real detach(real x) { return x.value; }
DEVICE real floor(real x) { return ::floor(x.value); }
DEVICE real ceil(real x) { return ::ceil(x.value); }
DEVICE real sign(real x) { return x.value > 0 ? Acc(1) : x.value < 0 ? Acc(-1) : x.value; }
DEVICE real abs(real x) { return through(x, ::fabs(x.value), sign(x).value); }
DEVICE real square(real x) { return through(x, x.value * x.value, 2 * x.value); }
DEVICE real relu(real x) { return x.value <= 0 ? real() : x; }

// A NaN wins, and a tie shares the derivative evenly.
DEVICE real tie(real a, real b) {
  return {a.value == b.value ? a.value : a.value + b.value, (a.change + b.change) / 2};
}
DEVICE real max(real a, real b) { return a > b ? a : b > a ? b : tie(a, b); }
DEVICE real min(real a, real b) { return a < b ? a : b < a ? b : tie(a, b); }
DEVICE real clamp(real x, real low, real high) { return x < low ? low : x > high ? high : x; }

// a * b, but 0 where a is 0, even if b is infinite.
DEVICE real times(real a, real b) { return {a.value == 0 ? 0 : a.value * b.value, (a * b).change}; }

DEVICE real sqrt(real x) { return through(x, ::sqrt(x.value), Acc(0.5) * ::rsqrt(x.value)); }
DEVICE real rsqrt(real x) {
  const Acc value = ::rsqrt(x.value);
  return through(x, value, Acc(-0.5) * value * value * value);
}
DEVICE real exp(real x) { return through(x, ::exp(x.value), ::exp(x.value)); }
DEVICE real expm1(real x) { return through(x, ::expm1(x.value), ::exp(x.value)); }
DEVICE real log(real x) {
  return through(x, corrected(::log(x.value), chain(reciprocal(x.value), x.residual)), reciprocal(x.value));
}
DEVICE real log2(real x) { return through(x, ::log2(x.value), Acc(1.4426950408889634) / x.value); }
DEVICE real log10(real x) { return through(x, ::log10(x.value), Acc(0.4342944819032518) / x.value); }
DEVICE real log1p(real x) {
  return x.residual != 0 && x < -0.5 ? log(1 + x) : through(x, ::log1p(x.value), reciprocal(1 + x.value));
}
DEVICE real xlogy(real x, real y) {
  const real logarithm = log(y);
  return {times(x, logarithm).value, chain(logarithm.value, x.change) + chain(logarithm.change, x.value)};
}
DEVICE real pow(real x, real power) {
  const Acc value = ::pow(x.value, power.value);
  const Acc by_x = chain(::pow(x.value, power.value - 1), power.value), by_power = chain(::log(x.value), value);
  return {value, chain(by_x, x.change) + chain(x.value == 0 ? 0 : by_power, power.change)};
}

DEVICE real sin(real x) { return through(x, ::sin(x.value), ::cos(x.value)); }
DEVICE real cos(real x) { return through(x, ::cos(x.value), -::sin(x.value)); }
DEVICE real tan(real x) { return through(x, ::tan(x.value), 1 + ::tan(x.value) * ::tan(x.value)); }
DEVICE real asin(real x) { return through(x, ::asin(x.value), ::rsqrt((1 - x.value) * (1 + x.value))); }
DEVICE real acos(real x) { return through(x, ::acos(x.value), -::rsqrt((1 - x.value) * (1 + x.value))); }
DEVICE real atan(real x) { return through(x, ::atan(x.value), 1 / (1 + x.value * x.value)); }
DEVICE real atan2(real y, real x) {
  const Acc change = chain(x.value, y.change) - chain(y.value, x.change);
  return {::atan2(y.value, x.value), chain(1 / (x.value * x.value + y.value * y.value), change)};
}
DEVICE real sinh(real x) { return through(x, ::sinh(x.value), ::cosh(x.value)); }
DEVICE real cosh(real x) { return through(x, ::cosh(x.value), ::sinh(x.value)); }
DEVICE real tanh(real x) { return through(x, hyperbolic_tangent(x.value).value, hyperbolic_tangent(x.value).slope); }
DEVICE real erf(real x) { return through(x, ::erf(x.value), Acc(1.1283791670955126) * ::exp(-x.value * x.value)); }
DEVICE real lgamma(real x) { return through(x, ::lgamma(x.value), digamma(x.value)); }

DEVICE real sigmoid(real x) {
  return through(x, sigmoid_of(x.value), sigmoid_of(x.value) * sigmoid_of(negated(x.value)));
}
DEVICE real softplus(real x) { return through(x, softplus_of(x.value), sigmoid_of(x.value)); }
DEVICE real log_sigmoid(real x) { return -softplus(-x); }

// The spellings of C.
#undef fmaxf
#define ALSO_AS(alias, function) \
  template <class... T> DEVICE real alias(T... x) { return function(real(x)...); }
ALSO_AS(fabs, abs)
ALSO_AS(fabsf, abs)
ALSO_AS(fmax, max)
ALSO_AS(fmaxf, max)
ALSO_AS(fmin, min)
ALSO_AS(fminf, min)
ALSO_AS(sqrtf, sqrt)
ALSO_AS(rsqrtf, rsqrt)
ALSO_AS(expf, exp)
ALSO_AS(expm1f, expm1)
ALSO_AS(logf, log)
ALSO_AS(log2f, log2)
ALSO_AS(log10f, log10)
ALSO_AS(log1pf, log1p)
ALSO_AS(powf, pow)
ALSO_AS(sinf, sin)
ALSO_AS(cosf, cos)
ALSO_AS(tanf, tan)
ALSO_AS(asinf, asin)
ALSO_AS(acosf, acos)
ALSO_AS(atanf, atan)
ALSO_AS(atan2f, atan2)
ALSO_AS(sinhf, sinh)
ALSO_AS(coshf, cosh)
ALSO_AS(tanhf, tanh)
ALSO_AS(erff, erf)
ALSO_AS(floorf, floor)
ALSO_AS(ceilf, ceil)
ALSO_AS(lgammaf, lgamma)

}  // namespace formula

using formula::real;

// Values as dual numbers that change along the one numbered `along`, or along none.
template <int N> struct Duals {
  real of[N];

  DEVICE Duals(const Acc (&values)[N], int along = -1) {
#pragma unroll
    for (int k = 0; k < N; ++k) of[k] = real(values[k], k == along);
  }
};
