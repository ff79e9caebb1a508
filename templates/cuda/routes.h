/*# Needs common/attention.h. #*/
// ---- From elements to operands (cuda/routes.h)

// How elements become values of q's type. The softmax magnifies an error in K, so no route rounds K twice.
enum class Route {
  UNSCALED,   // They need no scale.
  FACTORED,   // They stay as they are, and each block's scale goes on its part of the score. This is only for K.
  ROTATED,    // They stay unscaled, and K's are always float16. cuda/decode_rotated.h does the rest.
  STORED,     // One 16-bit fma scales each pair, with scales as they are stored.
  CONVERTED,  // The same, but the scales are first rounded to q's type.
  WIDENED,    // A float32 fma scales each element.
};

INLINE float power_below(float x) { return float_from_bits(__float_as_uint(x) & 0x7f800000); }

// Splits a tensor's constant factors into what goes into its operands and what is left for after the mma. Operands are
// at most half the values, since a value at the end of float16's range could round past it.
template <class F>
struct Factors {
  float inner = 1, outer;

  INLINE explicit Factors(float tensor_scale) {
    if constexpr (F::ROUTE == Route::UNSCALED || F::ROUTE == Route::ROTATED) {
      outer = tensor_scale * (F::GAIN * F::DIVISOR);
    } else if constexpr (F::ROUTE == Route::FACTORED) {
      inner = tensor_scale, outer = 1;
    } else if constexpr (F::ROUTE == Route::STORED) {
      // A power of two goes into the elements exactly. No code can undo more than 2^-10.
      if constexpr (Spec::Q_TYPE == Type::FLOAT16) inner = power_below(clamp(tensor_scale / 2, 0x1p-10f, 0.5f));
      outer = tensor_scale / inner;
    } else if constexpr (F::ROUTE == Route::CONVERTED && size_of(F::SCALE) == 1) {
      // These scales are exact in q's type, and a power of two keeps them so.
      inner = fmaxf(power_below(tensor_scale / 2), 0x1p-126f), outer = tensor_scale / inner;
    } else {
      inner = tensor_scale / 2, outer = 2;
    }
  }
};
