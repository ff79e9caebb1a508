/*# Needs cpu/words.h and cpu/qk_float.h. #*/
// ---- q times K in 16-bit integers (cpu/qk_words.h)
//
// The packed codes are transposed so that lanes are tokens: no sum across lanes is left, and a block's scale is one
// multiplication for all of them. Scales along tokens go into q before it is rounded.
//
// The rounding moves a score in proportion to q's step and to the key's size. A key tile where that is too much goes to
// the float32 method. A second word for q would not do, since loud scales and biases also cancel each other.

template <class C>
struct WordQK : FloatQK<C> {
  using FloatQK<C>::q, FloatQK<C>::dequantizer;
  using K = typename C::K;
  using W = Words<K>;
  static constexpr int GROUP = C::FRAGMENT_ROWS;
  static constexpr bool ALONG_TOKENS = K::TOKEN_BLOCK > 1;
  static constexpr int TOKEN_BLOCK = Dequantizer<C, K>::TOKEN_BLOCK;
  static constexpr int VECTORS = TOKEN_BLOCK == LANES ? 1 : 2;  // A fragment has this many vectors of tokens.
  // A segment's channels are summed as integers. They have one scale, and are too few to overflow.
  static constexpr int SEGMENT = min(K::HAS_SCALE && !ALONG_TOKENS ? K::CHANNEL_BLOCK : K::WIDTH, 256);
  static constexpr int SEGMENTS = ceil_div(K::WIDTH, SEGMENT), COLUMNS = 4 * W::QUADS;
  static constexpr int STRIDE = max(4 / W::FIELDS, 1);  // A loop's step takes enough columns to hide its overhead.
  static constexpr int TOGETHER = ALONG_TOKENS ? GROUP : 1;  // Rows rounded together hide each other's latency.
  static constexpr int APART = W::channel_of(1, 0);  // The two channels of a pair lie this far apart.
  static constexpr unsigned pair_index(unsigned channel) { return channel / (2 * APART) * APART + channel % APART; }

  struct Query {
    Uints pairs[ceil_div(Q_VECTORS, 2)];
    int starts[SEGMENTS];  // A segment's sum starts here, which centres its fields.
    float sums[SEGMENTS];  // A segment's bias, or the half of its zero, is multiplied by this.
    float step, offset;
    float error;  // This estimates what the rounding adds to the product with a key of 1s and -1s.
  } queries[C::ROWS];

  INLINE void start(const Args& args, const RowTile& tile) {
    FloatQK<C>::start(args, tile);
    if constexpr (!ALONG_TOKENS) round_queries(tile.rows, 0);
  }

  template <class Ahead>
  INLINE void multiply(Scores<C>* scores, int rows, const Tokens<C, K>& tokens, int vectors, const Ahead& ahead) {
    if (multiply_words(scores, rows, tokens, vectors, ahead)) this->add_means(scores, rows, vectors);
    else FloatQK<C>::multiply(scores, rows, tokens, vectors, ahead);
  }

 private:
  // Moves the biases to the fields' centre. Returns the most that a query's step is multiplied by in any channel.
  INLINE float load_scales_and_biases(const Tokens<C, K>& tokens) {
    dequantizer.load(tokens);
    Floats scale = {}, bias = {};
    dequantizer.for_each(tokens, [&](int block, int v) INLINE_LAMBDA {
      if constexpr (W::SHIFT != 0) dequantizer.biases[block][v] += dequantizer.scales[block][v] * W::SHIFT;
      if constexpr (K::HAS_SCALE && !ALONG_TOKENS) scale = maximum(absolute(dequantizer.scales[block][v]), scale);
      if constexpr (K::HAS_BIAS && !ALONG_TOKENS) bias = maximum(absolute(dequantizer.biases[block][v]), bias);
    });
    return K::HAS_SCALE && !ALONG_TOKENS ? max_of_lanes(scale * W::REACH + bias / W::STEP)[0] : W::REACH;
  }

  INLINE bool is_too_coarse(int rows, float reach) const {
    for (int row = 0; row < rows; row++)
      if (queries[row].error * reach > WORD_TOLERANCE) return true;
    return false;
  }

