/*# Needs cpu/tokens.h and common/rotation.h. #*/
// ---- A key tile's scales and biases (cpu/dequantizer.h)
//
// They are held as floats, such that value / ELEMENT_FACTOR = element * scale + bias. They are indexed
// [block][token], or [block][channel] where blocks run along tokens. A centred format adds a mean, and a rotated one
// stays in its own basis.

template <class C, class F>
struct Dequantizer {
  static constexpr int TOKEN_BLOCK = shared_in_tile(F::TOKEN_BLOCK), MEAN_BLOCK = shared_in_tile(F::MEAN_BLOCK);
  static constexpr bool ALONG_TOKENS = TOKEN_BLOCK > 1;
  static constexpr int BLOCKS = ALONG_TOKENS ? ceil_div(C::KEYS, TOKEN_BLOCK) : max(F::SCALES_PER_ROW, 1);
  static constexpr int VECTORS = ceil_div(ALONG_TOKENS ? F::WIDTH : C::KEYS, LANES);
  // `values` leaves this out, for the caller to fold into a factor that it applies anyway.
  static constexpr float FACTOR = ELEMENT_FACTOR<F> * (F::HAS_SCALE ? 1 : F::GAIN);
  // Whether a product may take the elements alone, and a token's scale apart. E4M3's are below 2 once over FACTOR,
  // so neither part leaves the range of float32 sooner than the values do.
  static constexpr bool IS_SEPARABLE = F::ELEMENT == Element::E4M3 && F::HAS_SCALE && !F::HAS_BIAS && !ALONG_TOKENS;
  static constexpr bool IS_CENTRED = MEAN_BLOCK > 0;
  // A tile has this many means, each for this many vectors of tokens.
  static constexpr int MEANS = IS_CENTRED ? ceil_div(C::KEYS, shared_in_tile(F::TOKEN_UNIT)) : 1;
  static constexpr int MEAN_VECTORS = C::KEYS / MEANS / LANES;

  Floats scales[BLOCKS][VECTORS], biases[F::HAS_BIAS ? BLOCKS : 1][VECTORS];
  Floats means[MEANS][IS_CENTRED ? F::WIDTH / LANES : 1];

  NOINLINE void load(const Tokens<C, F>& tokens) {
//% if has.scales
    if constexpr (F::RECORD_BYTES != 0) {
      gather_records(tokens);
    } else {
      if constexpr (F::HAS_SCALE) gather<false>(scales, tokens);
      if constexpr (F::HAS_BIAS) gather<true>(biases, tokens);
    }
//% if has.means
    if constexpr (IS_CENTRED) load_means(tokens);
//% else
    static_assert(!IS_CENTRED);
//% endif
    if constexpr (F::HAS_SCALE && (F::GAIN != 1 || (F::HAS_BIAS && ELEMENT_FACTOR<F> != 1)))
      for_each(tokens, [&](int block, int v) INLINE_LAMBDA {
        scales[block][v] *= F::GAIN;
        if constexpr (F::HAS_BIAS) biases[block][v] /= ELEMENT_FACTOR<F>;
      });
//% else
    static_assert(!F::HAS_SCALE && !F::HAS_BIAS && !IS_CENTRED);
//% endif
  }

  // Calls visit(block, v) for each vector that `load` has filled.
  template <class Visit>
  static INLINE void for_each(const Tokens<C, F>& tokens, Visit visit) {
    const int blocks = ALONG_TOKENS ? ceil_div(tokens.vectors() * LANES, TOKEN_BLOCK) : BLOCKS;
    const int vectors = ALONG_TOKENS ? VECTORS : tokens.vectors();
    for (int block = 0; block < blocks; block++)
      _Pragma("GCC unroll 2") for (int v = 0; v < vectors; v++) visit(block, v);
  }

  // A token's values from `channel` on, over FACTOR. Lanes from COUNT on are finite.
  template <int COUNT = LANES>
  INLINE Floats values(const char* codes, int token, int channel, Constant<COUNT> = {}) const {
    return with_mean(scaled(load_elements<F, COUNT>(codes, channel), token, channel), token, channel);
  }

  INLINE Floats with_mean(Floats x, int token, int channel) const {
    if constexpr (IS_CENTRED) return unfused(x) + means[unsigned(token) / MEAN_BLOCK][channel / LANES];
    else return x;
  }

  // The values of some elements, less any mean. They are vector v of a step of channels, which begins at `channel`.
  INLINE Floats scaled(Floats elements, int token, int channel, int v = 0) const {
    if constexpr (!F::HAS_SCALE) return elements;
    const Floats product = elements * pick(scales, token, channel, v);
    if constexpr (!F::HAS_BIAS) return product;
    // The format rounds the product, so that a bias can cancel it exactly. Under a 16-bit scale it is exact anyway.
    return (F::SCALE == Type::FLOAT32 ? unfused(product) : product) + pick(biases, token, channel, v);
  }

