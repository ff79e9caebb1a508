/*# Needs common/prelude.h. It brings all else that encoding takes. #*/
//% include "common/spans.h"
//% include "cpu/vector.h"
//% include "cpu/exact.h"
//% include "common/exact.h"
//% include "common/encoder.h"
//% include "cpu/spans.h"
//% include "cpu/packing.h"

// ---- Encoding spans, wherever they lie (cpu/encoder.h)

// Reads fragments of values, over the tensor's scale.
template <class F>
struct Reader {
  float tensor_scale;
  bool divides = tensor_scale != 1;

  INLINE void operator()(Real (&x)[VECTORS], const char* address, int count) const {
    Padded<FRAGMENT * F::VALUE_BYTES> padded;
    address = padded(address, count * F::VALUE_BYTES);
    UNROLL for (int v = 0; v < VECTORS; v++) x[v] = load_floats<F::VALUE>(address + v * LANES * F::VALUE_BYTES);
    if (!F::IS_STAGED && __builtin_expect(divides, false))
      UNROLL for (int v = 0; v < VECTORS; v++) x[v] = unscaled(x[v], tensor_scale);
  }
};

// Up to LANES blocks along rows. What a block shares lies in its lane, so one vector operation serves them all.
template <class F, bool ROTATES = F::IS_ROTATED && !F::IS_STAGED>
struct ChannelBlocks {
  const Output output;
  Reader<F> reader{1};  // The blocks have one tensor scale.
  int count = 0, channels[LANES];
  Span<F> spans[LANES];

  INLINE explicit ChannelBlocks(Output output = {}) : output(output) {}

  // Takes those spans of a row of `width`. Their values may be read, and their codes written, until the next `flush`.
  INLINE void add(const Span<F>& row, int64 width, int64 first, int64 end) {
    if (row.tensor_scale != reader.tensor_scale) {
      flush();
      reader = {row.tensor_scale};
    }
    int block = count;  // Through memory, each span would wait for the last one's store.
    for (Span<F> span = row + first; first < end; first++, span = span + 1) {
      spans[block] = span;
      channels[block] = span_channels<F>(width, first);
      count = ++block;
      if (block == LANES) flush(), block = 0;
    }
  }

  NOINLINE FLATTEN void flush() {
    if (count > 0) F::encode(*this);
    count = 0;
  }

  struct Own {
    int block;
    template <class V> INLINE V operator()(const V& shared) const { return shared[block] - V{}; }
  };

