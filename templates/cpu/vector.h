// ---- Vectors (cpu/vector.h)
//
// The compiler's own vector types, on which C++'s operators work lane by lane, and the few instructions that they
// cannot spell. Leaving out <immintrin.h> halves the time to compile a kernel.

//% set x86 = target.arch != "neon"
//% if x86
#define VREG "${"v" if target.arch == "avx512" else "x"}"  // This is an asm operand in any vector register.
//% endif
#define NOINLINE __attribute__((noinline))
#define INLINE_LAMBDA __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")
#else
#define UNROLL _Pragma("GCC unroll 64")
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif

constexpr int LANES = ${target.lanes}, VECTOR_BYTES = 4 * LANES, REGISTERS = ${target.vector_registers};
constexpr int ACCUMULATORS = REGISTERS / 2;  // The other registers hold operands.

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = VECTOR_BYTES / sizeof(T)> using Vec = typename VectorOf<T, N>::type;

using Floats = Vec<float>;
using Ints = Vec<int32>;  // A comparison gives one too, with all ones or all zeros in each lane.
using Uints = Vec<uint32>;
using Halves = Vec<uint16, LANES>;  // It has a 16-bit value for each lane of a Floats.

template <class V> constexpr int LENGTH = sizeof(V) / sizeof(V{}[0]);
constexpr int round_up(int x, int step) { return ceil_div(x, step) * step; }

template <int N> struct Constant { static constexpr int VALUE = N; };

constexpr int USUAL_HEAD = 128;  // Unrolled whole, a head's addresses cost no instructions.

// Calls visit(first, Constant<count>) for the steps that cover WIDTH channels. Only the last count may be below STEP.
// Every layout repeats after 32 codes, so at least those are UNROLLED.
template <int WIDTH, int STEP = LANES, int UNROLLED = 32, class Visit>
INLINE void for_steps(Visit visit) {
  constexpr int PERIOD = max(STEP, UNROLLED), WHOLE = WIDTH / PERIOD * PERIOD;
  NO_UNROLL for (int period = 0; period < WIDTH / PERIOD; period++)
    UNROLL for (int step = 0; step < PERIOD; step += STEP) visit(period * PERIOD + step, Constant<STEP>{});
  UNROLL for (int first = WHOLE; first + STEP <= WIDTH; first += STEP) visit(first, Constant<STEP>{});
  if constexpr (WIDTH % STEP != 0) visit(WIDTH / STEP * STEP, Constant<WIDTH % STEP>{});
}

template <int... I> struct Indices {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> { using type = Indices<I...>; };

template <class V, class Lane, int... I>
INLINE V by_lane(Lane lane, Indices<I...>) {
  return V{lane(I)...};
}

// The constant whose lane i is lane(i).
template <class V, class Lane>
INLINE V by_lane(Lane lane) {
  return by_lane<V>(lane, typename CountTo<LENGTH<V>>::type{});
}

template <class V, class Pick, int... I>
INLINE V shuffle(V a, V b, Pick pick, Indices<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, pick(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){pick(I)...});
#endif
}

