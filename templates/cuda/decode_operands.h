/*# Needs cuda/unpack.h and cuda/decode_staging.h. #*/
//% include "cuda/routes.h"
// ---- Staged keys as mma operands (cuda/decode_operands.h)
//
// A row crosses MATRICES of ldmatrix's matrices, each eight columns wide, and a column holds FIELDS codes in up to 16
// bits. ldmatrix hands out the columns still packed, so the halves of a word are two columns of one token, or if
// TRANSPOSED (for V) the same column of two tokens. Channels then reach the mma out of order, which costs nothing: q is
// loaded in K's order, and the output is stored from V's.
//
// The fields of a row are numbered through all its matrices. One mma step takes two: 16 channels of 16 tokens.
//
// A rotated format has one scale a token here, so any order of columns will do. Its columns of 12 bits are dealt
// IN_RUNS: eight fill three words, and make two neighbouring columns of each of four matrices.

template <class F>
CONSTEXPR int channel_of(int row_field, int column) {
  const int matrix = row_field / F::FIELDS;
  const int place = F::IN_RUNS ? matrix / 4 * 32 + column / 2 * 8 + matrix % 4 / 2 * 4 + column % 2 * 2 + matrix % 2
                               : matrix * 8 + column;
  return channel_of_code<F>(place * F::FIELDS + row_field % F::FIELDS);
}

// On the FACTORED route, a block is whole steps.
template <class F>
CONSTEXPR bool ends_block(int step) {
  return step + 1 == F::STEPS || (F::SCALES_PER_ROW > 1 && 16 * (step + 1) % F::CHANNEL_BLOCK == 0);
}

// A scale or a bias within its aligned word, which one load fetches for its neighbours too.
struct ScaleWord {
  uint32 word;
  int position;
};

template <Type TYPE>
INLINE float to_float(ScaleWord scale) {
  if constexpr (TYPE == Type::FLOAT32) {
    return float_from_bits(scale.word);
  } else if constexpr (size_of(TYPE) == 2) {
    return scale.position ? high_of<TYPE>(scale.word) : low_of<TYPE>(scale.word);
//% if has.byte_scales
  } else if constexpr (TYPE == Type::FLOAT8_E4M3FN) {
    const uint32 pair = float_pair<Element::E4M3, Type::FLOAT16>(prmt(scale.word, 0, 0x4440 + scale.position), 0);
    return low_of<Type::FLOAT16>(pair) * float_factor(Element::E4M3, Type::FLOAT16);
  } else {
    // The code is a float32's exponent. Code 255 then reads as infinity, and the fma makes that NaN.
    const float power = float_from_bits(prmt(scale.word, 0, 0x4440 + scale.position) << 23);
    return fmaf(power, 0, power);
//% else
  } else {
    static_assert(HAS_BRANCH<TYPE>);
//% endif
  }
}

// What a table's levels lost when they were rounded. That is the same in every token, so in V it would not average out.
template <class F>
struct Remainders : F {
  static constexpr bool HAS_REMAINDERS = false;
  static CONSTEXPR uint32 level_bytes(int byte, int index) { return F::level_bytes(2 + byte, index); }
};

// A lane's part of 16 tokens, two matrices wide, which makes FIELDS steps.
template <class F, bool TRANSPOSED>
struct Fragment {
  static constexpr Type TYPE = Spec::Q_TYPE;
  static constexpr int MATRIX_CHANNELS = 8 * F::FIELDS, COLUMN_BITS = F::FIELDS * F::BITS;
  const char* stage;
  int first_token;
  uint32 words[4];  // They are indexed 2 * matrix + octet, where an octet is eight tokens.

  // What the low (0) or high (1) half of this lane's words holds.
  INLINE int token(int octet, int half) const {
    return first_token + 8 * octet + (TRANSPOSED ? lane_index() % 4 * 2 + half : lane_index() / 4);
  }
  static INLINE int column(int half) { return TRANSPOSED ? lane_index() / 4 : lane_index() % 4 * 2 + half; }

