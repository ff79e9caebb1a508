/*# Needs cuda/attention.h. #*/
// ---- Reading K and V, a vector of eight channels at a time (cuda/vectors.h)

constexpr int VECTOR = 8;  // Eight codes of any size fill whole bytes, and lie in one block.

// Rows that stay rotated may be 16 times the originals. This scales a tile of them that would pass float16's range.
constexpr float SHRINK = 1.0f / 16;

// A vector's values in q's type, as the tensor cores take them.
INLINE uint4 pack_vector(const float* x) {
  constexpr Type TYPE = Spec::Q_TYPE;
  return {pack<TYPE>(x[0], x[1]), pack<TYPE>(x[2], x[3]), pack<TYPE>(x[4], x[5]), pack<TYPE>(x[6], x[7])};
}

// A place that may be read, and has finite values unless its page is bad. The first page stands in for a bad one.
template <class C>
INLINE auto readable_place(const SeenKeys<C>& keys, int i, bool& has_bad_page) {
  auto place = keys.place(i);
  if constexpr (C::PAGED)
    if (place.page < 0) has_bad_page = true, place.page = 0;
  return place;
}

// COUNT bytes in registers, loaded WIDTH at a time. Narrow loads are joined only when they are used.
template <int COUNT, int WIDTH>
struct Bytes {
  static constexpr int PART_BITS = 8 * min(WIDTH, 4), PARTS = 8 * COUNT / PART_BITS;
  uint32 parts[PARTS];

  INLINE void fetch(const char* address) {
    UNROLL for (int i = 0; i < PARTS; i += max(1, WIDTH / 4), address += WIDTH) {
      if constexpr (WIDTH == 16) {
        const uint4 loaded = load<uint4>(address);
        parts[i] = loaded.x, parts[i + 1] = loaded.y, parts[i + 2] = loaded.z, parts[i + 3] = loaded.w;
      } else if constexpr (WIDTH == 8) {
        const uint2 loaded = load<uint2>(address);
        parts[i] = loaded.x, parts[i + 1] = loaded.y;
      } else {
        parts[i] = WIDTH == 4 ? load<uint32>(address) : WIDTH == 2 ? load<uint16>(address) : load<uint8>(address);
      }
    }
  }

  // At least `count` bits from `bit` on.
  INLINE uint32 from(int bit, int count) const {
    uint32 bits = 0;
    UNROLL for (int i = 0; i < PARTS; ++i) {
      const int shift = i * PART_BITS - bit;
      if (-PART_BITS < shift && shift < count) bits |= shift < 0 ? parts[i] >> -shift : parts[i] << shift;
    }
    return bits;
  }
};

// Reads K or V on one head. Rows of codes are aligned to CODE_WIDTH bytes, and of scales along tokens to SCALE_WIDTH.
template <class Format, int CODE_WIDTH, int SCALE_WIDTH>
struct Reader {
  using F = Format;
  static constexpr bool IS_ALONG_TOKENS = F::TOKEN_BLOCK > 1;
  static constexpr int CODE_STRIDE = code_bit<F>(1) - code_bit<F>(0);  // Split nibbles lie a byte apart.
  static constexpr int CODE_BYTES = VECTOR * CODE_STRIDE / 8;
  static constexpr int SCALE_BYTES = max(1, F::SCALE_BYTES * (IS_ALONG_TOKENS ? VECTOR : 1));

  // A vector's packed bytes. Nothing touches them before `decode`, so a kernel can compute meanwhile.
  struct Vector {
    Bytes<CODE_BYTES, CODE_WIDTH> codes;
    Bytes<SCALE_BYTES, IS_ALONG_TOKENS ? SCALE_WIDTH : SCALE_BYTES> scales, biases;
    Bytes<8, 4> mean, units;  // In a centred format, these are a BlockMean's codes, and its step and scale_unit.
  };

  Tensor tensor;
  int kv_head;

  INLINE PackedRow row(Place place) const {
    const int block = uint32(place.slot) / F::TOKEN_BLOCK;
    return {tensor.codes.at(place.page, kv_head, place.slot), tensor.scales.at(place.page, kv_head, block),
            tensor.biases.at(place.page, kv_head, int(uint32(place.slot) / F::TOKEN_UNIT))};
  }

