/*# Needs cuda/hopper/pipeline.h and cuda/hopper/keys_note.h. #*/
// ---- The warpgroups that multiply latent rows (cuda/hopper/mla_consumer.h)
//
// Threads of the same number in the two warpgroups have the same rows. So the scorer hands its weights to the follower
// just as they lie in its registers. They go through the stage's last panel, which is no part of V.

template <class C>
struct MlaNote {
  KeysNote<C::KEYS> keys;
  Mbarrier weights_ready;        // The scorer arrives here once it has stored the weights and `stats`.
  float4 stats[WARPGROUP_SIZE];  // These are the row_max and the sum of each of a thread's two rows.
};

template <class C>
struct MlaShared {
  using Tile = SwizzledTile<C::KEYS, Spec::HEAD_DIM>;
  using Stages = Pipeline<Tile, MlaNote<C>, C::STAGES>;
  static_assert(!IS_CACHE<C>, "There is no pass over a cache's unquantized tokens");
  static_assert(Spec::V_IN_K && Spec::V_HEAD_DIM <= 64 * (Tile::PANELS - 1));

  SwizzledTile<C::ROWS, Spec::HEAD_DIM> q;
  Stages k;

  // The whole block calls this once. The scheduler has a barrier before each split.
  INLINE typename Stages::Turn first_turn() {
    if (threadIdx.x == 0) {
      k.init(WARPGROUP_SIZE, 2 * WARPGROUP_SIZE);
      UNROLL for (auto& note : k.notes) note.weights_ready.init(WARPGROUP_SIZE);
    }
    return {&k};
  }
};

template <class C> using MlaTurn = typename MlaShared<C>::Stages::Turn;

template <class C>
struct MlaConsumer {
  struct Consumers : C {
    static constexpr int V_PARTS = 2, THREADS = V_PARTS * WARPGROUP_SIZE, WARPS = THREADS / WARP_SIZE;
  };
  using Rows = WarpRows<Consumers, true>;
  static constexpr int PART_PANELS = Spec::V_HEAD_DIM / 64 / Consumers::V_PARTS;

  const Args& args;
  const Split& split;
  MlaTurn<C>& turn;
  Rows rows;
  uint32 weights[Rows::KEY_STEPS][4];

  INLINE MlaConsumer(const Args& args, const Split& split, MlaTurn<C>& turn) : args(args), split(split), turn(turn) {
    stage_q<Consumers>(q(), args, split.tile);
  }

  INLINE void run_scorer() {
    const Scaler scaled(args, outer());
    const float shift = shift_of(split.tile);
    Carry<Rows, C::KEYS> carry;
    uint32 tiles = 0;
    NO_UNROLL while (wait_for_keys()) {
      multiply_keys();
      take_softmax(scaled, shift);
      NamedBarrier<2, WARPGROUP_SIZE>::sync();  // Every warp has read the last panel.
      UNROLL for (int step = 0; step < Rows::KEY_STEPS; ++step)
        staged_weights(step) = {weights[step][0], weights[step][1], weights[step][2], weights[step][3]};
      send_stats();
      multiply_values(0);
      end_turn();
      carry.take(rows, ++tiles);
    }
    carry.give_back(rows, tiles);
    send_stats();
    end_turn();
  }

  INLINE void run_follower() {
    Carry<Rows, C::KEYS> carry;
    uint32 tiles = 0;
    NO_UNROLL while (wait_for_keys()) {
      const float4 stats = receive_stats();
      follow_row_max(stats.x, stats.z);
      UNROLL for (int step = 0; step < Rows::KEY_STEPS; ++step) {
        const uint4 words = staged_weights(step);
        weights[step][0] = words.x, weights[step][1] = words.y, weights[step][2] = words.z, weights[step][3] = words.w;
      }
      multiply_values(PART_PANELS);
      end_turn();
      carry.take(rows, ++tiles);
    }
    carry.give_back(rows, tiles);
    const float4 stats = receive_stats();
    rows.softmax_of(0).sum = stats.y, rows.softmax_of(1).sum = stats.w;
    end_turn();
  }

  INLINE void finish(bool has_bad_page) const {
    rows.finish_rows(args, split, shift_of(split.tile), outer(), has_bad_page);
  }