  INLINE Fragment(const char* stage, int first_token, int first_matrix) : stage(stage), first_token(first_token) {
    const int count = first_matrix + 1 < F::MATRICES ? 4 : 2;
    if constexpr (COLUMN_BITS == 16 && F::RECORD_BYTES == 0) {
      const int lane = lane_index();
      const uint32 row = shared_address(stage + F::Codes::row(first_token + lane % 16) + first_matrix * 16);
      if (count == 4) load_matrices(words, row + lane / 16 * 16);
      else load_matrices(reinterpret_cast<uint32(&)[2]>(words), row);
//% if has.rotation
    } else if constexpr (F::IN_RUNS) {
      UNROLL for (int octet = 0; octet < 2; ++octet) load_run(first_matrix, octet);
//% endif
    } else {
      static_assert(!F::IN_RUNS);
      UNROLL for (int i = 0; i < count; ++i)
        words[i] = prmt(load_column(first_matrix + i / 2, i % 2, 0), load_column(first_matrix + i / 2, i % 2, 1),
                        0x5410);
    }
  }

  INLINE void operand(uint32 (&a)[4], int step, float inner) const {
    UNROLL for (int i = 0; i < 4; ++i)
      a[i] = TRANSPOSED ? pair(2 * step + i % 2, i / 2, inner) : pair(2 * step + i / 2, i % 2, inner);
  }

  INLINE float scale(int row_field, int octet, int half, float inner) const {
    if constexpr (!F::HAS_SCALE) return inner;
    else return to_float<F::SCALE>(scale_word<false>(row_field, octet, half)) * (inner * (F::GAIN * F::DIVISOR));
  }

 private:
  template <int COUNT>
  static INLINE void load_matrices(uint32 (&matrices)[COUNT], uint32 row) {
    if constexpr (TRANSPOSED) ldmatrix_trans(matrices, row);
    else ldmatrix(matrices, row);
  }

//% if has.rotation
  // Two matrices have six bytes of a run, three for each column. The second matrix begins in the middle of a byte.
  INLINE void load_run(int first_matrix, int octet) {
    const int pair = first_matrix % 4 / 2;
    const auto pick = [&](int half, uint32 bytes) {
      const char* run = stage + F::Codes::row(token(octet, half)) + first_matrix / 4 * 48 + column(0) / 2 * 12;
      return prmt(load<uint32>(run + 4 * pair), load<uint32>(run + 4 * pair + 4), bytes + 0x2222 * pair);
    };
    if constexpr (TRANSPOSED) {
      const uint32 bytes = column(0) % 2 ? 0x5443 : 0x2110, low = pick(0, bytes), high = pick(1, bytes);
      words[octet] = prmt(low, high, 0x5410), words[2 + octet] = prmt(low, high, 0x7632) >> 4;
    } else {
      words[octet] = pick(0, 0x4310), words[2 + octet] = pick(0, 0x5421) >> 4;
    }
  }

//% endif
  // ldmatrix cannot reach the columns of a record, or those of fewer than 16 bits.
  INLINE uint32 load_column(int matrix, int octet, int half) const {
    const char* row = stage + F::Codes::row(token(octet, half));
    if constexpr (F::RECORD_BYTES > 0) {
      return load<uint16>(row + code_byte<F>(channel_of<F>(matrix * F::FIELDS, 0)) + column(half) * 2);
    } else {
      const uint32 bit = (matrix % 4 * 8 + column(half)) * COLUMN_BITS;
      const char* word = row + matrix / 4 * 4 * COLUMN_BITS + bit / 32 * 4;
      return __funnelshift_r(load<uint32>(word), load<uint32>(word + 4), bit);
    }
  }

  template <bool IS_BIAS>
  INLINE ScaleWord scale_word(int row_field, int octet, int half) const {
    constexpr bool IS_MATRIX_IN_BLOCK = F::CHANNEL_BLOCK >= MATRIX_CHANNELS;
    const int matrix = row_field / F::FIELDS;
    uint32 block = F::TOKEN_BLOCK > 1   ? channel_of<F>(row_field, column(half))
                   : IS_MATRIX_IN_BLOCK ? matrix * MATRIX_CHANNELS / F::CHANNEL_BLOCK
                                        : uint32(channel_of<F>(matrix * F::FIELDS, column(0))) / F::CHANNEL_BLOCK;
    if (F::SCALES_PER_ROW == 1) block = 0;
    else if ((matrix + 1) * MATRIX_CHANNELS > F::WIDTH) block = min(block, F::SCALES_PER_ROW - 1u);
    const int at = F::TOKEN_BLOCK > 1 ? first_token : token(octet, half);  // A block of tokens is whole fragments.
    if constexpr (F::RECORD_BYTES > 0) {
      return {load<uint16>(stage + F::Codes::row(at) + scale_byte<F, IS_BIAS>(block)), 0};
    } else {
      constexpr uint32 IN_WORD = 4 / F::SCALE_BYTES;
      const int row = IS_BIAS ? F::Biases::row(at) : F::Scales::row(at);
      return {load<uint32>(stage + row + block / IN_WORD * 4), int(block % IN_WORD)};
    }
  }

