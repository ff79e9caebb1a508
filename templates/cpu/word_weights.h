/*# Needs cpu/words.h, cpu/scores.h and cpu/dequantizer.h. #*/
// ---- The weights of a group of rows, rounded to 16-bit integers (cpu/word_weights.h)
//
// V's scales go into the weights before those are rounded. So a set is one row's weights times one block's scales. It
// has a grid of its own, and a lane in the vectors that describe the sets. Limb 0 holds the weights, and each further
// limb the residues of the one before.

template <class C>
struct WordWeights {
  using V = typename C::V;
  using W = Words<V>;
  using Scales = Dequantizer<C, V>;
  static constexpr int GROUP = C::FRAGMENT_ROWS, STEPS = C::KEYS / (2 * LANES), SCALES = max(V::SCALES_PER_ROW, 1);
  // Where LANES words have several blocks, those take turns along the lanes, so that one load brings all their weights.
  static constexpr int TURNS = SCALES > 1 ? max(LANES * W::FIELDS / V::CHANNEL_BLOCK, 1) : 1;
  static constexpr int BLOCKS = round_up(SCALES, TURNS);
  static constexpr int SETS = GROUP * BLOCKS, SET_VECTORS = ceil_div(SETS, LANES), AT_ONCE = min(SETS, LANES);
  // With a bias, a block is centred on its code nearest to 0, so that a rounded weight errs in proportion to a value.
  static constexpr bool OWN_CENTRES = V::HAS_BIAS && !W::IS_E2M1;

  Uints pairs[SETS / TURNS][STEPS][TURNS];  // A pair is the weights of two tokens LANES apart.
  Floats starts[SET_VECTORS];               // A set's sums start at this integer, which centres its fields.
  Floats steps[SET_VECTORS], offsets[SET_VECTORS];
  Floats drifts[SET_VECTORS];    // Each is the signed sum of a set's residues.
  Uints centres[SCALES][STEPS];  // They are negated, and in pairs.
  Scores<C> limbs[AT_ONCE];

  // This moves the dequantizer's biases to the centres.
  INLINE void centre(Scales& dequantizer, int vectors) {
    constexpr float ZERO = W::CENTRE - W::SHIFT;
    if constexpr (OWN_CENTRES)
      for (int block = 0; block < SCALES; block++)
        for (int v = 0; v < vectors; v += 2) {
          Floats rounded[2];
          UNROLL for (int i = 0; i < 2; i++) {
            Floats &scale = dequantizer.scales[block][v + i], &bias = dequantizer.biases[block][v + i];
            rounded[i] = minimum(maximum(bias / scale - ZERO, splat(1 - (1 << V::BITS))), Floats{}) + ROUNDER;
            bias -= scale * (rounded[i] - (ROUNDER - ZERO));
          }
          centres[block][v / 2] = pair_of(rounded[0], rounded[1]);
        }
  }

  INLINE void round(const Scores<C>* weights, const Scales& dequantizer, int vectors, int limb) {
    constexpr bool SUMS_APART = OWN_CENTRES || W::CENTRE == 0;  // Otherwise a start is a multiple of the weights' sum.
    Ints set_starts[AT_ONCE];
    Floats set_offsets[AT_ONCE], set_drifts[AT_ONCE];
    NO_UNROLL for (int first = 0; first < SETS; first += LANES) {
      const Grid grids = load_limbs(weights, dequantizer, first, vectors, limb);
      const int count = sets_from(first);
      NO_UNROLL for (int i = 0; i < count; i++) {
        const unsigned set = first + i, block = block_of(set);
        const Floats *x = limbs[i], *row = weights[set / BLOCKS];
        const Grid grid = grids.of_lane(i);
        Floats offset[2] = {}, exact = {};
        Ints start = {}, whole = {};
        for (int64 step = 0, v = 0; v < vectors; step++, v += 2) {
          const Uints pair = pair_of(grid.round(x[v]), grid.round(x[v + 1]));
          exact += x[v] + x[v + 1];
          pairs[set / TURNS][step][set % TURNS] = pair;
          add_products(start, pair, OWN_CENTRES ? centres[block][step] : Uints(int16(-W::CENTRE) + Vec<int16>{}));
          if constexpr (SUMS_APART) add_products(whole, pair, Uints(int16(1) + Vec<int16>{}));
          if constexpr (V::HAS_BIAS)
            UNROLL for (int n = 0; n < 2; n++) offset[n] += row[v + n] * dequantizer.biases[block][v + n];
        }
        const Floats total = SUMS_APART ? to_floats(whole) : to_floats(start) * (-1.0f / max(W::CENTRE, 1));
        set_starts[i] = start, set_offsets[i] = offset[0] + offset[1], set_drifts[i] = exact - total * grid.step;
      }
      const Ints start = sum_by_set(set_starts);
      const int at = first / LANES;
      starts[at] = Floats(start), steps[at] = grids.step * W::STEP, drifts[at] = sum_by_set(set_drifts);
      offsets[at] = limb || !V::HAS_BIAS ? Floats{} : sum_by_set(set_offsets);
      if constexpr (V::HALF != 0) offsets[at] = to_floats(start) * (V::HALF / W::CENTRE) * grids.step;
    }
    if constexpr (TURNS > 1)
      for (auto& turns : pairs)
        for (int64 step = 0; 2 * step < vectors; step++) interleave<TURNS>(turns[step]);
  }

