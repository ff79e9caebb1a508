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
  // Dividing by this brings the largest element near 2, so that a scale fits float16 whenever its values do.
  static constexpr float DIVISOR =
      ROUTE == Route::CONVERTED && Spec::Q_TYPE == Type::FLOAT16 ? 1 << clamp(F::BITS - 2, 0, 6) : 1;
  // Pair n is then channels n and n + 4, which lie half a word apart. The output is put in order before rotating.
  static constexpr bool IS_INTERLEAVED = ROUTE == Route::CONVERTED && F::IS_ROTATED && F::BITS == 4 && F::HALF > 0;
};

// Pair n is channels 2n and 2n + 1, of the vector that is number v among 32 channels.
template <class Reader, class F>
struct PairReader {
  using Vector = typename Reader::Vector;
  static constexpr Type TYPE = Spec::Q_TYPE;
  static constexpr int CODES = 1 << min(F::BITS, 8);
  // No integer element is larger.
  static constexpr int REACH = F::ELEMENT == Element::SIGNED ? CODES / 2 : max(F::ZERO, CODES - 1 - F::ZERO);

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
      return pair_multiply<TYPE>(elements(vector, v, n), pack<TYPE>(scale, scale));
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

  // A pair of elements, divided by DIVISOR.
  static INLINE uint32 elements(const Vector& vector, int v, int n) {
    if constexpr (F::IS_INTERLEAVED) {
      // This is integer_pair one bit higher in the mantissa, which leaves the offset a bit for the half.
      constexpr int MANTISSA = mantissa_bits(TYPE);
      constexpr uint32 POWERS = powers_of<TYPE>(1 / F::DIVISOR);
      const int position = 1 + n % (MANTISSA / 4) * 4;
      const uint32 power = bits_of<TYPE>(1) + ((MANTISSA - position) << MANTISSA), word = vector.codes.from(0, 32);
      const uint32 moved = 4 * n < position ? word << (position - 4 * n) : word >> (4 * n - position);
      const uint32 offset = twice(0x8000 | power | (2 * F::ZERO + 1) << (position - 1)) - (ONES<TYPE> - POWERS);
      return pair_fma<TYPE>(and_xor(moved, twice(15 << position), twice(power)), POWERS, offset);
    } else {
      return element_pair<Unrotated, TYPE>(codes(vector, v, n), 0);
    }
  }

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

// Puts in order the channels of sums of a V that IS_INTERLEAVED. A lane has pair lane % 4 of every vector.
template <class Sums>
INLINE void deinterleave(Sums& sums) {
  const int own = lane_index() % 4, first = lane_index() - own + own % 2 * 2;
  UNROLL for (int row = 0; row < Sums::ROWS; ++row)
    UNROLL for (int i = 0; i < Sums::VALUES; i += 2) {
      const float low = sums.value(row, i), high = sums.value(row, i + 1);
      UNROLL for (int c = 0; c < 2; ++c) {
        const float lower = __shfl_sync(ALL_LANES, low, first + c), higher = __shfl_sync(ALL_LANES, high, first + c);
        sums.value(row, i + c) = own < 2 ? lower : higher;
      }
    }
}
