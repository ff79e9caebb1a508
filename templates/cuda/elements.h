/*# Needs cuda/convert.h, and the `elements()` of common/layout.h. #*/
// ---- Decoding one value of any format (cuda/elements.h)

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
//% if has.floats
  else if constexpr (F::ELEMENT == Element::E2M1) return e2m1_to_float(code);
  else if constexpr (F::ELEMENT == Element::E4M3) return e4m3_to_float(code);
  else if constexpr (F::ELEMENT == Element::E5M2) return e5m2_to_float(code);
  else if constexpr (F::ELEMENT == Element::FLOAT16) return widen<Type::FLOAT16>(code);
  else if constexpr (F::ELEMENT == Element::BFLOAT16) return widen<Type::BFLOAT16>(code);
  else if constexpr (F::ELEMENT == Element::FLOAT32) return float_from_bits(code);
//% endif
//% if has.tables
  else if constexpr (F::ELEMENT == Element::TABLE) return select_level<F, F::BITS>(code);
//% endif
  else static_assert(HAS_BRANCH<F::ELEMENT>);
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