 private:
  static INLINE Floats pick(const Floats (*table)[VECTORS], unsigned token, unsigned channel, int v) {
    if constexpr (ALONG_TOKENS) return (table[token / TOKEN_BLOCK] + channel / LANES)[v];
    else if constexpr (BLOCKS == 1) return splat(floats_of(*table)[token]);
    else return splat(floats_of((table + channel / F::CHANNEL_BLOCK)[v * LANES / F::CHANNEL_BLOCK])[token]);
  }

//% if has.means
  // This also gives the relative scales their units. A block with no present token may hold anything, and is not read.
  INLINE void load_means(const Tokens<C, F>& tokens) {
    using Stored = BlockMean<F::WIDTH>;
    if (tokens.has_gaps()) __builtin_memset(means, 0, sizeof means);
    for (int i = 0; i < tokens.page_count; i++) {
      const auto& page = tokens.pages[i];
      const char* row = page.rows[1];
      for (int block = page.token / MEAN_BLOCK; block * MEAN_BLOCK < page.token + page.count; block++) {
        const float step = qgen::load<float>(row + __builtin_offsetof(Stored, step)) / ELEMENT_FACTOR<F>;
        const float unit = qgen::load<float>(row + __builtin_offsetof(Stored, scale_unit));
        for (int v = 0; v < F::WIDTH / LANES; v++)
          means[block][v] = to_floats(load_widened<Ints, int8>(row + v * LANES)) * step;
        for (int v = block * MEAN_VECTORS; v < min((block + 1) * MEAN_VECTORS, tokens.vectors()); v++)
          scales[0][v] *= unit;
        row += tokens.strides[1];
      }
    }
  }

//% endif
//% if has.scales
  // There is a row for each block of tokens. This clears those that no present token fills.
  template <class Row>
  static INLINE void clear_gaps(Row* rows, const Tokens<C, F>& tokens) {
    if (!tokens.has_gaps()) return;
    const int begin = tokens.present.begin / TOKEN_BLOCK;
    const int end = Spec::KEY_BLOCKS && !ALONG_TOKENS ? 0 : ceil_div(tokens.present.end, TOKEN_BLOCK);
    const int all = ceil_div(tokens.vectors() * LANES, TOKEN_BLOCK);
    if (begin > 0) __builtin_memset(rows, 0, begin * sizeof(Row));
    if (end < all) __builtin_memset(rows + end, 0, (all - end) * sizeof(Row));
  }

  // A record's scale and bias lie side by side, so they are copied as one.
  INLINE void gather_records(const Tokens<C, F>& tokens) {
    constexpr int PARTS = 1 + F::HAS_BIAS, BYTES = PARTS * F::SCALE_BYTES;
    alignas(CACHE_LINE) char copies[BLOCKS][C::KEYS][BYTES];
    NO_UNROLL for (int64 first = 0, end = tokens.vectors() * LANES; first < end; first += 4) {
      const char* rows[4];
      UNROLL for (int i = 0; i < 4; i++) rows[i] = tokens.codes[first + i];
      _Pragma("GCC unroll 4") for (int block = 0; block < BLOCKS; block++)
        UNROLL for (int i = 0; i < 4; i++)
          __builtin_memcpy(copies[block][first + i], rows[i] + scale_byte<F>(block), BYTES);
    }
    NO_UNROLL for (int block = 0; block < BLOCKS; block++)
      for (int v = 0, vectors = tokens.vectors(); v < vectors; v++) {
        Floats x[PARTS];
        UNROLL for (int i = 0; i < PARTS; i++)
          x[i] = load_scales<F::SCALE>(copies[block][v * LANES] + i * LANES * F::SCALE_BYTES);
        deinterleave<PARTS>(x);
        scales[block][v] = x[0];
        if constexpr (F::HAS_BIAS) biases[block][v] = x[1];
      }
  }

  template <bool IS_BIAS>
  static INLINE void gather(Floats (&table)[BLOCKS][VECTORS], const Tokens<C, F>& tokens) {
    constexpr int BYTES = F::SCALE_BYTES;
    const int64 stride = tokens.strides[IS_BIAS];
    const auto for_pages = [&](auto visit) INLINE_LAMBDA {
      for (int i = 0; i < tokens.page_count; i++)
        visit(tokens.pages[i].token, tokens.pages[i].count, tokens.pages[i].rows[IS_BIAS]);
    };
    if constexpr (ALONG_TOKENS) {
      clear_gaps(table, tokens);
      for_pages([&](int token, int count, const char* row) INLINE_LAMBDA {
        for (int block = token / TOKEN_BLOCK; block * TOKEN_BLOCK < token + count; block++, row += stride)
          for_steps<F::WIDTH>([&](int channel, auto width) INLINE_LAMBDA {
            table[block][channel / LANES] = load_scales<F::SCALE, width.VALUE>(row + channel * BYTES);
          });
      });
    } else {
      // A token's few scales are copied together and parted by shuffles. Any other number is parted one by one.
      constexpr int TOGETHER = 8 % BLOCKS == 0 ? BLOCKS : 1, PLANES = BLOCKS / TOGETHER;
      alignas(CACHE_LINE) char copies[PLANES][C::KEYS][TOGETHER * BYTES];
      const auto copy = [&](int token, const char* row) INLINE_LAMBDA {
        UNROLL for (int plane = 0; plane < PLANES; plane++)
          __builtin_memcpy(copies[plane][token], row + scale_byte<F, IS_BIAS>(plane), TOGETHER * BYTES);
      };
      for (auto& plane : copies) clear_gaps(plane, tokens);
      for_pages([&](int token, int count, const char* row) INLINE_LAMBDA {
        int i = 0;
        if (PLANES == 1 && stride == BLOCKS * BYTES)
          for (; i + 16 <= count; i += 16)
            __builtin_memcpy(copies[0][token + i], row + i * BLOCKS * BYTES, 16 * BLOCKS * BYTES);
        for (; i < count; i++) copy(token + i, row + i * stride);
      });
      NO_UNROLL for (int plane = 0; plane < PLANES; plane++)
        for (int v = 0, vectors = tokens.vectors(); v < vectors; v++) {
          Floats x[TOGETHER];
          UNROLL for (int i = 0; i < TOGETHER; i++)
            x[i] = load_scales<F::SCALE>(copies[plane][v * LANES] + i * LANES * BYTES);
          if constexpr (TOGETHER == LANES) transpose(x);
          else deinterleave<TOGETHER>(x);
          UNROLL for (int i = 0; i < TOGETHER; i++) table[plane + i][v] = x[i];
        }
    }
  }
//% endif
};
