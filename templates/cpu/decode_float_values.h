/*# Needs the constants of cpu/decode_tile.h. #*/
// ---- Weights times V in float32, for any format (cpu/decode_float_values.h)

struct FloatValues {
  static constexpr int SPAN = ACCUMULATORS >= 8 * GROUP ? 8 : ACCUMULATORS >= 4 * GROUP ? 4 : 2;  // vectors at a time
  static constexpr int PASSES = ceil_div(V::WIDTH, SPAN * LANES), VECTORS = ceil_div(V::WIDTH, LANES);
  Floats sums[ROWS][VECTORS];
  Sides<V> sides;

  INLINE void load_sides(const Args& args, const Tile& tile, const Tokens<V>& tokens) {
    sides.load(args, tile, tokens);
  }

  template <class Ahead>
  NOINLINE void add(const Scores* weights, int rows, const Tokens<V>& tokens, int vectors, const Ahead& ahead) {
    for (int row = 0; row < rows; row += GROUP)
      for_steps<V::WIDTH, SPAN * LANES>([&](int channel, auto width) INLINE_LAMBDA {
        constexpr int COUNT = ceil_div(width.VALUE, LANES), LAST = width.VALUE - (COUNT - 1) * LANES;
        Floats added[GROUP][COUNT] = {};
        for (int v = 0; v < vectors; v++) {
          ahead.template prefetch<PASSES * KEYS / LANES>(channel / (SPAN * LANES) * (KEYS / LANES) + v);
          NO_UNROLL for (int token = v * LANES; token < (v + 1) * LANES; token++) {
            const char* codes = tokens.codes[token];
            Floats x[COUNT];
            UNROLL for (int c = 0; c < COUNT - 1; c++) x[c] = sides.values(codes, token, channel + c * LANES);
            x[COUNT - 1] = sides.values<LAST>(codes, token, channel + (COUNT - 1) * LANES);
            UNROLL for (int r = 0; r < GROUP; r++) {
              const Floats weight = splat(floats_of(weights[row + r])[token]);
              UNROLL for (int c = 0; c < COUNT; c++) add_product(added[r][c], weight, x[c]);
            }
          }
        }
        UNROLL for (int r = 0; r < GROUP; r++)
          UNROLL for (int c = 0; c < COUNT; c++) sums[row + r][channel / LANES + c] += added[r][c];
      });
  }

  INLINE void write(Floats* mean, int row, float inverse_total) const {
    for (int v = 0; v < VECTORS; v++) mean[v] = sums[row][v] * inverse_total * sides.UNIT;
  }
};
