/*# Needs cuda/ptx.h and cuda/convert.h. #*/
// ---- Arithmetic that nothing fuses or flushes (cuda/exact.h)
//
// CuPy compiles with -ftz=true, which reaches even comparisons, and ptxas fuses a plain multiply and add. So every
// operation on a Real is inline PTX, with a rounding mode and without .ftz.

struct Real { float value; };
using Int = int;
using Bool = bool;

INLINE Real real(float x) { return {x}; }
INLINE Int integer(int x) { return x; }
INLINE Bool truth(bool x) { return x; }
INLINE Int bits_of(Real x) { return __float_as_int(x.value); }
INLINE Real from_bits(Int bits) { return {__int_as_float(bits)}; }
INLINE Int lower(Int x, Int y) { return min(x, y); }
INLINE Int higher(Int x, Int y) { return max(x, y); }
INLINE Int wrapping_add(Int x, int y) { return uint32(x) + uint32(y); }

//% for symbol, name in [("+", "add"), ("-", "sub"), ("*", "mul"), ("/", "div")]
INLINE Real operator${symbol}(Real x, Real y) {
  asm("${name}.rn.f32 %0, %0, %1;" : "+f"(x.value) : "f"(y.value));
  return x;
}

//% endfor
${""}
//% for symbol, name in [("<", "lt"), ("==", "eq")]
INLINE Bool operator${symbol}(Real x, Real y) {
  uint32 holds;
  asm("{.reg .pred p; setp.${name}.f32 p, %1, %2; selp.b32 %0, 1, 0, p;}" : "=r"(holds) : "f"(x.value), "f"(y.value));
  return holds;
}

//% endfor
${""}
INLINE Bool operator>(Real x, Real y) { return y < x; }
INLINE Bool operator<=(Real x, Real y) { return (x < y) | (x == y); }
INLINE Bool operator>=(Real x, Real y) { return y <= x; }
INLINE Bool operator!=(Real x, Real y) { return !(x == y); }

// A NaN gives the bound.
//% for name, instruction in [("at_least", "max"), ("at_most", "min")]
INLINE Real ${name}(Real x, float bound) {
  asm("${instruction}.f32 %0, %0, %1;" : "+f"(x.value) : "f"(bound));
  return x;
}

//% endfor
${""}
// To [-bound, bound]. A NaN stays.
INLINE Real clip(Real x, float bound) {
//% if target.capability >= 80
  asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;" : "+f"(x.value) : "f"(-bound), "f"(bound));
  return x;
//% else
  return x == x ? at_most(at_least(x, -bound), bound) : x;
//% endif
}

// The bits of the nearest float16, bfloat16 or float32, and its value.
template <Type TYPE> INLINE Int bits_as(Real x) { return TYPE == Type::FLOAT32 ? bits_of(x) : narrow<TYPE>(x.value); }
template <Type TYPE> INLINE Real nearest(Real x) { return {widen<TYPE>(narrow<TYPE>(x.value))}; }

namespace exact {
// A NaN stays. Which zero a tie of zeros gives is open.
//% for name, instruction in [("clip_below", "max"), ("clip_above", "min")]
INLINE Real ${name}(Real x, Real bound) {
//% if target.capability >= 80
  asm("${instruction}.NaN.f32 %0, %0, %1;" : "+f"(x.value) : "f"(bound.value));
  return x;
//% else
  return ${"x < bound" if instruction == "max" else "x > bound"} ? bound : x;
//% endif
}

//% endfor
${""}
//% for name, instruction in [("sqrt", "sqrt.rn"), ("floor", "cvt.rmi.f32"), ("ceil", "cvt.rpi.f32"),
                              ("trunc", "cvt.rzi.f32"), ("rint", "cvt.rni.f32")]
INLINE Real ${name}(Real x) {
  asm("${instruction}.f32 %0, %0;" : "+f"(x.value));
  return x;
}
//% endfor
}  // namespace exact
