/*# Needs common/prelude.h. #*/
// ---- Conversions between float types (cuda/convert.h)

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

// A scale, a bias or an unquantized value, from its bits or its address.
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
