/*# Needs cpu/scores.h and cpu/dequantizer.h. #*/
// ---- Weights times V in float32, for any format (cpu/pv_float.h)
//
// Lanes are channels. A fragment is a GROUP of rows by as many channels as fit the registers.

template <class C>
struct FloatPV {
  using V = typename C::V;
  static constexpr int GROUP = C::FRAGMENT_ROWS, VECTORS = ceil_div(V::WIDTH, LANES);
  static constexpr int CHANNELS = LANES * (ACCUMULATORS >= 8 * GROUP ? 8 : ACCUMULATORS >= 4 * GROUP ? 4 : 2);
  static constexpr int TOKENS = IS_FP8<V> ? LANES : 2;  // These are prepared together.
  static constexpr bool SCALES_WEIGHTS = Dequantizer<C, V>::IS_SEPARABLE && V::MEAN_BLOCK == 0 &&
                                         (V::SCALES_PER_ROW == 1 || V::CHANNEL_BLOCK % CHANNELS == 0);

  Floats sums[C::ROWS][VECTORS];
  Scores<C> scaled_weights[GROUP];
  Dequantizer<C, V> dequantizer;

  INLINE void start(int rows) { __builtin_memset(sums, 0, round_up(rows, GROUP) * sizeof sums[0]); }

  INLINE void rescale(int row, float factor) {
    for (Floats& sum : sums[row]) sum *= factor;
  }

  INLINE void scale_weights(const Scores<C>* weights, int block, int vectors) {
    for (int v = 0; v < vectors; v++)
      UNROLL for (int r = 0; r < GROUP; r++) scaled_weights[r][v] = weights[r][v] * dequantizer.scales[block][v];
  }

  template <class Ahead>
  NOINLINE void multiply(const Scores<C>* weights, int rows, const Tokens<C, V>& tokens, int vectors,
                         const Ahead& ahead) {
    constexpr int FRAGMENTS = ceil_div(V::WIDTH, CHANNELS), STEPS = C::KEYS / LANES;
    dequantizer.load(tokens);
    for (int row = 0; row < rows; row += GROUP)
      for_steps<V::WIDTH, CHANNELS>([&](int channel, auto width) INLINE_LAMBDA {
        constexpr int COUNT = ceil_div(width.VALUE, LANES);
        if constexpr (SCALES_WEIGHTS)
          if (channel % V::CHANNEL_BLOCK == 0) scale_weights(weights + row, channel / V::CHANNEL_BLOCK, vectors);
        const Scores<C>* group = SCALES_WEIGHTS ? scaled_weights : weights + row;
        Floats added[GROUP][COUNT] = {};
        for (int64 v = 0; v < vectors; v++) {
          ahead.template prefetch<FRAGMENTS * STEPS>(channel / CHANNELS * STEPS + v);
          const char* const* codes = tokens.codes + v * LANES;
          NO_UNROLL for (int64 first = 0; first < LANES; first += TOKENS) {
            Elements<V> elements[TOKENS];
            UNROLL for (int t = 0; t < TOKENS; t++) elements[t].prepare(codes[first + t], channel, width);
            UNROLL for (int t = 0; t < TOKENS; t++) {
              const int token = v * LANES + (V::TOKEN_BLOCK > 1 ? 0 : first + t);  // Shared scales stay in registers.
              Floats x[COUNT];
              UNROLL for (int c = 0; c < COUNT; c++) {
                x[c] = elements[t].vector(codes[first + t], channel, width, c);
                if constexpr (!SCALES_WEIGHTS) x[c] = dequantizer.scaled(x[c], token, channel, c);
                x[c] = dequantizer.with_mean(x[c], v * LANES, channel + c * LANES);
              }
              UNROLL for (int r = 0; r < GROUP; r++) {
                const Floats weight = splat(floats_of(group[r] + v)[first + t]);
                UNROLL for (int c = 0; c < COUNT; c++) add_product(added[r][c], weight, x[c]);
              }
            }
          }
        }
        UNROLL for (int r = 0; r < GROUP; r++)
          UNROLL for (int c = 0; c < COUNT; c++) sums[row + r][channel / LANES + c] += added[r][c];
      });
  }

  INLINE void write(Floats* out, int row, float inverse_sum, float tensor_scale) const {
    for (int v = 0; v < VECTORS; v++) out[v] = sums[row][v] * inverse_sum * dequantizer.FACTOR * tensor_scale;
  }
};