  template <class Key>
  INLINE Int highest(Key key) const {
    const Reader<F> read = reader;  // No store can alias a copy, so it stays in registers.
    Real maxima[LANES];
    for (int block = 0; block < count; block++) {
      const char* const values = spans[block].values;
      Int best = integer(exact::SIGN);
      for_fragments<F>(channels[block], [&](int channel, int present) INLINE_LAMBDA {
        Real x[VECTORS];
        read(x, values + channel * F::VALUE_BYTES, present);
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

  // Neighbours lie in one vector, so the blocks' vectors are summed together, and those sums are in the blocks' lanes.
  template <class Term>
  INLINE Real sum(Term term) const {
    const Reader<F> read = reader;
    PairwiseSum<ceil_div(F::WIDTH, FRAGMENT)> fragments;
    Real terms[VECTORS][LANES], sums[VECTORS];
    for (int block = count; block < LANES; block++)
      UNROLL for (int v = 0; v < VECTORS; v++) terms[v][block] = real(0);
    NO_UNROLL for (int channel = 0; channel < F::WIDTH; channel += FRAGMENT) {
      for (int block = 0; block < count; block++) {
        constexpr bool WHOLE = !F::RAGGED && F::WIDTH % FRAGMENT == 0;
        const int present = WHOLE ? FRAGMENT : clamp(channels[block] - channel, 0, FRAGMENT);
        Real x[VECTORS];
        read(x, spans[block].values + channel * F::VALUE_BYTES, present);
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Real each = term(x[v], Own{block});
          terms[v][block] = WHOLE ? each : lane_index() + v * LANES < present ? each : real(0);
        }
      }
      UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = sum_of_each(terms[v]);
      fragments.add(pairwise_sum<VECTORS>(sums));
    }
    return fragments.total();
  }

  INLINE Real size() const {
    Real sizes = real(F::WIDTH);
    for (int block = 0; F::RAGGED && block < count; block++) sizes[block] = channels[block];
    return sizes;
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) const {
    int scales[LANES], biases[LANES];
    if constexpr (F::HAS_SCALE) store(scales, stored_scale<F::SCALE>(scale));
    if constexpr (F::HAS_BIAS) store(biases, stored_scale<F::SCALE>(bias));
    const Reader<F> read = reader;
    const Output to{output.streams && F::RECORD_BYTES == 0};
    for (int block = 0, end = count; block < end; block++) {
      const Span<F>& span = spans[block];
      char *const values = span.values, *const row = span.codes;
      if constexpr (F::HAS_SCALE) __builtin_memcpy(scale_address<false>(span), scales + block, F::SCALE_BYTES);
      if constexpr (F::HAS_BIAS) __builtin_memcpy(scale_address<true>(span), biases + block, F::SCALE_BYTES);
      Codes nibbles = {};
      for_fragments<F>(channels[block], [&](int channel, int present) INLINE_LAMBDA {
        __builtin_prefetch(values + channel * F::VALUE_BYTES + PREFETCH_BYTES);
        Real x[VECTORS];
        read(x, values + channel * F::VALUE_BYTES, present);
        Codes codes;
        UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = nearest_code<F>(element(x[v], Own{block}));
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

// A fragment's blocks along the tokens, one in each lane. They are encoded a vector at a time.
template <class F>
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

  template <class Term>
  INLINE Real sum(Term term) const {
    PairwiseSum<F::TOKEN_BLOCK> terms;
    for (int token = 0; token < tokens; token++) terms.add(term(x[token][vector], Own{}));
    return terms.total();
  }

  INLINE Real size() const { return real(tokens); }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) {
    scales[vector] = stored_scale<F::SCALE>(scale);
    biases[vector] = stored_scale<F::SCALE>(bias);
    for (int token = 0, end = tokens, v = vector; token < end; token++)
      codes[token][v] = nearest_code<F>(element(x[token][v], Own{}));
  }
};

// `values(token)` is where the span begins in that token's row.
template <class F, class Values>
FLATTEN void encode_token_blocks(const Span<F>& span, int channels, int64 code_stride, Values values) {
  const Reader<F> read{span.tensor_scale};
  constexpr Output CACHED{false};  // A fragment fills only part of each line.
  TokenBlocks<F> blocks;
  blocks.tokens = span.tokens;
  for_fragments<F>(channels, [&](int, int count) INLINE_LAMBDA {
    for (int token = 0; token < blocks.tokens; token++) read(blocks.x[token], values(token), count);
  });
  for (blocks.vector = 0; blocks.vector < VECTORS; blocks.vector++) F::encode(blocks);
  for_fragments<F>(channels, [&](int, int count) INLINE_LAMBDA {
    char* const codes = span.codes;
    for (int token = 0, end = blocks.tokens; token < end; token++)
      write_stream<F::BITS>(CACHED, codes + token * code_stride, blocks.codes[token], count);
    write_stream<8 * F::SCALE_BYTES>(CACHED, span.scales, blocks.scales, count);
    if constexpr (F::HAS_BIAS) write_stream<8 * F::SCALE_BYTES>(CACHED, span.biases, blocks.biases, count);
  });
}
//% if conversions | selectattr("rotates") | list
//% include "cpu/rotated_encoder.h"
//% endif
//% if conversions | selectattr("centres") | list
//% include "cpu/centred_encoder.h"
//% endif
