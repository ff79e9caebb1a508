/*# Needs common/prelude.h, the `elements()` of common/layout.h, and cuda/ptx.h. #*/
// ---- Conversions, and the decoder of any format (cuda/convert.h)

// To and from the bits of a float16 or bfloat16, rounding to nearest even.
template <Type TYPE>
INLINE uint16 narrow(float x) {
  uint16 bits;
  if constexpr (TYPE == Type::FLOAT16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
//% if target.capability >= 80
  else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
//% else
  else bits = x != x ? 0x7fff : (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16;
//% endif
  return bits;
}

template <Type TYPE>
INLINE float widen(uint16 bits) {
  return TYPE == Type::FLOAT16 ? half_to_float(bits) : float_from_bits(uint32(bits) << 16);
}

// Two 16-bit floats in a register.
template <Type TYPE>
INLINE uint32 pack(float low, float high) {
//% if target.capability >= 80
  uint32 pair;
  if constexpr (TYPE == Type::FLOAT16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
//% else
  return narrow<TYPE>(low) | uint32(narrow<TYPE>(high)) << 16;
//% endif
}

template <Type TYPE> INLINE float low_of(uint32 pair) { return widen<TYPE>(uint16(pair)); }

template <Type TYPE>
INLINE float high_of(uint32 pair) {
  return TYPE == Type::FLOAT16 ? half_to_float(uint16(pair >> 16)) : float_from_bits(pair & 0xffff0000u);
}

template <Type TYPE>
INLINE void store_float(void* address, float x) {
  if constexpr (TYPE == Type::FLOAT32) store<float>(address, x);
  else store<uint16>(address, narrow<TYPE>(x));
}

// The address must be aligned to the pair.
template <Type TYPE>
INLINE void store_pair(void* address, float low, float high) {
  if constexpr (TYPE == Type::FLOAT32) store<float2>(address, {low, high});
  else store<uint32>(address, pack<TYPE>(low, high));
}

// The small floats are float16 with fewer bits, so a shift and a power of two decode them, subnormals included.
INLINE float e2m1_to_float(uint32 code) { return half_to_float((code & 8) << 12 | (code & 7) << 9) * 0x1p14f; }
INLINE float e5m2_to_float(uint32 code) { return half_to_float(code << 8); }

INLINE float e4m3_to_float(uint32 code) {
  return (code & 0x7f) == 0x7f ? NOT_A_NUMBER : half_to_float((code & 0x80) << 8 | (code & 0x7f) << 7) * 0x1p8f;
}

// Code 0 is 2^-127, a subnormal: only ieee_multiply keeps it.
INLINE float e8m0_to_float(uint32 code) {
  return float_from_bits(code == 0xff ? 0x7fffffffu : max(code << 23, 1u << 22));
}

// A tree of selects over 2^BITS levels from FIRST on. An array indexed at run time would lie in local memory.
template <class F, int BITS, int FIRST = 0>
INLINE float select_level(uint32 code) {
  if constexpr (BITS == 0) {
    constexpr float LEVEL = F::level(FIRST);
    return LEVEL;
  } else {
    constexpr int HALF = 1 << (BITS - 1);
    const float low = select_level<F, BITS - 1, FIRST>(code), high = select_level<F, BITS - 1, FIRST + HALF>(code);
    return code & HALF ? high : low;
  }
}

// element(code) - ZERO - HALF, for a code with no stray bits above it.
template <class F>
INLINE float element_of(uint32 code) {
  if constexpr (F::ELEMENT == Element::UNSIGNED) return float(int(code)) - (F::ZERO + F::HALF);
  else if constexpr (F::ELEMENT == Element::SIGNED) return float(int(code << (32 - F::BITS)) >> (32 - F::BITS));
  else if constexpr (F::ELEMENT == Element::E2M1) return e2m1_to_float(code);
  else if constexpr (F::ELEMENT == Element::E4M3) return e4m3_to_float(code);
  else if constexpr (F::ELEMENT == Element::E5M2) return e5m2_to_float(code);
  else if constexpr (F::ELEMENT == Element::FLOAT16) return widen<Type::FLOAT16>(code);
  else if constexpr (F::ELEMENT == Element::BFLOAT16) return widen<Type::BFLOAT16>(code);
  else if constexpr (F::ELEMENT == Element::FLOAT32) return float_from_bits(code);
  else return select_level<F, F::BITS>(code);
}

// The code of one channel. Reads only the bytes that hold it.
template <class F>
INLINE uint32 code_at(const char* row, int channel) {
  const uint32 bit = code_bit<F>(channel);
  if constexpr (F::BITS == 32) return load<uint32>(row + bit / 8);
  if constexpr (F::BITS == 16) return load<uint16>(row + bit / 8);
  uint32 bits = load<uint8>(row + bit / 8);
  if (8 % F::BITS != 0 && bit % 8 + F::BITS > 8) bits |= load<uint8>(row + bit / 8 + 1) << 8;
  return bits >> bit % 8 & ~0u >> (32 - F::BITS);
}

// A scale or a bias, from its bits or its address.
template <Type TYPE>
INLINE float scale_from_bits(uint32 bits) {
  if constexpr (TYPE == Type::FLOAT8_E8M0FNU) return e8m0_to_float(bits);
  else if constexpr (TYPE == Type::INT8) return int8(bits) * fabsf(int8(bits));  // It still lacks its block's unit.
  else if constexpr (TYPE == Type::FLOAT8_E4M3FN) return e4m3_to_float(bits);
  else if constexpr (TYPE == Type::FLOAT32) return float_from_bits(bits);
  else return widen<TYPE>(bits);
}

template <Type TYPE>
INLINE float load_scale(const char* address) {
  if constexpr (size_of(TYPE) == 1) return scale_from_bits<TYPE>(load<uint8>(address));
  else if constexpr (size_of(TYPE) == 2) return scale_from_bits<TYPE>(load<uint16>(address));
  else return load<float>(address);
}

// Where one token's parts begin, in global or shared memory. Parts that the format lacks are never read.
struct PackedRow {
  const char *codes, *scales, *biases;
};

// Where a channel's scale or bias lies.
template <class F, bool IS_BIAS = false>
INLINE const char* scale_address(const PackedRow& row, uint32 channel) {
  const char* start = F::RECORD_BYTES > 0 ? row.codes : IS_BIAS ? row.biases : row.scales;
  return start + scale_byte<F, IS_BIAS>(channel / F::CHANNEL_BLOCK);
}

// One decoded value. The tensor scale is a factor on both the block's scale and its bias.
template <class F>
INLINE float value_at(const PackedRow& row, int channel, float tensor_scale) {
  float step = tensor_scale;
  if constexpr (F::HAS_SCALE) step = ieee_multiply(load_scale<F::SCALE>(scale_address<F>(row, channel)), step);
  float value = ieee_multiply(element_of<F>(code_at<F>(row.codes, channel)), step);
  if constexpr (F::GAIN != 1) value = ieee_multiply(value, F::GAIN);
  if constexpr (F::HAS_BIAS)
    value = ieee_add(value, ieee_multiply(load_scale<F::SCALE>(scale_address<F, true>(row, channel)), tensor_scale));
  return value;
}
