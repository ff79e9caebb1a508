/*# Needs cpu/words.h, cpu/scores.h and cpu/dequantizer.h. #*/
//% include "cpu/word_weights.h"
// ---- Weights times V in 16-bit integers (cpu/pv_words.h)
//
// A fragment takes LANES words of a row. A lane pairs one of them from two tokens LANES apart, and each field has sums
// of its own, so channels are out of order until the end.
//
// Weights that are alike round the same way, so a key tile's error is judged by the sum of its residues' magnitudes,
// and by their signed sum. Where that is not small beside what the tile adds, as when the heaviest key has a quiet
// value, the residues are rounded and multiplied in their turn. Each such limb gains 16 bits.

// The error that a row may get from a key tile. Its heaviest tile lends half as much again to all those that need more,
// most of which weigh nothing.
struct Allowance {
  float own, heaviest, borrowed;

  // `added` is the root mean square of what a limb has added to the row.
  INLINE void note(float added, int limb) {
    own = max(limb ? own : 0, added * WORD_TOLERANCE), heaviest = max(heaviest, own);
  }

  INLINE bool covers(float error) const { return !(error > own); }

  INLINE bool spend(float error) {
    if (covers(error)) return true;
    if (borrowed + error > heaviest / 2) return false;
    borrowed += error;
    return true;
  }
};

template <class C>
struct WordPV {
  using V = typename C::V;
  using W = Words<V>;
  static constexpr int GROUP = C::FRAGMENT_ROWS, KEYS = C::KEYS, FIELDS = W::FIELDS;
  static constexpr int FRAGMENT_QUADS = LANES / 8, FRAGMENTS = ceil_div(W::QUADS, FRAGMENT_QUADS);
  static constexpr int VECTORS = FRAGMENTS * FIELDS, TURNS = WordWeights<C>::TURNS;
  static constexpr int word_of(int lane) { return lane % TURNS * (LANES / TURNS) + lane / TURNS; }
  static constexpr int PASS_FIELDS = min(FIELDS, ACCUMULATORS >= 4 * GROUP ? 4 : 2);  // These fit the registers.
  static constexpr int CHANNELS = VECTORS * LANES, LIMBS = 8;  // The limbs span the range of float32.
  static constexpr int MEANS = Dequantizer<C, V>::MEANS, MEAN_VECTORS = Dequantizer<C, V>::MEAN_VECTORS;
  static constexpr float TYPICAL_FIELD = 0.4f * W::REACH * W::STEP;  // The tolerance has room for twice this.
  static constexpr float WIDEST_FIELD = WordWeights<C>::OWN_CENTRES ? (1 << V::BITS) - 1 : W::REACH * W::STEP;

  Uints words[FRAGMENTS][KEYS / 2];
  WordWeights<C> rounded;
  struct {
    float totals[MEANS];  // Each mean is multiplied by the total of its tokens' weights, in float32.
    // Residues average a quarter of a step, and seldom need to be summed.
    float error, inverse_error;  // The error is what a channel would get if each residue were a third of a step.
  } group[GROUP];
  Floats sums[C::ROWS][VECTORS];
  Allowance allowances[C::ROWS];
  Dequantizer<C, V> dequantizer;
  Floats means[MEANS][V::MEAN_BLOCK > 0 ? VECTORS : 1];  // Their channels are in the order of `sums`.

  INLINE void start(int rows) {
    __builtin_memset(sums, 0, round_up(rows, GROUP) * sizeof sums[0]);
    for (int row = 0; row < rows; row++) allowances[row] = {};
  }

  INLINE void rescale(int row, float factor) {
    for (Floats& sum : sums[row]) sum *= factor;
    allowances[row].heaviest *= factor, allowances[row].borrowed *= factor;
  }

