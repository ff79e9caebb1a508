/*# Needs cpu/rows.h. For x86 only. #*/
// ---- Codes as 16-bit integers (cpu/words.h)
//
// A lane holds a pair of 16-bit words, and each word a few codes: its fields. Masking one field of both gives two
// small integers, which one instruction multiplies by two others and adds to the lane.

INLINE void add_products(Ints& sums, Uints a, Uints b) {
//% if "vnni" in target.features
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
//% else
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+" VREG(sums), "=" VREG(products) : VREG(a), VREG(b));
//% endif
}

// COUNT lanes from memory, over and over.
template <int COUNT>
INLINE Uints load_repeated(const void* address) {
  const auto& memory = *static_cast<const Memory<4 * COUNT>*>(address);
  Uints lanes;
  if constexpr (COUNT == 1) asm("vbroadcastss %1, %0" : "=" VREG(lanes) : "m"(memory));
  else if constexpr (COUNT == 2) asm("vbroadcastsd %1, %0" : "=" VREG(lanes) : "m"(memory));
//% if target.arch == "avx512"
  else if constexpr (COUNT == 4) asm("vbroadcasti32x4 %1, %0" : "=v"(lanes) : "m"(memory));
  else asm("vbroadcasti64x4 %1, %0" : "=v"(lanes) : "m"(memory));
//% else
  else asm("vbroadcastf128 %1, %0" : "=x"(lanes) : "m"(memory));
//% endif
  return lanes;
}

// A quad is four lanes, or 16 bytes. This replaces quad number PLACE.
template <int PLACE>
INLINE void insert_quad(Uints& lanes, const char* address) {
  asm("${"vinserti32x4" if target.arch == "avx512" else "vinserti128"} %2, %1, %0, %0"
      : "+" VREG(lanes) : "m"(*reinterpret_cast<const Memory<16>*>(address)), "n"(PLACE));
}

// Each byte picks one from its own quad. 0x80 picks zero.
INLINE Uints pick_bytes(Uints bytes, Uints picks) {
  Uints picked;
  asm("vpshufb %2, %1, %0" : "=" VREG(picked) : VREG(bytes), VREG(picks));
  return picked;
}

INLINE Floats square_root(Floats x) {
  asm("vsqrtps %0, %0" : "+" VREG(x));
  return x;
}

// Rounding to words may cause this relative error, by an estimate that runs high. It is half of the output's bound.
constexpr float WORD_TOLERANCE = Spec::Q_TYPE == Type::FLOAT16 ? 1e-3f : 5e-3f;

// Adding this rounds a float to an integer, and leaves that in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// In each lane, the step under which a magnitude fills a 16-bit integer. It is NaN if that is.
struct Grid {
  Floats step, inverse;

  static INLINE Grid under(Ints magnitudes) {
    const Floats amax = Floats(maximum(magnitudes, magnitude(splat(0x1p-110f))));
    return {amax * (1.0f / 32767), 32767 / amax};
  }

  INLINE Grid of_lane(int lane) const { return {splat(floats_of(&step)[lane]), splat(floats_of(&inverse)[lane])}; }

  // The result is ROUNDER plus a number of steps. A fused product makes sure that `residue` sees the same number.
  INLINE Floats round(Floats x) const {
    Floats rounded = splat(ROUNDER);
    add_product(rounded, x, inverse);
    return rounded;
  }

  INLINE Floats residue(Floats x) const {
    add_product(x, ROUNDER - round(x), step);
    return x;
  }
};

// A row is QUADS quads. element - ZERO = (field - CENTRE) * STEP + SHIFT. Fields are centred so that the
// rounding of what they are multiplied by does not add up.
//
// Codes of 3, 5 or 6 bits leave SPARE bits in a word, so a quad takes fewer than 16 bytes of the row. A word's codes
// still lie within two bytes: a shuffle gives it those, and `aligned` moves the codes to its top.
template <class F>
struct Words {
  static constexpr bool IS_E2M1 = F::ELEMENT == Element::E2M1, IS_SIGNED = F::ELEMENT == Element::SIGNED;
  static constexpr int FIELDS = F::BITS > 4 ? 2 : F::BITS > 2 ? 4 : 8, USED = FIELDS * F::BITS, SPARE = 16 - USED;
  static constexpr int QUAD_CHANNELS = 8 * FIELDS, QUADS = F::WIDTH / QUAD_CHANNELS;
  static constexpr int CENTRE = IS_E2M1 ? 12 : IS_SIGNED || F::HAS_BIAS ? 1 << (F::BITS - 1) : F::ZERO;
  static constexpr int SHIFT = IS_E2M1 || IS_SIGNED ? 0 : CENTRE - F::ZERO;
  static constexpr float STEP = IS_E2M1 ? 0.5f : 1;
  // No field is further from its centre than this.
  static constexpr int REACH = IS_E2M1 ? 12 : F::HALF != 0 ? CENTRE + 1 : max(CENTRE, (1 << F::BITS) - CENTRE);

  // The last quad is loaded SPARE bytes early, so that the load ends with the row.
  static constexpr int quad_byte(int quad) {
    return SPARE > 0 ? min(quad * USED, F::ROW_BYTES - 16) : code_byte<F>(quad * QUAD_CHANNELS);
  }
  static constexpr unsigned channel_of(int word, int field) { return channel_of_code<F>(word * FIELDS + field); }

  // The picks that put word word_at(i) of a quad in word i. The vector's second quad was loaded from the row's quad
  // number `next`, and all its others from number `quad`.
  template <class WordAt>
  static INLINE Uints spreading(int quad, int next, WordAt word_at) {
    const auto picks = by_lane<Vec<uint8>>([=](int i) { return uint8(word_at(i / 2) % 8 * USED / 8 + i % 2); });
    const Ints is_last = (lane_index() / 4 == 1 ? next + Ints{} : quad + Ints{}) == QUADS - 1;
    Uints moved = Uints(picks) + Uints(is_last & SPARE * 0x01010101);
    if constexpr (SPARE > 0) asm("" : "+" VREG(moved));  // Otherwise g++ would build them again for each token.
    return moved;
  }

  // This readies words for `field`, given the number in its row of each. It also flips the sign bits of signed codes.
  template <class WordAt>
  static INLINE Uints aligned(Uints words, WordAt word_at) {
    if constexpr (SPARE > 0) {
      const auto powers = by_lane<Vec<uint16>>([=](int i) { return uint16(1 << (SPARE - word_at(i) * USED % 8)); });
      asm("vpmullw %2, %1, %0" : "=" VREG(words) : VREG(words), VREG "m"(powers));
    }
    constexpr uint32 SIGNS = ((1 << USED) - 1) / ((1 << F::BITS) - 1) << (SPARE + F::BITS - 1);
    return IS_SIGNED ? words ^ SIGNS * 0x00010001 : words;
  }

  static INLINE Uints field(Uints words, int index) {
    if constexpr (IS_E2M1) {  // One look-up gives the fields that lie a byte apart.
      const auto table = by_lane<Vec<uint8>>([](int i) { return uint8(2 * small_element<F>(i % 16) + CENTRE); });
      const auto bytes = Vec<uint16>(pick_bytes(Uints(table), Uints(Vec<uint16>(words) >> index % 2 * 4) & 0x0f0f0f0f));
      return Uints(index < 2 ? bytes & 0xff : bytes >> 8);
    } else {
      const Uints shifted = Uints(Vec<uint16>(words) >> (SPARE + index * F::BITS));
      return index == FIELDS - 1 ? shifted : shifted & ((1 << F::BITS) - 1) * 0x00010001;
    }
  }
};
