/*# Needs cpu/vector.h. #*/
// ---- Arithmetic that nothing fuses or flushes (cpu/exact.h)
//
// These kernels are compiled with -ffp-contract=off, and their tasks keep subnormals, so C++'s operators are exact.

using Real = Floats;
using Int = Ints;
using Bool = Ints;

INLINE Real real(float x) { return splat(x); }
INLINE Int integer(int x) { return x + Ints{}; }
INLINE Bool truth(bool x) { return integer(-x); }
INLINE Int bits_of(Real x) { return Int(x); }
INLINE Real from_bits(Int bits) { return Real(bits); }
INLINE Int lower(Int x, Int y) { return x < y ? x : y; }
INLINE Int higher(Int x, Int y) { return x > y ? x : y; }
INLINE Int wrapping_add(Int x, int y) { return Int(Uints(x) + uint32(y)); }

// a * b + c, rounded once. Encoders ask for it only where the product is exact.
INLINE Real fused(Real a, Real b, Real c) {
//% if target.arch == "neon"
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
//% else
  asm("vfmadd231ps %2, %1, %0" : "+" VREG(c) : VREG(a), VREG "m"(b));
//% endif
  return c;
}

// A NaN gives the bound.
INLINE Real at_least(Real x, float bound) { return maximum(x, real(bound)); }
INLINE Real at_most(Real x, float bound) { return minimum(x, real(bound)); }

// A NaN stays. Which zero a tie of zeros gives is open.
namespace exact {
INLINE Real clip_below(Real x, Real bound) { return qgen::maximum(bound, x); }
INLINE Real clip_above(Real x, Real bound) { return qgen::minimum(bound, x); }
}  // namespace exact

INLINE Real clip(Real x, float bound) { return exact::clip_above(exact::clip_below(x, real(-bound)), real(bound)); }

// The bits of the nearest float16, bfloat16 or float32, and its value.
template <Type TYPE>
INLINE Int bits_as(Real x) {
  if constexpr (TYPE == Type::FLOAT32) return Int(x);
  else if constexpr (TYPE == Type::FLOAT16) return __builtin_convertvector(to_float16(x), Int);
  else return Int(bfloat16_bits(x));
}

template <Type TYPE>
INLINE Real nearest(Real x) {
  return TYPE == Type::FLOAT16 ? from_float16(to_float16(x)) : Real(Uints(bits_as<TYPE>(x)) << 16);
}

namespace exact {
//% set round = "vrndscaleps" if target.arch == "avx512" else "vroundps"
//% for name, x86, neon in [("sqrt", "vsqrtps", "fsqrt"), ("rint", round ~ " $8,", "frintn"),
                            ("floor", round ~ " $9,", "frintm"), ("ceil", round ~ " $10,", "frintp"),
                            ("trunc", round ~ " $11,", "frintz")]
INLINE Real ${name}(Real x) {
//% if target.arch == "neon"
  asm("${neon} %0.4s, %0.4s" : "+w"(x));
//% else
  asm("${x86} %0, %0" : "+" VREG(x));
//% endif
  return x;
}
//% endfor
}  // namespace exact