  INLINE void load_scales_and_biases(const Tokens<C, V>& tokens) {
    dequantizer.load(tokens);
    if constexpr (V::MEAN_BLOCK > 0)
      for (int block = 0; block < MEANS; block++)
        for (int first = 0; first < VECTORS; first += FIELDS) {
          Floats x[FIELDS];
          UNROLL for (int f = 0; f < FIELDS; f++)
            x[f] = first + f < V::WIDTH / LANES ? dequantizer.means[block][first + f] : Floats{};
          deinterleave<FIELDS>(x);
          UNROLL for (int f = 0; f < FIELDS; f++) means[block][first + f] = x[f];
        }
    rounded.centre(dequantizer, tokens.vectors());
  }

  INLINE void round_weights(const Scores<C>* weights, int vectors, int limb) {
    rounded.round(weights, dequantizer, vectors, limb);
    NO_UNROLL for (int r = 0; r < GROUP; r++) {
      group[r].error = rounded.most_in_row(rounded.steps, r) * (vectors * (LANES / 3.0f * TYPICAL_FIELD / W::STEP));
      group[r].inverse_error = 1 / group[r].error;
      if constexpr (V::MEAN_BLOCK > 0)
        for (int block = 0; block < MEANS; block++) {
          Floats total = {};
          for (int v = block * MEAN_VECTORS; v < min((block + 1) * MEAN_VECTORS, vectors); v++) total += weights[r][v];
          group[r].totals[block] = limb ? 0 : sum_of_lanes(total)[0];
        }
    }
  }

  // Reads a fragment's words from rows, and pairs them.
  struct Reader {
    // Where a fragment is one quad, a shuffle of bytes puts its words straight in their lanes.
    static constexpr bool IS_PLACED = FRAGMENT_QUADS == 1, PICKS_BYTES = IS_PLACED || W::SPARE > 0;
    int64 first, second;  // The quads lie at these bytes.
    Uints picks;

    INLINE explicit Reader(int fragment) {
      const int quad = fragment * FRAGMENT_QUADS, next = min(quad + FRAGMENT_QUADS - 1, W::QUADS - 1);
      first = W::quad_byte(quad), second = W::quad_byte(next);
      picks = W::spreading(quad, next, [](int i) { return IS_PLACED ? word_of(i / 2) : i; });
    }

    // The words go to both halves of the vector, so that no shuffle need leave its half.
    INLINE Vec<uint16> words(const char* codes) const {
      constexpr bool ARE_ADJACENT = W::QUADS % 2 == 0 && W::quad_byte(1) - W::quad_byte(0) == 16;
      Uints x = load_repeated<(FRAGMENT_QUADS == 2 && ARE_ADJACENT ? 8 : 4)>(codes + first);
      if constexpr (FRAGMENT_QUADS == 2 && !ARE_ADJACENT) insert_quad<1>(x, codes + second);
      return Vec<uint16>(PICKS_BYTES ? pick_bytes(x, picks) : x);
    }

    INLINE Uints pairs(const char* low, const char* high) const {
      const auto pick = [](int i) { return (IS_PLACED ? i : word_of(i / 2)) + i % 2 * 2 * LANES; };
      const Uints paired = Uints(shuffle(words(low), words(high), pick));
      return W::aligned(paired, [](int i) { return word_of(i / 2); });
    }
  };

  // Each pair is made once, however many passes and rows take it. A few fragments share the loads of rows' addresses.
  template <int... F>
  NOINLINE void pair_words(const Tokens<C, V>& tokens, int vectors, Indices<F...>) {
    NO_UNROLL for (int first = 0; first < FRAGMENTS; first += sizeof...(F)) {
      const Reader readers[] = {Reader(first + F)...};
      for (int64 step = 0; 2 * step < vectors; step++)
        NO_UNROLL for (int64 i = 0; i < LANES; i++) {
          const char *low = tokens.codes[step * 2 * LANES + i], *high = tokens.codes[step * 2 * LANES + LANES + i];
          ((words[first + F][step * LANES + i] = readers[F].pairs(low, high)), ...);
        }
    }
  }

