/*# Needs cpu/scores.h and cpu/dequantizer.h. #*/
// ---- q times K in float32, for any format (cpu/qk_float.h)
//
// Lanes are channels. Each decoded vector serves a GROUP of rows, straight from its register.

template <class C>
struct FloatQK {
  using K = typename C::K;
  static constexpr int GROUP = C::FRAGMENT_ROWS, STEP = 32;
  // A fragment is a GROUP of rows by this many tokens.
  static constexpr int TOKENS = ACCUMULATORS >= 4 * GROUP ? 4 : ACCUMULATORS >= 2 * GROUP ? 2 : 1;
  static constexpr bool SCALES_SCORES = Dequantizer<C, K>::IS_SEPARABLE && K::SCALES_PER_ROW == 1;

  Floats q[C::ROWS][Q_VECTORS];
  Dequantizer<C, K> dequantizer;

  INLINE void start(const Args& args, const RowTile& tile) {
    const float factor = args.scale * C::k(args, tile).scale * dequantizer.FACTOR;
    for (int row = 0; row < round_up(tile.rows, GROUP); row++) {
      load_q(q[row], args, tile, row, factor);
      if constexpr (K::IS_ROTATED) rotate<K::WIDTH>(q[row]);
    }
  }

  template <class Ahead>
  NOINLINE void multiply(Scores<C>* scores, int rows, const Tokens<C, K>& tokens, int vectors, const Ahead& ahead) {
    dequantizer.load(tokens);
    Elements<K> elements[TOKENS];  // Each fragment prepares those of the next.
    const auto prepare = [&](int token, int channel, auto count) INLINE_LAMBDA {
      UNROLL for (int t = 0; t < TOKENS; t++) elements[t].prepare((tokens.codes + token)[t], channel, count);
    };
    for_steps<K::WIDTH, STEP>([&](int channel, auto count) INLINE_LAMBDA { prepare(0, channel, count); });
    for (int row = 0; row < rows; row += GROUP)
      for (int v = 0; v < vectors; v++) {
        Floats dots[GROUP][LANES];
        NO_UNROLL for (int first = 0; first < LANES; first += TOKENS) {
          const int token = v * LANES + first, next = token + TOKENS < vectors * LANES ? token + TOKENS : 0;
          ahead.template prefetch<C::KEYS / TOKENS>(token / TOKENS);
          Floats sums[GROUP][TOKENS] = {};
          for_steps<K::WIDTH, STEP>([&](int channel, auto count) INLINE_LAMBDA {
            const char* const* codes = tokens.codes + token;
            const Floats* queries = q[row] + unsigned(channel) / LANES;
            constexpr int COUNT = ceil_div(count.VALUE, LANES);
            UNROLL for (int c = 0; c < COUNT; c++) {
              Floats k[TOKENS];
              UNROLL for (int t = 0; t < TOKENS; t++) {
                k[t] = elements[t].vector(codes[t], channel, count, c);
                if constexpr (!SCALES_SCORES) k[t] = dequantizer.scaled(k[t], token + t, channel, c);
              }
              UNROLL for (int r = 0; r < GROUP; r++)
                UNROLL for (int t = 0; t < TOKENS; t++) add_product(sums[r][t], queries[r * Q_VECTORS + c], k[t]);
            }
            prepare(next, channel, count);
          });
          UNROLL for (int r = 0; r < GROUP; r++)
            UNROLL for (int t = 0; t < TOKENS; t++) dots[r][first + t] = sums[r][t];
        }
        NO_UNROLL for (int r = 0; r < GROUP; r++) {
          scores[row + r][v] = sum_of_each(dots[r]);
          if constexpr (SCALES_SCORES) scores[row + r][v] *= dequantizer.scales[0][v];
        }
      }
    add_means(scores, rows, vectors);
  }

  // A block's mean meets q once, so that however loud it is, it costs the keys no precision.
  INLINE void add_means(Scores<C>* scores, int rows, int vectors) const {
    constexpr int EACH = Dequantizer<C, K>::MEAN_VECTORS;
    if constexpr (K::MEAN_BLOCK > 0)
      for (int first = 0; first < vectors; first += EACH)
        for (int row = 0; row < rows; row++) {
          Floats dot = {};
          for (int v = 0; v < Q_VECTORS; v++) dot += q[row][v] * dequantizer.means[first / EACH][v];
          dot = sum_of_lanes(dot);
          for (int v = first; v < min(first + EACH, vectors); v++) scores[row][v] += dot;
        }
  }
};
