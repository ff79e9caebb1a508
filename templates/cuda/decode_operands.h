/*# Needs cuda/unpack.h and cuda/decode_staging.h. #*/
// ---- Staged keys as mma operands (cuda/decode_operands.h)
//
// A row is CHUNKS chunks of eight 16-bit units of FIELDS codes. ldmatrix hands out the units still packed, so one word
// holds two units of one token, or if TRANSPOSED (for V) the same unit of two tokens. Channels then reach the mma out
// of order, which costs nothing: q is loaded in K's order, and the output is stored from V's.
//
// The fields of a row are numbered through all its chunks. One mma step takes two: 16 channels of 16 tokens.

template <class F>
CONSTEXPR int channel_of(int row_field, int unit) {
  const int chunk = row_field / F::FIELDS, field = row_field % F::FIELDS;
  if constexpr (F::RECORD_BYTES > 0 && F::BITS == 4) return chunk * 32 + field % 2 * 16 + unit * 2 + field / 2;
  else return (chunk * 8 + unit) * F::FIELDS + field;
}

// A scale or a bias within its aligned word, which one load fetches for its neighbours too.
struct Side {
  uint32 word;
  int position;
};

template <Type TYPE>
INLINE float to_float(Side side) {
  if constexpr (TYPE == Type::FLOAT32) {
    return float_from_bits(side.word);
  } else if constexpr (size_of(TYPE) == 2) {
    return side.position ? high_of<TYPE>(side.word) : low_of<TYPE>(side.word);
  } else if constexpr (TYPE == Type::FLOAT8_E4M3FN) {
    const uint32 pair = float_pair<Element::E4M3, Type::FLOAT16>(prmt(side.word, 0, 0x4440 + side.position), 0);
    return low_of<Type::FLOAT16>(pair) * float_unit(Element::E4M3, Type::FLOAT16);
  } else {
    // The code is a float32's exponent. Code 255 then reads as infinity, and the fma makes that NaN.
    const float power = float_from_bits(prmt(side.word, 0, 0x4440 + side.position) << 23);
    return fmaf(power, 0, power);
  }
}

// Splits a tensor's constant factors into what goes into its operands and what is left for after the mma. Operands are
// at most half the values, since a value at the end of float16's range could round past it.
template <class F>
struct Factors {
  float inner = 1, outer;

  INLINE explicit Factors(float tensor_scale) {
    if constexpr (F::ROUTE == Route::UNSCALED) {
      outer = tensor_scale * (F::GAIN * F::UNIT);
    } else if constexpr (F::ROUTE == Route::STORED) {
      // A power of two goes into the elements exactly. No code can undo more than 2^-10.
      if constexpr (Q_TYPE == Type::FLOAT16)
        inner = float_from_bits(__float_as_uint(clamp(tensor_scale / 2, 0x1p-10f, 0.5f)) & 0x7f800000);
      outer = tensor_scale / inner;
    } else {
      inner = tensor_scale / 2, outer = 2;
    }
  }
};

// Two chunks of 16 tokens, which are FIELDS steps.
template <class F, bool TRANSPOSED>
struct Slab {
  static constexpr int CHUNK_CHANNELS = 8 * F::FIELDS, UNIT_BITS = F::FIELDS * F::BITS;
  const char* stage;
  int first_token;
  uint32 words[4];  // [2 * chunk + half], where a half is eight tokens

  // What the low (0) or high (1) side of this lane's words holds.
  INLINE int token(int half, int side) const {
    return first_token + 8 * half + (TRANSPOSED ? lane_index() % 4 * 2 + side : lane_index() / 4);
  }
  static INLINE int unit(int side) { return TRANSPOSED ? lane_index() / 4 : lane_index() % 4 * 2 + side; }

  INLINE Slab(const char* stage, int first_token, int first_chunk) : stage(stage), first_token(first_token) {
    const int count = first_chunk + 1 < F::CHUNKS ? 4 : 2;
    if constexpr (UNIT_BITS == 16 && F::RECORD_BYTES == 0) {
      const int lane = lane_index();
      const uint32 row = shared_address(stage + F::Codes::row(first_token + lane % 16) + first_chunk * 16);
      if (count == 4) load_matrices(words, row + lane / 16 * 16);
      else load_matrices(reinterpret_cast<uint32(&)[2]>(words), row);
    } else {
      UNROLL for (int i = 0; i < count; ++i)
        words[i] = prmt(load_unit(first_chunk + i / 2, i % 2, 0), load_unit(first_chunk + i / 2, i % 2, 1), 0x5410);
    }
  }

  INLINE void operand(uint32 (&a)[4], int step, float inner) const {
    UNROLL for (int i = 0; i < 4; ++i)
      a[i] = TRANSPOSED ? pair(2 * step + i % 2, i / 2, inner) : pair(2 * step + i / 2, i % 2, inner);
  }

 private:
  template <int COUNT>
  static INLINE void load_matrices(uint32 (&matrices)[COUNT], uint32 row) {
    if constexpr (TRANSPOSED) ldmatrix_trans(matrices, row);
    else ldmatrix(matrices, row);
  }