  // In a cache, a place has addresses of its own.
  template <class CachePlace>
  INLINE PackedRow row(CachePlace place) const { return F::row(place); }

//% if not only_copies | default(false)
  INLINE static Vector fetch(const PackedRow& row, uint32 index) {
    Vector vector;
    vector.codes.fetch(row.codes + (F::RECORD_BYTES > 0 ? code_byte<F>(index * VECTOR) : index * CODE_BYTES));
    if constexpr (F::HAS_SCALE) vector.scales.fetch(scale_address<F>(row, index * VECTOR));
    if constexpr (F::HAS_BIAS) vector.biases.fetch(scale_address<F, true>(row, index * VECTOR));
    if constexpr (F::MEAN_BLOCK > 0) {
      vector.mean.fetch(row.biases + index * VECTOR);
      vector.units.fetch(row.biases + F::WIDTH);
    }
    return vector;
  }

  INLINE static void decode(const Vector& vector, uint32 index, float tensor_scale, float (&values)[VECTOR]) {
    UNROLL for (int i = 0; i < VECTOR; ++i) {
      const int bit = IS_ALONG_TOKENS ? 8 * F::SCALE_BYTES * i : 0;
      float step = tensor_scale, bias = 0;
      if constexpr (F::MEAN_BLOCK > 0) step *= float_from_bits(vector.units.parts[1]);
      if constexpr (F::HAS_SCALE) step = ieee_multiply(scale(vector.scales, bit), step);
      if constexpr (F::HAS_BIAS) bias = scale(vector.biases, bit) * tensor_scale;
      if constexpr (F::GAIN != 1) step *= F::GAIN;
      // A bias can cancel the product, and leave only its rounding. With a 16-bit scale there is none.
      const float x = element(vector, index, i);
      values[i] = !F::HAS_BIAS ? x * step : F::SCALE_BYTES == 4 ? __fmul_rn(x, step) + bias : fmaf(x, step, bias);
      if constexpr (F::MEAN_BLOCK > 0) {
        const float mean_step = float_from_bits(vector.units.parts[0]) * tensor_scale;
        values[i] = fmaf(signed_byte(vector.mean.parts[i / 4], i % 4), mean_step, values[i]);
      }
    }
  }

 private:
  template <class Scales>
  INLINE static float scale(const Scales& scales, int bit) {
    return scale_from_bits<F::SCALE>(scales.from(bit, 8 * F::SCALE_BYTES) & ~0u >> (32 - 8 * max(1, F::SCALE_BYTES)));
  }

  INLINE static float element(const Vector& vector, uint32 index, int i) {
    constexpr uint32 ONES = ~0u >> (32 - F::BITS);
    constexpr bool IS_SIGNED = F::ELEMENT == Element::SIGNED;
    const int bit = i * CODE_STRIDE, nibble = HAS_SPLIT_NIBBLES<F> ? code_bit<F>(index * VECTOR) % 8 : 0;
    if constexpr (IS_SIGNED || F::ELEMENT == Element::UNSIGNED) {
      // Conversions are slow. A code at bit `low` of the mantissa, under an exponent of 23 - low, adds its own value.
      // Flipping a sign bit makes a code unsigned.
      constexpr int OFFSET = IS_SIGNED ? 1 << (F::BITS - 1) : F::ZERO;
      const int low = bit % 16;
      const uint32 field = vector.codes.from(bit - low, low + CODE_STRIDE) >> nibble;
      const uint32 exponent = (127 + 23 - low) << 23, sign = IS_SIGNED ? OFFSET << low : 0;
      const float with_magic = float_from_bits(and_xor(field, ONES << low, exponent | sign));
      const float offset = (1 << (23 - low)) + OFFSET;
      return F::HALF > 0 && low == 0 ? with_magic - offset - F::HALF : with_magic - (offset + F::HALF);
    } else {
      return element_of<F>(vector.codes.from(bit, CODE_STRIDE) >> nibble & ONES);
    }
  }
//% endif
};
