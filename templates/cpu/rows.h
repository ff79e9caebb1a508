// ---- Decoding a row of any format, a vector at a time (cpu/rows.h)
//
// F is a struct of common/layout.h. `channel` is a multiple of LANES, so a vector never straddles a block, and COUNT is
// below LANES only for the end of a row. No byte outside the row is touched.

template <int BYTES>
INLINE uint64 load_bytes(const char* address) {
  if constexpr (BYTES == 0) return 0;
  else if constexpr (BYTES == 1) return load<uint8>(address);
  else if constexpr (BYTES == 2) return load<uint16>(address);
  else if constexpr (BYTES == 3) return load_bytes<2>(address) | load_bytes<1>(address + 2) << 16;
  else if constexpr (BYTES == 4) return load<uint32>(address);
  else if constexpr (BYTES == 8) return load<uint64>(address);
  else return load_bytes<4>(address) | load_bytes<4>(address + BYTES - 4) << 8 * (BYTES - 4);
}

// The first eight lanes of one, and any others of the other.
INLINE Uints by_eights(Uints low, Uints high) {
//% if target.lanes > 8
  asm("" : "+v"(low), "+v"(high));  // If g++ knew them for broadcasts, it would build the result lane by lane.
//% endif
  return shuffle(low, high, [](int i) { return i + i / 8 * LANES; });
}

// A vector beside this one whose codes are in the row too, so that a load may overlap them.
enum class Neighbour { NONE, NEXT, PREVIOUS };

// Codes of fewer than 8 bits, each in the low bits of its lane, under whatever bits follow it.
template <class F, int COUNT, Neighbour NEIGHBOUR>
INLINE Uints load_narrow_codes(const char* row, unsigned channel) {
  const char* first = row + code_byte<F>(channel);
  if constexpr (F::RECORD_BYTES != 0) {
    return load_widened<Uints, uint8>(first) >> code_bit<F>(channel) % 8;
  } else {
//% if "vbmi" in target.features
    constexpr int BYTES = ceil_div(COUNT * F::BITS, 8);
    Vec<uint8> bytes;
    asm("vmovdqu8 %1, %x0%{%2%}%{z%}"
        : "=v"(bytes) : "m"(*reinterpret_cast<const Memory<BYTES>*>(first)), "Yk"(uint16((1 << BYTES) - 1)));
    bytes = shuffle(bytes, bytes, [](int i) { return i / 4 * F::BITS / 8 + i % 2; });
    return Uints(bytes) >> by_lane<Uints>([](unsigned i) { return i * F::BITS % 8; });
//% else
    // Eight codes are BITS whole bytes: each eight lanes get a copy of theirs, and every lane shifts its own code down.
    const int skipped_bits = LANES < 8 ? code_bit<F>(channel) % 8 : 0;
    constexpr int BYTES = ceil_div(COUNT * F::BITS, 8), LOW_BYTES = min(BYTES, F::BITS);
    // One load of a whole register is the cheapest, if it stays within this vector's codes and its neighbour's.
    constexpr bool OVERLAPS = LANES == 8 && NEIGHBOUR != Neighbour::NONE && round_up(F::BITS, 4) <= 2 * F::BITS;
    constexpr int LOADED = OVERLAPS ? round_up(F::BITS, 4) : LOW_BYTES;
    constexpr int EARLY = NEIGHBOUR == Neighbour::PREVIOUS ? LOADED - LOW_BYTES : 0;
    const uint64 low = load_bytes<LOADED>(first - EARLY) >> skipped_bits;
    const uint64 high = load_bytes<BYTES - LOW_BYTES>(first + LOW_BYTES);
    if constexpr (min(LANES, 8) * F::BITS <= 32) {
      const Uints copies = by_eights(uint32(low) + Uints{}, uint32(high) + Uints{});
      return copies >> by_lane<Uints>([](unsigned i) { return i % 8 * F::BITS + 8 * EARLY; });
    } else {
      using Longs = Vec<uint64>;
      const auto copies = Vec<uint8>(by_eights(Uints(low + Longs{}), Uints(high + Longs{})));
      const auto pick = [](int i) { return i / 16 * 16 + i / 4 % 8 * F::BITS / 8 + EARLY + i % 2; };
      return Uints(shuffle(copies, copies, pick)) >> by_lane<Uints>([](unsigned i) { return i % 8 * F::BITS % 8; });
    }
//% endif
  }
}

