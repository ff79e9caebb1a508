/*# Needs common/prelude.h. It brings all else that encoding takes. #*/
//% include "common/spans.h"
//% include "cpu/vector.h"
//% include "cpu/exact.h"
//% include "common/exact.h"
//% include "common/encoder.h"
//% include "common/reductions.h"
//% include "cpu/spans.h"
//% include "cpu/packing.h"
//% include "cpu/codes.h"
//% include "cpu/extremes.h"

// ---- Encoding spans, wherever they lie (cpu/encoder.h)

// Reads fragments of values, over the tensor's scale.
template <class F>
struct Reader {
  // Widening bfloat16 within each half of a vector takes one instruction, and swaps the quarters that packing does.
  static constexpr bool CAN_SWAP = PACKING_SWAPS && F::VALUE == Type::BFLOAT16 && F::BITS <= 8;
  float tensor_scale;
  bool divides = tensor_scale != 1;

  // The scale is positive, so the extremes of the quotients are the quotients of the extremes.
  INLINE Real over_scale(Real x) const {
    return !F::IS_STAGED && __builtin_expect(divides, false) ? unscaled(x, tensor_scale) : x;
  }

  template <bool SWAPPED = false>
  INLINE void fragment(Fragment& x, const char* address, int count) const {
    Padded<FRAGMENT * F::VALUE_BYTES> padded;
    address = padded(address, count * F::VALUE_BYTES);
    if constexpr (SWAPPED) {
      const auto bits = load<Vec<uint16>>(address), zeros = Vec<uint16>{};
      x[0] = Real(shuffle(zeros, bits, [](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 2 * LANES; }));
      x[VECTORS - 1] = Real(shuffle(zeros, bits, [](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 2 * LANES + 4; }));
    } else {
      UNROLL for (int v = 0; v < VECTORS; v++) x[v] = load_floats<F::VALUE>(address + v * LANES * F::VALUE_BYTES);
    }
    if (!F::IS_STAGED && __builtin_expect(divides, false))
      UNROLL for (int v = 0; v < VECTORS; v++) x[v] = unscaled(x[v], tensor_scale);
  }
};

// What F::encode gives for the blocks in the lanes: their stored scales and biases, and the function of their values.
template <class Element>
struct Encoding {
  Int scales, biases;
  Element element;
};

// What F::encode asks of any `Blocks`, given their `find_extremes`.
template <class F, class Blocks>
struct Encodable {
  INLINE Real amax() const {
    Real found[1];
    static_cast<const Blocks*>(this)->template find_extremes<Order::MAGNITUDE>(found);
    return found[0];
  }

  INLINE Range range() const {
    Real found[3];
    static_cast<const Blocks*>(this)
        ->template find_extremes<Order::SIGNED_HIGH, Order::UNSIGNED_HIGH, Order::UNSIGNED_LOW>(found);
    return range_of(found[0], found[1], found[2]);
  }

  template <class Element>
  INLINE Encoding<Element> finish(Real scale, Real bias, Element element) const {
    if constexpr (!F::HAS_SCALE) return {Int{}, Int{}, element};
    else return {stored_scale<F::SCALE>(scale), F::HAS_BIAS ? stored_scale<F::SCALE>(bias) : Int{}, element};
  }
};

// Room for N of a type that cannot be assigned, as one that holds a lambda cannot.
template <class T, int N>
struct Slots {
  alignas(T) char bytes[N][sizeof(T)];

  INLINE void set(int at, const T& value) { __builtin_memcpy(bytes[at], &value, sizeof value); }
  INLINE const T& operator[](int at) const { return *reinterpret_cast<const T*>(bytes[at]); }
};
//% include "cpu/channel_encoder.h"
//% include "cpu/token_encoder.h"
//% if conversions | selectattr("rotates") | list
//% include "cpu/rotated_encoder.h"
//% endif
//% if conversions | selectattr("centres") | list
//% include "cpu/centred_encoder.h"
//% endif