  template <bool IS_BIAS>
  INLINE uint32 stored_pair(int row_field, int octet) const {
    const ScaleWord low = scale_word<IS_BIAS>(row_field, octet, 0), high = scale_word<IS_BIAS>(row_field, octet, 1);
    return prmt(low.word, high.word, 0x5410 + 0x22 * low.position + 0x2200 * high.position);
  }

  INLINE float widened(float element, int row_field, int octet, int half, float inner) const {
    if constexpr (!F::HAS_BIAS) return element * scale(row_field, octet, half, inner);
    else return fmaf(element, scale(row_field, octet, half, inner),
                     to_float<F::SCALE>(scale_word<true>(row_field, octet, half)) * inner);
  }

  INLINE uint32 pair(int row_field, int octet, float inner) const {
    const uint32 word = words[row_field / F::FIELDS % 2 * 2 + octet];
    const int field = row_field % F::FIELDS;
    if constexpr (F::ROUTE == Route::UNSCALED || F::ROUTE == Route::FACTORED) {
      return element_pair<F, TYPE>(word, field);
//% if has.rotation
    } else if constexpr (F::ROUTE == Route::ROTATED) {
      if constexpr (TRANSPOSED) return element_pair<F, TYPE>(word, field);
      else if constexpr (F::ELEMENT == Element::UNSIGNED) return subnormal_pair<F>(word, field);
      else return element_pair<F, Type::FLOAT16>(word, field);
//% endif
    } else if constexpr (F::ROUTE == Route::STORED) {
      const uint32 powers = TYPE == Type::FLOAT16 ? pack<TYPE>(inner, inner) : ONES<TYPE>;
      uint32 biases = F::HAS_BIAS ? stored_pair<true>(row_field, octet) : 0;
      if constexpr (F::HAS_BIAS && TYPE == Type::FLOAT16) biases = pair_multiply<TYPE>(biases, powers);
      const uint32 scales = stored_pair<false>(row_field, octet);
      return pair_fma<TYPE>(integer_pair<F, TYPE>(word, field, powers), scales, biases);
    } else if constexpr (F::ROUTE == Route::CONVERTED) {
      const uint32 scales = pack<TYPE>(scale(row_field, octet, 0, inner), scale(row_field, octet, 1, inner));
      return pair_multiply<TYPE>(element_pair<F, TYPE>(word, field), scales);
    } else {
      static_assert(F::ROUTE == Route::WIDENED);
      constexpr Type EXACT = F::ELEMENT == Element::BFLOAT16 ? Type::BFLOAT16 : Type::FLOAT16;
      const uint32 elements = element_pair<F, EXACT>(word, field);
      float low = low_of<EXACT>(elements), high = high_of<EXACT>(elements);
      if constexpr (F::HAS_REMAINDERS) {
        const uint32 remainders = element_pair<Remainders<F>, EXACT>(word, field);
        low += low_of<EXACT>(remainders), high += high_of<EXACT>(remainders);
      }
      return pack<TYPE>(widened(low, row_field, octet, 0, inner), widened(high, row_field, octet, 1, inner));
    }
  }
};

// Calls visit(step, operand, fragment) for each step of 16 tokens' rows. Where V's operands leave out its
// Remainders, each step comes again with those.
template <class F, bool TRANSPOSED, class Visit>
INLINE void for_operands(const char* stage, int first_token, float inner, Visit visit) {
  UNROLL for (int first = 0; first < F::STEPS; first += F::FIELDS) {
    const Fragment<F, TRANSPOSED> fragment(stage, first_token, first / F::FIELDS * 2);
    UNROLL for (int step = first; step < min(first + F::FIELDS, F::STEPS); ++step) {
      uint32 a[4];
      fragment.operand(a, step, inner);
      visit(step, a, fragment);
    }
  }
  if constexpr (TRANSPOSED && F::HAS_REMAINDERS && F::ROUTE != Route::WIDENED)
    for_operands<Remainders<F>, true>(stage, first_token, inner, visit);
}
