/*# Needs cuda/hopper/prefill_stages.h and cuda/warp_rows.h. #*/
// ---- The warpgroups that multiply (cuda/hopper/prefill_consumer.h)
//
// Each has 64 rows. It takes the softmax of one tile while the tensor cores add the values of the tile before.

template <class C>
struct Consumer {
  using Rows = WarpRows<C>;
  const Args& args;
  const RowTile& tile;
  const SwizzledTile<C::ROWS, Spec::HEAD_DIM>& q;
  Turns<C> turns;
  int first_row;
  float shift;

  Rows rows;
  uint32 weights[Rows::KEY_STEPS][4];
  float rescales[2];  // With has_new_max, the output must still be multiplied by these.
  bool has_new_max, has_bad_page;

  INLINE Consumer(const Args& args, const RowTile& tile, HopperShared<C>& shared, int warpgroup)
      : args(args), tile(tile), q(shared.q), turns(shared), first_row(warpgroup * WARPGROUP_ROWS),
        shift(shift_of(tile)) {}

  // Adds all of source S to the rows.
  template <class S>
  INLINE void attend() {
    using KLoad = typename S::template KLoad<S>;
    using VLoad = typename S::template VLoad<S>;
    const Scaler scaled(args, KLoad::outer({S::k(args, tile), tile.kv_head}));
    Carry<Rows, C::KEYS> carry;
    uint32 tiles = 0;

    if (!wait_for_keys<KLoad>()) return;
    start_scores();
    wgmma_wait<0>(rows.scores);
    take_softmax(scaled);
    turns.v.template wait<VLoad::IS_COPIED>();
    rescale_output(false);
    round_weights();

    NO_UNROLL while (wait_for_keys<KLoad>()) {
      const bool is_shrunk = shrink_output<S>();
      start_scores();
      start_values();
      wgmma_wait<1>(rows.scores);
      take_softmax(scaled);
      // This wait is a loop, which also keeps ptxas from lifting the next one above the exponentials.
      ++turns.v;
      turns.v.template wait<VLoad::IS_COPIED>();
      finish_values(turns.v.previous());
      rescale_output(is_shrunk);
      round_weights();
      carry.take(rows, ++tiles);
    }

    const bool is_shrunk = shrink_output<S>();
    start_values();
    finish_values(turns.v);
    if (is_shrunk) rows.scale_output(1 / SHRINK);
    ++turns.v;
    carry.give_back(rows, tiles);
  }

 private:
  // Returns false at the end of a source. Votes show ptxas that no branch around a wgmma diverges.
  template <class KLoad>
  INLINE bool wait_for_keys() {
    turns.k.template wait<KLoad::IS_COPIED>();
    if (__any_sync(ALL_LANES, turns.k.note().has_keys)) return true;
    has_bad_page = turns.k.note().has_bad_page;
    release_keys();
    return false;
  }

  INLINE void release_keys() { turns.k.release(), ++turns.k; }

  INLINE void start_scores() {
    const Descriptor queries = q.channels(0, first_row), keys = turns.k.stage().channels(0);
    wgmma_fence(rows.scores);
    UNROLL for (int step = 0; step < Spec::HEAD_DIM / 16; ++step)
      wgmma(rows.scores[0], queries + q.step_bytes(step), keys + turns.k.stage().step_bytes(step), step > 0);
    wgmma_commit();
  }

  INLINE void start_values() {
    const Descriptor values = turns.v.stage().rows(0);
    wgmma_fence(rows.out, weights);
    UNROLL for (int step = 0; step < Rows::KEY_STEPS; ++step)
      wgmma<true>(rows.out[0], weights[step], values + step * turns.v.stage().ROW_STEP_BYTES);
    wgmma_commit();
  }

  // A shrunk tile is added to an output that is shrunk as much.
  template <class S>
  INLINE bool shrink_output() {
    const bool is_shrunk = MAY_SHRINK<S> && __any_sync(ALL_LANES, turns.v.note().is_shrunk);
    if (is_shrunk) rows.scale_output(SHRINK);
    return is_shrunk;
  }

  template <class Turn>
  INLINE void finish_values(Turn turn) {
    wgmma_wait<0>(rows.out, weights);
    turn.release();
  }

  template <class Visit>
  INLINE void for_scores(Visit visit) {
    UNROLL for (int j = 0; j < Rows::LANE_KEYS; ++j)
      UNROLL for (int i = 0; i < 2; ++i) visit(i, rows.score(0, i, j));
  }

  // Turns dot products into weights. Where nothing comes between, the scale is left to the exponent's one fma.
  INLINE void take_softmax(Scaler scaled) {
    const auto& note = turns.k.note();
    const bool needs_mask = Spec::ADJUSTS_SCORES || __any_sync(ALL_LANES, note.needs_mask);
    float factor = scaled.factor;
    if (Spec::SOFTCAP || __any_sync(ALL_LANES, needs_mask || !(0 < factor && factor < 0x1p126f))) {
      for_scores([&](int, float& dot) { dot = scaled(dot); });
      factor = 1;
      if (needs_mask) mask_noted(rows, args, tile, note);
    }
    release_keys();

    auto& softmax = rows.softmax[0];
    float lane_max[2] = {rows.score(0, 0, 0), rows.score(0, 1, 0)};
    for_scores([&](int i, float score) { lane_max[i] = fmaxf(lane_max[i], score); });
    UNROLL for (float& each : lane_max) each = __fmul_rn(each, factor);
    has_new_max = __any_sync(ALL_LANES, softmax[0].needs_rescale(lane_max[0]) || softmax[1].needs_rescale(lane_max[1]));
    if (has_new_max)
      UNROLL for (int i = 0; i < 2; ++i) rescales[i] = softmax[i].update_max(lane_max[i]);

    // That fma errs by 2^-23 of the row_max, so a large one is subtracted first.
    float offsets[2] = {fmaf(softmax[0].row_max, -LOG2_E, shift), fmaf(softmax[1].row_max, -LOG2_E, shift)};
    if (__any_sync(ALL_LANES, fmaxf(fabsf(softmax[0].row_max), fabsf(softmax[1].row_max)) > 128)) {
      for_scores([&](int i, float& score) { score = __fmul_rn(score, factor) - softmax[i].row_max; });
      factor = 1, offsets[0] = offsets[1] = shift;
    }
    for_scores([&](int i, float& score) { softmax[i].sum += score = ex2(fmaf(score, factor * LOG2_E, offsets[i])); });
  }

  INLINE void rescale_output(bool is_shrunk) {
    if (!has_new_max && !is_shrunk) return;
    UNROLL for (int i = 0; i < 2; ++i) {
      const float factor = (has_new_max ? rescales[i] : 1) * (is_shrunk ? 1 / SHRINK : 1);
      UNROLL for (int n = 0; n < Rows::VALUES; ++n) rows.value(i, n) *= factor;
    }
  }

  INLINE void round_weights() {
    UNROLL for (int step = 0; step < Rows::KEY_STEPS; ++step)
      UNROLL for (int a = 0; a < 4; ++a) {
        const int i = a % 2, j = 4 * step + a / 2 * 2;
        weights[step][a] = pack<Spec::Q_TYPE>(rows.score(0, i, j), rows.score(0, i, j + 1));
      }
  }
};
