/*# Needs cuda/hopper/wgmma.h, cuda/vectors.h, cuda/unpack.h and cuda/routes.h. #*/
//% include "cuda/hopper/pairs.h"
//% if has.rotation
//% include "cuda/hopper/code_hadamard.h"
//% endif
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

  template <class Finder>
  INLINE void start(const Finder& finder, const Places<S>& places) {
    UNROLL for (int i = 0; i < places.COUNT; ++i) rows[i] = finder.row(places.own[i]).codes;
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
  static constexpr bool KNOWS_BOUND = F::ROUTE == Route::CONVERTED && AHEAD == RUNS;  // It has all its scales early.
  PackedRow rows[Places<S>::COUNT];
  Vector runs[AHEAD][RUN_VECTORS];

  static INLINE float outer(const Reader& reader) { return Factors<F>(reader.tensor.scale).outer * HEADROOM; }

  template <class Finder>
  INLINE void start(const Finder& finder, const Places<S>& places) {
    UNROLL for (int i = 0; i < places.COUNT; ++i) rows[i] = finder.row(places.own[i]);
    restart();
  }

  INLINE void restart() {
    UNROLL for (int run = 0; run < AHEAD; ++run) fetch(run);
  }

//% if has.rotation
  // No value that this thread will store is larger.
  INLINE float bound(const Reader& reader) const {
    static_assert(KNOWS_BOUND);
    const float inner = Factors<F>(reader.tensor.scale).inner;
    float step = 0;
    UNROLL for (int run = 0; run < RUNS; run += F::SCALES_PER_ROW == 1 ? To::PANELS : 1)
      UNROLL for (int v = 0; v < RUN_VECTORS; v += SAME_SCALE)
        step = fmaxf(step, fabsf(Pairs::step(runs[run][v], inner)));
    return step * Pairs::REACH;
  }

//% endif
  // The values are multiplied by `shrink`. If they stay rotated, this returns a bound on those that the thread stored.
  INLINE float finish(To& to, const Reader& reader, float shrink = 1) {
    const float inner = Factors<F>(reader.tensor.scale).inner * (shrink / HEADROOM);
    float largest = 0;
    UNROLL for (int i = 0; i < Places<S>::COUNT; ++i) {
//% if has.rotation
      if constexpr (ROTATES_BACK && ROTATES_CODES) rotate_codes(to, i, inner * Row::FACTOR);
      else if constexpr (ROTATES_BACK) rotate_values(to, i, inner * Row::FACTOR);
//% else
      static_assert(!ROTATES_BACK);
//% endif
      if constexpr (!ROTATES_BACK) largest = fmaxf(largest, decode(to, i, inner));
    }
    return largest;
  }

 private:
  using Pairs = PairReader<Reader, F>;
  using Row = Basis<F, RUN_VECTORS * VECTOR, KEY_LANES>;
  static constexpr Type TYPE = Spec::Q_TYPE;
  static constexpr int LANE_CHANNELS = F::WIDTH / KEY_LANES;
  static constexpr int SAME_SCALE =  // This many vectors have the same scale.
      F::CHANNEL_BLOCK % (RUN_VECTORS * VECTOR) == 0 ? RUN_VECTORS : F::CHANNEL_BLOCK == 16 ? 2 : 1;
//% if has.rotation
  static constexpr bool ROTATES_CODES =
      F::IS_INTEGER && F::IS_PRODUCT && F::SCALES_PER_ROW == 1 && CodeHadamard<F>::FITS;
//% endif
  // Where a key's two lanes need the same scale and bias, each can load one, and they swap.
  // That costs a shuffle, so only MLA does it, to ask for each byte once.
  static constexpr bool SWAPS_SCALES =
      Spec::V_IN_K && F::HAS_BIAS && F::CHANNEL_BLOCK % (KEY_LANES * RUN_VECTORS * VECTOR) == 0;

  static INLINE void swap_scales(Vector (&vectors)[RUN_VECTORS]) {
    const auto own = vectors[0].scales, other = from_lane(own, lane_index() ^ 1);
    const bool has_bias = threadIdx.x % KEY_LANES;
    UNROLL for (Vector& each : vectors) each.scales = has_bias ? other : own, each.biases = has_bias ? own : other;
  }

  // Calls visit(vector, panel, v) for this thread's part of its key i.
  template <class Visit>
  INLINE void for_vectors(int i, Visit visit) {
    UNROLL for (int panel = 0; panel < To::PANELS; ++panel) {
      const int run = i * To::PANELS + panel;
      if constexpr (SWAPS_SCALES) swap_scales(runs[run % AHEAD]);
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
        place(to, i, panel, v) = pack_vector(x);
      } else {
        const auto pair = [&](int n) { return Pairs::values(vector, v, n, inner); };
        if constexpr (F::IS_ROTATED) largest = fmaxf(largest, fabsf(Pairs::step(vector, inner)) * Pairs::REACH);
        place(to, i, panel, v) = {pair(0), pair(1), pair(2), pair(3)};
      }
    });
    return largest;
  }

