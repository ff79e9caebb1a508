/*# Needs cpu/words.h and the constants of cpu/decode_tile.h. #*/
// ---- Weights times V in 16-bit integers (cpu/decode_word_values.h)
//
// A slab is LANES words of a row. A lane pairs one of them from two tokens LANES apart, and each field has sums of its
// own, so channels are out of order until the end. Scales go into the weights before those are rounded.

struct WordValues : Words<V> {
  static constexpr int SLAB_UNITS = LANES / 8, SLABS = ceil_div(UNITS, SLAB_UNITS), VECTORS = SLABS * FIELDS;
  static constexpr int SCALES = max(V::SCALES_PER_ROW, 1);
  // Where a slab has several blocks, they take turns along its lanes, so that one load brings all their weights.
  static constexpr int TURNS = SCALES > 1 ? max(LANES * FIELDS / V::CHANNEL_BLOCK, 1) : 1;
  static constexpr int BLOCKS = round_up(SCALES, TURNS);
  static constexpr int word_of(int lane) { return lane % TURNS * (LANES / TURNS) + lane / TURNS; }
  static constexpr int SPAN = min(FIELDS, ACCUMULATORS >= 4 * GROUP ? 4 : 2);  // fields at a time

  struct Weights {
    Uints pairs[BLOCKS / TURNS][KEYS / (2 * LANES)][TURNS];
    int starts[BLOCKS];  // what centres the fields
    float steps[BLOCKS], offsets[BLOCKS];
  } group[GROUP];
  Floats sums[ROWS][VECTORS];
  Sides<V> sides;
  // With a bias, a block is centred on its code nearest to 0, so that a rounded weight errs in proportion to a value.
  static constexpr bool OWN_CENTRES = V::HAS_BIAS && !IS_E2M1;
  Uints centres[SCALES][KEYS / (2 * LANES)];  // negated, in pairs

  INLINE void load_sides(const Args& args, const Tile& tile, const Tokens<V>& tokens) {
    sides.load(args, tile, tokens);
    if constexpr (OWN_CENTRES)
      for (int block = 0; block < SCALES; block++)
        for (int v = 0; v < KEYS / LANES; v += 2) {
          constexpr float ZERO = CENTRE - SHIFT;
          Floats rounded[2];
          UNROLL for (int i = 0; i < 2; i++) {
            Floats &scale = sides.scales[block][v + i], &bias = sides.biases[block][v + i];
            rounded[i] = minimum(maximum(bias / scale - ZERO, splat(1 - (1 << V::BITS))), Floats{}) + ROUNDER;
            bias -= scale * (rounded[i] - (ROUNDER - ZERO));
          }
          centres[block][v / 2] = pair_of(rounded[0], rounded[1]);
        }
  }

  INLINE void round_weights(Weights& rounded, const Scores& weights, int vectors) const {
    NO_UNROLL for (int block = 0; block < BLOCKS; block++) {
      const int stored = min(block, SCALES - 1);
      Floats x[KEYS / LANES], offsets = {};
      Ints magnitudes = {}, starts = {};
      for (int v = 0; v < vectors; v++) {
        x[v] = V::HAS_SCALE ? weights[v] * sides.scales[stored][v] : weights[v];
        if constexpr (V::HAS_BIAS) offsets += weights[v] * sides.biases[stored][v];
        magnitudes = maximum(magnitudes, magnitude(x[v]));
      }
      const Grid grid(magnitudes);
      for (int v = 0; v < vectors; v += 2) {
        const Uints pairs = pair_of(x[v] * grid.inverse + ROUNDER, x[v + 1] * grid.inverse + ROUNDER);
        rounded.pairs[block / TURNS][v / 2][block % TURNS] = pairs;
        add_products(starts, pairs, OWN_CENTRES ? centres[stored][v / 2] : Uints(int16(-CENTRE) + Vec<int16>{}));
      }
      rounded.starts[block] = sum_of_lanes(starts)[0];
      rounded.steps[block] = grid.step[0] * STEP, rounded.offsets[block] = sum_of_lanes(offsets)[0];
    }
    if constexpr (TURNS > 1)
      for (auto& pairs : rounded.pairs)
        for (int v = 0; v < vectors; v += 2) interleave<TURNS>(pairs[v / 2]);
  }

