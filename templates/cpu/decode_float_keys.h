/*# Needs cpu/scores.h and the constants of cpu/decode_tile.h. #*/
// ---- q times K in float32, for any format (cpu/decode_float_keys.h)
//
// Lanes are channels. Each decoded vector serves a GROUP of rows, straight from its register.

struct FloatKeys {
  static constexpr int TOKENS = ACCUMULATORS >= 4 * GROUP ? 4 : ACCUMULATORS >= 2 * GROUP ? 2 : 1;  // at a time
  Floats q[ROWS][Q_VECTORS];
  Sides<K> sides;

  INLINE void start(const Args& args, const Tile& tile) {
    const float factor = args.scale * args.k_tensor_scale * sides.UNIT;
    for (int row = 0; row < round_up(tile.rows, GROUP); row++) load_q(q[row], args, tile, row, factor);
  }

  template <class Ahead>
  NOINLINE void score(Scores* scores, int rows, const Tokens<K>& tokens, int vectors, const Ahead& ahead) const {
    for (int row = 0; row < rows; row += GROUP)
      for (int v = 0; v < vectors; v++) {
        Floats dots[GROUP][LANES];
        NO_UNROLL for (int first = 0; first < LANES; first += TOKENS) {
          const int token = v * LANES + first;
          ahead.template prefetch<KEYS / TOKENS>(token / TOKENS);
          Floats sums[GROUP][TOKENS] = {};
          for_steps<K::WIDTH>([&](int channel, auto count) INLINE_LAMBDA {
            Floats k[TOKENS];
            UNROLL for (int t = 0; t < TOKENS; t++)
              k[t] = sides.values<count.VALUE>(tokens.codes[token + t], token + t, channel);
            UNROLL for (int r = 0; r < GROUP; r++)
              UNROLL for (int t = 0; t < TOKENS; t++) add_product(sums[r][t], q[row + r][channel / LANES], k[t]);
          });
          UNROLL for (int r = 0; r < GROUP; r++)
            UNROLL for (int t = 0; t < TOKENS; t++) dots[r][first + t] = sums[r][t];
        }
        NO_UNROLL for (int r = 0; r < GROUP; r++) scores[row + r][v] = sum_of_each(dots[r]);
      }
  }
};