  // Rounds the rows first + R, side by side.
  template <int... R>
  NOINLINE void round_queries(int first, int token_block, Indices<R...>) {
    Floats x[TOGETHER][round_up(Q_VECTORS, 2)], offsets[TOGETHER] = {};
    Ints magnitudes[TOGETHER] = {};
    UNROLL for (int r = 0; r < TOGETHER; r++) x[r][round_up(Q_VECTORS, 2) - 1] = Floats{};
    const auto* rows = q + first;
    for (int v = 0; v < Q_VECTORS; v++)
      UNROLL for (int r = 0; r < TOGETHER; r++) {
        x[r][v] = ALONG_TOKENS ? rows[r][v] * dequantizer.scales[token_block][v] : rows[r][v];
        if constexpr (ALONG_TOKENS && K::HAS_BIAS) offsets[r] += rows[r][v] * dequantizer.biases[token_block][v];
        magnitudes[r] = maximum(magnitudes[r], magnitude(x[r][v]));
      }
    const Grid grids[] = {Grid::under(max_of_lanes(magnitudes[R]))...};
    Query* group = queries + first;
    UNROLL for (int r = 0; r < TOGETHER; r++) {
      group[r].step = grids[r].step[0] * W::STEP, group[r].offset = sum_of_lanes(offsets[r])[0];
      group[r].error = rounding_error(x[r], grids[r]);
    }
    for (int segment = 0, v = 0; segment < SEGMENTS; segment++) {
      Floats sums[TOGETHER] = {};
      for (; v < min((segment + 1) * SEGMENT / LANES, Q_VECTORS); v++)
        UNROLL for (int r = 0; r < TOGETHER; r++) sums[r] += (x[r][v] = grids[r].round(x[r][v])) - ROUNDER;
      UNROLL for (int r = 0; r < TOGETHER; r++) {
        const Floats sum = sum_of_lanes(sums[r]);
        group[r].starts[segment] = Uints(__builtin_convertvector(sum, Ints))[0] * -W::CENTRE;
        group[r].sums[segment] = sum[0] * grids[r].step[0];
      }
    }
    for (int v = 0; v < Q_VECTORS; v += 2)
      UNROLL for (int r = 0; r < TOGETHER; r++) group[r].pairs[v / 2] = paired(x[r][v], x[r][v + 1]);
  }

  INLINE void round_queries(int rows, int token_block) {
    for (int row = 0; row < round_up(rows, GROUP); row += TOGETHER)
      round_queries(row, token_block, typename CountTo<TOGETHER>::type{});
  }

  // Pairs the channels that lie APART in two vectors.
  static INLINE Uints paired(Floats a, Floats b) {
    Floats x[] = {a, b};
    if constexpr (APART < SHUFFLE_RUN && SHUFFLE_RUN < LANES) zip<LANES, SHUFFLE_RUN, 2>(x);
    if constexpr (APART < LANES) unzip<APART < SHUFFLE_RUN ? SHUFFLE_RUN : LANES, APART, 2>(x);
    return pair_of(x[0], x[1]);
  }

  // Each channel's residue has a variance of 1/12. Channels that are alike round the same way, unless scaled apart.
  static INLINE float rounding_error(const Floats* x, const Grid& grid) {
    const float by_chance = grid.step[0] * W::STEP * __builtin_sqrtf(K::WIDTH / 12.0f);
    if constexpr (ALONG_TOKENS) return by_chance;
    Floats drift = {}, outward = {};  // They meet keys of one sign, and keys that have q's signs.
    for (int v = 0; v < Q_VECTORS; v++) {
      const Floats residue = grid.residue(x[v]);
      drift += residue, outward += x[v] < 0 ? -residue : residue;
    }
    const Floats most = maximum(absolute(sum_of_lanes(drift)), absolute(sum_of_lanes(outward)));
    return max(by_chance, most[0] * (W::STEP / 2));
  }

  // Column c is bytes 4c to 4c + 3 of each token's codes.
  static INLINE void transpose_codes(Uints (&columns)[COLUMNS], const char* const* codes) {
    const auto in_order = [](int word) { return word; };
    NO_UNROLL for (int quad = 0; quad < W::QUADS; quad++) {
      const Uints picks = W::spreading(quad, quad, in_order);
      Uints x[4];
      UNROLL for (int i = 0; i < 4; i++) {
        x[i] = load_repeated<4>(codes[i] + W::quad_byte(quad));
//% for place in range(1, target.lanes // 4)
        insert_quad<${place}>(x[i], codes[i + ${4 * place}] + W::quad_byte(quad));
//% endfor
        if constexpr (W::SPARE > 0) x[i] = pick_bytes(x[i], picks);
        x[i] = W::aligned(x[i], in_order);
      }
      transpose_fours(x[0], x[1], x[2], x[3]);
      UNROLL for (int i = 0; i < 4; i++) columns[4 * quad + i] = x[i];
    }
  }

