/*# Needs cuda/hopper/wgmma.h, cuda/vectors.h, cuda/unpack.h and cuda/routes.h. #*/
//% include "cuda/hopper/pairs.h"
// ---- A producer's way from packed rows to a swizzled tile (cuda/hopper/tile_load.h)
//
// Two lanes share a key, and each takes a run of 32 channels from every panel. Eight lanes then store to all the banks.

constexpr int RUN_VECTORS = 4, KEY_LANES = 2, PASS_KEYS = WARPGROUP_SIZE / KEY_LANES;

// Where this thread's keys of a tile lie.
template <class S>
struct Places {
  static constexpr int COUNT = S::KEYS / PASS_KEYS;
  using Keys = SeenKeys<S>;
  decltype(static_cast<Keys*>(nullptr)->place(0)) own[COUNT];

  static INLINE uint32 key(int i) { return threadIdx.x % WARPGROUP_SIZE / KEY_LANES + i * PASS_KEYS; }

  INLINE Places(const Keys& keys, bool& has_bad_page) {
    UNROLL for (int i = 0; i < COUNT; ++i) own[i] = readable_place(keys, key(i), has_bad_page);
  }
};

// Rows that are already what wgmma takes go by cp.async, eight lanes to a row.
template <class S, class Reader>
struct TileCopy {
  using F = typename Reader::F;
  using To = SwizzledTile<S::KEYS, F::WIDTH>;
  static constexpr bool IS_COPIED = true;
  const char* rows[Places<S>::COUNT];

  static INLINE float outer(const Reader& reader) { return reader.tensor.scale; }

  INLINE void start(const Reader& reader, const Places<S>& places) {
    UNROLL for (int i = 0; i < places.COUNT; ++i) rows[i] = reader.row(places.own[i]).codes;
  }

  INLINE void finish(To& to, const Reader&) const {
    UNROLL for (int i = 0; i < Places<S>::COUNT; ++i)
      UNROLL for (int first = 0; first < WARP_SIZE / KEY_LANES; first += 4) {
        const int in_warp = first + lane_index() / 8, key = Places<S>::key(i) - lane_index() / KEY_LANES + in_warp;
        const char* from = from_lane(rows[i], KEY_LANES * in_warp) + lane_index() % 8 * 16;
        UNROLL for (int panel = 0; panel < To::PANELS; ++panel)
          cp_async<16>(to.address(key, lane_index() % 8) + panel * To::PANEL_BYTES, from + 128 * panel);
      }
  }
};

// Other rows wait in registers, still packed. `start` loads the first AHEAD of a thread's runs, and `finish` one more
// for each that it decodes. With IS_WIDE, a run's codes are aligned to 16 bytes. With ROTATES_BACK, rows return to the
// original basis before they are rounded.
template <class S, class Reader, int AHEAD, bool IS_WIDE, bool ROTATES_BACK, bool IS_VALUE = false>
struct TileDecode {
  using F = Routed<typename Reader::F, IS_VALUE>;
  using To = SwizzledTile<S::KEYS, F::WIDTH>;
  using Vector = typename Reader::Vector;
  static constexpr bool IS_COPIED = false;
  static constexpr int RUNS = Places<S>::COUNT * To::PANELS;
  static constexpr float HEADROOM = ROTATES_BACK ? 4 : 1;  // A row's errors can gather in one channel.
  PackedRow rows[Places<S>::COUNT];
  Vector runs[AHEAD][RUN_VECTORS];

  static INLINE float outer(const Reader& reader) { return Factors<F>(reader.tensor.scale).outer * HEADROOM; }

  INLINE void start(const Reader& reader, const Places<S>& places) {
    UNROLL for (int i = 0; i < places.COUNT; ++i) rows[i] = reader.row(places.own[i]);
    restart();
  }

  INLINE void restart() {
    UNROLL for (int run = 0; run < AHEAD; ++run) fetch(run);
  }

  // The values are multiplied by `shrink`. If they stay rotated, this returns a bound on those that the thread stored.
  INLINE float finish(To& to, const Reader& reader, float shrink = 1) {
    const float inner = Factors<F>(reader.tensor.scale).inner * (shrink / HEADROOM);
    float largest = 0;
    UNROLL for (int i = 0; i < Places<S>::COUNT; ++i) {
      if constexpr (ROTATES_BACK && Pairs::HAS_EXACT_SUMS) rotate_codes(to, i, inner * Row::FACTOR);
      else if constexpr (ROTATES_BACK) rotate_values(to, i, inner * Row::FACTOR);
      else largest = fmaxf(largest, decode(to, i, inner));
    }
    return largest;
  }

 private:
  using Pairs = PairReader<Reader, F>;
  using Row = Basis<F, RUN_VECTORS * VECTOR, KEY_LANES>;
  static constexpr Type TYPE = Spec::Q_TYPE;
  static constexpr int LANE_CHANNELS = F::WIDTH / KEY_LANES;
  // Where a key's two lanes need the same scale and bias, each can load one and trade.
  // That costs a shuffle, so only MLA does it, to ask for each byte once.
  static constexpr bool TRADES =
      Spec::V_IN_K && F::HAS_BIAS && F::CHANNEL_BLOCK % (KEY_LANES * RUN_VECTORS * VECTOR) == 0;

  static INLINE void trade(Vector (&vectors)[RUN_VECTORS]) {
    const auto own = vectors[0].scales, other = from_lane(own, lane_index() ^ 1);
    const bool has_bias = threadIdx.x % KEY_LANES;
    UNROLL for (Vector& each : vectors) each.scales = has_bias ? other : own, each.biases = has_bias ? own : other;
  }

