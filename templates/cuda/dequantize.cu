//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/exact.h"
//% include "common/exact.h"
//% include "common/decoder.h"
//% include "cuda/shares.h"

// ---- Dequantizing (cuda/dequantize.cu)

// The scales or the biases of a piece: one, or along tokens one for each channel.
struct Sides {
  static constexpr int COUNT = F::TOKEN_BLOCK > 1 ? PIECE : 1, SIZE = max(F::SCALE_BYTES, 1);
  Real sides[COUNT];

  INLINE Sides(bool present, const char* address, int count, uint32 in_record, float tensor_scale) {
    Bytes<COUNT * SIZE> bytes;
    if (present && HAS_SCALE_ARRAY) bytes = read_alone<COUNT * SIZE, SIZE>(address, min(count, COUNT) * SIZE);
    else bytes.words[0] = in_record;
    UNROLL for (int i = 0; i < COUNT; ++i)
      sides[i] = present ? scaled(real(scale_from_bits<F::SCALE>(bytes.get(8 * SIZE * i, 8 * SIZE))), tensor_scale)
                         : real(tensor_scale);
  }

  INLINE Real operator[](int channel) const { return sides[channel % COUNT]; }
};

KERNEL(THREADS) dequantize(const Args args) {
  const Share share(args);
  NO_UNROLL for (int p = 0; p < PIECES; ++p) {
    const int count = share.count(p);
    const auto codes = read_together<CODE_BYTES, ceil_div(F::BITS, 8)>(share.codes(p), share.code_bytes(p));
    const Sides scales(F::HAS_SCALE, share.span.scales, count, codes.get(0, 16), args.tensor_scale);
    const Sides biases(F::HAS_BIAS, share.span.biases, count, codes.get(16, 16), args.tensor_scale);
    const auto value = [&](int i) {
      return value_of(real(element_of<F>(codes.get(code_bit(i), F::BITS))), scales[i], biases[i]).value;
    };

    Bytes<PIECE * VALUE_BYTES> values;
    UNROLL for (int word = 0; word < PIECE * VALUE_BYTES / 4; ++word)
      values.words[word] =
          VALUE_BYTES == 4 ? __float_as_uint(value(word)) : pack<VALUE>(value(2 * word), value(2 * word + 1));
    write_together<VALUE_BYTES>(share.values(p), count * VALUE_BYTES, values);
  }
}

}  // namespace qgen
