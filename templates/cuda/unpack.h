/*# Needs cuda/ptx.h and cuda/convert.h. #*/
// ---- Codes to exact 16-bit elements, two at a time (cuda/unpack.h)
//
// A word is two 16-bit halves, each holding a few codes side by side from bit 0 up: its fields. Unpacking a field gives
// a register with that field of both halves, which is what mma takes. No conversion instruction is needed.

CONSTEXPR uint32 twice(uint32 bits) { return bits * 0x00010001u; }
CONSTEXPR int mantissa_bits(Type type) { return type == Type::FLOAT16 ? 10 : 7; }

// The bits of a whole number, which the type must hold exactly.
template <Type TYPE>
CONSTEXPR uint32 bits_of(int number) {
  if (number <= 0) return number ? 0x8000 | bits_of<TYPE>(-number) : 0;
  int exponent = 0;
  while (number >> exponent > 1) ++exponent;
  constexpr int MANTISSA = mantissa_bits(TYPE), BIAS = (1 << (14 - MANTISSA)) - 1;
  return ((exponent + BIAS - 1) << MANTISSA) + (number << MANTISSA >> exponent);
}

// The bits of `set` under the mask, and those of `clear` elsewhere.
INLINE uint32 blend(uint32 mask, uint32 set, uint32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

// Arithmetic on pairs. sm_80 has nothing but fma for bfloat16.
template <Type TYPE>
INLINE uint32 pair_fma(uint32 a, uint32 b, uint32 c) {
  if constexpr (TYPE == Type::FLOAT16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

template <Type TYPE> constexpr uint32 ONES = twice(bits_of<TYPE>(1));
template <Type TYPE> INLINE uint32 pair_add(uint32 a, uint32 b) { return pair_fma<TYPE>(a, ONES<TYPE>, b); }
template <Type TYPE> INLINE uint32 pair_multiply(uint32 a, uint32 b) { return pair_fma<TYPE>(a, b, twice(0x8000)); }

// This truncates, so the float16 mantissas must be short enough for bfloat16.
INLINE uint32 half_pair_to_bfloat16(uint32 pair) {
  return prmt(__float_as_uint(low_of<Type::FLOAT16>(pair)), __float_as_uint(high_of<Type::FLOAT16>(pair)), 0x7632);
}

// A code that lies in the mantissa of a power of two adds itself to it, so a subtraction is all that remains. A signed
// code has its top bit flipped first. In float16 the result is multiplied by `powers`, powers of two, at no cost.
template <class F, Type TYPE>
INLINE uint32 integer_pair(uint32 word, int field, uint32 powers = ONES<TYPE>) {
  constexpr bool SIGNED = F::ELEMENT == Element::SIGNED;
  constexpr int MANTISSA = mantissa_bits(TYPE), FLIP = SIGNED ? 1 << (F::BITS - 1) : 0, ZERO = F::ZERO + FLIP;
  if constexpr (F::BITS <= MANTISSA) {
    constexpr int REACH = MANTISSA / F::BITS * F::BITS;  // one shift serves this many bits
    const int position = field * F::BITS % REACH;
    const uint32 power = (bits_of<TYPE>(1) + ((MANTISSA - position) << MANTISSA));
    const uint32 with_magic = and_xor(word >> (field * F::BITS - position), twice(((1 << F::BITS) - 1) << position),
                                      twice(power | FLIP << position));
    const uint32 offset = twice(0x8000 | power | ZERO << position);
    const uint32 pair =
        pair_fma<TYPE>(with_magic, powers, TYPE == Type::FLOAT16 ? pair_multiply<TYPE>(offset, powers) : offset);
    // The offset has no bit left for F::HALF, so that takes an fma. Rotated formats subtract it from the sums instead.
    constexpr uint32 HALVES = twice(bits_of<TYPE>(-1) - (1 << MANTISSA));
    return F::HALF > 0 && !F::IS_ROTATED ? pair_fma<TYPE>(powers, HALVES, pair) : pair;
  } else {
    // bfloat16 has room for seven bits. The eighth picks -128 or -256 as the offset.
    const uint32 code = word >> 8 * field;
    uint32 pair = pair_add<TYPE>(and_xor(code, twice(0x7f), twice(bits_of<TYPE>(128))),
                                 and_xor(code, twice(0x80), twice(bits_of<TYPE>(SIGNED ? -128 : -256))));
    if constexpr (ZERO != 128) pair = pair_add<TYPE>(pair, twice(bits_of<TYPE>(128 - ZERO)));
    return pair;
  }
}

// A mask alone makes an unsigned code a subnormal float16, which is worth code * 2^(position - 24).
template <class F>
CONSTEXPR int subnormal_position(int field) { return field % (10 / F::BITS) * F::BITS; }

template <class F>
INLINE uint32 subnormal_pair(uint32 word, int field) {
  const int position = subnormal_position<F>(field);
  return word >> (field * F::BITS - position) & twice(((1 << F::BITS) - 1) << position);
}

// A small float is a 16-bit one with fewer bits: move its sign and its magnitude into place, and the result is off
// only by a power of two. That is left to float_factor where there is room for it, which is in float16.
template <Element ELEMENT, Type TYPE>
INLINE uint32 float_pair(uint32 word, int field) {
  if constexpr (ELEMENT == Element::FLOAT16 || ELEMENT == Element::BFLOAT16) {
    return word;
  } else if constexpr (ELEMENT == Element::E2M1 && TYPE == Type::FLOAT16) {
    // In every byte, the sign goes six bits above the magnitude. Two fields share that step.
    const uint32 spread = field % 2 ? blend(0x80808080, word, word >> 3) : blend(0x07070707, word, word << 3);
    return spread << (field % 2 ? 0 : 1) << (field / 2 ? 0 : 8) & twice(0x8e00);
  } else if constexpr (ELEMENT == Element::E2M1) {
    // One multiplication makes two copies of the code: one for its magnitude, one for its sign.
    const int position = field % 2 * 4;
    const uint32 copies = (word >> field / 2 * 8 & twice(15 << position)) * (0x1040 >> position);
    return pair_multiply<TYPE>(copies & twice(0x81c0), twice(0x7e80));  // 2^126
  } else if constexpr (TYPE == Type::BFLOAT16) {
    return half_pair_to_bfloat16(float_pair<ELEMENT, Type::FLOAT16>(word, field));
  } else if constexpr (ELEMENT == Element::E5M2) {
    return prmt(word, 0, field ? 0x3414 : 0x2404);
  } else {
//% if target.capability >= 89
    const uint16 codes = prmt(word, 0, 0x3120) >> 16 * field;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(codes));
    return word;
//% else
    // A magnitude of all ones is NaN. Only then does adding one carry, into the exponent's top bit.
    const uint32 code = field ? word : word << 8, magnitude = code >> 1 & twice(0x3f80);
    return and_or(code, twice(0x8000), and_or(magnitude + twice(0x80), twice(0x4000), magnitude));
//% endif
  }
}

// What float_pair's results must be multiplied by.
CONSTEXPR float float_factor(Element element, Type type) {
  if (element == Element::E2M1 && type == Type::FLOAT16) return 0x1p14f;
  return element == Element::E4M3 && ${target.capability < 89} ? 0x1p8f : 1;
}

//% if has.tables
// prmt looks up four codes among eight bytes. F::level_bytes(byte, i) has one byte of levels 4i to 4i + 3.
template <class F>
INLINE uint32 look_up(int byte, uint32 codes) {
  const uint32 indices = F::BITS == 4 ? codes & 0x7777 : codes;
  const uint32 first = prmt(F::level_bytes(byte, 0), F::level_bytes(byte, 1), indices);
  if constexpr (F::BITS < 4) return first;
  const uint32 second = prmt(F::level_bytes(byte, 2), F::level_bytes(byte, 3), indices);
  return prmt(first, second, and_or(codes >> 1, 0x4444, 0x3210));
}

// Neighbouring fields share their look-ups.
template <class F>
INLINE uint32 table_pair(uint32 word, int field) {
  constexpr uint32 MASK = twice((1 << F::BITS) - 1);
  uint32 codes = word >> field / 2 * 2 * F::BITS;
  if constexpr (F::BITS < 4) codes = and_or(codes << (4 - F::BITS), MASK << 4, codes & MASK);
  codes = prmt(codes, 0, 0x4420);
  return prmt(look_up<F>(0, codes), look_up<F>(1, codes), field % 2 ? 0x7351 : 0x6240);
}

//% endif
// A power of two, in both halves of a register.
template <Type TYPE>
CONSTEXPR uint32 powers_of(float power) {
  uint32 bits = bits_of<TYPE>(1);
  for (; power > 1; power /= 2) bits += 1 << mantissa_bits(TYPE);
  for (; power < 1; power *= 2) bits -= 1 << mantissa_bits(TYPE);
  return twice(bits);
}

// (element(code) - ZERO) / F::DIVISOR, for one field of both halves.
template <class F, Type TYPE>
INLINE uint32 element_pair(uint32 word, int field) {
  if constexpr (F::ELEMENT == Element::UNSIGNED || F::ELEMENT == Element::SIGNED) {
    constexpr uint32 POWERS = powers_of<TYPE>(1 / F::DIVISOR);
    return integer_pair<F, TYPE>(word, field, POWERS);
//% if has.tables
  } else if constexpr (F::ELEMENT == Element::TABLE) {
    return table_pair<F>(word, field);
//% endif
//% if has.floats
  } else if constexpr (F::ELEMENT != Element::TABLE) {
    constexpr uint32 POWERS = powers_of<TYPE>(float_factor(F::ELEMENT, TYPE) / F::DIVISOR);
    const uint32 pair = float_pair<F::ELEMENT, TYPE>(word, field);
    return POWERS == ONES<TYPE> ? pair : pair_multiply<TYPE>(pair, POWERS);
//% endif
  } else {
    static_assert(HAS_BRANCH<F::ELEMENT>);
  }
}
