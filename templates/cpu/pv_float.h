/*# Needs cpu/scores.h and cpu/dequantizer.h. #*/
// ---- Weights times V in float32, for any format (cpu/pv_float.h)
//
// Lanes are channels. A fragment is a GROUP of rows by as many channels as fit the registers.

template <class C>
struct FloatPV {
  using V = typename C::V;
  static constexpr int GROUP = C::FRAGMENT_ROWS, VECTORS = ceil_div(V::WIDTH, LANES);
  static constexpr int CHANNELS = LANES * (ACCUMULATORS >= 8 * GROUP ? 8 : ACCUMULATORS >= 4 * GROUP ? 4 : 2);

  Floats sums[C::ROWS][VECTORS];
  Dequantizer<C, V> dequantizer;

  INLINE void start(int rows) { __builtin_memset(sums, 0, round_up(rows, GROUP) * sizeof sums[0]); }

  INLINE void rescale(int row, float factor) {
    for (Floats& sum : sums[row]) sum *= factor;
  }

  template <class Ahead>
  NOINLINE void multiply(const Scores<C>* weights, int rows, const Tokens<C, V>& tokens, int vectors,
                         const Ahead& ahead) {
    constexpr int FRAGMENTS = ceil_div(V::WIDTH, CHANNELS), STEPS = C::KEYS / LANES;
    dequantizer.load(tokens);
    for (int row = 0; row < rows; row += GROUP)
      for_steps<V::WIDTH, CHANNELS>([&](int channel, auto width) INLINE_LAMBDA {
        constexpr int COUNT = ceil_div(width.VALUE, LANES), LAST = (COUNT - 1) * LANES;
        Floats added[GROUP][COUNT] = {};
        for (int v = 0; v < vectors; v++) {
          ahead.template prefetch<FRAGMENTS * STEPS>(channel / CHANNELS * STEPS + v);
          NO_UNROLL for (int token = v * LANES; token < (v + 1) * LANES; token++) {
            const char* codes = tokens.codes[token];
            Floats x[COUNT];
            UNROLL for (int c = 0; c < COUNT - 1; c++) x[c] = dequantizer.values(codes, token, channel + c * LANES);
            x[COUNT - 1] = dequantizer.values(codes, token, channel + LAST, Constant<width.VALUE - LAST>{});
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

  INLINE void write(Floats* out, int row, float inverse_sum, float tensor_scale) const {
    for (int v = 0; v < VECTORS; v++) out[v] = sums[row][v] * inverse_sum * dequantizer.FACTOR * tensor_scale;
  }
};