// Lane i of the result is lane pick(i) of a and b laid end to end. `pick` is evaluated at compile time.
template <class V, class Pick>
INLINE V shuffle(V a, V b, Pick pick) {
  return shuffle(a, b, pick, typename CountTo<LENGTH<V>>::type{});
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints lane_index() { return by_lane<Ints>([](int i) { return i; }); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats absolute(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
INLINE float* floats_of(Floats* vectors) { return reinterpret_cast<float*>(vectors); }
INLINE const float* floats_of(const Floats* vectors) { return reinterpret_cast<const float*>(vectors); }

//% if x86
// As asm, a sum stays in its register and an operand is loaded once. g++ would copy the one and reload the other.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+" VREG(sum) : VREG(a), VREG(b));
}

// Where either is NaN, these give b.
INLINE Floats maximum(Floats a, Floats b) {
  Floats result;
  asm("vmaxps %2, %1, %0" : "=" VREG(result) : VREG(a), VREG(b));
  return result;
}

INLINE Floats minimum(Floats a, Floats b) {
  Floats result;
  asm("vminps %2, %1, %0" : "=" VREG(result) : VREG(a), VREG(b));
  return result;
}

// Tells asm how much memory it reads. Were it a struct that is not yet instantiated, g++ would take that for none.
template <int N> using Memory = char[N];

// Narrow integers from memory, each extended to a lane of `Wide`.
template <class Wide, class Narrow>
INLINE Wide load_widened(const char* address) {
  const auto& memory = *reinterpret_cast<const Memory<LENGTH<Wide> * sizeof(Narrow)>*>(address);
  constexpr bool SIGNED = Narrow(-1) < 0, TO_HALVES = sizeof(Wide) == 2 * LENGTH<Wide>;
  Wide wide;
  if constexpr (sizeof(Narrow) == 2) asm("vpmovzxwd %1, %0" : "=" VREG(wide) : "m"(memory));
  else if constexpr (TO_HALVES && SIGNED) asm("vpmovsxbw %1, %0" : "=" VREG(wide) : "m"(memory));
  else if constexpr (TO_HALVES) asm("vpmovzxbw %1, %0" : "=" VREG(wide) : "m"(memory));
  else if constexpr (SIGNED) asm("vpmovsxbd %1, %0" : "=" VREG(wide) : "m"(memory));
  else asm("vpmovzxbd %1, %0" : "=" VREG(wide) : "m"(memory));
  return wide;
}

INLINE Floats from_float16(Halves bits) {
  Floats result;
  asm("vcvtph2ps %1, %0" : "=" VREG(result) : VREG(bits));
  return result;
}

// From memory, the conversion needs no shuffle, and is twice as fast.
INLINE Floats load_float16(const char* address) {
  Floats result;
  asm("vcvtph2ps %1, %0" : "=" VREG(result) : "m"(*reinterpret_cast<const Memory<2 * LANES>*>(address)));
  return result;
}

INLINE Halves to_float16(Floats x) {
  Halves result;
  asm("vcvtps2ph $0, %1, %0" : "=" VREG(result) : VREG(x));
  return result;
}

INLINE Floats permute(Floats table, Ints index) {  // Only the index's low bits count.
  Floats result;
  asm("vpermps %2, %1, %0" : "=" VREG(result) : VREG(index), VREG(table));
  return result;
}
//% else
INLINE void add_product(Floats& sum, Floats a, Floats b) { sum += a * b; }

// Where either is NaN, these give b.
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }

// Narrow integers from memory, each extended to a lane of `Wide`.
template <class Wide, class Narrow>
INLINE Wide load_widened(const char* address) {
  return __builtin_convertvector(load<Vec<Narrow, LENGTH<Wide>>>(address), Wide);
}

INLINE Floats from_float16(Halves bits) {
  Floats result;
  asm("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(bits));
  return result;
}

INLINE Floats load_float16(const char* address) { return from_float16(load<Halves>(address)); }

INLINE Halves to_float16(Floats x) {
  Halves result;
  asm("fcvtn %0.4h, %1.4s" : "=w"(result) : "w"(x));
  return result;
}

INLINE Floats permute(Floats table, Ints index) {  // Only the index's low bits count.
  Floats result;
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(result) : "w"(table), "w"((index & 3) * 0x04040404 + 0x03020100));
  return result;
}
//% endif

// The low 16 bits of each lane.
INLINE Halves narrow(Uints x) { return __builtin_convertvector(x, Halves); }

// The low 16 bits of both, side by side in each lane.
template <class V>
INLINE Uints pair_of(V low, V high) {
  using Words = Vec<uint16>;
  return Uints(shuffle(Words(low), Words(Uints(high) << 16), [](int i) { return i + i % 2 * 2 * LANES; }));
}

// The nearest bfloat16, in the low bits of each lane. A tie goes to the even one.
INLINE Uints bfloat16_bits(Floats x) {
  const Uints bits = Uints(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

INLINE Halves to_bfloat16(Floats x) { return narrow(bfloat16_bits(x)); }

// LANES values of float32, float16 or bfloat16.
template <Type TYPE>
INLINE Floats load_floats(const char* address) {
  if constexpr (TYPE == Type::FLOAT32) return load<Floats>(address);
  else if constexpr (TYPE == Type::FLOAT16) return load_float16(address);
  else return Floats(load_widened<Uints, uint16>(address) << 16);
}

// The first COUNT lanes, and zeros after them. No byte past them is touched.
template <Type TYPE, int COUNT>
INLINE Floats load_floats(const char* address) {
  char padded[VECTOR_BYTES] = {};
  __builtin_memcpy(padded, address, COUNT * size_of(TYPE));
  return load_floats<TYPE>(COUNT == LANES ? address : padded);
}

template <Type TYPE, int COUNT = LANES>
INLINE void store_floats(char* address, Floats x) {
  if constexpr (TYPE == Type::FLOAT32) {
    __builtin_memcpy(address, &x, 4 * COUNT);
  } else {
    const Halves bits = TYPE == Type::FLOAT16 ? to_float16(x) : to_bfloat16(x);
    __builtin_memcpy(address, &bits, 2 * COUNT);
  }
}

// Combines all lanes, and leaves the result in each.
template <int DISTANCE = LANES / 2, class V, class Combine>
INLINE V reduce(V x, Combine combine) {
  x = combine(x, shuffle(x, x, [](int i) { return i ^ DISTANCE; }));
  if constexpr (DISTANCE > 1) return reduce<DISTANCE / 2>(x, combine);
  else return x;
}

// Magnitudes order as their bits do, with NaN above all others.
INLINE Ints magnitude(Floats x) { return Ints(absolute(x)); }
INLINE Ints maximum(Ints a, Ints b) { return a > b ? a : b; }
INLINE Ints minimum(Ints a, Ints b) { return a < b ? a : b; }

template <class V> INLINE V sum_of_lanes(V x) { return reduce(x, [](V a, V b) INLINE_LAMBDA { return a + b; }); }
template <class V>
INLINE V max_of_lanes(V x) { return reduce(x, [](V a, V b) INLINE_LAMBDA { return maximum(a, b); }); }

// Lane i combines the lanes of x[i]. Neighbours are joined first, since shuffles within 16 bytes are the cheapest.
template <int COUNT = LANES, class Combine>
INLINE Floats reduce_each(const Floats* x, Combine combine) {
  if constexpr (COUNT == 1) {
    return *x;
  } else {
    constexpr int HALF = COUNT / 2;
    const Floats a = reduce_each<HALF>(x, combine), b = reduce_each<HALF>(x + HALF, combine);
    if constexpr (COUNT <= 4)
      return combine(shuffle(a, b, [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * LANES; }),
                     shuffle(a, b, [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * LANES + 1; }));
    else
      return combine(shuffle(a, b, [](int i) { return i / 4 * 8 + i % 4; }),
                     shuffle(a, b, [](int i) { return i / 4 * 8 + i % 4 + 4; }));
  }
}

INLINE Floats sum_of_each(const Floats* x) {
  return reduce_each(x, [](Floats a, Floats b) INLINE_LAMBDA { return a + b; });
}

// Transposes the 4 x 4 matrices that lie side by side in four vectors.
template <class V>
INLINE void transpose_fours(V& a, V& b, V& c, V& d) {
  const auto low = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * LANES; };
  const auto high = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * LANES + 2; };
  const V ac_low = shuffle(a, c, low), ac_high = shuffle(a, c, high);
  const V bd_low = shuffle(b, d, low), bd_high = shuffle(b, d, high);
  a = shuffle(ac_low, bd_low, low), b = shuffle(ac_low, bd_low, high);
  c = shuffle(ac_high, bd_high, low), d = shuffle(ac_high, bd_high, high);
}

INLINE void transpose(Floats (&x)[LANES]) {
  UNROLL for (int i = 0; i < LANES; i += 4) transpose_fours(x[i], x[i + 1], x[i + 2], x[i + 3]);
  UNROLL for (int step = 4; step < LANES; step *= 2)
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      Floats &a = x[i / step * 2 * step + i % step], &b = (&a)[step];
      const Floats even = shuffle(a, b, [](int l) { return l / 4 * 8 + l % 4; });
      b = shuffle(a, b, [](int l) { return l / 4 * 8 + l % 4 + 4; }), a = even;
    }
}

