//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/exact.h"
//% include "common/exact.h"
//% include "common/encoder.h"
//% include "cuda/shares.h"

// ---- Quantizing (cuda/quantize.cu)

constexpr int SCALE_BITS = 8 * F::SCALE_BYTES;

struct Piece {
  Real x[PIECE];

  INLINE void widen(const Bytes<PIECE * VALUE_BYTES>& bytes, float tensor_scale) {
    UNROLL for (int i = 0; i < PIECE; ++i)
      x[i] = real(scale_from_bits<VALUE>(bytes.get(8 * VALUE_BYTES * i, 8 * VALUE_BYTES)));
    if (tensor_scale != 1) {
      UNROLL for (int i = 0; i < PIECE; ++i) x[i] = unscaled(x[i], tensor_scale);
    }
  }
};

// A thread works on one block at a time, so what the block shares is the thread's own.
struct Own {
  template <class T> INLINE T operator()(T shared) const { return shared; }
};

INLINE Int highest_of_lanes(Int key) {
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) key = higher(key, __shfl_xor_sync(ALL_LANES, key, bit));
  return key;
}
//% if span.token_block == 1

// One block along the row. It stays in registers, unless it is a very long row, which is read again for each pass.
struct ChannelBlock {
  static constexpr bool HELD = PIECES <= 4, WHOLE = !RAGGED && LANES * PIECES * PIECE == F::WIDTH;
  const Share share;
  const float tensor_scale;
  Piece held[HELD ? PIECES : 1];

  INLINE explicit ChannelBlock(const Args& args) : share(args), tensor_scale(args.tensor_scale) {
    if constexpr (HELD) {
      UNROLL for (int p = 0; p < PIECES; ++p) held[p] = read(p);
    }
  }

  INLINE Piece read(int p) const {
    Piece piece;
    piece.widen(read_together<PIECE * VALUE_BYTES, VALUE_BYTES>(share.values(p), share.count(p) * VALUE_BYTES),
                tensor_scale);
    return piece;
  }

  template <class Visit>
  INLINE void for_pieces(Visit visit) const {
    if constexpr (HELD) {
      UNROLL for (int p = 0; p < PIECES; ++p) visit(p, held[p]);
    } else {
      NO_UNROLL for (int p = 0; p < PIECES; ++p) visit(p, read(p));
    }
  }

  template <class Key>
  INLINE Int highest(Key key) const {
    Int top = exact::SIGN;
    for_pieces([&](int p, const Piece& piece) {
      UNROLL for (int i = 0; i < PIECE; ++i)
        top = higher(top, WHOLE || i < share.count(p) ? key(piece.x[i], Own{}, share.first_channel(p) + i) : top);
    });
    return highest_of_lanes(top);
  }

  INLINE void write_side(char* address, Real side) const {
    Bytes<max(F::SCALE_BYTES, 1)> bytes;
    bytes.words[0] = stored_scale<F::SCALE>(side);
    if (share.lane == 0 && share.channels > 0) bytes.write<max(F::SCALE_BYTES, 1)>(address);
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) const {
    if constexpr (HAS_SCALE_ARRAY) write_side(share.span.scales, scale);
    if constexpr (HAS_SCALE_ARRAY && F::HAS_BIAS) write_side(share.span.biases, bias);
    for_pieces([&](int p, const Piece& piece) {
      Bytes<CODE_BYTES> codes;
      if constexpr (F::RECORD_BYTES > 0) codes.put(0, SCALE_BITS, stored_scale<F::SCALE>(scale));
      if constexpr (F::RECORD_BYTES > 0 && F::HAS_BIAS) codes.put(SCALE_BITS, SCALE_BITS, stored_scale<F::SCALE>(bias));
      UNROLL for (int i = 0; i < PIECE; ++i) codes.put(code_bit(i), F::BITS, nearest_code(element(piece.x[i], Own{})));
      write_together<ceil_div(F::BITS, 8)>(share.codes(p), share.code_bytes(p), codes);
    });
  }
};

KERNEL(THREADS) quantize(const Args args) {
  ChannelBlock block(args);
  encode(block);
}
//% else

// PIECE blocks along the tokens, side by side. They are encoded one `channel` after another.
struct TokenBlocks {
  const Share share;
  Piece rows[PIECES];
  Bytes<CODE_BYTES> codes[PIECES];
  Bytes<PIECE * F::SCALE_BYTES> scales, biases;
  int channel;

  INLINE int token(int p) const { return p * LANES + share.lane; }
  INLINE int count(int p) const { return token(p) < share.span.tokens ? share.channels : 0; }

  template <class Key>
  INLINE Int highest(Key key) const {
    Int top = exact::SIGN;
    UNROLL for (int p = 0; p < PIECES; ++p)
      top = higher(top, count(p) > 0 ? key(rows[p].x[channel], Own{}, token(p)) : top);
    return highest_of_lanes(top);
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) {
    scales.put(channel * SCALE_BITS, SCALE_BITS, stored_scale<F::SCALE>(scale));
    if constexpr (F::HAS_BIAS) biases.put(channel * SCALE_BITS, SCALE_BITS, stored_scale<F::SCALE>(bias));
    UNROLL for (int p = 0; p < PIECES; ++p)
      codes[p].put(code_bit(channel), F::BITS, nearest_code(element(rows[p].x[channel], Own{})));
  }
};

KERNEL(THREADS) quantize(const Args args) {
  TokenBlocks blocks{Share(args)};
  const Span& span = blocks.share.span;
  Bytes<PIECE * VALUE_BYTES> values[PIECES];
  UNROLL for (int p = 0; p < PIECES; ++p)
    values[p] = read_alone<PIECE * VALUE_BYTES, VALUE_BYTES>(span.values + blocks.token(p) * args.values.stride[2],
                                                             blocks.count(p) * VALUE_BYTES);
  UNROLL for (int p = 0; p < PIECES; ++p) blocks.rows[p].widen(values[p], args.tensor_scale);
  UNROLL for (int channel = 0; channel < PIECE; ++channel) {
    blocks.channel = channel;
    encode(blocks);
  }
  UNROLL for (int p = 0; p < PIECES; ++p)
    write_alone<1>(span.codes + blocks.token(p) * args.codes.stride[2], blocks.count(p) * F::BITS / 8, blocks.codes[p]);
  const int side_bytes = blocks.share.lane == 0 ? blocks.share.channels * F::SCALE_BYTES : 0;
  write_alone<F::SCALE_BYTES>(span.scales, side_bytes, blocks.scales);
  if constexpr (F::HAS_BIAS) write_alone<F::SCALE_BYTES>(span.biases, side_bytes, blocks.biases);
}
//% endif
${""}
}  // namespace qgen
