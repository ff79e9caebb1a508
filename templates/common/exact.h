/*# Needs the target's exact.h, for Real, Int, Bool and the instructions. #*/
// ---- NumPy's float32 operations, bit for bit (common/exact.h)

namespace exact {

constexpr int MAGNITUDE = 0x7fffffff, SIGN = ~MAGNITUDE, EXPONENT = 0x7f800000;

INLINE Real where(Bool condition, Real x, Real y) { return condition ? x : y; }
INLINE Bool where(Bool condition, Bool x, Bool y) { return condition ? x : y; }
INLINE Bool logical_and(Bool x, Bool y) { return x & y; }
INLINE Bool logical_or(Bool x, Bool y) { return x | y; }
INLINE Bool logical_xor(Bool x, Bool y) { return x ^ y; }
INLINE Bool logical_not(Bool x) { return x == truth(false); }
template <class To> INLINE Real cast(Bool x) { return x ? real(1) : real(0); }
template <class To> INLINE Bool cast(Real x) { return x != real(0); }

INLINE Real absolute(Real x) { return from_bits(bits_of(x) & MAGNITUDE); }
INLINE Real negative(Real x) { return from_bits(bits_of(x) ^ SIGN); }
INLINE Real copysign(Real x, Real y) { return from_bits((bits_of(x) & MAGNITUDE) | (bits_of(y) & SIGN)); }
INLINE Real sign(Real x) { return x > real(0) ? real(1) : x < real(0) ? real(-1) : absolute(x); }
INLINE Bool isnan(Real x) { return x != x; }
INLINE Bool isinf(Real x) { return absolute(x) == real(INF); }
INLINE Bool isfinite(Real x) { return absolute(x) < real(INF); }
INLINE Real minimum(Real x, Real y) { return logical_or(x < y, isnan(x)) ? x : y; }  // A NaN wins.
INLINE Real maximum(Real x, Real y) { return logical_or(x > y, isnan(x)) ? x : y; }
INLINE Real clip_at_zero(Real x, Real zero) { return clip_below(x, zero) + zero; }  // The sum turns -0 into +0.

// Holds x within the finite range of a type. A NaN stays.
template <Type TYPE>
INLINE Real saturate(Real x) {
  return clip(x, TYPE == Type::FLOAT32          ? 0x1.fffffep127f
                 : TYPE == Type::BFLOAT16       ? 0x1.fep127f
                 : TYPE == Type::FLOAT16        ? 65504.0f
                 : TYPE == Type::FLOAT8_E4M3FN ? 448.0f
                                                : 0x1p127f);
}

// The power of two whose last place is that of a small float next to `magnitude`. Adding it rounds to that place.
template <int MANTISSA_BITS, int LEAST_EXPONENT>
INLINE Int rounder(Real magnitude) {
  return higher(bits_of(magnitude) & EXPONENT, integer((127 + LEAST_EXPONENT) << 23)) + ((23 - MANTISSA_BITS) << 23);
}

template <Type TYPE>
INLINE Real round_to(Real unbounded) {
  const Real x = saturate<TYPE>(unbounded);
  if constexpr (TYPE == Type::FLOAT32) {
    return x;
  } else if constexpr (TYPE == Type::FLOAT8_E4M3FN) {
    const Real big = from_bits(rounder<3, -6>(x));
    return copysign(absolute(x) + big - big, x);
  } else if constexpr (TYPE == Type::FLOAT8_E8M0FNU) {
    constexpr int LEAST = 1 << 22;  // This is 2^-127, a subnormal.
    const Int bits = lower(bits_of(x) & MAGNITUDE, integer(EXPONENT));
    return isnan(x) ? x : from_bits(bits > LEAST ? (bits + 0x7fffff) & EXPONENT : integer(LEAST));
  } else {
    return nearest<TYPE>(x);
  }
}

}  // namespace exact
