/*# Needs common/numpy.h. #*/
// ---- NumPy's operations over intervals (common/bounds.h)
//
// Each result holds all that its operation can give. Where an integer may have wrapped around, that is anything.

template <class T>
struct Bounds {
  T low, high;  // Both ends are included.

  INLINE void include(Bounds other) { low = min(low, other.low), high = max(high, other.high); }
  INLINE bool is_within(int64 size) const { return -size <= low && high <= size; }
};

namespace bounds {

template <class T> constexpr bool IS_FLOAT = T(0.5f) == 0.5f;
template <class T> INLINE Bounds<T> exactly(T x) { return {x, x}; }
INLINE Bounds<int64> nothing() { return {0x7fffffffffffffff, -0x7fffffffffffffff - 1}; }

template <class T>
INLINE Bounds<T> anything() {
  const T least = T(-1) < T(0) ? T(1ull << (8 * sizeof(T) - 1)) : T(0);
  return {least, T(~int64(least))};
}

// The bounds of T that have these ends, in either order, unless T cannot hold them.
template <class T>
INLINE Bounds<T> between(int64 a, int64 b) {
  return int64(T(a)) == a && int64(T(b)) == b ? Bounds<T>{T(min(a, b)), T(max(a, b))} : anything<T>();
}

template <class To, class From>
INLINE Bounds<To> cast(Bounds<From> x) {
  if constexpr (IS_FLOAT<To>) return {To(x.low), To(x.high)};
  else if constexpr (IS_FLOAT<From>) return anything<To>();
  else return between<To>(x.low, x.high);
}

using Truth = Bounds<bool>;  // The low end says whether it always holds, and the high end whether it ever does.
INLINE Truth logical_not(Truth x) { return {!x.high, !x.low}; }
INLINE Truth logical_and(Truth x, Truth y) { return {x.low && y.low, x.high && y.high}; }
INLINE Truth logical_or(Truth x, Truth y) { return {x.low || y.low, x.high || y.high}; }

template <class T> INLINE Truth less(Bounds<T> x, Bounds<T> y) { return {x.high < y.low, x.low < y.high}; }
template <class T> INLINE Truth greater(Bounds<T> x, Bounds<T> y) { return less(y, x); }
template <class T> INLINE Truth less_equal(Bounds<T> x, Bounds<T> y) { return logical_not(less(y, x)); }
template <class T> INLINE Truth greater_equal(Bounds<T> x, Bounds<T> y) { return logical_not(less(x, y)); }
template <class T> INLINE Truth not_equal(Bounds<T> x, Bounds<T> y) { return logical_or(less(x, y), less(y, x)); }
template <class T> INLINE Truth equal(Bounds<T> x, Bounds<T> y) { return logical_not(not_equal(x, y)); }
INLINE Truth logical_xor(Truth x, Truth y) { return not_equal(x, y); }

template <class T>
INLINE Bounds<T> where(Truth condition, Bounds<T> x, Bounds<T> y) {
  if (!condition.high) return y;
  if (!condition.low) x.include(y);
  return x;
}

template <class T>
INLINE Bounds<T> minimum(Bounds<T> x, Bounds<T> y) { return {min(x.low, y.low), min(x.high, y.high)}; }

template <class T>
INLINE Bounds<T> maximum(Bounds<T> x, Bounds<T> y) { return {max(x.low, y.low), max(x.high, y.high)}; }

template <class T> INLINE Bounds<T> invert(Bounds<T> x) { return {T(~x.high), T(~x.low)}; }

constexpr int64 ADDS_SAFELY = (1ll << 62) - 1, MULTIPLIES_SAFELY = 1ll << 31;

template <class T>
INLINE Bounds<T> add(Bounds<T> x, Bounds<T> y) {
  if (!x.is_within(ADDS_SAFELY) || !y.is_within(ADDS_SAFELY)) return anything<T>();
  return between<T>(int64(x.low) + y.low, int64(x.high) + y.high);
}

template <class T>
INLINE Bounds<T> subtract(Bounds<T> x, Bounds<T> y) {
  if (!x.is_within(ADDS_SAFELY) || !y.is_within(ADDS_SAFELY)) return anything<T>();
  return between<T>(int64(x.low) - y.high, int64(x.high) - y.low);
}

template <class T> INLINE Bounds<T> negative(Bounds<T> x) { return subtract(exactly(T(0)), x); }

template <class T>
INLINE Bounds<T> absolute(Bounds<T> x) {
  if (x.low >= T(0)) return x;
  if (!x.is_within(ADDS_SAFELY)) return anything<T>();
  return between<T>(max<int64>(-int64(x.high), 0), max<int64>(-int64(x.low), x.high));
}

// An operation that is monotonic in each operand has its extremes at the corners.
template <class T, class Operation>
INLINE Bounds<T> at_corners(Bounds<T> x, Bounds<T> y, Operation operation) {
  Bounds<int64> found = between<int64>(operation(x.low, y.low), operation(x.low, y.high));
  found.include(between<int64>(operation(x.high, y.low), operation(x.high, y.high)));
  return cast<T>(found);
}

template <class T>
INLINE Bounds<T> multiply(Bounds<T> x, Bounds<T> y) {
  if (!x.is_within(MULTIPLIES_SAFELY) || !y.is_within(MULTIPLIES_SAFELY)) return anything<T>();
  return at_corners(x, y, [](int64 a, int64 b) { return a * b; });
}

template <class T>
INLINE Bounds<T> floor_divide(Bounds<T> x, Bounds<T> y) {
  return y.low > 0 ? at_corners(x, y, [](int64 a, int64 b) { return np::floor_divide(a, b); }) : anything<T>();
}

template <class T>
INLINE Bounds<T> right_shift(Bounds<T> x, Bounds<T> n) {
  return n.low >= T(0) ? at_corners(x, n, [](int64 a, int64 b) { return np::right_shift(a, b); }) : anything<T>();
}

template <class T>
INLINE Bounds<T> remainder(Bounds<T> x, Bounds<T> y) {
  if (y.low <= 0) return anything<T>();
  if (y.low < y.high || np::floor_divide(x.low, y.low) < np::floor_divide(x.high, y.low)) return {0, T(y.high - 1)};
  return {np::remainder(x.low, y.low), np::remainder(x.high, y.low)};
}

template <class T>
INLINE Bounds<T> bitwise_and(Bounds<T> x, Bounds<T> y) {
  if (x.low < T(0) && y.low < T(0)) return anything<T>();
  return {0, x.low < T(0) ? y.high : y.low < T(0) ? x.high : min(x.high, y.high)};
}

// An array's elements are all read if they are few, as in a table with an entry for each block.
template <class T, int RANK, class Read>
INLINE Bounds<T> elements(const Bounds<int64> (&indices)[RANK], const int64 (&sizes)[RANK], Read read) {
  constexpr int MOST = 32;
  int64 first[RANK];
  int extents[RANK], count = 1;
  for (int axis = 0; axis < RANK; axis++) {
    first[axis] = clamp<int64>(indices[axis].low, 0, sizes[axis] - 1);
    extents[axis] = int(min<int64>(clamp<int64>(indices[axis].high, 0, sizes[axis] - 1) - first[axis], MOST)) + 1;
    if ((count *= extents[axis]) > MOST) return anything<T>();
  }
  Bounds<int64> found = nothing();
  for (int i = 0; i < count; i++) {
    int64 at[RANK];
    for (int axis = 0, rest = i; axis < RANK; rest /= extents[axis++]) at[axis] = first[axis] + rest % extents[axis];
    found.include(exactly<int64>(read(at)));
  }
  return cast<T>(found);
}

}  // namespace bounds
