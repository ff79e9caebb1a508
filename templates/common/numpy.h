// ---- NumPy's scalar operations, for the user's functions (common/numpy.h)

//% set libm = "::" if target.is_cuda else "__builtin_"
namespace np {

//% for name in "sqrt exp exp2 expm1 log log2 log10 log1p tanh sin cos erf floor ceil trunc rint".split()
INLINE float ${name}(float x) { return ${libm}${name}f(x); }
//% endfor
INLINE float absolute(float x) { return ${libm}fabsf(x); }
INLINE float negative(float x) { return -x; }
INLINE float copysign(float x, float y) { return ${libm}copysignf(x, y); }
INLINE float power(float x, float y) { return ${libm}powf(x, y); }
INLINE float fmod(float x, float y) { return ${libm}fmodf(x, y); }
INLINE bool isnan(float x) { return x != x; }
INLINE bool isinf(float x) { return absolute(x) == INF; }
INLINE bool isfinite(float x) { return absolute(x) < INF; }
INLINE bool logical_not(bool x) { return !x; }
INLINE bool logical_xor(bool x, bool y) { return x != y; }

template <class To, class From> INLINE To cast(From x) { return To(x); }
template <class T> INLINE T where(bool condition, T x, T y) { return condition ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }  // A NaN wins.
template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> INLINE T sign(T x) { return x > 0 ? T(1) : x < T(0) ? T(-1) : x == 0 ? T(0) : x; }

// A product is rounded before it is used. Fused into a sum, it could tip a comparison the other way.
INLINE float multiply(float x, float y) {
//% if target.is_cuda
  return __fmul_rn(x, y);
//% else
  float product = x * y;
  asm("" : "+${"w" if target.arch == "neon" else "x"}"(product));
  return product;
//% endif
}

// NumPy leaves a float out of an integer's range undefined. Here it wraps as integers do, and NaN and infinity give 0.
template <class To>
INLINE To cast(float x) {
  const uint64 magnitude = absolute(x) < 0x1p64f ? uint64(absolute(x)) : 0;
  return To(x < 0 ? 0 - magnitude : magnitude);
}

template <> INLINE double cast<double>(float x) { return x; }
template <> INLINE bool cast<bool>(float x) { return x != 0; }

// Integers wrap around.
template <class T> INLINE T add(T x, T y) { return T(uint64(x) + uint64(y)); }
template <class T> INLINE T subtract(T x, T y) { return T(uint64(x) - uint64(y)); }
template <class T> INLINE T multiply(T x, T y) { return T(uint64(x) * uint64(y)); }
template <class T> INLINE T negative(T x) { return T(0 - uint64(x)); }
template <class T> INLINE T absolute(T x) { return x < T(0) ? negative(x) : x; }
template <class T> INLINE T invert(T x) { return T(~x); }
template <class T> INLINE T bitwise_and(T x, T y) { return T(x & y); }
template <class T> INLINE T bitwise_or(T x, T y) { return T(x | y); }
template <class T> INLINE T bitwise_xor(T x, T y) { return T(x ^ y); }
template <class T> INLINE T left_shift(T x, T n) { return uint64(n) < 8 * sizeof(T) ? T(uint64(x) << n) : T(0); }
template <class T> INLINE T right_shift(T x, T n) { return uint64(n) < 8 * sizeof(T) ? T(x >> n) : T(-(x < T(0))); }

template <class T>
INLINE T power(T x, T n) {  // If n can be negative, the tracer has warned that the result is truncated.
  if (n < T(0) && absolute(x) != T(1)) return 0;
  T result = 1;
  for (uint64 bits = uint64(n); bits; bits >>= 1, x = multiply(x, x))
    if (bits & 1) result = multiply(result, x);
  return result;
}

// Division rounds down, a remainder takes the divisor's sign, and an integer divided by zero gives zero.
template <class T> INLINE bool is_minus_one(T y) { return y < T(0) && y == T(-1); }  // Only it can overflow.
template <class T> INLINE T fmod(T x, T y) { return y == 0 || is_minus_one(y) ? T(0) : T(x % y); }
template <class T> INLINE bool rounds_up(T rest, T y) { return rest != 0 && (rest < T(0)) != (y < T(0)); }

template <class T>
INLINE T remainder(T x, T y) {
  const T rest = fmod(x, y);
  return rounds_up(rest, y) ? T(rest + y) : rest;
}

template <class T>
INLINE T floor_divide(T x, T y) {
  return y == 0 ? T(0) : is_minus_one(y) ? negative(x) : T(x / y - rounds_up(fmod(x, y), y));
}

INLINE float remainder(float x, float y) {
  const float rest = fmod(x, y);
  return rest == 0 ? copysign(0, y) : rounds_up(rest, y) ? rest + y : rest;
}

INLINE float floor_divide(float x, float y) {
  if (y == 0) return x / y;
  const float rest = fmod(x, y), quotient = (x - rest) / y - rounds_up(rest, y), whole = floor(quotient);
  return quotient == 0 ? copysign(0, x / y) : quotient - whole > 0.5f ? whole + 1 : whole;
}

}  // namespace np