  // For units that ldmatrix cannot reach: those of a record, and those of fewer than 16 bits.
  INLINE uint32 load_unit(int chunk, int half, int side) const {
    const char* row = stage + F::Codes::row(token(half, side));
    if constexpr (F::RECORD_BYTES > 0) {
      const int record = chunk * CHUNK_CHANNELS / 32;
      return load<uint16>(row + (record + 1) * F::HEADER_BYTES + chunk * 16 + unit(side) * 2);
    } else {
      const uint32 bit = (chunk % 4 * 8 + unit(side)) * UNIT_BITS;
      const char* word = row + chunk / 4 * 4 * UNIT_BITS + bit / 32 * 4;
      return __funnelshift_r(load<uint32>(word), load<uint32>(word + 4), bit);
    }
  }

  template <bool IS_BIAS>
  INLINE Side side_of(int row_field, int half, int side) const {
    constexpr bool IS_CHUNK_IN_BLOCK = F::CHANNEL_BLOCK >= CHUNK_CHANNELS;
    const int chunk = row_field / F::FIELDS;
    uint32 block = F::TOKEN_BLOCK > 1  ? channel_of<F>(row_field, unit(side))
                   : IS_CHUNK_IN_BLOCK ? chunk * CHUNK_CHANNELS / F::CHANNEL_BLOCK
                                       : uint32(channel_of<F>(chunk * F::FIELDS, unit(0))) / F::CHANNEL_BLOCK;
    if (F::SCALES_PER_ROW == 1) block = 0;
    else if ((chunk + 1) * CHUNK_CHANNELS > F::WIDTH) block = min(block, F::SCALES_PER_ROW - 1u);
    const int at = F::TOKEN_BLOCK > 1 ? first_token : token(half, side);  // a block of tokens is whole slabs
    if constexpr (F::RECORD_BYTES > 0) {
      return {load<uint16>(stage + F::Codes::row(at) + block * F::RECORD_BYTES + IS_BIAS * F::SCALE_BYTES), 0};
    } else {
      constexpr uint32 IN_WORD = 4 / F::SCALE_BYTES;
      const int row = IS_BIAS ? F::Biases::row(at) : F::Scales::row(at);
      return {load<uint32>(stage + row + block / IN_WORD * 4), int(block % IN_WORD)};
    }
  }

  template <bool IS_BIAS>
  INLINE uint32 stored_pair(int row_field, int half) const {
    const Side low = side_of<IS_BIAS>(row_field, half, 0), high = side_of<IS_BIAS>(row_field, half, 1);
    return prmt(low.word, high.word, 0x5410 + 0x22 * low.position + 0x2200 * high.position);
  }

  INLINE float scale(int row_field, int half, int side, float inner) const {
    if constexpr (!F::HAS_SCALE) return inner;
    else return to_float<F::SCALE>(side_of<false>(row_field, half, side)) * (inner * (F::GAIN * F::UNIT));
  }

  INLINE float widened(float element, int row_field, int half, int side, float inner) const {
    if constexpr (!F::HAS_BIAS) return element * scale(row_field, half, side, inner);
    else return fmaf(element, scale(row_field, half, side, inner),
                     to_float<F::SCALE>(side_of<true>(row_field, half, side)) * inner);
  }

  INLINE uint32 pair(int row_field, int half, float inner) const {
    const uint32 word = words[row_field / F::FIELDS % 2 * 2 + half];
    const int field = row_field % F::FIELDS;
    if constexpr (F::ROUTE == Route::UNSCALED) {
      return element_pair<F, Q_TYPE>(word, field);
    } else if constexpr (F::ROUTE == Route::STORED) {
      const uint32 powers = Q_TYPE == Type::FLOAT16 ? pack<Q_TYPE>(inner, inner) : ONES<Q_TYPE>;
      uint32 biases = F::HAS_BIAS ? stored_pair<true>(row_field, half) : 0;
      if constexpr (F::HAS_BIAS && Q_TYPE == Type::FLOAT16) biases = pair_multiply<Q_TYPE>(biases, powers);
      const uint32 scales = stored_pair<false>(row_field, half);
      return pair_fma<Q_TYPE>(integer_pair<F, Q_TYPE>(word, field, powers), scales, biases);
    } else if constexpr (F::ROUTE == Route::CONVERTED) {
      const uint32 scales = pack<Q_TYPE>(scale(row_field, half, 0, inner), scale(row_field, half, 1, inner));
      return pair_multiply<Q_TYPE>(element_pair<F, Q_TYPE>(word, field), scales);
    } else {
      constexpr Type EXACT = F::ELEMENT == Element::BFLOAT16 ? Type::BFLOAT16 : Type::FLOAT16;
      const uint32 elements = element_pair<F, EXACT>(word, field);
      return pack<Q_TYPE>(widened(low_of<EXACT>(elements), row_field, half, 0, inner),
                          widened(high_of<EXACT>(elements), row_field, half, 1, inner));
    }
  }
};

// Calls visit(step, operand) for each step of 16 tokens' rows.
template <class F, bool TRANSPOSED, class Visit>
INLINE void for_operands(const char* stage, int first_token, float inner, Visit visit) {
  UNROLL for (int first = 0; first < F::STEPS; first += F::FIELDS) {
    const Slab<F, TRANSPOSED> slab(stage, first_token, first / F::FIELDS * 2);
    UNROLL for (int step = first; step < min(first + F::FIELDS, F::STEPS); ++step) {
      uint32 a[4];
      slab.operand(a, step, inner);
      visit(step, a);
    }
  }
}