// A cheap shuffle of two vectors stays within runs of this many lanes, or moves whole runs.
constexpr int SHUFFLE_RUN = ${4 if target.arch == "avx2" else "LANES"};

// Within each run of RUN lanes, the even units of two neighbours go to the first half of x, and the odd to the second.
// A unit is UNIT lanes.
template <int RUN, int UNIT, int N, class V>
INLINE void unzip(V* x) {
  const auto even = [](int i) {
    const int from = i % RUN / UNIT * 2 * UNIT + i % UNIT;
    return i / RUN * RUN + from % RUN + from / RUN * LANES;
  };
  V next[N];
  UNROLL for (int n = 0; n < N / 2; n++) {
    next[n] = shuffle(x[2 * n], x[2 * n + 1], even);
    next[n + N / 2] = shuffle(x[2 * n], x[2 * n + 1], [=](int i) { return even(i) + UNIT; });
  }
  UNROLL for (int n = 0; n < N; n++) x[n] = next[n];
}

// The inverse.
template <int RUN, int UNIT, int N, class V>
INLINE void zip(V* x) {
  const auto low = [](int i) { return i / RUN * RUN + i % RUN / (2 * UNIT) * UNIT + i % UNIT + i / UNIT % 2 * LANES; };
  V next[N];
  UNROLL for (int n = 0; n < N / 2; n++) {
    next[2 * n] = shuffle(x[n], x[n + N / 2], low);
    next[2 * n + 1] = shuffle(x[n], x[n + N / 2], [=](int i) { return low(i) + RUN / 2; });
  }
  UNROLL for (int n = 0; n < N; n++) x[n] = next[n];
}

// N vectors of interleaved values become N planes: lane l of x[n] is what was value l * N + n. N is a power of two.
template <int N, class V>
INLINE void deinterleave(V* x) {
  if constexpr (N > 1 && SHUFFLE_RUN < LANES) zip<LANES, SHUFFLE_RUN, N>(x);
  UNROLL for (int round = 1; round < N; round *= 2) unzip<SHUFFLE_RUN, 1, N>(x);
}

// The inverse.
template <int N, class V>
INLINE void interleave(V* x) {
  UNROLL for (int round = 1; round < N; round *= 2) zip<SHUFFLE_RUN, 1, N>(x);
  if constexpr (N > 1 && SHUFFLE_RUN < LANES) unzip<LANES, SHUFFLE_RUN, N>(x);
}