  template <class Ahead>
  NOINLINE void multiply(const Scores<C>* weights, int rows, const Tokens<C, V>& tokens, int vectors,
                         const Ahead& ahead) {
    constexpr int TOGETHER = FRAGMENTS % 4 == 0 ? 4 : FRAGMENTS % 3 == 0 ? 3 : 2 - FRAGMENTS % 2;
    load_scales_and_biases(tokens);
    pair_words(tokens, vectors, typename CountTo<TOGETHER>::type{});
    for (int row = 0; row < rows; row += GROUP) {
      bool is_fine = false;
      for (int limb = 0; limb < LIMBS && !is_fine; limb++) {
        round_weights(weights + row, vectors, limb);
        Floats squares[GROUP] = {};
        add_limb(squares, row, vectors, ahead);
        is_fine = true;
        for (int r = 0; r < min(GROUP, rows - row); r++) {
          const float added = group[r].error * __builtin_sqrtf(sum_of_lanes(squares[r])[0] * (1.0f / CHANNELS));
          Allowance& allowance = allowances[row + r];
          allowance.note(added, limb);
          // Residues of one sign add most if they all meet the widest field.
          const float error = group[r].error, drift = rounded.most_in_row(rounded.drifts, r) * WIDEST_FIELD;
          if (allowance.covers(max(error, drift)) || error < 0x1p-112f * KEYS) continue;  // No grid is finer.
          const float residues = rounded.sum_of_residues(weights + row, dequantizer, r, vectors, limb);
          is_fine &= allowance.spend(max(residues * TYPICAL_FIELD, drift));
        }
      }
    }
  }

  // `squares` sums what is added to each row, in units of its error so that they stay in range.
  template <class Ahead>
  INLINE void add_limb(Floats (&squares)[GROUP], int row, int vectors, const Ahead& ahead) {
    constexpr int STEPS = KEYS / (2 * LANES), PASSES = FIELDS / PASS_FIELDS;
    NO_UNROLL for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      const int block = V::SCALES_PER_ROW > 1 ? fragment * LANES * FIELDS / V::CHANNEL_BLOCK : 0;
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        Ints dots[GROUP][PASS_FIELDS];
        UNROLL for (int r = 0; r < GROUP; r++)
          UNROLL for (int f = 0; f < PASS_FIELDS; f++) dots[r][f] = Ints(rounded.by_turns(rounded.starts, r, block));
        for (int step = 0; step < vectors / 2; step++) {
          if (row == 0)
            ahead.template prefetch<FRAGMENTS * PASSES * STEPS>((fragment * PASSES + pass) * STEPS + step);
          _Pragma("GCC unroll 2") for (int64 i = 0; i < LANES; i++) {
            const Uints pair = (words[fragment] + step * LANES)[i];
            Uints codes[PASS_FIELDS];
            UNROLL for (int f = 0; f < PASS_FIELDS; f++) codes[f] = W::field(pair, pass + f * PASSES);
            UNROLL for (int r = 0; r < GROUP; r++) {
              const Uints weight = rounded.pair_at(r, block, step, i);
              UNROLL for (int f = 0; f < PASS_FIELDS; f++) add_products(dots[r][f], weight, codes[f]);
            }
          }
        }
        UNROLL for (int r = 0; r < GROUP; r++) {
          const Floats step = rounded.by_turns(rounded.steps, r, block);
          const Floats offset = rounded.by_turns(rounded.offsets, r, block);
          UNROLL for (int f = 0; f < PASS_FIELDS; f++) {
            const int v = fragment * FIELDS + pass + f * PASSES;
            Floats added = to_floats(dots[r][f]) * step + offset;
            if constexpr (V::MEAN_BLOCK > 0)
              UNROLL for (int mean = 0; mean < MEANS; mean++) added += means[mean][v] * group[r].totals[mean];
            const Floats ratio = added * group[r].inverse_error;
            sums[row + r][v] += added, squares[r] += ratio * ratio;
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