  // In every half of the vector, so that no shuffle need leave its half.
  static INLINE Vec<uint16> load_slab(const char* codes, int slab) {
    const int unit = slab * SLAB_UNITS, next = min(unit + 1, UNITS - 1);
    if constexpr (SLAB_UNITS == 1) {
      return Vec<uint16>(load_repeated<4>(codes + offset_of(unit)));
    } else if constexpr (UNITS % 2 == 0 && offset_of(1) - offset_of(0) == 16) {
      return Vec<uint16>(load_repeated<8>(codes + offset_of(unit)));
    } else {
      Uints words = load_repeated<4>(codes + offset_of(unit));
      insert_unit<1>(words, codes + offset_of(next));
      return Vec<uint16>(words);
    }
  }

  static INLINE Uints load_pairs(const char* const* codes, int slab) {
    const auto pick = [](int i) { return word_of(i / 2) + i % 2 * 2 * LANES + (SLAB_UNITS == 1 ? i / 8 * 8 : 0); };
    return unsigned_codes(Uints(shuffle(load_slab(codes[0], slab), load_slab(codes[LANES], slab), pick)));
  }

  template <class Ahead>
  NOINLINE void add(const Scores* weights, int rows, const Tokens<V>& tokens, int vectors, const Ahead& ahead) {
    constexpr int STEPS = KEYS / (2 * LANES), PASSES = FIELDS / SPAN;
    for (int row = 0; row < rows; row += GROUP) {
      NO_UNROLL for (int r = 0; r < GROUP; r++) round_weights(group[r], weights[row + r], vectors);
      NO_UNROLL for (int slab = 0; slab < SLABS; slab++) {
        const int block = SCALES > 1 ? slab * LANES * FIELDS / V::CHANNEL_BLOCK : 0;
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
          Ints dots[GROUP][SPAN];
          UNROLL for (int r = 0; r < GROUP; r++)
            UNROLL for (int f = 0; f < SPAN; f++) dots[r][f] = Ints(load_repeated<TURNS>(group[r].starts + block));
          for (int step = 0; step < vectors / 2; step++) {
            if (row == 0) ahead.template prefetch<SLABS * PASSES * STEPS>((slab * PASSES + pass) * STEPS + step);
            _Pragma("GCC unroll 2") for (int i = 0; i < LANES; i++) {
              const Uints words = load_pairs(tokens.codes + step * 2 * LANES + i, slab);
              Uints codes[SPAN];
              UNROLL for (int f = 0; f < SPAN; f++) codes[f] = field(words, pass * SPAN + f);
              UNROLL for (int r = 0; r < GROUP; r++) {
                const auto* pairs = reinterpret_cast<const uint32*>(group[r].pairs[block / TURNS][step]);
                const Uints weight = load_repeated<TURNS>(pairs + i * TURNS);
                UNROLL for (int f = 0; f < SPAN; f++) add_products(dots[r][f], weight, codes[f]);
              }
            }
          }
          UNROLL for (int r = 0; r < GROUP; r++) {
            const Floats step = Floats(load_repeated<TURNS>(group[r].steps + block));
            const Floats offset = Floats(load_repeated<TURNS>(group[r].offsets + block));
            UNROLL for (int f = 0; f < SPAN; f++)
              sums[row + r][slab * FIELDS + pass * SPAN + f] += to_floats(dots[r][f]) * step + offset;
          }
        }
      }
    }
  }

  INLINE void write(Floats* mean, int row, float inverse_total) const {
    NO_UNROLL for (int v = 0; v < VECTORS; v++) {
      const Floats x = sums[row][v] * inverse_total;
      UNROLL for (int lane = 0; lane < LANES; lane++)
        if (const int word = v / FIELDS * LANES + word_of(lane); word < 8 * UNITS)
          floats_of(mean)[channel_of(word, v % FIELDS)] = x[lane];
    }
  }
};
