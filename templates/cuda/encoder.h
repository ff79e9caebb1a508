/*# Needs common/prelude.h. It brings all else that encoding takes. #*/
//% include "common/spans.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/exact.h"
//% include "common/exact.h"
//% include "common/encoder.h"
//% include "common/reductions.h"
//% include "cuda/fragments.h"
//% include "cuda/bytes.h"

// ---- Encoding spans, wherever they lie (cuda/encoder.h)

template <class F>
struct Vector {
  Real x[F::VECTOR];

  INLINE void widen(const Bytes<F::VECTOR * F::VALUE_BYTES>& bytes, float tensor_scale) {
    UNROLL for (int i = 0; i < F::VECTOR; ++i)
      x[i] = real(scale_from_bits<F::VALUE>(bytes.get(8 * F::VALUE_BYTES * i, 8 * F::VALUE_BYTES)));
    if (tensor_scale != 1) {
      UNROLL for (int i = 0; i < F::VECTOR; ++i) x[i] = unscaled(x[i], tensor_scale);
    }
  }
};

// This is the `own` of common/reductions.h. A thread works on one block at a time, so it is the identity.
struct Own {
  template <class T> INLINE T operator()(T shared) const { return shared; }
};

template <class F>
INLINE Int highest_of_lanes(Int key) {
  UNROLL for (int bit = 1; bit < F::LANES; bit *= 2) key = higher(key, __shfl_xor_sync(ALL_LANES, key, bit));
  return key;
}

// Neighbouring lanes are added first, and every lane gets the same bits.
template <class F>
INLINE Real sum_of_lanes(Real x) {
  UNROLL for (int bit = 1; bit < F::LANES; bit *= 2) x = x + real(__shfl_xor_sync(ALL_LANES, x.value, bit));
  return x;
}

// One block along the row. It stays in registers, unless it is a very long row, which is read again for each pass.
template <class F>
struct ChannelBlock {
  static constexpr bool HELD = F::VECTORS <= 4, WHOLE = !F::RAGGED && F::LANES * F::VECTORS * F::VECTOR == F::WIDTH;
  static constexpr int SCALE_BITS = 8 * F::SCALE_BYTES, VECTOR_BYTES = F::VECTOR * F::VALUE_BYTES;
  const Fragment<F> fragment;
  Vector<F> held[HELD ? F::VECTORS : 1];

  INLINE explicit ChannelBlock(const Fragment<F>& fragment) : fragment(fragment) {
    if constexpr (HELD) {
      UNROLL for (int v = 0; v < F::VECTORS; ++v) held[v] = read(v);
    }
  }

  // The values of a staged block are in registers already.
  template <class Row>
  INLINE ChannelBlock(const Fragment<F>& fragment, const Vector<Row>* vectors) : fragment(fragment) {
    UNROLL for (int v = 0; v < F::VECTORS; ++v)
      UNROLL for (int i = 0; i < F::VECTOR; ++i) held[v].x[i] = vectors[v].x[i];
  }

  INLINE Vector<F> read(int v) const {
    Vector<F> vector;
    const int bytes = fragment.count(v) * F::VALUE_BYTES;
    vector.widen(read_together<F, VECTOR_BYTES, F::VALUE_BYTES>(fragment.values(v), bytes), fragment.span.tensor_scale);
    return vector;
  }

  template <class Visit>
  INLINE void for_vectors(Visit visit) const {
    if constexpr (HELD) {
      UNROLL for (int v = 0; v < F::VECTORS; ++v) visit(v, held[v]);
    } else {
      NO_UNROLL for (int v = 0; v < F::VECTORS; ++v) visit(v, read(v));
    }
  }

  template <class Key>
  INLINE Int highest(Key key) const {
    Int lane_max = exact::SIGN;
    for_vectors([&](int v, const Vector<F>& vector) {
      UNROLL for (int i = 0; i < F::VECTOR; ++i) {
        const bool exists = WHOLE || i < fragment.count(v);
        lane_max = higher(lane_max, exists ? key(vector.x[i], Own{}, fragment.first_channel(v) + i) : lane_max);
      }
    });
    return highest_of_lanes<F>(lane_max);
  }

//% if has.sums
  template <class Term>
  INLINE Real sum(Term term) const {
    PairwiseSum<F::VECTORS> vectors;
    for_vectors([&](int v, const Vector<F>& vector) {
      Real terms[F::VECTOR];
      UNROLL for (int i = 0; i < F::VECTOR; ++i)
        terms[i] = WHOLE || i < fragment.count(v) ? term(vector.x[i], Own{}) : real(0);
      vectors.add(sum_of_lanes<F>(pairwise_sum<F::VECTOR>(terms)));
    });
    return vectors.total();
  }

//% endif
  INLINE Real size() const { return real(F::RAGGED ? fragment.channels : F::WIDTH); }

