/*# Needs cpu/prefill_float.h and cpu/words.h. #*/
// ---- Prefill's products in 16-bit integers (cpu/prefill_words.h)
//
// These take any format. Each token is dequantized, and rounded again to a step of its own, under which its Euclidean
// norm is WORD. So no product with a row of q or of weights can overflow, and its error follows from the steps alone.
// Where that error is too large, the floating-point products take over.

constexpr float WORD = 32700;  // A little of the range is left for what rounding adds to a norm.

struct WordDot {
  using Sums = Ints;
  static constexpr int SCRATCH = 1;
  static INLINE Floats broadcast(const float* pair) { return Floats(load_repeated<1>(pair)); }
  static INLINE void add(Ints& sum, Floats a, Floats b) { add_products(sum, Uints(a), Uints(b)); }

  static INLINE void add_from(Ints& sum, const Floats* a, Floats b) {
    Ints products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+" VREG(sum), "=" VREG(products) : VREG(b), "m"(*a));
  }
};

// Values that are alike would round the same way, and their errors would add up. So each of 64 neighbours is raised by
// another 64th of a step and then rounded down, which is right on average and keeps zeros. That is called dithering.
struct Dither {
  static constexpr int PERIOD = 64;
  static constexpr float VARIANCE = 1.0f / 6;  // This is the error's, in steps. Half of it is the dither's own.

  static constexpr float fraction(int i) { return i * 39 % PERIOD / float(PERIOD); }

  // A sum with one of these has six bits of fraction, and above them a word.
  float addends[PERIOD];

  constexpr Dither() : addends() {
    for (int i = 0; i < PERIOD; i++) addends[i] = 0x1.8p17f + fraction(i);
  }

  INLINE Floats at(unsigned i) const { return splat(addends[i % PERIOD]); }
  INLINE Floats from(unsigned i) const { return load<Floats>(addends + i % PERIOD); }
};
constexpr Dither DITHER;

// A pair of words in each lane, from two such sums.
INLINE Floats pack_words(Floats low, Floats high) {
  const auto pick = [](int i) { return i + i % 2 * 2 * LANES; };
  return Floats(shuffle(Vec<uint16>(Uints(low) >> 6), Vec<uint16>(Uints(high) << 10), pick));
}

// The floor stands for any squares that were flushed to zero.
INLINE Floats norm_from(Floats squares) { return square_root(squares + 0x1p-100f); }

// Dequantizes LANES tokens from `first` on into rows that end in zeros, and returns their steps.
template <class C, class F, int VECTORS>
INLINE Floats load_rows(Floats (&rows)[LANES][VECTORS], const Dequantizer<C, F>& dequantizer,
                        const Tokens<C, F>& tokens, int first) {
  Floats squares[LANES];
  NO_UNROLL for (int i = 0; i < LANES; i++) {
    const char* codes = tokens.codes[first + i];
    Floats* row = rows[i];
    Floats sum = {}, other = {};  // They take turns, since each sum must wait for the one before.
    row[VECTORS - 1] = Floats{};
    for_steps<F::WIDTH, LANES, USUAL_HEAD>([&](int channel, auto width) INLINE_LAMBDA {
      Floats x = dequantizer.values(codes, first + i, channel, width);
      if constexpr (width.VALUE < LANES) x = lane_index() < width.VALUE ? x : Floats{};
      const Floats next = other + x * x;
      row[channel / LANES] = x, other = sum, sum = next;
    });
    squares[i] = sum + other;
  }
  return norm_from(sum_of_each(squares)) * (1 / WORD);
}

// A key tile whose scores would be too coarse is multiplied in floating point.
template <class C>
struct WordTileQK : FloatTileQK<C> {
  using Exact = FloatTileQK<C>;
  using K = typename C::K;
  static constexpr int VECTORS = round_up(Q_VECTORS, 2), STEPS = VECTORS / 2 * LANES, PITCH = (VECTORS / 2 | 1) * LANES;
  static constexpr float DEVIATIONS = 2.5f;  // A score's error must be tolerable at this many times its usual size.

  Floats q_pairs[C::ROWS / LANES][STEPS], q_steps[C::ROWS / LANES];
  Ints starts[C::ROWS / LANES];  // A row's sums start here, which takes K's dither out again.
  Floats key_pairs[C::KEYS][PITCH / LANES], key_steps[C::KEYS / LANES];
  float error;  // This estimates the largest error of a score, for a key whose step is 1.
  bool is_rounded;  // Whether the key tile is in words.

