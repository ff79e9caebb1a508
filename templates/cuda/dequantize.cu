//% from "common/conversion.h" import configure
//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/elements.h"
//% include "cuda/exact.h"
//% include "common/exact.h"
//% include "common/decoder.h"
//% include "cuda/fragments.h"
//% include "cuda/bytes.h"
//% include "common/tensor.h"
//% if conversion.rotates
//% include "cuda/exact_rotation.h"
//% endif

// ---- Dequantizing (cuda/dequantize.cu)

template <class F>
INLINE Bytes<CODE_BYTES<F>> read_codes(const Fragment<F>& fragment, int v) {
  return read_together<F, CODE_BYTES<F>, ceil_div(F::BITS, 8)>(fragment.codes(v), fragment.code_bytes(v));
}

template <class F>
INLINE Real element_at(const Bytes<CODE_BYTES<F>>& codes, int i) {
  return real(element_of<F>(codes.get(code_bit<F>(i), F::BITS)));
}

// `value(i)` is the vector's channel i.
template <class F, class Value>
INLINE void write_values(const Fragment<F>& fragment, int v, Value value) {
  constexpr int VECTOR_BYTES = F::VECTOR * F::VALUE_BYTES;
  Bytes<VECTOR_BYTES> values;
  UNROLL for (int word = 0; word < VECTOR_BYTES / 4; ++word)
    values.words[word] =
        F::VALUE_BYTES == 4 ? bits_of(value(word)) : pack<F::VALUE>(value(2 * word).value, value(2 * word + 1).value);
  write_together<F, F::VALUE_BYTES>(fragment.values(v), fragment.count(v) * F::VALUE_BYTES, values);
}

//% if conversion.rotates
// A vector as it is stored, which is still rotated. A span is a whole row.
template <class F>
struct StoredVector {
  Real x[F::VECTOR];

  INLINE void decode(const Fragment<F>& fragment, int v) {
    const RowSpan<F>& span = fragment.span;
    const auto codes = read_codes(fragment, v);
    Real scale = real(0), bias = real(0), step = real(0);
    Bytes<F::VECTOR> means;
    if (fragment.count(v) > 0) {
      const int byte = scale_byte<F>(fragment.first_channel(v) / F::CHANNEL_BLOCK);
      scale = real(load_scale<F::SCALE>(span.scales + byte));
      if constexpr (F::HAS_BIAS) bias = real(load_scale<F::SCALE>(span.biases + byte));
      if constexpr (F::MEAN_BLOCK > 0) {
        const auto& mean = *reinterpret_cast<const BlockMean<F::WIDTH>*>(span.biases);
        scale = scale * real(mean.scale_unit), step = real(mean.step);
        means.template read<4>(span.biases + fragment.first_channel(v));
      }
    }
    UNROLL for (int i = 0; i < F::VECTOR; ++i) {
      if constexpr (F::MEAN_BLOCK > 0) bias = real(int8(means.get(8 * i, 8))) * step;
      x[i] = value_of<F>(element_at<F>(codes, i), scaled(scale, span.tensor_scale), scaled(bias, span.tensor_scale));
    }
  }
};

template <class F>
INLINE void decode_span(const Fragment<F>& fragment) {
  StoredVector<F> row[F::VECTORS];
  UNROLL for (int v = 0; v < F::VECTORS; ++v) row[v].decode(fragment, v);
  rotate_back(fragment, row);
  UNROLL for (int v = 0; v < F::VECTORS; ++v)
    write_values(fragment, v, [&](int i) { return in_range<F::VALUE>(row[v].x[i]); });
}
//% else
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
INLINE void decode_span(const Fragment<F>& fragment) {
  const RowSpan<F>& span = fragment.span;
  NO_UNROLL for (int v = 0; v < F::VECTORS; ++v) {
    const int count = fragment.count(v);
    const auto codes = read_codes(fragment, v);
    const auto header = [&](int byte) { return codes.get(8 * byte, 16); };
    const Scales<F> scales(F::HAS_SCALE, span.scales, count, header(scale_byte<F>(0)), span.tensor_scale);
    const Scales<F> biases(F::HAS_BIAS, span.biases, count, header(scale_byte<F, true>(0)), span.tensor_scale);
    write_values(fragment, v, [&](int i) { return value_of<F>(element_at<F>(codes, i), scales[i], biases[i]); });
  }
}
//% endif
${""}
${configure("Config", conversion)}
KERNEL(THREADS) dequantize(const Args args) {
  const auto row_at = [&](int64 row) { return first_span<Config>(args, row); };
  decode_span(fragment_in_rows<Config>(blockIdx.x, args.width, row_at));
}

}  // namespace qgen
