/*# `describe` turns a RowLayout into a struct of constants, for decoders and encoders to take as a type. #*/
//% macro elements()
// ---- Formats (common/layout.h)
//
// value = (element(code) - ZERO - HALF) * scale * GAIN + bias. In a stream, code i is bits [i * BITS, (i + 1) * BITS)
// of the row, and scales and biases lie in arrays of their own. A record is one block: its scale, its bias, then its
// codes, of which byte j holds elements j and j + 16 if they have 4 bits.

enum class Element { UNSIGNED, SIGNED, TABLE, E2M1, E4M3, E5M2, FLOAT16, BFLOAT16, FLOAT32 };

template <class F> constexpr bool HAS_SPLIT_NIBBLES = F::RECORD_BYTES > 0 && F::BITS == 4;

// The bit of its row at which a channel's code begins.
template <class F>
CONSTEXPR uint32 code_bit(uint32 channel) {
  if constexpr (F::RECORD_BYTES == 0) return channel * F::BITS;
  const uint32 first = 8 * (channel / 32 * F::RECORD_BYTES + F::HEADER_BYTES);
  return first + (HAS_SPLIT_NIBBLES<F> ? channel % 16 * 8 + channel % 32 / 16 * 4 : channel % 32 * F::BITS);
}

template <class F> CONSTEXPR int code_byte(uint32 channel) { return code_bit<F>(channel) / 8; }

// The channel of a row's code number `index`, counting the codes in the order in which they lie.
template <class F>
CONSTEXPR uint32 channel_of_code(uint32 index) {
  return HAS_SPLIT_NIBBLES<F> ? index / 32 * 32 + index % 2 * 16 + index % 32 / 2 : index;
}

// The byte at which a block's scale or bias begins: in the row of codes for a record, and otherwise in its own row.
template <class F, bool IS_BIAS = false>
CONSTEXPR uint32 scale_byte(uint32 block) {
  return F::RECORD_BYTES > 0 ? block * F::RECORD_BYTES + IS_BIAS * F::SCALE_BYTES : block * F::SCALE_BYTES;
}
//% endmacro

//% macro describe(name, layout)
//% set element = layout.format.element
struct ${name} {
  static constexpr Element ELEMENT = Element::${(element.name if element.kind == "float" else element.kind) | upper};
  static constexpr int BITS = ${layout.bits}, WIDTH = ${layout.width}, ROW_BYTES = ${layout.row_bytes};
  static constexpr int HEADER_BYTES = ${layout.header_bytes}, RECORD_BYTES = ${layout.record_bytes};  // 0 in a stream
  static constexpr Type SCALE = ${layout.scale_type | type};
  static constexpr bool HAS_SCALE = ${layout.scale_type is not none}, HAS_BIAS = ${layout.format.bias};
  static constexpr int CHANNEL_BLOCK = ${layout.channel_block}, TOKEN_BLOCK = ${layout.token_block};  // share a scale
  static constexpr int SCALES_PER_ROW = ${layout.scales_per_row}, SCALE_BYTES = ${layout.scale_bytes};
  static constexpr int ZERO = ${layout.format.zero | int};
  static constexpr float HALF = ${(layout.format.zero % 1) | literal};  // It is 0 or 0.5.
  static constexpr bool IS_ROTATED = ${layout.format.rotate};
  static constexpr int MEAN_BLOCK = ${layout.mean_block}, TOKEN_UNIT = ${layout.token_unit};  // TOKEN_UNIT share biases
  static constexpr int BIAS_ROW_BYTES = ${layout.bias_row_bytes};
  static constexpr float GAIN = ${layout.format.gain | literal};
//% if element.levels
  static CONSTEXPR float level(int code) {
    constexpr float LEVELS[] = {
//% for row in element.levels | batch(8)
        ${row | map("literal") | join(", ")},
//% endfor
    };
    return LEVELS[code % ${element.levels | length}];
  }
//% endif
};
//% endmacro

/*# Where K and V are alike they are one type, so that what decodes them is compiled once. #*/
//% macro describe_both(prefix, k, v)
${describe(prefix ~ "KFormat", k)}
//% if k == v
using ${prefix}VFormat = ${prefix}KFormat;
//% else
${describe(prefix ~ "VFormat", v)}
//% endif
//% endmacro
