/*# Needs cpu/words.h, cpu/scores.h and cpu/dequantizer.h. #*/
// ---- Weights times V in 16-bit integers (cpu/pv_words.h)
//
// A fragment takes LANES words of a row. A lane pairs one of them from two tokens LANES apart, and each field has sums
// of its own, so channels are out of order until the end. Scales go into the weights before those are rounded.
//
// Weights that are alike round the same way, so a key tile's error is judged by the sum of its residues' magnitudes.
// Where that is not small beside what the tile adds, as when the heaviest key has a quiet value, the residues are
// rounded and multiplied in their turn. Each such limb gains 16 bits.

template <class C>
struct WordPV {
  using V = typename C::V;
  using W = Words<V>;
  static constexpr int GROUP = C::FRAGMENT_ROWS, KEYS = C::KEYS, FIELDS = W::FIELDS;
  static constexpr int FRAGMENT_QUADS = LANES / 8, FRAGMENTS = ceil_div(W::QUADS, FRAGMENT_QUADS);
  static constexpr int VECTORS = FRAGMENTS * FIELDS, SCALES = max(V::SCALES_PER_ROW, 1);
  // Where a fragment has several blocks, they take turns along its lanes, so that one load brings all their weights.
  static constexpr int TURNS = SCALES > 1 ? max(LANES * FIELDS / V::CHANNEL_BLOCK, 1) : 1;
  static constexpr int BLOCKS = round_up(SCALES, TURNS);
  static constexpr int word_of(int lane) { return lane % TURNS * (LANES / TURNS) + lane / TURNS; }
  static constexpr int PASS_FIELDS = min(FIELDS, ACCUMULATORS >= 4 * GROUP ? 4 : 2);  // These fit the registers.
  static constexpr int LIMBS = 8;  // These span the range of float32.
  static constexpr float LEAST_ERROR = 0x1p-118f;  // No grid can do better.
  static constexpr float TYPICAL_FIELD = 0.4f * W::REACH;  // The tolerance has room for fields twice as large.

  struct Weights {
    Uints pairs[BLOCKS / TURNS][KEYS / (2 * LANES)][TURNS];
    int starts[BLOCKS];  // A block's sums start here, which centres its fields.
    float steps[BLOCKS], offsets[BLOCKS];
    float inverse_error;  // The error is what the rounding may add to a channel.
  } group[GROUP];
  Floats sums[C::ROWS][VECTORS];
  // A row's heaviest tile lends half its tolerance to all the tiles that miss their own. Most of those weigh nothing.
  float heaviest[C::ROWS], borrowed[C::ROWS];
  Dequantizer<C, V> dequantizer;
  // With a bias, a block is centred on its code nearest to 0, so that a rounded weight errs in proportion to a value.
  static constexpr bool OWN_CENTRES = V::HAS_BIAS && !W::IS_E2M1;
  Uints centres[SCALES][KEYS / (2 * LANES)];  // They are negated, and in pairs.

  INLINE void start(int rows) {
    __builtin_memset(sums, 0, round_up(rows, GROUP) * sizeof sums[0]);
    for (int row = 0; row < rows; row++) heaviest[row] = borrowed[row] = 0;
  }

  INLINE void rescale(int row, float factor) {
    for (Floats& sum : sums[row]) sum *= factor;
    heaviest[row] *= factor, borrowed[row] *= factor;
  }

  INLINE void load_scales_and_biases(const Tokens<C, V>& tokens) {
    dequantizer.load(tokens);
    if constexpr (OWN_CENTRES)
      for (int block = 0; block < SCALES; block++)
        for (int v = 0, vectors = tokens.vectors(); v < vectors; v += 2) {
          constexpr float ZERO = W::CENTRE - W::SHIFT;
          Floats rounded[2];
          UNROLL for (int i = 0; i < 2; i++) {
            Floats &scale = dequantizer.scales[block][v + i], &bias = dequantizer.biases[block][v + i];
            rounded[i] = minimum(maximum(bias / scale - ZERO, splat(1 - (1 << V::BITS))), Floats{}) + ROUNDER;
            bias -= scale * (rounded[i] - (ROUNDER - ZERO));
          }
          centres[block][v / 2] = pair_of(rounded[0], rounded[1]);
        }
  }

