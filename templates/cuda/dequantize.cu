//% from "common/conversion.h" import configure
//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/exact.h"
//% include "common/exact.h"
//% include "common/decoder.h"
//% include "cuda/fragments.h"
//% include "common/tensor.h"

// ---- Dequantizing (cuda/dequantize.cu)

// The scales or the biases of a vector: one, or along tokens one for each channel.
template <class F>
struct Scales {
  static constexpr int COUNT = F::TOKEN_BLOCK > 1 ? F::VECTOR : 1, SIZE = max(F::SCALE_BYTES, 1);
  Real values[COUNT];

  INLINE Scales(bool present, const char* address, int count, uint32 in_record, float tensor_scale) {
    Bytes<COUNT * SIZE> bytes;
    if (present && HAS_SCALE_ARRAY<F>) bytes = read_alone<COUNT * SIZE, SIZE>(address, min(count, COUNT) * SIZE);
    else bytes.words[0] = in_record;
    UNROLL for (int i = 0; i < COUNT; ++i)
      values[i] = present ? scaled(real(scale_from_bits<F::SCALE>(bytes.get(8 * SIZE * i, 8 * SIZE))), tensor_scale)
                          : real(tensor_scale);
  }

  INLINE Real operator[](int channel) const { return values[channel % COUNT]; }
};

template <class F>
INLINE void decode_span(const Args& args) {
  constexpr int VECTOR_BYTES = F::VECTOR * F::VALUE_BYTES;
  const Fragment<F> fragment =
      fragment_in_rows<F>(blockIdx.x, args.width, [&](int64 row) { return first_span<F>(args, row); });
  const Span<F>& span = fragment.span;
  NO_UNROLL for (int v = 0; v < F::VECTORS; ++v) {
    const int count = fragment.count(v);
    const auto codes = read_together<F, CODE_BYTES<F>, ceil_div(F::BITS, 8)>(fragment.codes(v), fragment.code_bytes(v));
    const auto header = [&](int byte) { return codes.get(8 * byte, 16); };
    const Scales<F> scales(F::HAS_SCALE, span.scales, count, header(scale_byte<F>(0)), span.tensor_scale);
    const Scales<F> biases(F::HAS_BIAS, span.biases, count, header(scale_byte<F, true>(0)), span.tensor_scale);
    const auto value = [&](int i) {
      return value_of<F>(real(element_of<F>(codes.get(code_bit<F>(i), F::BITS))), scales[i], biases[i]).value;
    };

    Bytes<VECTOR_BYTES> values;
    UNROLL for (int word = 0; word < VECTOR_BYTES / 4; ++word)
      values.words[word] =
          F::VALUE_BYTES == 4 ? __float_as_uint(value(word)) : pack<F::VALUE>(value(2 * word), value(2 * word + 1));
    write_together<F, F::VALUE_BYTES>(fragment.values(v), count * F::VALUE_BYTES, values);
  }
}

${configure("Config", conversion)}
KERNEL(THREADS) dequantize(const Args args) { decode_span<Config>(args); }

}  // namespace qgen