  // Calls visit(vector, panel, v) for this thread's part of its key i.
  template <class Visit>
  INLINE void for_vectors(int i, Visit visit) {
    UNROLL for (int panel = 0; panel < To::PANELS; ++panel) {
      const int run = i * To::PANELS + panel;
      if constexpr (TRADES) trade(runs[run % AHEAD]);
      UNROLL for (int v = 0; v < RUN_VECTORS; ++v) visit(runs[run % AHEAD][v], panel, v);
      if (run + AHEAD < RUNS) fetch(run + AHEAD);
    }
  }

  INLINE float decode(To& to, int i, float inner) {
    float largest = 0;
    for_vectors(i, [&](const Vector& vector, int panel, int v) {
      if constexpr (F::ROUTE == Route::WIDENED) {
        float x[VECTOR];
        Reader::decode(vector, first_vector(panel) + v, inner, x);
        UNROLL for (const float each : x) largest = fmaxf(largest, fabsf(each));
        place(to, i, panel, v) = packed(x);
      } else {
        const auto pair = [&](int n) { return Pairs::values(vector, v, n, inner); };
        if constexpr (F::IS_ROTATED) largest = fmaxf(largest, fabsf(Pairs::step(vector, inner)) * Pairs::REACH);
        place(to, i, panel, v) = {pair(0), pair(1), pair(2), pair(3)};
      }
    });
    return largest;
  }

  INLINE void rotate_values(To& to, int i, float inner) {
    float x[LANE_CHANNELS / VECTOR][VECTOR];
    for_vectors(i, [&](const Vector& vector, int panel, int v) {
      Reader::decode(vector, first_vector(panel) + v, inner, x[panel * RUN_VECTORS + v]);
    });
    Row::rotate_scaled_back(reinterpret_cast<float(&)[LANE_CHANNELS]>(x));
    UNROLL for (int n = 0; n < LANE_CHANNELS / VECTOR; ++n)
      place(to, i, n / RUN_VECTORS, n % RUN_VECTORS) = packed(x[n]);
  }

  // The bare elements turn back, two at a time and exactly. Then the row's one scale goes on.
  INLINE void rotate_codes(To& to, int i, float inner) {
    constexpr Type EXACT = Type::FLOAT16;
    uint32 pairs[LANE_CHANNELS / 2];
    float step;
    for_vectors(i, [&](const Vector& vector, int panel, int v) {
      if (panel == 0 && v == 0) step = Pairs::step(vector, inner);
      UNROLL for (int n = 0; n < VECTOR / 2; ++n)
        pairs[(panel * RUN_VECTORS + v) * VECTOR / 2 + n] = integer_pair<F, EXACT>(Pairs::codes(vector, v, n), 0);
    });
    hadamard_of_pairs(pairs);
    UNROLL for (int n = 0; n < LANE_CHANNELS / VECTOR; ++n) {
      float x[VECTOR];
      UNROLL for (int c = 0; c < VECTOR; ++c) {
        const int own = n * VECTOR + c;
        x[c] = c % 2 ? high_of<EXACT>(pairs[own / 2]) : low_of<EXACT>(pairs[own / 2]);
        if (own == 0 && Row::channel(0) == 0) x[c] -= F::HALF * F::WIDTH;  // A constant row turns into one channel.
        x[c] *= step * Row::sign(own);
      }
      place(to, i, n / RUN_VECTORS, n % RUN_VECTORS) = packed(x);
    }
  }

  static INLINE uint32 first_vector(int panel) { return (panel * KEY_LANES + threadIdx.x % KEY_LANES) * RUN_VECTORS; }

  // Passes and panels leave the swizzle as it is, so a thread has only four addresses to compute.
  static INLINE uint4& place(To& to, int i, int panel, int v) {
    return (&to.at(Places<S>::key(0), first_vector(0) + v))[(panel * S::KEYS + i * PASS_KEYS) * 8];
  }

  static INLINE uint4 packed(const float* x) {
    return {pack<TYPE>(x[0], x[1]), pack<TYPE>(x[2], x[3]), pack<TYPE>(x[4], x[5]), pack<TYPE>(x[6], x[7])};
  }

  // The compiler drops those of the Reader's loads that are replaced here.
  INLINE void fetch(int run) {
    PackedRow row = rows[run / To::PANELS];
    if (TRADES && threadIdx.x % KEY_LANES) row.scales = row.biases;
    const uint32 first = first_vector(run % To::PANELS);
    constexpr int ALIKE = F::CHANNEL_BLOCK % (RUN_VECTORS * VECTOR) == 0 ? RUN_VECTORS : F::CHANNEL_BLOCK == 16 ? 2 : 1;
    Vector(&vectors)[RUN_VECTORS] = runs[run % AHEAD];
    UNROLL for (int v = 0; v < RUN_VECTORS; ++v) {
      vectors[v] = Reader::fetch(row, first + v);
      vectors[v].scales = vectors[v - v % ALIKE].scales, vectors[v].biases = vectors[v - v % ALIKE].biases;
      if constexpr (HAS_SPLIT_NIBBLES<F>) vectors[v].codes = vectors[v % 2].codes;
    }
    if constexpr (IS_WIDE) {
      constexpr int WORDS = Reader::CODE_BYTES / 4;
      Bytes<RUN_VECTORS * Reader::CODE_BYTES, 16> codes;
      codes.fetch(row.codes + first * Reader::CODE_BYTES);
      UNROLL for (int n = 0; n < codes.PARTS; ++n) vectors[n / WORDS].codes.parts[n % WORDS] = codes.parts[n];
    }
  }
};
