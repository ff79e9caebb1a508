//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/exact.h"
//% include "common/exact.h"
//% include "common/decoder.h"
//% include "cuda/fragments.h"

// ---- Dequantizing (cuda/dequantize.cu)

// The scales or the biases of a vector: one, or along tokens one for each channel.
struct Scales {
  static constexpr int COUNT = F::TOKEN_BLOCK > 1 ? VECTOR : 1, SIZE = max(F::SCALE_BYTES, 1);
  Real values[COUNT];

  INLINE Scales(bool present, const char* address, int count, uint32 in_record, float tensor_scale) {
    Bytes<COUNT * SIZE> bytes;
    if (present && HAS_SCALE_ARRAY) bytes = read_alone<COUNT * SIZE, SIZE>(address, min(count, COUNT) * SIZE);
    else bytes.words[0] = in_record;
    UNROLL for (int i = 0; i < COUNT; ++i)
      values[i] = present ? scaled(real(scale_from_bits<F::SCALE>(bytes.get(8 * SIZE * i, 8 * SIZE))), tensor_scale)
                          : real(tensor_scale);
  }

  INLINE Real operator[](int channel) const { return values[channel % COUNT]; }
};

KERNEL(THREADS) dequantize(const Args args) {
  const Fragment fragment(args);
  NO_UNROLL for (int v = 0; v < VECTORS; ++v) {
    const int count = fragment.count(v);
    const auto codes = read_together<CODE_BYTES, ceil_div(F::BITS, 8)>(fragment.codes(v), fragment.code_bytes(v));
    const auto header = [&](int byte) { return codes.get(8 * byte, 16); };
    const Scales scales(F::HAS_SCALE, fragment.span.scales, count, header(scale_byte<F>(0)), args.tensor_scale);
    const Scales biases(F::HAS_BIAS, fragment.span.biases, count, header(scale_byte<F, true>(0)), args.tensor_scale);
    const auto value = [&](int i) {
      return value_of(real(element_of<F>(codes.get(code_bit<F>(i), F::BITS))), scales[i], biases[i]).value;
    };

    Bytes<VECTOR * VALUE_BYTES> values;
    UNROLL for (int word = 0; word < VECTOR * VALUE_BYTES / 4; ++word)
      values.words[word] =
          VALUE_BYTES == 4 ? __float_as_uint(value(word)) : pack<VALUE>(value(2 * word), value(2 * word + 1));
    write_together<VALUE_BYTES>(fragment.values(v), count * VALUE_BYTES, values);
  }
}

}  // namespace qgen