  INLINE void round_weights(Weights& rounded, const Scores<C>& weights, int vectors, int limb) const {
    float error = LEAST_ERROR;
    NO_UNROLL for (int block = 0; block < BLOCKS; block++) {
      const int stored = min(block, SCALES - 1);
      Floats x[KEYS / LANES], offsets = {}, residues = {};
      Ints magnitudes = {}, starts = {};
      const auto keep = [&](int v, Floats value) INLINE_LAMBDA {
        x[v] = value, magnitudes = maximum(magnitudes, magnitude(value));
      };
      for (int pair = 0; pair < vectors; pair += 2)
        UNROLL for (int i = 0; i < 2; i++) {
          const int v = pair + i;
          keep(v, V::HAS_SCALE ? weights[v] * dequantizer.scales[stored][v] : weights[v]);
          if constexpr (V::HAS_BIAS) offsets += weights[v] * dequantizer.biases[stored][v];
        }
      Grid grid(magnitudes);
      for (int earlier = 0; earlier < limb; earlier++, grid = Grid(magnitudes)) {
        offsets = Floats{}, magnitudes = Ints{};
        for (int v = 0; v < vectors; v++) keep(v, grid.residue(x[v]));
      }
      _Pragma("GCC unroll 2") for (int v = 0; v < vectors; v += 2) {
        const Uints pairs = pair_of(grid.round(x[v]), grid.round(x[v + 1]));
        rounded.pairs[block / TURNS][v / 2][block % TURNS] = pairs;
        add_products(starts, pairs, OWN_CENTRES ? centres[stored][v / 2] : Uints(int16(-W::CENTRE) + Vec<int16>{}));
        residues += absolute(grid.residue(x[v])) + absolute(grid.residue(x[v + 1]));
      }
      error = max(error, sum_of_lanes(residues)[0]);
      rounded.starts[block] = sum_of_lanes(starts)[0];
      rounded.steps[block] = grid.step[0] * W::STEP, rounded.offsets[block] = sum_of_lanes(offsets)[0];
    }
    rounded.inverse_error = 1 / (error * (TYPICAL_FIELD * W::STEP));
    if constexpr (TURNS > 1)
      for (auto& pairs : rounded.pairs)
        for (int v = 0; v < vectors; v += 2) interleave<TURNS>(pairs[v / 2]);
  }

  // The words go to both halves of the vector, so that no shuffle need leave its half.
  static INLINE Vec<uint16> load_words(const char* codes, int fragment) {
    const int quad = fragment * FRAGMENT_QUADS, next = min(quad + 1, W::QUADS - 1);
    if constexpr (FRAGMENT_QUADS == 1) {
      return Vec<uint16>(load_repeated<4>(codes + W::quad_byte(quad)));
    } else if constexpr (W::QUADS % 2 == 0 && W::quad_byte(1) - W::quad_byte(0) == 16) {
      return Vec<uint16>(load_repeated<8>(codes + W::quad_byte(quad)));
    } else {
      Uints words = load_repeated<4>(codes + W::quad_byte(quad));
      insert_quad<1>(words, codes + W::quad_byte(next));
      return Vec<uint16>(words);
    }
  }

  static INLINE Uints load_pairs(const char* const* codes, int fragment) {
    const auto pick = [](int i) { return word_of(i / 2) + i % 2 * 2 * LANES + (FRAGMENT_QUADS == 1 ? i / 8 * 8 : 0); };
    return W::unsigned_codes(Uints(shuffle(load_words(codes[0], fragment), load_words(codes[LANES], fragment), pick)));
  }

