/*# Needs cpu/gemm.h, cpu/scores.h and cpu/dequantizer.h. #*/
// ---- Prefill's products in floating point (cpu/prefill_float.h)
//
// Each key tile is dequantized once into a buffer, from which a product broadcasts. `first` is a fragment's first
// vector of rows, and it has VECTORS of them.

// The scores or weights of a vector of rows. An odd length spreads a fragment's over the cache's sets.
template <class C> using RowScores = Floats[C::KEYS + 1];

template <class C>
struct FloatTileQK {
  using K = typename C::K;
  using Dot = typename C::Dot;
  static constexpr int DEPTH = Dot::DEPTH, STEPS = round_up(Q_VECTORS, DEPTH) * LANES / DEPTH;
  // Rotating q rounds it. That is harmless only in a wider type than its own, so otherwise the keys are turned back.
  static constexpr bool ROTATES_Q = K::IS_ROTATED && DEPTH == 1 && Spec::Q_TYPE != Type::FLOAT32;
  static constexpr bool TURNS_K_BACK = K::IS_ROTATED && !ROTATES_Q;
  static constexpr int PITCH = (STEPS / LANES | 1) * LANES;

  Floats q[C::ROWS / LANES][STEPS], keys[C::KEYS][PITCH / LANES];
  Dequantizer<C, K> dequantizer;
  float late_factor;  // This is the part of the scale that q has not taken.

  NOINLINE void start(const Args& args, const RowTile& tile, bool /* may_round */) {
    float factor = args.scale * C::k(args, tile).scale * dequantizer.FACTOR;
    if constexpr (DEPTH > 1) {  // Under a power of two, q stays exact in bfloat16.
      const float power = max(Floats(Ints(splat(factor)) & 0x7f800000)[0], 0x1p-126f);
      late_factor = factor / power, factor = power;
    }
    for (int n = 0; n < ceil_div(tile.rows, LANES); n++) {
      Floats rows[LANES][STEPS * DEPTH / LANES];
      NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
        if constexpr (Q_VECTORS % DEPTH != 0) rows[lane][Q_VECTORS] = Floats{};
        load_q(rows[lane], args, tile, n * LANES + lane, factor);
        if constexpr (ROTATES_Q) rotate<K::WIDTH>(rows[lane]);
      }
      NO_UNROLL for (int c = 0; c < STEPS / LANES; c++) {
        Floats square[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++) square[lane] = Dot::pack(rows[lane] + c * DEPTH);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) q[n][c * LANES + i] = square[i];
      }
    }
  }

  NOINLINE void load(const Tokens<C, K>& k, Span tokens) {
    dequantizer.load(k);
    for (int token = tokens.begin; token < tokens.end; token++) {
      const char* codes = k.codes[token];
      Floats turned[Q_VECTORS];
      if constexpr (TURNS_K_BACK) {
        for (int c = 0; c < Q_VECTORS; c++) turned[c] = dequantizer.values(codes, token, c * LANES);
        rotate_back<K::WIDTH>(turned);
      }
      const auto key = [&](int channel, auto width) INLINE_LAMBDA {
        return TURNS_K_BACK ? turned[channel / LANES] : dequantizer.values(codes, token, channel, width);
      };
      for_steps<K::WIDTH, DEPTH * LANES>([&](int channel, auto width) INLINE_LAMBDA {
        Floats x[2] = {key(channel, Constant<min(width.VALUE, LANES)>{})};
        if constexpr (width.VALUE > LANES) x[1] = key(channel + LANES, Constant<width.VALUE - LANES>{});
        keys[token][channel / (DEPTH * LANES)] = Dot::pack(x);
      });
    }
  }

  template <int VECTORS>
  NOINLINE void multiply(RowScores<C>* scores, int first, Span tokens, const Tokens<C, K>* ahead) {
    // After a loud channel each addition rounds coarsely, so a chain of them has at most this many steps.
    constexpr int CHAIN = Spec::Q_TYPE == Type::FLOAT32 ? 64 : 128, USED = DEPTH > 1 ? STEPS : round_up(K::WIDTH, 2);
    for (int token = tokens.begin; token < tokens.end; token += COLUMNS) {
      if (ahead) ahead->template prefetch<C::KEYS / COLUMNS>(token / COLUMNS);
      NO_UNROLL for (int step = 0; step < USED; step += CHAIN) {
        Floats dots[VECTORS][COLUMNS] = {};
        const int end = USED % CHAIN ? min(step + CHAIN, USED) : step + CHAIN;
        gemm<Dot, PITCH, 1>(dots, q + first, floats_of(keys[token]), step, end);
        const auto for_dots = [&](auto visit) INLINE_LAMBDA {
          UNROLL for (int n = 0; n < VECTORS; n++)
            UNROLL for (int i = 0; i < COLUMNS; i++)
              visit(scores[n][token + i], DEPTH > 1 ? dots[n][i] * late_factor : dots[n][i]);
        };
        if (step == 0) for_dots([](Floats& score, Floats dot) INLINE_LAMBDA { score = dot; });
        else for_dots([](Floats& score, Floats dot) INLINE_LAMBDA { score += dot; });
      }
    }
  }
};