  INLINE void write_scale(char* address, Real scale) const {
    Bytes<max(F::SCALE_BYTES, 1)> bytes;
    bytes.words[0] = stored_scale<F::SCALE>(scale);
    if (fragment.lane == 0 && fragment.channels > 0) bytes.template write<max(F::SCALE_BYTES, 1)>(address);
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) const {
    if constexpr (HAS_SCALE_ARRAY<F>) write_scale(fragment.span.scales, scale);
    if constexpr (HAS_SCALE_ARRAY<F> && F::HAS_BIAS) write_scale(fragment.span.biases, bias);
    for_vectors([&](int v, const Vector<F>& vector) {
      Bytes<CODE_BYTES<F>> codes;
      if constexpr (F::RECORD_BYTES > 0) codes.put(8 * scale_byte<F>(0), SCALE_BITS, stored_scale<F::SCALE>(scale));
      if constexpr (F::RECORD_BYTES > 0 && F::HAS_BIAS)
        codes.put(8 * scale_byte<F, true>(0), SCALE_BITS, stored_scale<F::SCALE>(bias));
      UNROLL for (int i = 0; i < F::VECTOR; ++i)
        codes.put(code_bit<F>(i), F::BITS, nearest_code<F>(element(vector.x[i], Own{})));
      write_together<F, ceil_div(F::BITS, 8)>(fragment.codes(v), fragment.code_bytes(v), codes);
    });
  }
};

// F::VECTOR blocks along the tokens, scale by scale. They are encoded one `channel` after another.
template <class F>
struct TokenBlocks {
  static constexpr int SCALE_BITS = 8 * F::SCALE_BYTES;
  const Fragment<F> fragment;
  Vector<F> rows[F::VECTORS];
  Bytes<CODE_BYTES<F>> codes[F::VECTORS];
  Bytes<F::VECTOR * F::SCALE_BYTES> scales, biases;
  int channel;

  INLINE int token(int v) const { return v * F::LANES + fragment.lane; }
  INLINE int count(int v) const { return token(v) < fragment.span.tokens ? fragment.channels : 0; }

  template <class Key>
  INLINE Int highest(Key key) const {
    Int lane_max = exact::SIGN;
    UNROLL for (int v = 0; v < F::VECTORS; ++v)
      lane_max = higher(lane_max, count(v) > 0 ? key(rows[v].x[channel], Own{}, token(v)) : lane_max);
    return highest_of_lanes<F>(lane_max);
  }

//% if has.sums
  template <class Term>
  INLINE Real sum(Term term) const {
    PairwiseSum<F::VECTORS> vectors;
    UNROLL for (int v = 0; v < F::VECTORS; ++v)
      vectors.add(sum_of_lanes<F>(count(v) > 0 ? term(rows[v].x[channel], Own{}) : real(0)));
    return vectors.total();
  }

//% endif
  INLINE Real size() const { return real(fragment.span.tokens); }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) {
    scales.put(channel * SCALE_BITS, SCALE_BITS, stored_scale<F::SCALE>(scale));
    if constexpr (F::HAS_BIAS) biases.put(channel * SCALE_BITS, SCALE_BITS, stored_scale<F::SCALE>(bias));
    UNROLL for (int v = 0; v < F::VECTORS; ++v)
      codes[v].put(code_bit<F>(channel), F::BITS, nearest_code<F>(element(rows[v].x[channel], Own{})));
  }
};

// These two are called by whole warps.
template <class F>
INLINE void encode_channel_block(const Fragment<F>& fragment) {
  ChannelBlock<F> block(fragment);
  if constexpr (F::IS_ROTATED) encode_rotated_row(block);
  else F::encode(block);
}

// `values(token)` is where the span begins in that token's row.
template <class F, class Values>
INLINE void encode_token_blocks(const Fragment<F>& fragment, int64 code_stride, Values values) {
  constexpr int VECTOR_BYTES = F::VECTOR * F::VALUE_BYTES;
  TokenBlocks<F> blocks{fragment};
  const RowSpan<F>& span = fragment.span;
  Bytes<VECTOR_BYTES> rows[F::VECTORS];
  UNROLL for (int v = 0; v < F::VECTORS; ++v)
    rows[v] = read_alone<VECTOR_BYTES, F::VALUE_BYTES>(values(blocks.token(v)), blocks.count(v) * F::VALUE_BYTES);
  UNROLL for (int v = 0; v < F::VECTORS; ++v) blocks.rows[v].widen(rows[v], span.tensor_scale);
  UNROLL for (int channel = 0; channel < F::VECTOR; ++channel) {
    blocks.channel = channel;
    F::encode(blocks);
  }
  UNROLL for (int v = 0; v < F::VECTORS; ++v)
    write_alone<1>(span.codes + blocks.token(v) * code_stride, blocks.count(v) * F::BITS / 8, blocks.codes[v]);
  const int scale_bytes = fragment.lane == 0 ? fragment.channels * F::SCALE_BYTES : 0;
  write_alone<F::SCALE_BYTES>(span.scales, scale_bytes, blocks.scales);
  if constexpr (F::HAS_BIAS) write_alone<F::SCALE_BYTES>(span.biases, scale_bytes, blocks.biases);
}
//% if conversions | selectattr("rotates") | list
//% include "cuda/rotated_encoder.h"
//% endif
//% if conversions | selectattr("centres") | list
//% include "cuda/centred_encoder.h"
//% endif