  // The largest sum of the residues' magnitudes, among the sets of row r.
  NOINLINE float sum_of_residues(const Scores<C>* weights, const Scales& dequantizer, int r, int vectors, int limb) {
    Floats sums[SET_VECTORS];
    NO_UNROLL for (int first = r * BLOCKS / LANES * LANES; first < (r + 1) * BLOCKS; first += LANES) {
      const Grid grids = load_limbs(weights, dequantizer, first, vectors, limb);
      const int end = min((r + 1) * BLOCKS - first, AT_ONCE);
      NO_UNROLL for (int i = max(r * BLOCKS - first, 0); i < end; i++) {
        const Grid grid = grids.of_lane(i);
        Floats residues = {};
        NO_UNROLL for (int v = 0; v < vectors; v++) residues += absolute(grid.residue(limbs[i][v]));
        floats_of(sums)[first + i] = sum_of_lanes(residues)[0];
      }
    }
    return most_in_row(sums, r);
  }

  // The largest magnitude that x has for the sets of row r.
  static INLINE float most_in_row(const Floats* x, int r) {
    float most = 0;
    UNROLL for (int block = 0; block < SCALES; block++)
      most = max(most, __builtin_fabsf(floats_of(x)[r * BLOCKS + block]));
    return most;
  }

  // What x has for row r, in the lanes of the blocks from `block` on that take turns.
  static INLINE Floats by_turns(const Floats* x, int r, int block) {
    return Floats(load_repeated<TURNS>(floats_of(x) + block + r * BLOCKS));
  }

  // The weights of row r for pair i of a step, in those lanes.
  INLINE Uints pair_at(int r, int block, int step, int64 i) const {
    const Uints* turns = (pairs + block / TURNS)[r * BLOCKS / TURNS][step];
    return load_repeated<TURNS>(reinterpret_cast<const uint32*>(turns) + i * TURNS);
  }

 private:
  static INLINE int sets_from(int first) { return SETS % AT_ONCE ? min(AT_ONCE, SETS - first) : AT_ONCE; }
  static INLINE int block_of(unsigned set) { return min<int>(set % BLOCKS, SCALES - 1); }

  // Lane i combines the lanes of x[i].
  template <class Vector, class Combine>
  static INLINE Vector by_set(const Vector (&x)[AT_ONCE], Combine combine) {
    Floats all[LANES];
    UNROLL for (int i = 0; i < LANES; i++) all[i] = Floats(x[i % AT_ONCE]);
    const auto as_floats = [=](Floats a, Floats b) INLINE_LAMBDA { return Floats(combine(Vector(a), Vector(b))); };
    return Vector(reduce_each(all, as_floats));
  }

  template <class Vector>
  static INLINE Vector sum_by_set(const Vector (&x)[AT_ONCE]) {
    return by_set(x, [](Vector a, Vector b) INLINE_LAMBDA { return a + b; });
  }

  // Sets x[v] to value(v), and returns the largest magnitudes.
  template <class Value>
  static INLINE Ints fill(Floats* x, int vectors, Value value) {
    Ints magnitudes = {};
    for (int64 pair = 0; pair < vectors; pair += 2)
      UNROLL for (int i = 0; i < 2; i++) magnitudes = maximum(magnitudes, magnitude(x[pair + i] = value(pair + i)));
    return magnitudes;
  }

  // Fills `limbs` with what a limb must hold of the sets from `first` on, and returns their grids.
  NOINLINE Grid load_limbs(const Scores<C>* weights, const Scales& dequantizer, int first, int vectors, int limb) {
    const int count = sets_from(first);
    Ints magnitudes[AT_ONCE];
    for (int i = count; i < AT_ONCE; i++) magnitudes[i] = Ints{};
    NO_UNROLL for (int i = 0; i < count; i++) {
      const unsigned set = first + i;
      const Floats *row = weights[set / BLOCKS], *scales = dequantizer.scales[block_of(set)];
      const auto scaled = [=](int64 v) INLINE_LAMBDA { return V::HAS_SCALE ? row[v] * scales[v] : row[v]; };
      magnitudes[i] = fill(limbs[i], vectors, scaled);
    }
    for (;; limb--) {
      const Grid grids = Grid::under(by_set(magnitudes, [](Ints a, Ints b) INLINE_LAMBDA { return maximum(a, b); }));
      if (__builtin_expect(limb == 0, true)) return grids;
      NO_UNROLL for (int i = 0; i < count; i++) {
        const Grid grid = grids.of_lane(i);
        magnitudes[i] = fill(limbs[i], vectors, [&](int64 v) INLINE_LAMBDA { return grid.residue(limbs[i][v]); });
      }
    }
  }
};