//% if has.rotation
  INLINE void rotate_values(To& to, int i, float inner) {
    float x[LANE_CHANNELS / VECTOR][VECTOR];
    for_vectors(i, [&](const Vector& vector, int panel, int v) {
      Reader::decode(vector, first_vector(panel) + v, inner, x[panel * RUN_VECTORS + v]);
    });
    Row::rotate_scaled_back(reinterpret_cast<float(&)[LANE_CHANNELS]>(x));
    UNROLL for (int n = 0; n < LANE_CHANNELS / VECTOR; ++n)
      place(to, i, n / RUN_VECTORS, n % RUN_VECTORS) = pack_vector(x[n]);
  }

  // The unscaled codes are rotated back exactly, and then multiplied by the row's one scale.
  INLINE void rotate_codes(To& to, int i, float inner) {
    CodeHadamard<F> row;
    float step;
    for_vectors(i, [&](const Vector& vector, int panel, int v) {
      if (panel == 0 && v == 0) step = Pairs::step(vector, inner);
      row.set(panel * RUN_VECTORS + v, vector.codes);
    });
    row.combine_vectors();
    // Without its last two bits, the step times MAGIC is exact.
    step = float_from_bits(__float_as_uint(step) & ~3u);
    const float lane_step = float_from_bits(__float_as_uint(step) ^ threadIdx.x << 31);  // Odd lanes negate it.
    UNROLL for (int first = 0; first < row.VECTORS; first += 2) {
      float x[2][VECTOR];
      row.finish(first, x);
      UNROLL for (int n = first; n < first + 2; ++n) {
        UNROLL for (int c = 0; c < VECTOR; ++c) {
          const int channel = (n / RUN_VECTORS * KEY_LANES * RUN_VECTORS + n % RUN_VECTORS) * VECTOR + c;
          const bool lanes_differ = is_negated(channel) != is_negated(channel + RUN_VECTORS * VECTOR);
          const float own = lanes_differ ? lane_step : step, offset = own * row.MAGIC, sum = x[n % 2][c];
          // With bfloat16's range, the offset could overflow.
          if constexpr (TYPE == Type::BFLOAT16) x[n % 2][c] = (sum - row.MAGIC) * (is_negated(channel) ? -own : own);
          else x[n % 2][c] = is_negated(channel) ? fmaf(sum, -own, offset) : fmaf(sum, own, -offset);
        }
        place(to, i, n / RUN_VECTORS, n % RUN_VECTORS) = pack_vector(x[n % 2]);
      }
    }
  }

//% endif
  static INLINE uint32 first_vector(int panel) { return (panel * KEY_LANES + threadIdx.x % KEY_LANES) * RUN_VECTORS; }

  // Passes and panels leave the swizzle as it is, and a run's vectors differ in two bits. So one address is kept,
  // except over a latent, where that makes ptxas spill.
  static INLINE uint4& place(To& to, int i, int panel, int v) {
    const uint32 key = Places<S>::key(0), offset = (panel * S::KEYS + i * PASS_KEYS) * 8;
    if constexpr (Spec::V_IN_K) return (&to.at(key, first_vector(0) + v))[offset];
    else return static_cast<uint4*>(__cvta_shared_to_generic(to.address(key, first_vector(0)) ^ v * 16))[offset];
  }

  // The compiler drops those of the Reader's loads that are replaced here.
  INLINE void fetch(int run) {
    PackedRow row = rows[run / To::PANELS];
    if (SWAPS_SCALES && threadIdx.x % KEY_LANES) row.scales = row.biases;
    const uint32 first = first_vector(run % To::PANELS);
    Vector(&vectors)[RUN_VECTORS] = runs[run % AHEAD];
    UNROLL for (int v = 0; v < RUN_VECTORS; ++v) {
      vectors[v] = Reader::fetch(row, first + v);
      vectors[v].scales = vectors[v - v % SAME_SCALE].scales, vectors[v].biases = vectors[v - v % SAME_SCALE].biases;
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