  NOINLINE void start(const Args& args, const RowTile& tile, bool may_round) {
    Exact::start(args, tile, may_round);
    Ints errors = {};
    for (int n = 0; n < ceil_div(tile.rows, LANES); n++) {
      const Floats* q = Exact::q[n];
      Floats squares = {}, amax = {}, dithered = {};
      for (int c = 0; c < K::WIDTH; c++) {
        squares += q[c] * q[c], amax = maximum(absolute(q[c]), amax);
        dithered += q[c] * (DITHER.at(c) - (DITHER.at(0) + 0.5f));
      }
      // The product may have one more bit than two words, so q's norm may be twice K's.
      const Floats step = q_steps[n] = maximum(amax, norm_from(squares) / 2) * (1 / WORD), inverse = 1 / step;
      const auto rounded = [&](int c) { return (c < K::WIDTH ? q[c] * inverse : Floats{}) + DITHER.at(c); };
      for (int i = 0; i < STEPS; i++) {
        const int c = i / LANES * 2 * LANES + i % LANES;
        q_pairs[n][i] = pack_words(rounded(c), rounded(c + LANES));
      }
      starts[n] = -__builtin_convertvector(dithered * inverse, Ints);
      // K's rounding meets q's norm, and q's meets a key's. The square of a step alone could underflow.
      const Floats variance = (squares / 2 + (step * WORD) * (step * WORD)) * Dither::VARIANCE;
      errors = maximum(errors, magnitude(square_root(variance)));
    }
    error = may_round ? Floats(max_of_lanes(errors))[0] * DEVIATIONS : INF;
  }

  NOINLINE void load(const Tokens<C, K>& k, Span tokens) {
    Exact::dequantizer.load(k);
    for (int v = tokens.begin / LANES; v * LANES < tokens.end; v++) {
      Floats rows[LANES][VECTORS];
      const Floats steps = key_steps[v] = load_rows<C, K>(rows, Exact::dequantizer, k, v * LANES);
      is_rounded = Floats(max_of_lanes(magnitude(steps)))[0] * error <= WORD_TOLERANCE;
      if (!is_rounded) return Exact::load(k, tokens);
      const Floats inverses[1] = {1 / steps};
      NO_UNROLL for (int i = 0; i < LANES; i++) {
        const Floats inverse = splat(floats_of(inverses)[i]);
        for_steps<VECTORS * LANES, 2 * LANES, USUAL_HEAD>([&](int channel, auto) INLINE_LAMBDA {
          const Floats* x = rows[i] + channel / LANES;
          key_pairs[v * LANES + i][channel / (2 * LANES)] =
              pack_words(x[0] * inverse + DITHER.from(channel), x[1] * inverse + DITHER.from(channel + LANES));
        });
      }
    }
  }

  template <int COUNT>
  NOINLINE void multiply(RowScores<C>* scores, int first, Span tokens, const Tokens<C, K>* ahead) {
    if (!is_rounded) return Exact::template multiply<COUNT>(scores, first, tokens, ahead);
    for (int token = tokens.begin; token < tokens.end; token += COLUMNS) {
      if (ahead) ahead->template prefetch<C::KEYS / COLUMNS>(token / COLUMNS);
      Ints dots[COUNT][COLUMNS];
      UNROLL for (int n = 0; n < COUNT; n++)
        UNROLL for (int i = 0; i < COLUMNS; i++) dots[n][i] = starts[first + n];
      gemm<WordDot, PITCH, 1>(dots, q_pairs + first, floats_of(key_pairs[token]), 0, STEPS);
      UNROLL for (int n = 0; n < COUNT; n++)
        UNROLL for (int i = 0; i < COLUMNS; i++)
          scores[n][token + i] = to_floats(dots[n][i]) * q_steps[first + n] * floats_of(key_steps)[token + i];
    }
  }
};

// A token's step goes into its weight, so a heavy key with a quiet value costs the others nothing. The error is then
// small beside the terms. Only at the end can it be seen whether they have cancelled.
template <class C>
struct WordTilePV : FloatTilePV<C> {
  using Exact = FloatTilePV<C>;
  using V = typename C::V;
  using Exact::sums, Exact::STEPS;
  static constexpr int PITCH = (V_VECTORS | 1) * LANES;

  Floats value_pairs[C::KEYS / 2][PITCH / LANES], value_steps[C::KEYS / LANES];
  Floats errors[C::ROWS / LANES];  // Each estimates the Euclidean norm of what rounding has added to a row's sums.
  bool is_rounded;
  // Tiles that are alike would round alike. So each shifts the dither, by growing amounts that match no text's period.
  unsigned tile_count, shift;

  INLINE void start(int vectors, bool may_round) {
    Exact::start(vectors, may_round);
    is_rounded = may_round, tile_count = shift = 0;
    for (int n = 0; n < vectors; n++) errors[n] = Floats{};
  }

