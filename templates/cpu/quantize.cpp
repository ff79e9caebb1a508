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

// Vector `v` of the piece at `address`, which has `count` values.
INLINE Real read(const char* address, int count, int v, float tensor_scale) {
  Padded<PIECE * VALUE_BYTES> padded;
  const Real x = load_floats<VALUE>(padded(address, count * VALUE_BYTES) + v * LANES * VALUE_BYTES);
  return tensor_scale == 1 ? x : unscaled(x, tensor_scale);
}
//% if span.token_block == 1

// Up to LANES blocks along rows. What a block shares lies in its lane, so one vector operation serves them all.
struct ChannelBlocks {
  const float tensor_scale;
  const Output output;
  int count = 0, channels[LANES];
  Span spans[LANES];

  INLINE ChannelBlocks(float tensor_scale, Output output) : tensor_scale(tensor_scale), output(output) {}

  struct Own {
    int block;
    template <class V> INLINE V operator()(V shared) const { return V(permute(Floats(shared), integer(block))); }
  };

  template <class Key>
  INLINE Int highest(Key key) const {
    const float scale = tensor_scale;
    Int tops[LANES];
    for (int block = count; block < LANES; block++) tops[block] = Int{};
    for (int block = 0; block < count; block++) {
      Int top = integer(exact::SIGN);
      for_pieces(channels[block], [&](int channel, int values) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Int at = lane_index() + v * LANES;
          const Real x = read(spans[block].values + channel * VALUE_BYTES, values, v, scale);
          const Int higher_top = higher(top, key(x, Own{block}, at + channel));
          top = values == PIECE ? higher_top : at < values ? higher_top : top;
        }
      });
      tops[block] = top;
    }
    // Each round halves the vectors, and the lanes that a block has in them.
    UNROLL for (int left = LANES / 2; left > 0; left /= 2) {
      UNROLL for (int n = 0; n < left; n++) {
        deinterleave<2>(tops + 2 * n);
        tops[n] = higher(tops[2 * n], tops[2 * n + 1]);
      }
    }
    return tops[0];
  }

  template <int SIDE>
  INLINE void write_sides(Real sides) const {
    int stored[LANES];
    store(stored, stored_scale<F::SCALE>(sides));
    for (int block = 0; block < count; block++) {
      const Span& span = spans[block];
      char* address = F::RECORD_BYTES ? span.codes + SIDE * F::SCALE_BYTES : SIDE ? span.biases : span.scales;
      __builtin_memcpy(address, stored + block, F::SCALE_BYTES);
    }
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) const {
    if constexpr (F::HAS_SCALE) write_sides<0>(scale);
    if constexpr (F::HAS_BIAS) write_sides<1>(bias);
    const float factor = tensor_scale;
    const Output to{output.streams && F::RECORD_BYTES == 0};
    for (int block = 0; block < count; block++) {
      const Span span = spans[block];
      Bytes first_half{};
      for_pieces(channels[block], [&](int channel, int values) {
        __builtin_prefetch(span.values + channel * VALUE_BYTES + PREFETCH_BYTES);
        Codes codes;
        UNROLL for (int v = 0; v < VECTORS; v++)
          codes[v] = nearest_code(element(read(span.values + channel * VALUE_BYTES, values, v, factor), Own{block}));
        if constexpr (F::RECORD_BYTES == 0 || F::BITS == 8)
          write_stream<F::BITS>(to, span.codes + F::HEADER_BYTES + channel / 8 * F::BITS, codes, values);
        else if (channel == 0) first_half = low_bytes(codes);
        else store(span.codes + F::HEADER_BYTES, (first_half & 15) | low_bytes(codes) << 4);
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

// A piece's blocks along the tokens, one in each lane. They are encoded a vector at a time.
struct TokenBlocks {
  int tokens, vector;
  Real x[F::TOKEN_BLOCK][VECTORS];
  Codes codes[F::TOKEN_BLOCK], scales, biases;

  struct Own {
    template <class V> INLINE V operator()(V shared) const { return shared; }
  };

  template <class Key>
  INLINE Int highest(Key key) const {
    Int top = integer(exact::SIGN);
    for (int token = 0; token < tokens; token++) top = higher(top, key(x[token][vector], Own{}, integer(token)));
    return top;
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
  const float tensor_scale = args.tensor_scale;
  constexpr Output CACHED{false};  // a piece fills only part of each line
  TokenBlocks blocks;
  for_spans(args, first, end, [&](const Span& span, int channels) {
    for_pieces(channels, [&](int, int count) {
      for (int token = 0; token < span.tokens; token++) {
        UNROLL for (int v = 0; v < VECTORS; v++)
          blocks.x[token][v] = read(span.values + token * value_stride, count, v, tensor_scale);
      }
    });
    blocks.tokens = span.tokens;
    for (blocks.vector = 0; blocks.vector < VECTORS; blocks.vector++) encode(blocks);
    for_pieces(channels, [&](int, int count) {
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
