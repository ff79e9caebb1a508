/*# Needs common/attention.h, cuda/ptx.h, cuda/convert.h and cuda/tiles.h. #*/
// ---- Reading K and V, eight channels at a time (cuda/pieces.h)

constexpr int PIECE = 8;  // eight codes of any size fill whole bytes, and lie in one block

// Where a key lies in the arrays of K and V.
struct Place {
  int page, slot;  // without pages, the request and the key
};

// Keys outside the tile's stand for the nearest of them: it may be read, and its value is finite. A page that the pool
// lacks sets `is_lost`, and the first page stands in for it.
INLINE Place place_of(const Args& args, const Tile& tile, int key, bool& is_lost) {
  key = clamp(key, tile.keys.begin, tile.keys.end - 1);
  if constexpr (!PAGED) return {tile.request.index, key};
  const int entry = uint32(key) / uint32(args.page_size), page = page_of(args, tile.request, entry);
  is_lost |= page < 0;
  return {max(page, 0), key - entry * args.page_size};
}

// COUNT bytes in registers, loaded UNIT at a time. Narrow loads are joined only when they are used.
template <int COUNT, int UNIT>
struct Bytes {
  static constexpr int PART_BITS = 8 * min(UNIT, 4), PARTS = 8 * COUNT / PART_BITS;
  uint32 parts[PARTS];

  INLINE void fetch(const char* address) {
    UNROLL for (int i = 0; i < PARTS; i += max(1, UNIT / 4), address += UNIT) {
      if constexpr (UNIT == 16) {
        const uint4 loaded = load<uint4>(address);
        parts[i] = loaded.x, parts[i + 1] = loaded.y, parts[i + 2] = loaded.z, parts[i + 3] = loaded.w;
      } else if constexpr (UNIT == 8) {
        const uint2 loaded = load<uint2>(address);
        parts[i] = loaded.x, parts[i + 1] = loaded.y;
      } else {
        parts[i] = UNIT == 4 ? load<uint32>(address) : UNIT == 2 ? load<uint16>(address) : load<uint8>(address);
      }
    }
  }

  // At least `count` bits from `bit` on.
  INLINE uint32 from(int bit, int count) const {
    uint32 bits = 0;
    UNROLL for (int i = 0; i < PARTS; ++i) {
      const int shift = i * PART_BITS - bit;
      if (-PART_BITS < shift && shift < count) bits |= shift < 0 ? parts[i] >> -shift : parts[i] << shift;
    }
    return bits;
  }
};

// K or V on one head. The rows of its codes are aligned to CODE_UNIT bytes, and of scales along tokens to SCALE_UNIT.
template <class Format, int CODE_UNIT, int SCALE_UNIT>
struct Operand {
  using F = Format;
  static constexpr bool IS_ALONG_TOKENS = F::TOKEN_BLOCK > 1;
  static constexpr bool IS_NIBBLE_RECORD = F::RECORD_BYTES > 0 && F::BITS == 4;  // a piece is a nibble of eight bytes
  static constexpr int CODE_BYTES = IS_NIBBLE_RECORD ? 8 : F::BITS;
  static constexpr int SCALE_BYTES = max(1, F::SCALE_BYTES * (IS_ALONG_TOKENS ? PIECE : 1));

  // As loaded. Nothing touches it before `decode`, so a kernel can compute while it is on its way.
  struct Piece {
    Bytes<CODE_BYTES, CODE_UNIT> codes;
    Bytes<SCALE_BYTES, IS_ALONG_TOKENS ? SCALE_UNIT : SCALE_BYTES> scales, biases;
  };

  const Array<3>&codes, &scales, &biases;
  int kv_head;
  float tensor_scale;

  INLINE PackedRow row(Place place) const {
    const int block = uint32(place.slot) / F::TOKEN_BLOCK;
    return {codes.at(place.page, kv_head, place.slot), scales.at(place.page, kv_head, block),
            biases.at(place.page, kv_head, block)};
  }

