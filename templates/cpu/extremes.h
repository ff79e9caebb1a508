/*# Needs common/reductions.h. #*/
// ---- The extremes of blocks' own values (cpu/extremes.h)
//
// They are found on the values' bits, taken as integers of their own width, with one instruction for each order.

template <class Lane>
INLINE Int highest_as(Int x, Int y) {
  const auto a = Vec<Lane>(x), b = Vec<Lane>(y);
  return Int(a > b ? a : b);
}

template <class Lane>
INLINE Int lowest_as(Int x, Int y) {
  const auto a = Vec<Lane>(x), b = Vec<Lane>(y);
  return Int(a < b ? a : b);
}

enum class Order { MAGNITUDE, SIGNED_HIGH, UNSIGNED_HIGH, UNSIGNED_LOW };

// With PAIRS, each lane has two 16-bit floats.
template <Order ORDER, bool PAIRS>
struct Extreme {
  static INLINE Int key(Int bits) {
    return ORDER == Order::MAGNITUDE ? bits & (PAIRS ? 0x7fff7fff : exact::MAGNITUDE) : bits;
  }

  static INLINE Int join(Int x, Int y) {
    if (ORDER == Order::UNSIGNED_LOW) return PAIRS ? lowest_as<uint16>(x, y) : lowest_as<uint32>(x, y);
    if (ORDER == Order::UNSIGNED_HIGH) return PAIRS ? highest_as<uint16>(x, y) : highest_as<uint32>(x, y);
    return PAIRS ? highest_as<int16>(x, y) : highest_as<int32>(x, y);
  }

  static INLINE Int neutral() {
    if constexpr (ORDER == Order::SIGNED_HIGH) return integer(PAIRS ? exact::SIGN | 0x8000 : exact::SIGN);
    else return integer(ORDER == Order::UNSIGNED_LOW ? -1 : 0);
  }

  static INLINE void take(Int& best, Int bits, bool is_first = false) {
    best = is_first ? key(bits) : join(best, key(bits));
  }

  // Lane i is the value of the extreme in vector i.
  template <Type TYPE>
  static INLINE Real of_each(const Real* vectors) {
    const Real x = reduce_each(vectors, [](Real a, Real b) { return from_bits(join(bits_of(a), bits_of(b))); });
    if constexpr (!PAIRS) return x;
    const Uints low = Uints(join(bits_of(x), Int(Uints(x) >> 16)));
    return TYPE == Type::FLOAT16 ? from_float16(narrow(low)) : Real(low << 16);
  }
};

// Each block's minimum and maximum. Both are NaN if any value is.
struct Range {
  Real low, high;
};

// Signed bits put the positive values on top and unsigned bits the negative ones, each by magnitude.
INLINE Range range_of(Real signed_high, Real unsigned_high, Real unsigned_low) {
  const Real low = bits_of(unsigned_high) < 0 ? unsigned_high : unsigned_low;
  const Real high = bits_of(signed_high) < 0 ? unsigned_low : signed_high;
  const Real amax = from_bits(higher(magnitude(signed_high), magnitude(unsigned_high)));
  const Bool broken = exact::isnan(amax);
  return {broken ? exact::copysign(amax, low) : low, broken ? exact::copysign(amax, high) : high};
}

// The values need a search only if some block's ends are equally far from 0, or NaN.
template <class Blocks>
INLINE Real first_largest(Blocks& blocks, Range range) {
  const Int below = magnitude(range.low), above = magnitude(range.high);
  if (max_of_lanes(-(below == above))[0]) return first_largest(blocks, [](Real x, auto) { return x; });
  return below > above ? range.low : range.high;
}