 private:
  static INLINE auto& q() { return swizzled_shared_memory<MlaShared<C>>().q; }
  static INLINE int thread() { return threadIdx.x % WARPGROUP_SIZE; }
  INLINE float outer() const { return C::Load::outer({C::k(args, split.tile), split.tile.kv_head}); }

  // Returns false at the end of the split. The vote shows ptxas that no branch around a wgmma diverges.
  INLINE bool wait_for_keys() const {
    turn.template wait<C::Load::IS_COPIED>();
    return __any_sync(ALL_LANES, turn.note().keys.has_keys);
  }

  INLINE void end_turn() { turn.release(), ++turn; }

  INLINE uint4& staged_weights(int step) const {
    const int index = step * WARPGROUP_SIZE + thread();
    return turn.stage().panels[MlaShared<C>::Tile::PANELS - 1][index / 8][index % 8];
  }

  INLINE void send_stats() {
    const auto &upper = rows.softmax_of(0), &lower = rows.softmax_of(1);
    turn.note().stats[thread()] = {upper.row_max, upper.sum, lower.row_max, lower.sum};
    turn.note().weights_ready.arrive();
  }

  INLINE float4 receive_stats() const {
    turn.note().weights_ready.wait(turn.number / C::STAGES % 2);
    return turn.note().stats[thread()];
  }

  INLINE void multiply_keys() {
    const auto& k = turn.stage();
    wgmma_fence(rows.scores);
    UNROLL for (int step = 0; step < Spec::HEAD_DIM / 16; ++step)
      wgmma(rows.scores[0], q().channels(step), k.channels(step), step > 0);
    wgmma_commit();
    wgmma_wait<0>(rows.scores);
  }

  INLINE void multiply_values(int first_panel) {
    const auto& v = turn.stage();
    wgmma_fence(rows.out, weights);
    UNROLL for (int step = 0; step < Rows::KEY_STEPS; ++step)
      wgmma<true>(rows.out[0], weights[step], v.rows(step, first_panel));
    wgmma_commit();
    wgmma_wait<0>(rows.out, weights);
  }

  INLINE void rescale_row(int i, float factor) {
    UNROLL for (int n = 0; n < Rows::VALUES; ++n) rows.value(i, n) *= factor;
  }

  INLINE void take_softmax(Scaler scaled, float shift) {
    const auto& note = turn.note().keys;
    auto& softmax = rows.softmax[0];
    UNROLL for (auto& dots : rows.scores[0])
      UNROLL for (float& dot : dots) dot = scaled(dot);
    if (Spec::ADJUSTS_SCORES || __any_sync(ALL_LANES, note.needs_mask)) mask_noted(rows, args, split.tile, note);

    float lane_max[2] = {rows.score(0, 0, 0), rows.score(0, 1, 0)};
    UNROLL for (int j = 1; j < Rows::LANE_KEYS; ++j)
      UNROLL for (int i = 0; i < 2; ++i) lane_max[i] = fmaxf(lane_max[i], rows.score(0, i, j));
    if (__any_sync(ALL_LANES, softmax[0].needs_rescale(lane_max[0]) || softmax[1].needs_rescale(lane_max[1])))
      UNROLL for (int i = 0; i < 2; ++i) rescale_row(i, softmax[i].update_max(lane_max[i]));

    UNROLL for (int step = 0; step < Rows::KEY_STEPS; ++step)
      UNROLL for (int a = 0; a < 4; ++a) {
        const int i = a % 2, j = 4 * step + a / 2 * 2;
        const float low = softmax[i].add(rows.score(0, i, j), shift);
        weights[step][a] = pack<Spec::Q_TYPE>(low, softmax[i].add(rows.score(0, i, j + 1), shift));
      }
  }

  INLINE void follow_row_max(float upper, float lower) {
    auto& softmax = rows.softmax[0];
    if (!__any_sync(ALL_LANES, upper != softmax[0].row_max || lower != softmax[1].row_max)) return;
    rescale_row(0, exp_below(softmax[0].row_max, upper)), rescale_row(1, exp_below(softmax[1].row_max, lower));
    softmax[0].row_max = upper, softmax[1].row_max = lower;
  }
};