// The value of a code of at most 4 bits, less its zero.
template <class F>
constexpr float small_element(int code) {
  code %= 1 << F::BITS;
  if constexpr (F::ELEMENT == Element::TABLE) {
    return F::level(code);
  } else if constexpr (F::ELEMENT == Element::E2M1) {
    constexpr float MAGNITUDES[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return code < 8 ? MAGNITUDES[code] : -MAGNITUDES[code - 8];
  } else {
    return code - F::ZERO - F::HALF - (F::ELEMENT == Element::SIGNED ? code >> (F::BITS - 1) << F::BITS : 0);
  }
}

//% if has.narrow_codes
template <class F, int FIRST = 0, int ENTRIES = 1 << F::BITS>
INLINE Floats look_up(Ints codes) {
  if constexpr (ENTRIES <= LANES) {
    return permute(by_lane<Floats>([](int i) { return small_element<F>(FIRST + i); }), codes);
  } else {
    constexpr int HALF = ENTRIES / 2;
    return (codes & HALF) != 0 ? look_up<F, FIRST + HALF, HALF>(codes) : look_up<F, FIRST, HALF>(codes);
  }
}

//% endif
// An E4M3 is a float16 of 1/256 its value, once its fields are moved into place. Adding 1 to the mantissa carries into
// the top exponent bit just for the NaN code; there, the XOR also cancels the copy of the sign.
template <class V>
INLINE V e4m3_as_float16(V sign_extended) {
  const V moved = sign_extended << 7;
  return moved ^ ((moved + 0x80) & 0x4000);
}

template <class F> constexpr bool IS_FP8 = F::ELEMENT == Element::E4M3 || F::ELEMENT == Element::E5M2;

template <class F, class V>
INLINE V fp8_as_float16(const char* codes) {
  if constexpr (F::ELEMENT == Element::E5M2) return load_widened<V, uint8>(codes) << 8;
  else return e4m3_as_float16(load_widened<V, int8>(codes));
}

// What load_elements' results must be multiplied by. Attention folds it into a scale.
template <class F> constexpr float ELEMENT_FACTOR = F::ELEMENT == Element::E4M3 ? 256 : 1;

// (element(code) - ZERO - HALF) / ELEMENT_FACTOR. Lanes from COUNT on are finite.
template <class F, int COUNT = LANES, Neighbour NEIGHBOUR = Neighbour::NONE>
INLINE Floats load_elements(const char* row, int channel) {
  constexpr bool SIGNED = F::ELEMENT == Element::SIGNED;
//% if has.narrow_codes
  constexpr bool INTEGER = SIGNED || F::ELEMENT == Element::UNSIGNED;
  if constexpr (F::BITS < 8) {
    const Uints codes = load_narrow_codes<F, COUNT, NEIGHBOUR>(row, channel);
    constexpr bool IS_CONVERTED_FASTER = LANES == 8 && !SIGNED && F::ZERO + F::HALF == 0;  // AVX2's look-up is slow.
    if constexpr (!INTEGER || (1 << F::BITS <= LANES && !IS_CONVERTED_FASTER)) return look_up<F>(Ints(codes));
    else if constexpr (SIGNED) return to_floats(Ints(codes << (32 - F::BITS)) >> (32 - F::BITS));
    else return to_floats(Ints(codes & ((1 << F::BITS) - 1))) - (F::ZERO + F::HALF);
  } else if constexpr (COUNT < LANES) {
//% else
  static_assert(F::BITS >= 8);
  if constexpr (COUNT < LANES) {
//% endif
    char padded[VECTOR_BYTES] = {};
    __builtin_memcpy(padded, row + code_byte<F>(channel), COUNT * F::BITS / 8);
    return load_elements<F>(padded, 0);
  } else {
    const char* first = row + code_byte<F>(channel);
    if constexpr (F::ELEMENT == Element::FLOAT32) return load_floats<Type::FLOAT32>(first);
    else if constexpr (F::ELEMENT == Element::FLOAT16) return load_floats<Type::FLOAT16>(first);
    else if constexpr (F::ELEMENT == Element::BFLOAT16) return load_floats<Type::BFLOAT16>(first);
    else if constexpr (IS_FP8<F>) return from_float16(fp8_as_float16<F, Halves>(first));
    else if constexpr (SIGNED) return to_floats(load_widened<Ints, int8>(first));
    else return to_floats(load_widened<Ints, uint8>(first) - F::ZERO);
  }
}

// A row's elements, in steps of COUNT channels. `prepare` turns a step's FP8 into float16, a full register at a time.
// It is best called well before `vector`, which reads them back.
template <class F>
struct Elements {
  alignas(VECTOR_BYTES) char halves[IS_FP8<F> ? 2 * F::WIDTH : 1];

  template <int COUNT>
  INLINE void prepare(const char* row, int channel, Constant<COUNT>) {
    if constexpr (IS_FP8<F>)
      UNROLL for (int first = 0; first + 2 * LANES <= COUNT; first += 2 * LANES)
        store(halves + 2 * int64(channel) + 2 * first,
              fp8_as_float16<F, Vec<uint16>>(row + code_byte<F>(channel + first)));
  }

  template <int COUNT>
  INLINE Floats vector(const char* row, int channel, Constant<COUNT>, int v) const {
    const int first = channel + v * LANES;
    if (v < COUNT / (2 * LANES) * 2) {
      if constexpr (IS_FP8<F>) return load_float16(halves + 2 * int64(channel) + v * sizeof(Halves));
      else if (v % 2 == 0) return load_elements<F, LANES, Neighbour::NEXT>(row, first);
      else return load_elements<F, LANES, Neighbour::PREVIOUS>(row, first);
    }
    return v < COUNT / LANES ? load_elements<F>(row, first) : load_elements<F, (COUNT - 1) % LANES + 1>(row, first);
  }
};

// LANES consecutive scales or biases.
template <Type TYPE, int COUNT = LANES>
INLINE Floats load_scales(const char* address) {
  if constexpr (COUNT < LANES) {
    char padded[VECTOR_BYTES] = {};
    __builtin_memcpy(padded, address, COUNT * size_of(TYPE));
    return load_scales<TYPE>(padded);
  } else if constexpr (TYPE == Type::FLOAT8_E4M3FN) {
    return from_float16(e4m3_as_float16(load_widened<Halves, int8>(address))) * 256;
  } else if constexpr (TYPE == Type::INT8) {  // A relative scale still lacks its block's unit.
    const Floats root = to_floats(load_widened<Ints, int8>(address));
    return root * absolute(root);
  } else if constexpr (TYPE == Type::FLOAT8_E8M0FNU) {
    const Ints bits = load_widened<Ints, uint8>(address) << 23;
    return Floats(maximum(bits, ((bits == 255 << 23) & bits) | 0x400000));  // 0 is 2^-127 and 255 is NaN.
  } else {
    return load_floats<TYPE>(address);
  }
}

template <Type TYPE>
INLINE float load_scale(const char* address) {
  if constexpr (size_of(TYPE) > 1) return load_float(address, TYPE);
  const uint32 byte = load<uint8>(address);
  if constexpr (TYPE == Type::INT8) return int8(byte) * __builtin_fabsf(int8(byte));
  else if constexpr (TYPE == Type::FLOAT8_E4M3FN) return half_to_float(e4m3_as_float16<uint16>(int8(byte))) * 256;
  else return float_from_bits(byte - 1 < 254 ? byte << 23 : byte << 23 | 0x400000);
}
