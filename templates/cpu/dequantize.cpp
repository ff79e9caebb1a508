//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cpu/vector.h"
//% include "cpu/pool.h"
//% include "cpu/rows.h"
//% include "cpu/exact.h"
//% include "common/exact.h"
//% include "common/decoder.h"
//% include "cpu/spans.h"

// ---- Dequantizing (cpu/dequantize.cpp)

// The scales (SIDE 0) or the biases (SIDE 1) of a span, under the tensor's scale.
template <int SIDE>
struct Sides {
  static constexpr bool PRESENT = SIDE ? F::HAS_BIAS : F::HAS_SCALE;
  const char* address;
  float tensor_scale;
  Real shared = real(tensor_scale);

  INLINE Sides(const Span& span, float tensor_scale)
      : address(F::RECORD_BYTES ? span.codes + SIDE * F::SCALE_BYTES : SIDE ? span.biases : span.scales),
        tensor_scale(tensor_scale) {
    if constexpr (PRESENT && F::TOKEN_BLOCK == 1) shared = scaled(real(load_scale<F::SCALE>(address)), tensor_scale);
  }

  // Of vector `v` in the piece of `count` channels from `channel` on.
  INLINE Real of(int channel, int count, int v) const {
    if constexpr (PRESENT && F::TOKEN_BLOCK > 1) {
      Padded<PIECE * F::SCALE_BYTES> padded;
      const char* piece = padded(address + channel * F::SCALE_BYTES, count * F::SCALE_BYTES);
      return scaled(load_scales<F::SCALE>(piece + v * LANES * F::SCALE_BYTES), tensor_scale);
    } else {
      return shared;
    }
  }
};

static FLATTEN void decode_spans(const Args& args, int64 first, int64 end, Output output) {
  const float tensor_scale = args.tensor_scale;
  for_spans(args, first, end, [&](const Span& span, int channels) {
    const Sides<0> scales(span, tensor_scale);
    const Sides<1> biases(span, tensor_scale);
    for_pieces(channels, [&](int channel, int count) {
      Padded<PIECE * F::BITS / 8> padded;
      const char* codes =
          F::RECORD_BYTES ? span.codes : padded(span.codes + channel / 8 * F::BITS, count * F::BITS / 8);
      Vec<${"float" if dtype == "float32" else "uint16"}, LANES> values[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const Real element = load_elements<F>(codes, (F::RECORD_BYTES ? channel : 0) + v * LANES) * ELEMENT_FACTOR<F>;
        const Real value = value_of(element, scales.of(channel, count, v), biases.of(channel, count, v));
        values[v] = ${"value" if dtype == "float32" else "to_" ~ dtype ~ "(value)"};
      }
      output.write(span.values + channel * VALUE_BYTES, values, count * VALUE_BYTES);
    });
  });
}

KERNEL int dequantize(const Args& args, const Pool& pool, int threads) {
  return for_tasks(args, pool, threads, [&](int64 first, int64 end, Output to) { decode_spans(args, first, end, to); });
}

}  // namespace qgen
