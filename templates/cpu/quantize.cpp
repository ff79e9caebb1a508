//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cpu/vector.h"
//% include "cpu/pool.h"
//% include "cpu/exact.h"
//% include "common/exact.h"
//% include "common/encoder.h"
//% include "cpu/spans.h"
//% include "cpu/packing.h"

// ---- Quantizing (cpu/quantize.cpp)

// Reads fragments of values, over the tensor's scale.
struct Reader {
  float tensor_scale;
  bool divides = tensor_scale != 1;

  INLINE void operator()(Real (&x)[VECTORS], const char* address, int count) const {
    Padded<FRAGMENT * VALUE_BYTES> padded;
    address = padded(address, count * VALUE_BYTES);
    UNROLL for (int v = 0; v < VECTORS; v++) x[v] = load_floats<VALUE>(address + v * LANES * VALUE_BYTES);
    if (__builtin_expect(divides, false))
      UNROLL for (int v = 0; v < VECTORS; v++) x[v] = unscaled(x[v], tensor_scale);
  }
};
//% if span.token_block == 1

// Up to LANES blocks along rows. What a block shares lies in its lane, so one vector operation serves them all.
struct ChannelBlocks {
  const Reader reader;
  const Output output;
  int count = 0, channels[LANES];
  Span spans[LANES];

  INLINE ChannelBlocks(float tensor_scale, Output output) : reader{tensor_scale}, output(output) {}

  struct Own {
    int block;
    template <class V> INLINE V operator()(const V& shared) const { return shared[block] - V{}; }
  };

  template <class Key>
  INLINE Int highest(Key key) const {
    const Reader read = reader;  // No store can alias a copy, so it stays in registers.
    Real maxima[LANES];
    for (int block = 0; block < count; block++) {
      const char* const values = spans[block].values;
      Int best = integer(exact::SIGN);
      for_fragments(channels[block], [&](int channel, int present) INLINE_LAMBDA {
        Real x[VECTORS];
        read(x, values + channel * VALUE_BYTES, present);
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Int at = lane_index() + v * LANES, better = higher(best, key(x[v], Own{block}, at + channel));
          best = present == FRAGMENT ? better : at < present ? better : best;
        }
      });
      maxima[block] = from_bits(best);
    }
    for (int block = count; block < LANES; block++) maxima[block] = maxima[0];
    return bits_of(reduce_each(maxima, [](Real a, Real b) { return from_bits(higher(bits_of(a), bits_of(b))); }));
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) const {
    int scales[LANES], biases[LANES];
    if constexpr (F::HAS_SCALE) store(scales, stored_scale<F::SCALE>(scale));
    if constexpr (F::HAS_BIAS) store(biases, stored_scale<F::SCALE>(bias));
    const Reader read = reader;
    const Output to{output.streams && F::RECORD_BYTES == 0};
    for (int block = 0, end = count; block < end; block++) {
      const Span& span = spans[block];
      char *const values = span.values, *const row = span.codes;
      if constexpr (F::HAS_SCALE) __builtin_memcpy(scale_address<false>(span), scales + block, F::SCALE_BYTES);
      if constexpr (F::HAS_BIAS) __builtin_memcpy(scale_address<true>(span), biases + block, F::SCALE_BYTES);
      Codes nibbles = {};
      for_fragments(channels[block], [&](int channel, int present) INLINE_LAMBDA {
        __builtin_prefetch(values + channel * VALUE_BYTES + PREFETCH_BYTES);
        Real x[VECTORS];
        read(x, values + channel * VALUE_BYTES, present);
        Codes codes;
        UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = nearest_code(element(x[v], Own{block}));
        if constexpr (!HAS_SPLIT_NIBBLES<F>) {
          write_stream<F::BITS>(to, row + code_byte<F>(channel), codes, present);
        } else {  // The record's two fragments go into the same bytes.
          UNROLL for (int v = 0; v < VECTORS; v++) nibbles[v] |= (codes[v] & 15) << code_bit<F>(channel) % 8;
          if (channel > 0) store(row + code_byte<F>(channel), low_bytes(nibbles));
        }
      });
    }
  }
};

static NOINLINE FLATTEN void flush(ChannelBlocks& blocks) {
  encode(blocks);
  blocks.count = 0;
}

static void encode_spans(const Args& args, int64 first, int64 end, Output output) {
  ChannelBlocks blocks(args.tensor_scale, output);
  for_spans(args, first, end, [&](const Span& span, int channels) INLINE_LAMBDA {
    blocks.spans[blocks.count] = span;
    blocks.channels[blocks.count] = channels;
    if (++blocks.count == LANES) flush(blocks);
  });
  if (blocks.count > 0) flush(blocks);
}
//% else

// A fragment's blocks along the tokens, one in each lane. They are encoded a vector at a time.
struct TokenBlocks {
  int tokens, vector;
  Real x[F::TOKEN_BLOCK][VECTORS];
  Codes codes[F::TOKEN_BLOCK], scales, biases;

  struct Own {
    template <class V> INLINE V operator()(V shared) const { return shared; }
  };

  template <class Key>
  INLINE Int highest(Key key) const {
    Int best = integer(exact::SIGN);
    for (int token = 0; token < tokens; token++) best = higher(best, key(x[token][vector], Own{}, integer(token)));
    return best;
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) {
    scales[vector] = stored_scale<F::SCALE>(scale);
    biases[vector] = stored_scale<F::SCALE>(bias);
    for (int token = 0, end = tokens, v = vector; token < end; token++)
      codes[token][v] = nearest_code(element(x[token][v], Own{}));
  }
};

static FLATTEN void encode_spans(const Args& args, int64 first, int64 end, Output) {
  const int64 value_stride = args.values.stride[2], code_stride = args.codes.stride[2];
  const Reader read{args.tensor_scale};
  constexpr Output CACHED{false};  // A fragment fills only part of each line.
  TokenBlocks blocks;
  for_spans(args, first, end, [&](const Span& span, int channels) INLINE_LAMBDA {
    for_fragments(channels, [&](int, int count) INLINE_LAMBDA {
      for (int token = 0; token < span.tokens; token++)
        read(blocks.x[token], span.values + token * value_stride, count);
    });
    blocks.tokens = span.tokens;
    for (blocks.vector = 0; blocks.vector < VECTORS; blocks.vector++) encode(blocks);
    for_fragments(channels, [&](int, int count) INLINE_LAMBDA {
      for (int token = 0; token < span.tokens; token++)
        write_stream<F::BITS>(CACHED, span.codes + token * code_stride, blocks.codes[token], count);
      write_stream<8 * F::SCALE_BYTES>(CACHED, span.scales, blocks.scales, count);
      if constexpr (F::HAS_BIAS) write_stream<8 * F::SCALE_BYTES>(CACHED, span.biases, blocks.biases, count);
    });
  });
}
//% endif

KERNEL int quantize(const Args& args, const Pool& pool, int threads) {
  return for_tasks(args, pool, threads, [&](int64 first, int64 end, Output to) { encode_spans(args, first, end, to); });
}

}  // namespace qgen
