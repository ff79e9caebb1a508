/*# Needs cpu/vector.h. #*/
// ---- A value of any of NumPy's types in each lane (cpu/lanes.h)
//
// A 64-bit value has its halves in two vectors. So all types have their lanes in the same places, and no comparison or
// conversion needs a shuffle. A bool is all ones or all zeros, and a narrow integer is extended to 32 bits.

template <class T, class U> constexpr bool IS_SAME = false;
template <class T> constexpr bool IS_SAME<T, T> = true;

// Bit i is set if lane i of a comparison's result is.
INLINE uint32 lane_bits(Ints holds) {
//% if target.arch == "avx512"
  uint16 bits;
  asm("vptestmd %1, %1, %0" : "=k"(bits) : "v"(holds));
//% elif target.arch == "avx2"
  uint32 bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(holds));
//% else
  const uint32 bits = sum_of_lanes(holds & by_lane<Ints>([](int i) { return 1 << i; }))[0];
//% endif
  return bits;
}

template <class T>
INLINE int32 low_half(T x) {
  if constexpr (IS_SAME<T, bool>) return -int32(x);
  else if constexpr (sizeof(T) < 4) return x;
  else return load<int32>(&x);
}

template <class T>
INLINE int32 high_half(T x) {
  if constexpr (sizeof(T) == 8) return int32(load<int64>(&x) >> 32);
  else return 0;
}

template <class T>
struct Lanes {
  Ints low, high;  // Only a 64-bit type uses `high`.

  INLINE Lanes(Ints low = Ints{}, Ints high = Ints{}) : low(low), high(high) {}
};

template <class T> INLINE Lanes<T> every_lane(T x) { return {low_half(x) + Ints{}, high_half(x) + Ints{}}; }
INLINE Lanes<float> lanes_of(Floats x) { return {Ints(x)}; }
INLINE Floats floats_of(Lanes<float> x) { return Floats(x.low); }
INLINE Lanes<int64> widened(Ints x) { return {x, x >> 31}; }
INLINE bool fits_32_bits(Lanes<int64> x) { return __builtin_expect(!lane_bits(x.high != x.low >> 31), true); }

// Lane i is lane(i).
template <class T, class Lane>
INLINE Lanes<T> gather(Lane lane) {
  T x[LANES];
  UNROLL for (int i = 0; i < LANES; i++) x[i] = lane(i);
  if constexpr (IS_SAME<T, float>) return lanes_of(by_lane<Floats>([&](int i) INLINE_LAMBDA { return x[i]; }));
  else
    return {by_lane<Ints>([&](int i) INLINE_LAMBDA { return low_half(x[i]); }),
            by_lane<Ints>([&](int i) INLINE_LAMBDA { return high_half(x[i]); })};
}

// The lanes in memory, to be read one by one.
template <class T>
struct Scalars {
  Ints words[2];

  INLINE explicit Scalars(Lanes<T> x) : words{x.low, x.high} {
    if constexpr (sizeof(T) == 8) interleave<2>(words);
  }
  INLINE T operator[](int lane) const {
    const char* address = reinterpret_cast<const char*>(words) + lane * max<int>(sizeof(T), 4);
    if constexpr (sizeof(T) < 4) return T(load<int32>(address));
    else return load<T>(address);
  }
};

// What has no vector form goes through its scalar one.
template <class Operation, class... T>
NOINLINE auto map_scalars(Operation operation, const Scalars<T>&... x) {
  Lanes<decltype(operation(x[0]...))> result;
  NO_UNROLL for (int i = 0; i < LANES; i++) {
    const auto value = operation(x[i]...);
    result.low[i] = low_half(value), result.high[i] = high_half(value);
  }
  return result;
}

template <class Operation, class... T>
INLINE auto lane_by_lane(Operation operation, Lanes<T>... x) { return map_scalars(operation, Scalars<T>(x)...); }

namespace lanes {

INLINE Lanes<int64> add(Lanes<int64> x, Lanes<int64> y) {
  const Uints low = Uints(x.low) + Uints(y.low);
  return {Ints(low), Ints(Uints(x.high) + Uints(y.high) - Uints(low < Uints(x.low)))};
}

INLINE Lanes<int64> subtract(Lanes<int64> x, Lanes<int64> y) {
  const Uints borrow = Uints(Uints(x.low) < Uints(y.low));
  return {Ints(Uints(x.low) - Uints(y.low)), Ints(Uints(x.high) - Uints(y.high) + borrow)};
}

INLINE Floats to_floats(Lanes<int64> x) {
  if (fits_32_bits(x)) return qgen::to_floats(x.low);
  return floats_of(lane_by_lane([](int64 whole) { return float(whole); }, x));
}

}  // namespace lanes
