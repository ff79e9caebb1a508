/*# Needs common/numpy.h, cpu/lanes.h and cpu/math.h. #*/
// ---- NumPy's operations over vectors (cpu/numpy.h)
//
// Each gives the same bits as its namesake in common/numpy.h, but for those that libraries round in their own ways.

namespace lanes {

// These serve wherever no overload below is a closer match.
//% for op in scalar_ops
template <class... T>
INLINE auto ${op}(Lanes<T>... x) { return lane_by_lane([](T... x) { return np::${op}(x...); }, x...); }
//% endfor

using Bools = Lanes<bool>;
using Longs = Lanes<int64>;
using Reals = Lanes<float>;

template <class T> constexpr bool FITS_INT32 = IS_SAME<T, int32> || (sizeof(T) < 4 && !IS_SAME<T, bool>);

INLINE Bools logical_and(Bools x, Bools y) { return {x.low & y.low}; }
INLINE Bools logical_or(Bools x, Bools y) { return {x.low | y.low}; }
INLINE Bools logical_xor(Bools x, Bools y) { return {x.low ^ y.low}; }
INLINE Bools logical_not(Bools x) { return {~x.low}; }

//% for op, symbol in [("and", "&"), ("or", "|"), ("xor", "^")]
template <class T>
INLINE Lanes<T> bitwise_${op}(Lanes<T> x, Lanes<T> y) { return {x.low ${symbol} y.low, x.high ${symbol} y.high}; }
//% endfor

template <class T>
INLINE Lanes<T> where(Bools condition, Lanes<T> x, Lanes<T> y) {
  return {condition.low < 0 ? x.low : y.low, condition.low < 0 ? x.high : y.high};
}

template <class T>
INLINE Bools less(Lanes<T> x, Lanes<T> y) {
  if constexpr (IS_SAME<T, float>) return {floats_of(x) < floats_of(y)};
  else if constexpr (FITS_INT32<T>) return {x.low < y.low};
  else if constexpr (IS_SAME<T, int64>)
    return {(x.high < y.high) | ((x.high == y.high) & (Uints(x.low) < Uints(y.low)))};
  else return lane_by_lane([](T a, T b) { return a < b; }, x, y);
}

template <class T>
INLINE Bools equal(Lanes<T> x, Lanes<T> y) {
  if constexpr (IS_SAME<T, float>) return {floats_of(x) == floats_of(y)};
  else if constexpr (IS_SAME<T, double>) return lane_by_lane([](T a, T b) { return a == b; }, x, y);
  else if constexpr (sizeof(T) == 8) return {(x.low == y.low) & (x.high == y.high)};
  else return {x.low == y.low};
}

template <class T>
INLINE Bools less_equal(Lanes<T> x, Lanes<T> y) {
  if constexpr (IS_SAME<T, float>) return {floats_of(x) <= floats_of(y)};
  else if constexpr (IS_SAME<T, double>) return lane_by_lane([](T a, T b) { return a <= b; }, x, y);
  else return logical_not(less(y, x));
}

template <class T> INLINE Bools greater(Lanes<T> x, Lanes<T> y) { return less(y, x); }
template <class T> INLINE Bools greater_equal(Lanes<T> x, Lanes<T> y) { return less_equal(y, x); }
template <class T> INLINE Bools not_equal(Lanes<T> x, Lanes<T> y) { return logical_not(equal(x, y)); }

// A NaN wins.
template <class T>
INLINE Lanes<T> minimum(Lanes<T> x, Lanes<T> y) { return where(logical_or(less(x, y), not_equal(x, x)), x, y); }
template <class T>
INLINE Lanes<T> maximum(Lanes<T> x, Lanes<T> y) { return where(logical_or(less(y, x), not_equal(x, x)), x, y); }

template <class To, class From>
INLINE Lanes<To> cast(Lanes<From> x) {
  constexpr bool IS_WHOLE = FITS_INT32<From> || IS_SAME<From, int64>;
  if constexpr (IS_SAME<To, bool>) return not_equal(x, Lanes<From>{});
  else if constexpr (IS_SAME<From, bool>) return where(x, every_lane(To(1)), Lanes<To>{});
  else if constexpr (IS_WHOLE && IS_SAME<To, int32>) return {x.low};
  else if constexpr (FITS_INT32<From> && IS_SAME<To, int64>) return widened(x.low);
  else if constexpr (FITS_INT32<From> && IS_SAME<To, float>) return lanes_of(qgen::to_floats(x.low));
  else if constexpr (IS_WHOLE && IS_SAME<To, float>) return lanes_of(to_floats(x));
  else return lane_by_lane([](From value) { return np::cast<To>(value); }, x);
}

//% for op, symbol in [("add", "+"), ("subtract", "-"), ("multiply", "*")]
INLINE Lanes<int32> ${op}(Lanes<int32> x, Lanes<int32> y) { return {Ints(Uints(x.low) ${symbol} Uints(y.low))}; }
//% endfor
INLINE Longs negative(Longs x) { return subtract(Longs{}, x); }
INLINE Longs absolute(Longs x) { return where(Bools{x.high >> 31}, negative(x), x); }

INLINE Longs multiply(Longs x, Longs y) {
  if (fits_32_bits(x) && fits_32_bits(y)) {
    const Floats size = qgen::absolute(qgen::to_floats(x.low) * qgen::to_floats(y.low));
    if (!lane_bits(size > 0x1p30f)) return widened(x.low * y.low);
  }
  return lane_by_lane([](int64 a, int64 b) { return np::multiply(a, b); }, x, y);
}

// The compiler turns a division by a positive constant into a product. Below zero, x // N is ~(~x // N).
template <int N>
INLINE Lanes<int32> floor_divide(Lanes<int32> x, Constant<N>) {
  const Ints sign = x.low >> 31;
  return {Ints(Uints(x.low ^ sign) / N) ^ sign};
}

template <int N>
INLINE Lanes<int32> remainder(Lanes<int32> x, Constant<N> n) {
  return subtract(x, multiply(floor_divide(x, n), every_lane(N)));
}
//% for op in ("floor_divide", "remainder")

template <int N>
INLINE Longs ${op}(Longs x, Constant<N> n) {
  if (fits_32_bits(x)) return widened(${op}(Lanes<int32>{x.low}, n).low);
  return lane_by_lane([](int64 a) { return np::${op}<int64>(a, N); }, x);
}
//% endfor

//% for op, symbol in [("add", "+"), ("subtract", "-"), ("divide", "/")]
INLINE Reals ${op}(Reals x, Reals y) { return lanes_of(floats_of(x) ${symbol} floats_of(y)); }
//% endfor
INLINE Reals multiply(Reals x, Reals y) { return lanes_of(unfused(floats_of(x) * floats_of(y))); }
INLINE Reals negative(Reals x) { return lanes_of(-floats_of(x)); }
INLINE Reals absolute(Reals x) { return {magnitude(floats_of(x))}; }
INLINE Reals copysign(Reals x, Reals y) { return {absolute(x).low | (y.low ^ absolute(y).low)}; }

// Adding this rounds a float to an integer, and leaves that in the low bits.
constexpr float MAGIC = 0x1.8p23f;

// e^x * 2^(rounded - MAGIC), for |x| <= log(2) / 2. The power goes in two steps, since it may not be a float itself.
INLINE Reals scaled_exp(Floats x, Floats rounded) {
  const Floats tail = 1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720 + x * (1.0f / 5040)));
  const Floats y = 1 + x * (1 + x * (0.5f + x * (1.0f / 6 + x * tail)));
  const Ints power = Ints(rounded) - Ints(splat(MAGIC)), half = power >> 1;
  return lanes_of(unfused(y * Floats(Uints(half + 127) << 23) * Floats(Uints(power - half + 127) << 23)));
}

