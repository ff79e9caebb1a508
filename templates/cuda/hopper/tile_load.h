/*# Needs cuda/hopper/wgmma.h, cuda/vectors.h, cuda/unpack.h and cuda/routes.h. #*/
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

// Elements go in 16-bit pairs where that rounds a value at most once, and otherwise through the Reader's float32.
template <class F>
struct Routed : F {
  static constexpr bool IS_INTEGER = F::ELEMENT == Element::UNSIGNED || F::ELEMENT == Element::SIGNED;
  static constexpr bool IS_FLOAT8 = F::ELEMENT == Element::E4M3 || F::ELEMENT == Element::E5M2;
  static constexpr bool IS_DIRECT = !F::IS_ROTATED && F::MEAN_BLOCK == 0 && F::GAIN == 1;
  static constexpr Route ROUTE = IS_DIRECT && IS_FLOAT8 && !F::HAS_SCALE               ? Route::UNSCALED
                                 : IS_DIRECT && IS_INTEGER && F::SCALE == Spec::Q_TYPE ? Route::STORED
                                                                                       : Route::WIDENED;
  static constexpr float DIVISOR = 1;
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
template <class S, class Reader, int AHEAD, bool IS_WIDE, bool ROTATES_BACK>
struct TileDecode {
  using F = Routed<typename Reader::F>;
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

  // The values are multiplied by `shrink`. On the WIDENED route, this returns the largest that this thread has stored.
  INLINE float finish(To& to, const Reader& reader, float shrink = 1) {
    float inner = Factors<F>(reader.tensor.scale).inner * (shrink / HEADROOM), largest = 0;
    if constexpr (ROTATES_BACK) inner *= Row::FACTOR;
    UNROLL for (int i = 0; i < Places<S>::COUNT; ++i) {
      float x[To::PANELS][RUN_VECTORS][VECTOR];
      UNROLL for (int panel = 0; panel < To::PANELS; ++panel) {
        const int run = i * To::PANELS + panel;
        UNROLL for (int v = 0; v < RUN_VECTORS; ++v) {
          const Vector& vector = runs[run % AHEAD][v];
          if constexpr (F::ROUTE == Route::WIDENED) {
            Reader::decode(vector, first_vector(panel) + v, inner, x[panel][v]);
            UNROLL for (const float each : x[panel][v]) largest = fmaxf(largest, fabsf(each));
            if constexpr (!ROTATES_BACK) place(to, i, panel, v) = packed(x[panel][v]);
          } else {
            const auto pair = [&](int n) { return pair_of(vector, v, n, inner); };
            place(to, i, panel, v) = {pair(0), pair(1), pair(2), pair(3)};
          }
        }
        if (run + AHEAD < RUNS) fetch(run + AHEAD);
      }
      if constexpr (ROTATES_BACK) {
        Row::rotate_scaled_back(reinterpret_cast<float(&)[F::WIDTH / KEY_LANES]>(x));
        UNROLL for (int panel = 0; panel < To::PANELS; ++panel)
          UNROLL for (int v = 0; v < RUN_VECTORS; ++v) place(to, i, panel, v) = packed(x[panel][v]);
      }
    }
    return largest;
  }

 private:
  using Row = Basis<F, RUN_VECTORS * VECTOR, KEY_LANES>;
  static constexpr Type TYPE = Spec::Q_TYPE;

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
    const PackedRow& row = rows[run / To::PANELS];
    const uint32 first = first_vector(run % To::PANELS);
    Vector(&vectors)[RUN_VECTORS] = runs[run % AHEAD];
    UNROLL for (int v = 0; v < RUN_VECTORS; ++v) {
      vectors[v] = Reader::fetch(row, first + v);
      if constexpr (F::CHANNEL_BLOCK % (RUN_VECTORS * VECTOR) == 0)
        vectors[v].scales = vectors[0].scales, vectors[v].biases = vectors[0].biases;
    }
    if constexpr (IS_WIDE) {
      constexpr int WORDS = Reader::CODE_BYTES / 4;
      Bytes<RUN_VECTORS * Reader::CODE_BYTES, 16> codes;
      codes.fetch(row.codes + first * Reader::CODE_BYTES);
      UNROLL for (int n = 0; n < codes.PARTS; ++n) vectors[n / WORDS].codes.parts[n % WORDS] = codes.parts[n];
    }
  }

  // Channels 2n and 2n + 1 of a run's vector v.
  static INLINE uint32 pair_of(const Vector& vector, int v, int n, float inner) {
    if constexpr (F::ROUTE == Route::UNSCALED) {
      const uint32 pair = float8_pair(vector.codes.from(n / 2 * 32, 32), n % 2);
      return TYPE == Type::FLOAT16 ? pair : half_pair_to_bfloat16(pair);
    } else {
      // One shift brings a code to the start of a byte, and serves the others that lie as it does.
      const int low = 2 * n * Reader::CODE_STRIDE + code_bit<F>(v * VECTOR) % 8, high = low + Reader::CODE_STRIDE;
      const auto shifted = [&](int bit) { return vector.codes.from(bit / 32 * 32 + bit % 8, word_bits(bit)); };
      const uint32 codes = prmt(shifted(low), shifted(high), 0x400 + low % 32 / 8 + high % 32 / 8 * 0x100);
      const uint32 powers = TYPE == Type::FLOAT16 ? pack<TYPE>(inner, inner) : ONES<TYPE>;
      uint32 biases = F::HAS_BIAS ? stored_pair(vector.biases, n) : 0;
      if constexpr (F::HAS_BIAS && TYPE == Type::FLOAT16) biases = pair_multiply<TYPE>(biases, powers);
      return pair_fma<TYPE>(integer_pair<F, TYPE>(codes, 0, powers), stored_pair(vector.scales, n), biases);
    }
  }

  // A code may cross into the next word only if its bits do not divide a byte.
  static CONSTEXPR int word_bits(int bit) { return 8 % F::BITS ? 32 : 32 - bit % 8; }

  template <class Scales>
  static INLINE uint32 stored_pair(const Scales& scales, int n) {
    return Reader::IS_ALONG_TOKENS ? scales.from(32 * n, 32) : prmt(scales.parts[0], 0, 0x1010);
  }

  // The two codes in one half of a word, as float16.
  static INLINE uint32 float8_pair(uint32 word, int half) {
    if constexpr (F::ELEMENT == Element::E5M2) return prmt(word, 0, half ? 0x3424 : 0x1404);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(uint16(word >> 16 * half)));
    return word;
  }
};
