/*# Needs common/tiles.h, cpu/rows.h and the constant KEYS. #*/
// ---- A run of KEYS tokens of K or V, wherever they lie (cpu/tokens.h)

// Runs start at a multiple of this, so that they cut no block of tokens in an odd place.
constexpr int ALIGN = min(KEYS, max(K::TOKEN_BLOCK, V::TOKEN_BLOCK));
constexpr int CACHE_LINE = 64;

struct Arrays {
  const Array<3>&codes, &scales, &biases;
};
INLINE Arrays arrays_of(const Args& args, K) { return {args.k_codes, args.k_scales, args.k_biases}; }
INLINE Arrays arrays_of(const Args& args, V) { return {args.v_codes, args.v_scales, args.v_biases}; }

// The tile's keys from `first_key` on, counted from there.
INLINE Span tokens_of(const Tile& tile, int first_key) {
  return {clamp(tile.keys.begin - first_key, 0, KEYS), clamp(tile.keys.end - first_key, 0, KEYS)};
}

// Calls visit(token, count, page, slot) for each stretch of those keys that lies in one page.
template <class Visit>
INLINE void for_stretches(const Args& args, const Tile& tile, int first_key, Visit visit) {
  auto [token, end] = tokens_of(tile, first_key);
  if constexpr (PAGED) {
    const int page_size = args.page_size;
    int entry = unsigned(first_key + token) / page_size, slot = unsigned(first_key + token) % page_size;
    for (int count; token < end; token += count, entry++, slot = 0) {
      count = min(page_size - slot, end - token);
      visit(token, count, max(page_of(args, tile.request, entry), 0), slot);
    }
  } else if (token < end) {
    visit(token, end - token, tile.request.index, first_key + token);
  }
}

// Where each token's codes lie. Tokens outside the tile's keys may hold anything, so a row of zeros stands for them.
template <class F>
struct Tokens {
  const char* codes[KEYS];
  int first_key, stretch_count;
  struct Stretch {
    int token, count;
    const char* sides[2];  // the first row of scales, and of biases
  } stretches[PAGED ? KEYS : 1];

  NOINLINE void locate(const Args& args, const Tile& tile, int first) {
    static const char ZEROS[F::ROW_BYTES] = {};
    const Arrays arrays = arrays_of(args, F{});
    const Span present = tokens_of(tile, first_key = first);
    if (present.end - present.begin < KEYS)
      for (const char*& row : codes) row = ZEROS;
    stretch_count = 0;
    for_stretches(args, tile, first, [&](int token, int count, int page, int slot) INLINE_LAMBDA {
      using Addresses = Vec<int64>;
      const int64 stride = arrays.codes.stride[2], row = int64(arrays.codes.at(page, tile.kv_head, slot));
      Addresses rows = row + by_lane<Addresses>([](int i) { return i; }) * stride;
      int i = 0;
      for (; i + LANES / 2 <= count; i += LANES / 2, rows += LANES / 2 * stride) store(codes + token + i, rows);
      for (; i < count; i++) store(codes + token + i, row + i * stride);
      if constexpr (F::HAS_SCALE && !F::RECORD_BYTES) {
        Stretch& stretch = stretches[stretch_count++];
        stretch.token = token, stretch.count = count;
        stretch.sides[0] = prefetch_sides(arrays.scales, page, tile.kv_head, slot, count);
        if constexpr (F::HAS_BIAS) stretch.sides[1] = prefetch_sides(arrays.biases, page, tile.kv_head, slot, count);
      }
    });
  }

  // A loop over the other tensor calls this at each of its STEPS, so that memory is busy all the time.
  template <int STEPS>
  INLINE void prefetch(int step) const {
    constexpr int SHARE = ceil_div(KEYS, STEPS);
    if (!PREFETCHES || (SHARE * STEPS > KEYS && step * SHARE >= KEYS)) return;
    UNROLL for (int i = 0; i < SHARE; i++) {
      const char* row = codes[KEYS % SHARE ? min(step * SHARE + i, KEYS - 1) : step * SHARE + i];
      UNROLL for (int byte = 0; byte < F::ROW_BYTES - 1; byte += CACHE_LINE) __builtin_prefetch(row + byte);
      __builtin_prefetch(row + F::ROW_BYTES - 1);  // rows need not be aligned, nor follow each other
    }
  }

 private:
  static INLINE const char* prefetch_sides(const Array<3>& array, int page, int head, int slot, int count) {
    constexpr int BYTES = F::SCALES_PER_ROW * F::SCALE_BYTES;
    const char* row = array.at(page, head, unsigned(slot) / F::TOKEN_BLOCK);
    const int rows = ceil_div<unsigned>(count, F::TOKEN_BLOCK);
    const int64 step = array.stride[2] == BYTES ? CACHE_LINE : array.stride[2];
    const int steps = array.stride[2] == BYTES ? ceil_div<unsigned>(rows * BYTES, CACHE_LINE) : rows;
    for (int i = 0; i < steps; i++) __builtin_prefetch(row + i * step);
    __builtin_prefetch(row + (rows - 1) * array.stride[2] + BYTES - 1);
    return row;
  }
};