// A NaN stays.
INLINE Floats within(Reals x, float size) {
  return qgen::minimum(splat(size), qgen::maximum(splat(-size), floats_of(x)));
}

INLINE Reals exp2(Reals exponent) {
  const Floats x = within(exponent, 160), rounded = x + MAGIC;
  return scaled_exp((x - (rounded - MAGIC)) * LN_2, rounded);
}

INLINE Reals exp(Reals exponent) {
  constexpr float LN_2_HIGH = 0x1.62ep-1f, LN_2_LOW = 3.19461849e-5f;  // The first has exact products.
  const Floats x = within(exponent, 110), rounded = x * LOG2_E + MAGIC, power = rounded - MAGIC;
  return scaled_exp(x - power * LN_2_HIGH - power * LN_2_LOW, rounded);
}

// With x = m * 2^n and m within a factor of sqrt(2) of 1, log(m) is 2 atanh((m - 1) / (m + 1)).
INLINE Reals log(Reals argument) {
  const Ints power = (absolute(argument).low - Ints(splat(0.70710678f))) >> 23;
  const Floats x = floats_of(argument), m = Floats(Uints(x) - (Uints(power) << 23));
  const Floats s = (m - 1) / (m + 1), z = s * s;
  const Floats of_m = 2 * s + s * z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
  const Floats y = x < INF ? qgen::to_floats(power) * LN_2 + of_m : x;
  return lanes_of(x < 0 ? splat(NOT_A_NUMBER) : x == 0 ? splat(-INF) : y);
}

INLINE Reals tanh(Reals argument) {
  // A lane's rounding must not depend on the others, which may be hidden or another request's.
  const Floats x = floats_of(argument), near_zero = unfused(x * tanh_over_x(x));
  const Ints is_far = qgen::absolute(x) >= SMALL_TANH;
  return lanes_of(!lane_bits(is_far) ? near_zero : is_far ? qgen::tanh(x) : near_zero);
}

// The polynomials are fitted to erf(x) / x below 1, and to log(1 - erf(x)) from there to 4.
INLINE Reals erf(Reals argument) {
  const Floats x = qgen::absolute(within(argument, 4)), z = x * x, t = x - 1;
  const Floats near_tail = -0.026855392f + z * (0.005191201f + z * (-0.0008034664f + z * 7.932794e-05f));
  const Floats near = 1.1283792f + z * (-0.3761263f + z * (0.11283626f + z * near_tail));
  const Floats far_tail = -0.041419458f + t * (0.009741365f + t * (-0.0017086618f + t * 0.00015328625f));
  const Floats far = -1.8496056f + t * (-2.6389654f + t * (-0.84313667f + t * far_tail));
  return copysign(lanes_of(x >= 1 ? 1 - floats_of(exp(lanes_of(far))) : x * near), argument);
}

}  // namespace lanes
