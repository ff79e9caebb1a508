//% from "common/conversion.h" import configure
//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cpu/vector.h"
//% include "cpu/pool.h"
//% include "cpu/rows.h"
//% include "cpu/exact.h"
//% include "common/exact.h"
//% include "common/decoder.h"
//% include "cpu/spans.h"
//% include "common/tensor.h"
//% include "cpu/tensor.h"
//% if conversion.rotates
//% include "cpu/rotation.h"
//% include "common/rotated_values.h"
//% endif

// ---- Dequantizing (cpu/dequantize.cpp)

template <Type VALUE>
INLINE void write_values(const Output& output, char* address, const Real (&values)[VECTORS], int count) {
  if constexpr (VALUE == Type::FLOAT32) return output.write(address, values, 4 * count);
//% if target.arch == "avx2"
  if constexpr (VALUE == Type::BFLOAT16) {  // One instruction narrows both vectors, and one puts them in order.
    Vec<uint64> both;
    asm("vpackusdw %2, %1, %0" : "=x"(both) : "x"(bfloat16_bits(values[0])), "x"(bfloat16_bits(values[1])));
    return output.write(address, shuffle(both, both, [](int i) { return i / 2 + i % 2 * 2; }), 2 * count);
  }
//% endif
  Halves halves[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++)
    halves[v] = VALUE == Type::FLOAT16 ? to_float16(values[v]) : to_bfloat16(values[v]);
  output.write(address, halves, 2 * count);
}

//% if conversion.rotates
// A span is a whole row. This gives the values that it stores, which are still rotated.
template <class F>
INLINE void decode_row(const RowSpan<F>& span, Real* row) {
  using Mean = BlockMean<F::WIDTH>;
  const auto under_tensor_scale = [&](Real x) { return scaled(x, span.tensor_scale); };
  Real unit = real(1), step = {}, bias = {};
  if constexpr (F::MEAN_BLOCK > 0) {
    unit = real(load<float>(span.biases + __builtin_offsetof(Mean, scale_unit)));
    step = real(load<float>(span.biases + __builtin_offsetof(Mean, step)));
  }
  for (int block = 0; block < F::SCALES_PER_ROW; block++) {
    const Real scale = under_tensor_scale(load_scale<F::SCALE>(span.scales + scale_byte<F>(block)) * unit);
    if constexpr (F::HAS_BIAS)
      bias = under_tensor_scale(real(load_scale<F::SCALE>(span.biases + scale_byte<F>(block))));
    for_steps<F::CHANNEL_BLOCK>([&](int first, auto) INLINE_LAMBDA {
      const int channel = block * F::CHANNEL_BLOCK + first;
      if constexpr (F::MEAN_BLOCK > 0)
        bias = under_tensor_scale(to_floats(load_widened<Ints, int8>(span.biases + channel)) * step);
      const Real element = load_elements<F>(span.codes, channel) * ELEMENT_FACTOR<F>;
      row[channel / LANES] = bounded(value_of<F>(element, scale, bias));
    });
  }
}

template <class F>
void decode_spans(const Args& args, int64 first, int64 end, Output output) {
  for_spans<F>(args, first, end, [&](const RowSpan<F>& span, int) INLINE_LAMBDA {
    Real row[F::WIDTH / LANES];
    decode_row(span, row);
    rotate_back<F::WIDTH>(row);
    for_fragments<F>(F::WIDTH, [&](int channel, int) INLINE_LAMBDA {
      Real values[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) values[v] = in_range<F::VALUE>(row[channel / LANES + v]);
      write_values<F::VALUE>(output, span.values + channel * F::VALUE_BYTES, values, FRAGMENT);
    });
  });
}
//% else
// The scales or the biases of a span, times the tensor's scale.
template <class F, bool IS_BIAS>
struct SpanScales {
  static constexpr bool PRESENT = IS_BIAS ? F::HAS_BIAS : F::HAS_SCALE;
  const char* address;
  float tensor_scale;
  Real shared = real(tensor_scale);

  INLINE explicit SpanScales(const RowSpan<F>& span)
      : address(scale_address<IS_BIAS>(span)), tensor_scale(span.tensor_scale) {
    if constexpr (PRESENT && F::TOKEN_BLOCK == 1) shared = scaled(real(load_scale<F::SCALE>(address)), tensor_scale);
  }

  // Those of vector `v` in the fragment of `count` channels from `channel` on.
  INLINE Real of(int channel, int count, int v) const {
    if constexpr (PRESENT && F::TOKEN_BLOCK > 1) {
      Padded<FRAGMENT * F::SCALE_BYTES> padded;
      const char* fragment = padded(address + channel * F::SCALE_BYTES, count * F::SCALE_BYTES);
      return scaled(load_scales<F::SCALE>(fragment + v * LANES * F::SCALE_BYTES), tensor_scale);
    } else {
      return shared;
    }
  }
};

template <class F>
void decode_spans(const Args& args, int64 first, int64 end, Output output) {
  for_spans<F>(args, first, end, [&](RowSpan<F> span, int channels) INLINE_LAMBDA {
    const SpanScales<F, false> scales(span);
    const SpanScales<F, true> biases(span);
    for_fragments<F>(channels, [&](int channel, int count) INLINE_LAMBDA {
      Padded<FRAGMENT * F::BITS / 8> padded;
      const char* codes =
          F::RECORD_BYTES ? span.codes : padded(span.codes + code_byte<F>(channel), count * F::BITS / 8);
      Real values[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const Real element = load_elements<F>(codes, (F::RECORD_BYTES ? channel : 0) + v * LANES) * ELEMENT_FACTOR<F>;
        values[v] = value_of<F>(element, scales.of(channel, count, v), biases.of(channel, count, v));
      }
      write_values<F::VALUE>(output, span.values + channel * F::VALUE_BYTES, values, count);
    });
  });
}
//% endif
${""}
${configure("Config", conversion)}
KERNEL int dequantize(const Args& args, const Pool& pool, int threads) {
  return for_tasks<Config>(args, pool, threads,
                           [&](int64 first, int64 end, Output to) { decode_spans<Config>(args, first, end, to); });
}

}  // namespace qgen
