/*# Needs cuda/vectors.h, cuda/unpack.h and cuda/routes.h. #*/
// ---- A vector's channels, in order and two at a time (cuda/hopper/pairs.h)

// Elements go in 16-bit pairs where that rounds K only once, and otherwise through the Reader's float32.
template <class F, bool IS_VALUE>
struct Routed : F {
  static constexpr bool IS_INTEGER = F::ELEMENT == Element::UNSIGNED || F::ELEMENT == Element::SIGNED;
  static constexpr bool IS_FLOAT8 = F::ELEMENT == Element::E4M3 || F::ELEMENT == Element::E5M2;
  static constexpr bool IS_DIRECT = !F::IS_ROTATED && F::GAIN == 1;
  // A value is then its element times a scale that the whole vector shares.
  static constexpr bool IS_PRODUCT = F::HAS_SCALE && !F::HAS_BIAS && F::MEAN_BLOCK == 0 && F::TOKEN_BLOCK == 1;
  static constexpr Route ROUTE = IS_DIRECT && IS_FLOAT8 && !F::HAS_SCALE               ? Route::UNSCALED
                                 : IS_DIRECT && IS_INTEGER && F::SCALE == Spec::Q_TYPE ? Route::STORED
                                 : IS_VALUE && IS_INTEGER && IS_PRODUCT                ? Route::CONVERTED
                                                                                       : Route::WIDENED;
  // It brings the largest element near 2, so that a scale fits float16 whenever its values do.
  static constexpr float DIVISOR =
      ROUTE == Route::CONVERTED && Spec::Q_TYPE == Type::FLOAT16 ? 1 << clamp(F::BITS - 2, 0, 6) : 1;
};

// Pair n is channels 2n and 2n + 1, of the vector that is number v among 32 channels.
template <class Reader, class F>
struct PairReader {
  using Vector = typename Reader::Vector;
  static constexpr Type TYPE = Spec::Q_TYPE;
  static constexpr int CODES = 1 << min(F::BITS, 8);
  // No integer element is larger.
  static constexpr int REACH = F::ELEMENT == Element::SIGNED ? CODES / 2 : max(F::ZERO, CODES - 1 - F::ZERO);
  // Then float16 holds every sum of a row's elements, and a rotation is one Hadamard matrix.
  static constexpr bool HAS_EXACT_SUMS = F::IS_INTEGER && F::IS_PRODUCT && F::SCALES_PER_ROW == 1 &&
                                         REACH * F::WIDTH <= 2048 && (F::WIDTH & F::WIDTH - 1) == 0;

  // The codes begin the two halves of a word. One shift serves all the codes that begin at the same bit of a byte.
  static INLINE uint32 codes(const Vector& vector, int v, int n) {
    const int low = 2 * n * Reader::CODE_STRIDE + code_bit<F>(v * VECTOR) % 8, high = low + Reader::CODE_STRIDE;
    const auto shifted = [&](int bit) {
      return vector.codes.from(bit / 32 * 32 + bit % 8, 8 % F::BITS ? 32 : 32 - bit % 8);
    };
    return prmt(shifted(low), shifted(high), 0x400 + low % 32 / 8 + high % 32 / 8 * 0x100);
  }

  // What an element is multiplied by, in a format that IS_PRODUCT.
  static INLINE float step(const Vector& vector, float inner) {
    return ieee_multiply(scale_from_bits<F::SCALE>(vector.scales.parts[0]), inner) * F::GAIN;
  }

  static INLINE uint32 values(const Vector& vector, int v, int n, float inner) {
    if constexpr (F::ROUTE == Route::UNSCALED) {
      const uint32 pair = float8_pair(vector.codes.from(n / 2 * 32, 32), n % 2);
      return TYPE == Type::FLOAT16 ? pair : half_pair_to_bfloat16(pair);
    } else if constexpr (F::ROUTE == Route::CONVERTED) {
      const float scale = step(vector, inner) * F::DIVISOR;
      return pair_multiply<TYPE>(element_pair<Unrotated, TYPE>(codes(vector, v, n), 0), pack<TYPE>(scale, scale));
    } else {
      const uint32 powers = TYPE == Type::FLOAT16 ? pack<TYPE>(inner, inner) : ONES<TYPE>;
      uint32 biases = F::HAS_BIAS ? stored(vector.biases, n) : 0;
      if constexpr (F::HAS_BIAS && TYPE == Type::FLOAT16) biases = pair_multiply<TYPE>(biases, powers);
      return pair_fma<TYPE>(integer_pair<F, TYPE>(codes(vector, v, n), 0, powers), stored(vector.scales, n), biases);
    }
  }

 private:
  // integer_pair would leave a rotated format's HALF to its caller.
  struct Unrotated : F {
    static constexpr bool IS_ROTATED = false;
  };

  template <class Scales>
  static INLINE uint32 stored(const Scales& scales, int n) {
    return Reader::IS_ALONG_TOKENS ? scales.from(32 * n, 32) : prmt(scales.parts[0], 0, 0x1010);
  }

  // The two codes in one half of a word, as float16.
  static INLINE uint32 float8_pair(uint32 word, int half) {
    if constexpr (F::ELEMENT == Element::E5M2) return prmt(word, 0, half ? 0x3424 : 0x1404);
    else asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(uint16(word >> 16 * half)));
    return word;
  }
};

// The unscaled Hadamard transform of a row that two neighbouring lanes hold in float16 pairs. Each bit of a channel's
// number has a level: the one within a pair, those within a lane, and the lane's own.
template <int COUNT>
INLINE void hadamard_of_pairs(uint32 (&pairs)[COUNT]) {
  constexpr Type TYPE = Type::FLOAT16;
  constexpr uint32 PLUS = ONES<TYPE>, MINUS = PLUS | twice(0x8000), PLUS_MINUS = PLUS | 0x80000000;
  UNROLL for (uint32& pair : pairs)
    asm("{.reg .b16 low, high; .reg .b32 lows, highs; mov.b32 {low, high}, %0; mov.b32 lows, {low, low};"
        " mov.b32 highs, {high, high}; fma.rn.f16x2 %0, highs, %1, lows;}" : "+r"(pair) : "r"(PLUS_MINUS));
  UNROLL for (int level = 0; 1 << level < COUNT; ++level)
    UNROLL for (int i = 0; i < COUNT; ++i) {
      if (i >> level & 1) continue;
      const uint32 a = pairs[i], b = pairs[i + (1 << level)];
      pairs[i] = pair_add<TYPE>(a, b), pairs[i + (1 << level)] = pair_fma<TYPE>(b, MINUS, a);
    }
  const uint32 own = lane_index() % 2 ? MINUS : PLUS;
  UNROLL for (uint32& pair : pairs) pair = pair_fma<TYPE>(pair, own, __shfl_xor_sync(ALL_LANES, pair, 1));
}
