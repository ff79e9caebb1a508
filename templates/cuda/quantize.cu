//% include "common/prelude.h"
//% include "common/spans.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/exact.h"
//% include "common/exact.h"
//% include "common/encoder.h"
//% include "cuda/fragments.h"

// ---- Quantizing (cuda/quantize.cu)

constexpr int SCALE_BITS = 8 * F::SCALE_BYTES;

struct Vector {
  Real x[VECTOR];

  INLINE void widen(const Bytes<VECTOR * VALUE_BYTES>& bytes, float tensor_scale) {
    UNROLL for (int i = 0; i < VECTOR; ++i)
      x[i] = real(scale_from_bits<VALUE>(bytes.get(8 * VALUE_BYTES * i, 8 * VALUE_BYTES)));
    if (tensor_scale != 1) {
      UNROLL for (int i = 0; i < VECTOR; ++i) x[i] = unscaled(x[i], tensor_scale);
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
  static constexpr bool HELD = VECTORS <= 4, WHOLE = !RAGGED && LANES * VECTORS * VECTOR == F::WIDTH;
  const Fragment fragment;
  const float tensor_scale;
  Vector held[HELD ? VECTORS : 1];

  INLINE explicit ChannelBlock(const Args& args) : fragment(args), tensor_scale(args.tensor_scale) {
    if constexpr (HELD) {
      UNROLL for (int v = 0; v < VECTORS; ++v) held[v] = read(v);
    }
  }

  INLINE Vector read(int v) const {
    Vector vector;
    vector.widen(read_together<VECTOR * VALUE_BYTES, VALUE_BYTES>(fragment.values(v), fragment.count(v) * VALUE_BYTES),
                tensor_scale);
    return vector;
  }

  template <class Visit>
  INLINE void for_vectors(Visit visit) const {
    if constexpr (HELD) {
      UNROLL for (int v = 0; v < VECTORS; ++v) visit(v, held[v]);
    } else {
      NO_UNROLL for (int v = 0; v < VECTORS; ++v) visit(v, read(v));
    }
  }

  template <class Key>
  INLINE Int highest(Key key) const {
    Int lane_max = exact::SIGN;
    for_vectors([&](int v, const Vector& vector) {
      UNROLL for (int i = 0; i < VECTOR; ++i) {
        const bool exists = WHOLE || i < fragment.count(v);
        lane_max = higher(lane_max, exists ? key(vector.x[i], Own{}, fragment.first_channel(v) + i) : lane_max);
      }
    });
    return highest_of_lanes(lane_max);
  }

  INLINE void write_scale(char* address, Real scale) const {
    Bytes<max(F::SCALE_BYTES, 1)> bytes;
    bytes.words[0] = stored_scale<F::SCALE>(scale);
    if (fragment.lane == 0 && fragment.channels > 0) bytes.write<max(F::SCALE_BYTES, 1)>(address);
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) const {
    if constexpr (HAS_SCALE_ARRAY) write_scale(fragment.span.scales, scale);
    if constexpr (HAS_SCALE_ARRAY && F::HAS_BIAS) write_scale(fragment.span.biases, bias);
    for_vectors([&](int v, const Vector& vector) {
      Bytes<CODE_BYTES> codes;
      if constexpr (F::RECORD_BYTES > 0) codes.put(8 * scale_byte<F>(0), SCALE_BITS, stored_scale<F::SCALE>(scale));
      if constexpr (F::RECORD_BYTES > 0 && F::HAS_BIAS)
        codes.put(8 * scale_byte<F, true>(0), SCALE_BITS, stored_scale<F::SCALE>(bias));
      UNROLL for (int i = 0; i < VECTOR; ++i)
        codes.put(code_bit<F>(i), F::BITS, nearest_code(element(vector.x[i], Own{})));
      write_together<ceil_div(F::BITS, 8)>(fragment.codes(v), fragment.code_bytes(v), codes);
    });
  }
};

KERNEL(THREADS) quantize(const Args args) {
  ChannelBlock block(args);
  encode(block);
}
//% else

// VECTOR blocks along the tokens, scale by scale. They are encoded one `channel` after another.
struct TokenBlocks {
  const Fragment fragment;
  Vector rows[VECTORS];
  Bytes<CODE_BYTES> codes[VECTORS];
  Bytes<VECTOR * F::SCALE_BYTES> scales, biases;
  int channel;

  INLINE int token(int v) const { return v * LANES + fragment.lane; }
  INLINE int count(int v) const { return token(v) < fragment.span.tokens ? fragment.channels : 0; }

  template <class Key>
  INLINE Int highest(Key key) const {
    Int lane_max = exact::SIGN;
    UNROLL for (int v = 0; v < VECTORS; ++v)
      lane_max = higher(lane_max, count(v) > 0 ? key(rows[v].x[channel], Own{}, token(v)) : lane_max);
    return highest_of_lanes(lane_max);
  }

  template <class Element>
  INLINE void finish(Real scale, Real bias, Element element) {
    scales.put(channel * SCALE_BITS, SCALE_BITS, stored_scale<F::SCALE>(scale));
    if constexpr (F::HAS_BIAS) biases.put(channel * SCALE_BITS, SCALE_BITS, stored_scale<F::SCALE>(bias));
    UNROLL for (int v = 0; v < VECTORS; ++v)
      codes[v].put(code_bit<F>(channel), F::BITS, nearest_code(element(rows[v].x[channel], Own{})));
  }
};

KERNEL(THREADS) quantize(const Args args) {
  TokenBlocks blocks{Fragment(args)};
  const Span& span = blocks.fragment.span;
  Bytes<VECTOR * VALUE_BYTES> values[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; ++v)
    values[v] = read_alone<VECTOR * VALUE_BYTES, VALUE_BYTES>(span.values + blocks.token(v) * args.values.stride[2],
                                                             blocks.count(v) * VALUE_BYTES);
  UNROLL for (int v = 0; v < VECTORS; ++v) blocks.rows[v].widen(values[v], args.tensor_scale);
  UNROLL for (int channel = 0; channel < VECTOR; ++channel) {
    blocks.channel = channel;
    encode(blocks);
  }
  UNROLL for (int v = 0; v < VECTORS; ++v)
    write_alone<1>(span.codes + blocks.token(v) * args.codes.stride[2], blocks.count(v) * F::BITS / 8, blocks.codes[v]);
  const int scale_bytes = blocks.fragment.lane == 0 ? blocks.fragment.channels * F::SCALE_BYTES : 0;
  write_alone<F::SCALE_BYTES>(span.scales, scale_bytes, blocks.scales);
  if constexpr (F::HAS_BIAS) write_alone<F::SCALE_BYTES>(span.biases, scale_bytes, blocks.biases);
}
//% endif
${""}
}  // namespace qgen