  NOINLINE void load(const Tokens<C, V>& v, Span tokens, const FloatTileQK<C>& qk) {
    if (!is_rounded) return Exact::load(v, tokens, qk);
    Exact::dequantizer.load(v);
    shift += tile_count++;
    for (int first = tokens.begin / LANES * LANES; first < tokens.end; first += LANES) {
      Floats rows[LANES][V_VECTORS];
      const Floats steps = value_steps[first / LANES] = load_rows<C, V>(rows, Exact::dequantizer, v, first);
      const Floats inverses[1] = {1 / steps};
      NO_UNROLL for (int i = 0; i < LANES; i += 2) {
        const Floats inverse[2] = {splat(floats_of(inverses)[i]), splat(floats_of(inverses)[i + 1])};
        const Floats dither[2] = {dither_of(first + i), dither_of(first + i + 1)};
        for_steps<V_VECTORS * LANES, LANES, USUAL_HEAD>([&](int channel, auto) INLINE_LAMBDA {
          const int c = channel / LANES;
          value_pairs[(first + i) / 2][c] =
              pack_words(rows[i][c] * inverse[0] + dither[0], rows[i + 1][c] * inverse[1] + dither[1]);
        });
      }
    }
  }

  template <int COUNT>
  NOINLINE void multiply(RowScores<C>* weights, const Floats* rescale, int first, Span tokens,
                         const Tokens<C, V>* ahead) {
    if (!is_rounded) return Exact::template multiply<COUNT>(weights, rescale, first, tokens, ahead);
    Floats steps[COUNT];
    NO_UNROLL for (int n = 0; n < COUNT; n++)
      steps[n] = round_weights(weights[n], tokens, errors[first + n] *= rescale[n]);
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
      if (ahead) ahead->template prefetch<STEPS>(step);
      Ints dots[COUNT][COLUMNS] = {};
      gemm<WordDot, 1, PITCH>(dots, weights, floats_of(value_pairs[0]) + step * COLUMNS, tokens.begin / 2,
                              tokens.end / 2);
      UNROLL for (int n = 0; n < COUNT; n++)
        UNROLL for (int i = 0; i < COLUMNS; i++) {
          Floats& sum = sums[first + n][step * COLUMNS + i];
          sum = sum * rescale[n] + to_floats(dots[n][i]) * steps[n];
        }
    }
  }

  // Whether each row's error is small beside its sums. A NaN or an overflow anywhere makes it false.
  NOINLINE bool is_fine(int vectors) const {
    for (int n = 0; n < vectors; n++) {
      const Floats inverse = WORD_TOLERANCE / errors[n];
      Floats squares = {};
      for (int c = 0; c < V::WIDTH; c++) squares += sums[n][c] * inverse * (sums[n][c] * inverse);
      if (sum_of_lanes(errors[n] == 0 || squares >= 1)[0] != -LANES) return false;
    }
    return true;
  }

 private:
  INLINE Floats dither_of(int token) const { return DITHER.at(token + shift); }

  // Packs the weights of a vector of rows in place, adds to their error, and returns their steps.
  NOINLINE Floats round_weights(Floats* x, Span tokens, Floats& error) const {
    Floats totals[2] = {}, maxima[2] = {};
    for (int pair = tokens.begin; pair < tokens.end; pair += 2)
      UNROLL for (int i = 0; i < 2; i++) {
        const Floats weight = x[pair + i] *= floats_of(value_steps)[pair + i];
        totals[i] += weight, maxima[i] = maximum(weight, maxima[i]);
      }
    // One channel may hold the whole norm of every token, so it is the weights' total that must fit.
    const Floats total = totals[0] + totals[1], most = maximum(maxima[0], maxima[1]);
    const Floats step = maximum(splat(0x1p-120f), maximum(most, total / 2) * (1 / WORD)), inverse = 1 / step;
    for (int token = tokens.begin; token < tokens.end; token += 2)
      x[token / 2] = pack_words(x[token] * inverse + dither_of(token), x[token + 1] * inverse + dither_of(token + 1));

    // V's rounding meets the weights' squares, which sum to at most `squares`, and theirs meets the tokens' norms.
    const Floats squares = most * inverse * (total * inverse);
    const Floats variance = (squares * V::WIDTH + (tokens.end - tokens.begin) * (WORD * WORD)) * Dither::VARIANCE;
    const Floats added = total == 0 ? Floats{} : square_root(variance) * step;
    // This is the hypotenuse, without squares that could leave the range. A NaN in either stays.
    const Floats both = error + added, share = added / both;
    error = both == 0 ? both : both * square_root(share * share + (1 - share) * (1 - share));
    return step;
  }
};
