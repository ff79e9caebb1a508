/*# Needs common/exact.h. #*/
// ---- The exact arithmetic around a rotation (common/rotated_values.h)

// Under this bound, no sum of a row or of a block's tokens overflows. An infinity stays.
constexpr float VALUE_BOUND = 0x1p112f;
INLINE Real bounded(Real x) { return exact::isinf(x) ? x : clip(x, VALUE_BOUND); }
//% if not conversions[0].encodes

// A value that has been rotated back, within the range of its type.
template <Type TYPE> INLINE Real in_range(Real x) { return exact::isinf(x) ? x : exact::saturate<TYPE>(x); }
//% elif conversions | selectattr("centres") | list

// The nearest integer from -127 to 127, or 0 for a NaN.
struct Rounded {
  static constexpr float SHIFT = 0x1.8p23f;  // Adding this leaves the nearest integer in the low bits.
  Real shifted;

  INLINE explicit Rounded(Real x) : shifted(clip(exact::isnan(x) ? real(0) : x, 127) + real(SHIFT)) {}
  INLINE Int code() const { return bits_of(shifted); }
  INLINE Real value() const { return shifted - real(SHIFT); }
};

// Magnitudes order as their bits do, with NaN above all others.
INLINE Int magnitude_bits(Real x) { return bits_of(x) & exact::MAGNITUDE; }

// These are the fields of a BlockMean, from the largest magnitude of the mean and that of the scales.
INLINE Real mean_step(Int largest) { return from_bits(largest) / real(127); }
INLINE Real scale_unit(Int largest) { return from_bits(largest) / real(127 * 127); }

INLINE Int relative_scale(Real scale, Int largest) {
  return Rounded(exact::copysign(exact::sqrt(exact::absolute(scale) / from_bits(largest)) * real(127), scale)).code();
}
//% endif
