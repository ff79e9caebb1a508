/*# Needs common/spans.h and common/exact.h. #*/
// ---- From elements to values (common/decoder.h)

// A stored scale or bias, times the tensor's scale.
INLINE Real scaled(Real x, float tensor_scale) { return exact::saturate<Type::FLOAT32>(x * real(tensor_scale)); }

// Saturates, so that only an infinite element gives an infinite value.
template <class F>
INLINE Real value_of(Real element, Real scale, Real bias) {
  constexpr bool MAY_BE_INFINITE = F::BITS > 8 || F::ELEMENT == Element::E5M2;
  constexpr Type RANGE = F::IS_ROTATED ? Type::FLOAT32 : F::VALUE;
  Real value = element * scale;
  if constexpr (F::GAIN != 1) value = value * real(F::GAIN);
  if constexpr (F::HAS_BIAS || F::MEAN_BLOCK > 0) value = value + bias;
  if constexpr (MAY_BE_INFINITE) return exact::isinf(element) ? value : exact::saturate<RANGE>(value);
  else return exact::saturate<RANGE>(value);
}