template <class C>
struct FloatTilePV {
  using V = typename C::V;
  using Dot = typename C::Dot;
  static constexpr int DEPTH = Dot::DEPTH, STEPS = ceil_div(V::WIDTH, COLUMNS);
  // Pairs run along channels in K and along tokens in V, so only unpacked values can share a buffer.
  static constexpr bool SHARES_KEYS = Spec::V_IN_K && DEPTH == 1;
  static constexpr int PITCH = SHARES_KEYS ? FloatTileQK<C>::PITCH : (V_VECTORS | 1) * LANES;

  Floats sums[C::ROWS / LANES][V_VECTORS * LANES], own_values[SHARES_KEYS ? 1 : C::KEYS / DEPTH][PITCH / LANES];
  const float* values;
  Dequantizer<C, V> dequantizer;

  INLINE void start(int vectors, bool /* may_round */) { __builtin_memset(sums, 0, vectors * sizeof sums[0]); }
  INLINE bool is_fine(int /* vectors */) const { return true; }

  NOINLINE void load(const Tokens<C, V>& v, Span tokens, const FloatTileQK<C>& qk) {
    values = floats_of(SHARES_KEYS ? +qk.keys[0] : +own_values[0]);
    if constexpr (!SHARES_KEYS) {
      dequantizer.load(v);
      for (int token = tokens.begin; token < tokens.end; token += DEPTH)
        for_steps<V::WIDTH>([&](int channel, auto width) INLINE_LAMBDA {
          Floats x[DEPTH];
          UNROLL for (int i = 0; i < DEPTH; i++)
            x[i] = dequantizer.values(v.codes[token + i], token + i, channel, width);
          own_values[token / DEPTH][channel / LANES] = Dot::pack(x);
        });
    }
  }

  template <int VECTORS>
  NOINLINE void multiply(RowScores<C>* weights, const Floats* rescale, int first, Span tokens,
                         const Tokens<C, V>* ahead) {
    if constexpr (DEPTH > 1)
      for (int n = 0; n < VECTORS; n++)
        for (int token = tokens.begin; token < tokens.end; token += DEPTH)
          weights[n][token / DEPTH] = Dot::pack(weights[n] + token);
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
      if (ahead) ahead->template prefetch<STEPS>(step);
      Floats added[VECTORS][COLUMNS] = {};
      gemm<Dot, 1, PITCH>(added, weights, values + step * COLUMNS, tokens.begin / DEPTH, tokens.end / DEPTH);
      UNROLL for (int n = 0; n < VECTORS; n++)
        UNROLL for (int i = 0; i < COLUMNS; i++) {
          Floats& sum = sums[first + n][step * COLUMNS + i];
          sum = sum * rescale[n] + added[n][i];
        }
    }
  }
};
