/*# Needs common/spans.h and common/exact.h. #*/
// ---- From values to codes (common/encoder.h)
//
// Codes and stored scales come as the low bits of an Int. The bits above them may hold anything.

// A tie has an even last bit, so setting that bit pushes ties, and only ties, over the edge.
template <class F> INLINE Real break_ties(Real x) { return F::TIES_AWAY ? from_bits(bits_of(x) | 1) : x; }

// The code of a small float of the given magnitude, which must be in range.
template <int MANTISSA_BITS, int LEAST_EXPONENT>
INLINE Int small_float(Real magnitude) {
  // The sum's low bits count steps within the binade, its implicit one included, and the binades below are added to
  // that. The constant that makes the least binade count 0 rides in the rounder. It is even, so ties go as they would.
  constexpr int LEAST_BINADE = (127 + LEAST_EXPONENT + 23 - MANTISSA_BITS) << MANTISSA_BITS;
  const Int big = exact::rounder<MANTISSA_BITS, LEAST_EXPONENT>(magnitude) + (-LEAST_BINADE & 0xff);
  return bits_of(magnitude + from_bits(big)) + (big >> (23 - MANTISSA_BITS));
}

template <int MANTISSA_BITS, int LEAST_EXPONENT>
INLINE Int float8(Real x, float largest) {
  // A NaN passes the first bound. The second makes it the number whose code would be 0x7f, which is NaN's.
  constexpr int ALL_ONES = (0x7f + ((126 + LEAST_EXPONENT) << MANTISSA_BITS)) << (23 - MANTISSA_BITS);
  const Real magnitude = exact::absolute(x), bounded = real(largest) < magnitude ? real(largest) : magnitude;
  const Int code = small_float<MANTISSA_BITS, LEAST_EXPONENT>(from_bits(lower(bits_of(bounded), integer(ALL_ONES))));
  return code | (bits_of(x) >> 24 & 0x80);
}

template <Type TYPE>
INLINE Int stored_scale(Real x) {
//% if has.byte_scales
  if constexpr (TYPE == Type::FLOAT8_E4M3FN) return float8<3, -6>(x, 448);
  else if constexpr (TYPE == Type::FLOAT8_E8M0FNU) return bits_of(exact::round_to<TYPE>(x)) >> 23;
  else if constexpr (TYPE == Type::INT8) return bits_of(x);  // A later pass makes it relative.
  else return bits_as<TYPE>(exact::saturate<TYPE>(x));
//% else
  static_assert(TYPE != Type::FLOAT8_E4M3FN && TYPE != Type::FLOAT8_E8M0FNU && TYPE != Type::INT8);
  return bits_as<TYPE>(exact::saturate<TYPE>(x));
//% endif
}

template <class F>
INLINE Int nearest_code(Real x) {
  const Real number = exact::isnan(x) ? real(0) : x;
  if constexpr (F::ELEMENT == Element::TABLE) {
    return F::nearest_level(number);
//% if has.floats
  } else if constexpr (F::BITS > 8) {
    constexpr Type TYPE = F::BITS == 32                    ? Type::FLOAT32
                          : F::ELEMENT == Element::FLOAT16 ? Type::FLOAT16
                                                           : Type::BFLOAT16;
    return bits_as<TYPE>(exact::isinf(x) ? x : exact::saturate<TYPE>(x));
  } else if constexpr (F::ELEMENT == Element::E4M3) {
    return float8<3, -6>(x, 448);
  } else if constexpr (F::ELEMENT == Element::E5M2) {
    return float8<2, -14>(x, F::SATURATES ? 57344 : 65536);
  } else if constexpr (F::ELEMENT == Element::E2M1) {
    const Int code = small_float<1, 0>(break_ties<F>(at_most(at_least(exact::absolute(x), 0), 6)));
    return x < real(0) ? code | 8 : code;
//% endif
  } else {
    static_assert(F::ELEMENT == Element::UNSIGNED || F::ELEMENT == Element::SIGNED);
    constexpr int CODES = 1 << F::BITS % 32, LOWEST = F::ELEMENT == Element::SIGNED ? -CODES / 2 : 0;
    const Real inside = at_most(at_least(LOWEST == 0 ? x : number, LOWEST), LOWEST + CODES - 1);
    return bits_of(break_ties<F>(inside) + real(0x1.8p23f));  // This leaves the nearest integer in the low bits.
  }
}

INLINE Real unscaled(Real x, float tensor_scale) {
  return exact::isinf(x) ? x : exact::saturate<Type::FLOAT32>(x / real(tensor_scale));
}