  template <class Ahead>
  NOINLINE void multiply(const Scores<C>* weights, int rows, const Tokens<C, V>& tokens, int vectors,
                         const Ahead& ahead) {
    load_scales_and_biases(tokens);
    for (int row = 0; row < rows; row += GROUP) {
      float sizes[GROUP] = {};  // Each is the root mean square of what the tile adds to a row.
      bool is_fine = false;
      for (int limb = 0; limb < LIMBS && !is_fine; limb++) {
        NO_UNROLL for (int r = 0; r < GROUP; r++) round_weights(group[r], weights[row + r], vectors, limb);
        Floats squares[GROUP] = {};
        add_limb(squares, row, tokens, vectors, ahead);
        is_fine = true;
        for (int r = 0; r < min(GROUP, rows - row); r++) {
          const float error = 1 / group[r].inverse_error;
          sizes[r] = max(sizes[r], error * __builtin_sqrtf(sum_of_lanes(squares[r])[0] * (1.0f / (VECTORS * LANES))));
          is_fine &= accepts(row + r, error, sizes[r]);
        }
      }
    }
  }

  INLINE bool accepts(int row, float error, float size) {
    heaviest[row] = max(heaviest[row], size);
    if (!(error > max(size * WORD_TOLERANCE, LEAST_ERROR * W::REACH))) return true;
    if (borrowed[row] + error > heaviest[row] * (WORD_TOLERANCE / 2)) return false;
    borrowed[row] += error;
    return true;
  }

  // `squares` sums what is added to each row, in units of its error so that they stay in range.
  template <class Ahead>
  INLINE void add_limb(Floats (&squares)[GROUP], int row, const Tokens<C, V>& tokens, int vectors, const Ahead& ahead) {
    constexpr int STEPS = KEYS / (2 * LANES), PASSES = FIELDS / PASS_FIELDS;
    NO_UNROLL for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      const int block = SCALES > 1 ? fragment * LANES * FIELDS / V::CHANNEL_BLOCK : 0;
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        Ints dots[GROUP][PASS_FIELDS];
        UNROLL for (int r = 0; r < GROUP; r++)
          UNROLL for (int f = 0; f < PASS_FIELDS; f++)
            dots[r][f] = Ints(load_repeated<TURNS>(group[r].starts + block));
        for (int step = 0; step < vectors / 2; step++) {
          if (row == 0)
            ahead.template prefetch<FRAGMENTS * PASSES * STEPS>((fragment * PASSES + pass) * STEPS + step);
          _Pragma("GCC unroll 2") for (int i = 0; i < LANES; i++) {
            const Uints words = load_pairs(tokens.codes + step * 2 * LANES + i, fragment);
            Uints codes[PASS_FIELDS];
            UNROLL for (int f = 0; f < PASS_FIELDS; f++) codes[f] = W::field(words, pass * PASS_FIELDS + f);
            UNROLL for (int r = 0; r < GROUP; r++) {
              const auto* pairs = reinterpret_cast<const uint32*>(group[r].pairs[block / TURNS][step]);
              const Uints weight = load_repeated<TURNS>(pairs + i * TURNS);
              UNROLL for (int f = 0; f < PASS_FIELDS; f++) add_products(dots[r][f], weight, codes[f]);
            }
          }
        }
        UNROLL for (int r = 0; r < GROUP; r++) {
          const Floats step = Floats(load_repeated<TURNS>(group[r].steps + block));
          const Floats offset = Floats(load_repeated<TURNS>(group[r].offsets + block));
          UNROLL for (int f = 0; f < PASS_FIELDS; f++) {
            const Floats added = to_floats(dots[r][f]) * step + offset, ratio = added * group[r].inverse_error;
            sums[row + r][fragment * FIELDS + pass * PASS_FIELDS + f] += added, squares[r] += ratio * ratio;
          }
        }
      }
    }
  }

  INLINE void write(Floats* out, int row, float inverse_sum, float tensor_scale) const {
    NO_UNROLL for (int v = 0; v < VECTORS; v++) {
      const Floats x = sums[row][v] * inverse_sum * dequantizer.FACTOR * tensor_scale;
      UNROLL for (int lane = 0; lane < LANES; lane++)
        if (const int word = v / FIELDS * LANES + word_of(lane); word < 8 * W::QUADS)
          floats_of(out)[W::channel_of(word, v % FIELDS)] = x[lane];
    }
  }
};
