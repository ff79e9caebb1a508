/*# Needs common/attention.h and cpu/vector.h. #*/
// ---- Exponentials (cpu/math.h)

// 2^x for x <= 0, to 1e-7 (DEGREE 5), 3e-6 (4) or 9e-5 (3). Exactly 1 at 0 and 0 at -inf; NaN stays NaN.
template <int DEGREE = Spec::Q_TYPE == Type::FLOAT32 ? 5 : 4>
INLINE Floats exp2(Floats x) {
//% if target.arch == "avx512"
  Floats f;
  asm("vreduceps $9, %1, %0" : "=v"(f) : "v"(x));  // x - floor(x)
//% else
  x = maximum(splat(-127), x);
  Floats whole;
//% if target.arch == "avx2"
  asm("vroundps $9, %1, %0" : "=x"(whole) : "x"(x));
//% else
  asm("frintm %0.4s, %1.4s" : "=w"(whole) : "w"(x));
//% endif
  const Floats f = x - whole;
//% endif
  Floats y;  // These are the minimax polynomials on [0, 1).
  if constexpr (DEGREE == 3) y = 0.69511676f + f * (0.227645f + f * 0.07706704f);
  if constexpr (DEGREE == 4) y = 0.69304484f + f * (0.2412802f + f * (0.052242473f + f * 0.013426685f));
  if constexpr (DEGREE == 5)
    y = 0.6931513f + f * (0.24016444f + f * (0.055799913f + f * (0.009017031f + f * 0.00186713f)));
  y = 1 + f * y;
//% if target.arch == "avx512"
  asm("vscalefps %1, %0, %0" : "+v"(y) : "v"(x));
  return y;
//% else
  return y * Floats(Uints(whole + (0x1p23f + 127)) << 23);
//% endif
}

// Keeps a product from being fused into a sum.
INLINE Floats unfused(Floats product) {
  asm("" : ${'"+w"' if target.arch == "neon" else '"+" VREG'}(product));
  return product;
}

// Below this, a short polynomial is as good as tanh.
constexpr float SMALL_TANH = 0.25f;

INLINE Floats tanh_over_x(Floats x) {
  const Floats square = x * x;
  return 1 + square * (-0.33333259f + square * (0.13325396f + square * -0.05158517f));
}

// This goes by way of expm1 to stay accurate near 0, where a large softcap puts every score.
INLINE Floats tanh(Floats x) {
  constexpr float ROUND = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
  const Floats exponent = maximum(splat(-40), absolute(x) * (-2 * LOG2_E));
  const Floats rounded = exponent + ROUND, f = exponent - (rounded - ROUND);
  const Floats power = Floats(Uints(rounded) << 23);
  const Floats tail = 0.055503573f + f * (0.009618238f + f * (0.0013390735f + f * 0.00015403512f));
  const Floats expm1 = power * (f * (0.6931472f + f * (0.24022649f + f * tail))) + (power - 1);
  return Floats(Ints(absolute(expm1 / (2 + expm1))) | (Ints(x) ^ Ints(absolute(x))));
}