  INLINE static Piece fetch(const PackedRow& row, uint32 index) {
    Piece piece;
    if constexpr (F::RECORD_BYTES > 0) {
      const char* record = row.codes + index / 4 * F::RECORD_BYTES;
      piece.codes.fetch(record + F::HEADER_BYTES + index % (IS_NIBBLE_RECORD ? 2 : 4) * 8);
      piece.scales.fetch(record);
      if constexpr (F::HAS_BIAS) piece.biases.fetch(record + F::SCALE_BYTES);
    } else {
      const uint32 at = index * PIECE / F::CHANNEL_BLOCK * F::SCALE_BYTES;
      piece.codes.fetch(row.codes + index * CODE_BYTES);
      if constexpr (F::HAS_SCALE) piece.scales.fetch(row.scales + at);
      if constexpr (F::HAS_BIAS) piece.biases.fetch(row.biases + at);
    }
    return piece;
  }

  INLINE static void decode(const Piece& piece, uint32 index, float tensor_scale, float (&values)[PIECE]) {
    UNROLL for (int i = 0; i < PIECE; ++i) {
      const int bit = IS_ALONG_TOKENS ? 8 * F::SCALE_BYTES * i : 0;
      float step = tensor_scale, bias = 0;
      if constexpr (F::HAS_SCALE) step = ieee_multiply(scale_from_bits<F::SCALE>(scale_bits(piece.scales, bit)), step);
      if constexpr (F::HAS_BIAS) bias = scale_from_bits<F::SCALE>(scale_bits(piece.biases, bit)) * tensor_scale;
      if constexpr (F::GAIN != 1) step *= F::GAIN;
      values[i] = F::HAS_BIAS ? fmaf(element(piece, index, i), step, bias) : element(piece, index, i) * step;
    }
  }

 private:
  template <class Scales>
  INLINE static uint32 scale_bits(const Scales& scales, int bit) {
    return scales.from(bit, 8 * F::SCALE_BYTES) & (~0u >> (32 - 8 * max(1, F::SCALE_BYTES)));
  }

  INLINE static float element(const Piece& piece, uint32 index, int i) {
    constexpr uint32 ONES = ~0u >> (32 - F::BITS);
    constexpr bool IS_SIGNED = F::ELEMENT == Element::SIGNED;
    const int bit = i * (IS_NIBBLE_RECORD ? 8 : F::BITS), nibble = IS_NIBBLE_RECORD ? index % 4 / 2 * 4 : 0;
    if constexpr (IS_SIGNED || F::ELEMENT == Element::UNSIGNED) {
      // Conversions are slow. A code at bit `low` of the mantissa, under an exponent of 23 - low, is worth itself.
      // Flipping a sign bit makes a code unsigned.
      constexpr int OFFSET = IS_SIGNED ? 1 << (F::BITS - 1) : F::ZERO;
      const int low = bit % 16;
      const uint32 field = piece.codes.from(bit - low, low + (IS_NIBBLE_RECORD ? 8 : F::BITS)) >> nibble;
      const uint32 exponent = (127 + 23 - low) << 23, sign = IS_SIGNED ? OFFSET << low : 0;
      return float_from_bits(and_xor(field, ONES << low, exponent | sign)) - float((1 << (23 - low)) + OFFSET);
    } else {
      return element_of<F>(piece.codes.from(bit, IS_NIBBLE_RECORD ? 8 : F::BITS) >> nibble & ONES);
    }
  }
};

//% for name, units in [("k", k_units), ("v", v_units)]
using ${name | upper}Operand = Operand<${name | upper}, ${units[0]}, ${units[1]}>;

INLINE ${name | upper}Operand ${name}_of(const Args& args, int kv_head) {
  return {args.${name}_codes, args.${name}_scales, args.${name}_biases, kv_head, args.${name}_tensor_scale};
}
${""}
//% endfor