// The tokens' scales and biases as floats, such that value / ELEMENT_UNIT = (element - SHIFT) * scale + bias. They are
// indexed [block][token], or along tokens [block][channel].
template <class F, int SHIFT = 0>
struct Sides {
  static constexpr bool ALONG_TOKENS = F::TOKEN_BLOCK > 1;
  static constexpr int BLOCKS = ALONG_TOKENS ? ceil_div(KEYS, F::TOKEN_BLOCK) : max(F::SCALES_PER_ROW, 1);
  static constexpr int VECTORS = ceil_div(ALONG_TOKENS ? F::WIDTH : KEYS, LANES);
  Floats scales[BLOCKS][VECTORS], biases[F::HAS_BIAS ? BLOCKS : 1][VECTORS];

  NOINLINE void load(const Args& args, const Tile& tile, const Tokens<F>& tokens) {
    if constexpr (F::HAS_SCALE) load_side<0>(scales, arrays_of(args, F{}).scales.stride[2], tile, tokens);
    if constexpr (F::HAS_BIAS) load_side<1>(biases, arrays_of(args, F{}).biases.stride[2], tile, tokens);
    if constexpr (F::HAS_SCALE && (F::GAIN != 1 || SHIFT != 0 || (F::HAS_BIAS && ELEMENT_UNIT<F> != 1)))
      for (int block = 0; block < BLOCKS; block++)
        for (int v = 0; v < VECTORS; v++) {
          scales[block][v] *= F::GAIN;
          if constexpr (F::HAS_BIAS) biases[block][v] = biases[block][v] / ELEMENT_UNIT<F> + scales[block][v] * SHIFT;
        }
  }

  // A token's values from `channel` on, over UNIT. Lanes from COUNT on are finite.
  static constexpr float UNIT = ELEMENT_UNIT<F> * (F::HAS_SCALE ? 1 : F::GAIN);

  template <int COUNT = LANES>
  INLINE Floats values(const char* codes, int token, int channel) const {
    const Floats elements = load_elements<F, COUNT>(codes, channel);
    if constexpr (F::HAS_BIAS) return elements * side(scales, token, channel) + side(biases, token, channel);
    else if constexpr (F::HAS_SCALE) return elements * side(scales, token, channel);
    else return elements;
  }

 private:
  static INLINE Floats side(const Floats (*sides)[VECTORS], unsigned token, unsigned channel) {
    if constexpr (ALONG_TOKENS) return sides[token / F::TOKEN_BLOCK][channel / LANES];
    else return splat(floats_of(sides[BLOCKS > 1 ? channel / F::CHANNEL_BLOCK : 0])[token]);
  }

  template <int SIDE>
  static INLINE void load_side(Floats (&sides)[BLOCKS][VECTORS], int64 stride, const Tile& tile,
                               const Tokens<F>& tokens) {
    constexpr int BYTES = F::SCALE_BYTES;
    const Span present = tokens_of(tile, tokens.first_key);
    const bool has_gaps = present.end - present.begin < KEYS;
    const auto for_rows = [&](auto visit) INLINE_LAMBDA {
      for (int i = 0; i < tokens.stretch_count; i++)
        visit(tokens.stretches[i].token, tokens.stretches[i].count, tokens.stretches[i].sides[SIDE]);
    };
    if constexpr (ALONG_TOKENS) {
      if (has_gaps) __builtin_memset(sides, 0, sizeof sides);
      for_rows([&](int token, int count, const char* row) INLINE_LAMBDA {
        for (int block = token / F::TOKEN_BLOCK; block * F::TOKEN_BLOCK < token + count; block++) {
          for_steps<F::WIDTH>([&](int channel, auto width) INLINE_LAMBDA {
            sides[block][channel / LANES] = load_scales<F::SCALE, width.VALUE>(row + channel * BYTES);
          });
          row += stride;
        }
      });
    } else {
      // A token's few scales are copied together and parted by shuffles. Any other number is parted one by one.
      constexpr int TOGETHER = !F::RECORD_BYTES && 8 % BLOCKS == 0 ? BLOCKS : 1, PARTS = BLOCKS / TOGETHER;
      alignas(CACHE_LINE) char copies[PARTS][KEYS][TOGETHER * BYTES];
      const auto copy = [&](int token, const char* row) INLINE_LAMBDA {
        UNROLL for (int part = 0; part < PARTS; part++)
          __builtin_memcpy(copies[part][token], row + part * max(F::RECORD_BYTES, BYTES), TOGETHER * BYTES);
      };
      if constexpr (F::RECORD_BYTES != 0) {
        for (int token = 0; token < KEYS; token++) copy(token, tokens.codes[token] + SIDE * BYTES);
      } else {
        if (has_gaps) __builtin_memset(copies, 0, sizeof copies);
        for_rows([&](int token, int count, const char* row) INLINE_LAMBDA {
          int i = 0;
          if (PARTS == 1 && stride == BLOCKS * BYTES)
            for (; i + 16 <= count; i += 16)
              __builtin_memcpy(copies[0][token + i], row + i * BLOCKS * BYTES, 16 * BLOCKS * BYTES);
          for (; i < count; i++) copy(token + i, row + i * stride);
        });
      }
      NO_UNROLL for (int part = 0; part < PARTS; part++)
        for (int v = 0; v < VECTORS; v++) {
          Floats x[TOGETHER];
          UNROLL for (int i = 0; i < TOGETHER; i++)
            x[i] = load_scales<F::SCALE>(copies[part][v * LANES] + i * LANES * BYTES);
          deinterleave<TOGETHER>(x);
          UNROLL for (int i = 0; i < TOGETHER; i++) sides[part + i][v] = x[i];
        }
    }
  }
};