  // Returns whether the scores are fine enough. If not, they are unfinished.
  template <class Ahead>
  NOINLINE bool multiply_words(Scores<C>* scores, int rows, const Tokens<C, K>& tokens, int vectors,
                               const Ahead& ahead) {
    const float reach = load_scales_and_biases(tokens);
    if (!ALONG_TOKENS && is_too_coarse(rows, reach)) return false;
    for (int first = 0; first < vectors; first += VECTORS) {
      Uints columns[VECTORS][COLUMNS];
      NO_UNROLL for (int v = 0; v < VECTORS; v++) transpose_codes(columns[v], tokens.codes + (first + v) * LANES);
      if (ALONG_TOKENS && first * LANES % TOKEN_BLOCK == 0 && !tokens.repeats_scales(first * LANES / TOKEN_BLOCK)) {
        round_queries(rows, first * LANES / TOKEN_BLOCK);
        if (is_too_coarse(rows, reach)) return false;
      }

      for (int row = 0; row < rows; row += GROUP) {
        const Query* group = queries + row;
        UNROLL for (int r = 0; r < GROUP; r++)
          UNROLL for (int v = 0; v < VECTORS; v++) scores[row + r][first + v] = splat(group[r].offset);
        NO_UNROLL for (int segment = 0, column = 0; segment < SEGMENTS; segment++) {
          Ints dots[GROUP][VECTORS];
          UNROLL for (int r = 0; r < GROUP; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) dots[r][v] = group[r].starts[segment] + Ints{};
          const int end = min((segment + 1) * SEGMENT / (2 * W::FIELDS), COLUMNS);
          NO_UNROLL for (; column < end; column += STRIDE) {
            constexpr int STEPS = C::KEYS / (VECTORS * LANES) * COLUMNS / STRIDE;
            if (row == 0) ahead.template prefetch<STEPS>(unsigned(first / VECTORS * COLUMNS + column) / STRIDE);
            UNROLL for (int i = 0; i < STRIDE; i++) add_column(dots, group, columns, column + i);
          }
          UNROLL for (int r = 0; r < GROUP; r++)
            UNROLL for (int v = 0; v < VECTORS; v++)
              add_segment(scores[row + r][first + v], dots[r][v], group[r], segment, first + v);
        }
      }
    }
    return true;
  }

  static INLINE void add_column(Ints (&dots)[GROUP][VECTORS], const Query* group, const Uints (*columns)[COLUMNS],
                                int column) {
    const int64 first = HAS_SPLIT_NIBBLES<K> ? pair_index(W::channel_of(2 * column, 0)) : int64(column) * W::FIELDS;
    UNROLL for (int i = 0; i < W::FIELDS; i++) {
      const int f = W::IS_E2M1 ? i / 2 + i % 2 * 2 : i;  // Fields that share a look-up go together.
      const int64 pair = first + pair_index(W::channel_of(0, f));
      Uints codes[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = W::field(columns[v][column], f);
      UNROLL for (int r = 0; r < GROUP; r++) {
        const Uints query = load_repeated<1>(reinterpret_cast<const uint32*>(group[r].pairs) + pair);
        UNROLL for (int v = 0; v < VECTORS; v++) add_products(dots[r][v], query, codes[v]);
      }
    }
  }

  INLINE void add_segment(Floats& score, Ints dots, const Query& query, int segment, int v) const {
    const int block = K::SCALES_PER_ROW > 1 ? segment : 0;
    Floats x = to_floats(dots) * query.step;
    if constexpr (K::HALF != 0) x -= K::HALF * query.sums[segment];
    if constexpr (K::HAS_BIAS && !ALONG_TOKENS) score += dequantizer.biases[block][v] * query.sums[segment];
    score += K::HAS_SCALE && !ALONG_TOKENS ? x * dequantizer.scales[block][v] : x;
  }
};
