/*# Needs common/encoder.h and cpu/packing.h. #*/
// ---- The nearest codes of a fragment (cpu/codes.h)
//
// They are those of `nearest_code`, but what can wait is done once the lanes are narrow, or by the narrowing itself.

using Fragment = Real[VECTORS];

// The nearest integer. A NaN, and whatever is too low for 32 bits, gives the lowest one or 0.
INLINE Int nearest_integer(Real x) {
  Int result;
//% if target.arch == "neon"
  asm("fcvtns %0.4s, %1.4s" : "=w"(result) : "w"(x));
//% else
  asm("vcvtps2dq %1, %0" : "=" VREG(result) : VREG(x));
//% endif
  return result;
}

// FACTOR times each lane's low half, plus its high half. Both are positive.
template <int FACTOR>
INLINE Int join_halves(Int x) {
//% if target.arch == "neon"
  return (x & 0xffff) * FACTOR + (x >> 16);
//% else
  asm("vpmaddwd %1, %0, %0" : "+" VREG(x) : VREG "m"(integer(1 << 16 | FACTOR)));
  return x;
//% endif
}

// The codes of small floats of the given magnitudes, which must be in range.
template <int MANTISSA_BITS, int LEAST_EXPONENT>
INLINE Shorts small_floats(const Fragment& magnitudes) {
  constexpr int LEAST = 127 + LEAST_EXPONENT, SHIFT = 7 - MANTISSA_BITS;
  Codes joined;
  UNROLL for (int v = 0; v < VECTORS; v++) {
    // The sum's high half is the binade, and its low half counts the steps within it, the implicit one included.
    const Real binade = from_bits(higher(bits_of(magnitudes[v]) & exact::EXPONENT, integer(LEAST << 23)));
    joined[v] = join_halves<1 << SHIFT>(bits_of(fused(magnitudes[v], real(0x1p-23f * (1 << MANTISSA_BITS)), binade)));
  }
  return (shorts(joined) >> SHIFT) - int16(LEAST << MANTISSA_BITS);
}

template <int MANTISSA_BITS, int LEAST_EXPONENT>
INLINE Bytes float8_codes(const Fragment& x, float largest) {
  // A NaN passes the first bound. The second makes it the number whose code would be 0x7f, which is NaN's.
  constexpr int ALL_ONES = (0x7f + ((126 + LEAST_EXPONENT) << MANTISSA_BITS)) << (23 - MANTISSA_BITS);
  Fragment magnitudes;
  Codes signs;
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const Real bounded = exact::clip_above(exact::absolute(x[v]), real(largest));
    magnitudes[v] = from_bits(lower(bits_of(bounded), integer(ALL_ONES)));
    signs[v] = bits_of(x[v]);
  }
  return unsigned_bytes(small_floats<MANTISSA_BITS, LEAST_EXPONENT>(magnitudes) | (shorts(signs) >> 8 & 0x80));
}

template <class F>
INLINE Bytes float4_codes(const Fragment& x) {
  Fragment magnitudes;
  Codes negative;
  UNROLL for (int v = 0; v < VECTORS; v++) {
    magnitudes[v] = break_ties<F>(at_most(at_least(exact::absolute(x[v]), 0), 6));
    negative[v] = x[v] < real(0);
  }
  return unsigned_bytes(small_floats<1, 0>(magnitudes) | (shorts(negative) & 8));
}

template <class F>
INLINE Bytes integer_codes(const Fragment& x) {
  constexpr bool SIGNED = F::ELEMENT == Element::SIGNED;
  constexpr int CODES = 1 << F::BITS, LOWEST = SIGNED ? -CODES / 2 : 0;
  Codes codes;
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const Real below = exact::clip_above(x[v], real(LOWEST + CODES - 1));
    if constexpr (SIGNED) codes[v] = nearest_integer(break_ties<F>(at_least(below, LOWEST))) & (x[v] == x[v]);
    else codes[v] = nearest_integer(break_ties<F>(below));
  }
  return SIGNED ? signed_bytes(shorts(codes)) & uint8(CODES - 1) : unsigned_bytes(shorts(codes));
}

// A byte for each code of up to 8 bits. If `x` was read with its quarters SWAPPED, packing puts them back.
template <class F, bool SWAPPED>
INLINE Bytes nearest_codes(const Fragment& x) {
  Bytes bytes;
  if constexpr (F::ELEMENT == Element::UNSIGNED || F::ELEMENT == Element::SIGNED) {
    bytes = integer_codes<F>(x);
//% if has.floats
  } else if constexpr (F::ELEMENT == Element::E4M3) {
    bytes = float8_codes<3, -6>(x, 448);
  } else if constexpr (F::ELEMENT == Element::E5M2) {
    bytes = float8_codes<2, -14>(x, F::SATURATES ? 57344 : 65536);
  } else if constexpr (F::ELEMENT == Element::E2M1) {
    bytes = float4_codes<F>(x);
//% endif
//% if has.tables
  } else if constexpr (F::ELEMENT == Element::TABLE) {
    Codes codes;
    UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = nearest_code<F>(x[v]);
    bytes = unsigned_bytes(shorts(codes));
//% endif
  } else {
    static_assert(HAS_BRANCH<F::ELEMENT>);
  }
  return SWAPPED ? bytes : in_order(bytes);
}

template <class F, bool SWAPPED = false>
INLINE void write_codes(const Output& output, char* address, const Fragment& x, int count) {
  if constexpr (F::BITS <= 8) {
    write_stream<F::BITS>(output, address, nearest_codes<F, SWAPPED>(x), count);
  } else {
//% if has.wide_codes
    Codes codes;
    UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = nearest_code<F>(x[v]);
    write_stream<F::BITS>(output, address, codes, count);
//% else
    static_assert(HAS_BRANCH<F::BITS>);
//% endif
  }
}

namespace exact {
// It has the same integer code as round_to<Type::BFLOAT16>(x), from which it differs only far from any code's edge.
INLINE Real bfloat16_for_code(Real unbounded) {
  const Real x = clip(unbounded, 512), binade = from_bits(bits_of(x) & EXPONENT);
  return fused(binade, real(-0x1.8p16f), fused(binade, real(0x1.8p16f), x));
}
}  // namespace exact
