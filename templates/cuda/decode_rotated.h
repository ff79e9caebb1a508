/*# Needs cuda/basis.h and cuda/decode.h. #*/
// ---- Decode over rotated formats (cuda/decode_rotated.h)
//
// These have one scale a token, so both products take the bare elements, and nothing of K or V is rounded. K's scale
// goes on the score and V's on the weight. The products are linear, so means and zeros are added beside them.

// A warp's tile of one format. It lies within one block of tokens.
template <class F>
struct RotatedTile {
  const char* stage;

  INLINE const BlockMean<F::WIDTH>& mean() const {
    return *reinterpret_cast<const BlockMean<F::WIDTH>*>(stage + F::Biases::row(0));
  }

  // Factors multiplies the whole result by GAIN and DIVISOR, which do not apply to the mean.
  INLINE float mean_step() const { return mean().step * (1 / (F::GAIN * F::DIVISOR)); }

  // The scale of key 8 j + lane / 4.
  INLINE float scale(int j) const {
    const float stored = load_scale<F::SCALE>(stage + F::Scales::row(lane_index() / 4) + F::Scales::pitch(8 * j));
    if constexpr (F::MEAN_BLOCK > 0) return stored * mean().scale_unit;
    else return stored;
  }
};

// Rounding the rotated q would spread the error of a massive channel over all the others. So q is a high and a low
// part, with an mma for each. They are float16 whatever q's type, since each row has a power of two of its own.
template <class C>
struct RotatedKeys<C, true> {
  using K = typename C::StagedK;
  static constexpr Type TYPE = Type::FLOAT16;
  static constexpr int ROW_TILES = C::ROWS / 8, CHANNELS = 16 * K::STEPS;
  static constexpr bool IS_SUBNORMAL = K::ELEMENT == Element::UNSIGNED;
  static constexpr float UNIT = IS_SUBNORMAL ? 0x1p-10f : 1;  // The mma gives dot products times this.

  uint32 high[ROW_TILES][K::STEPS][2], low[ROW_TILES][K::STEPS][2];
  float zeros[ROW_TILES][2];  // This is what K's zero takes from each dot product.
  float factors[ROW_TILES][2];
  const RotatedQuery<CHANNELS>* rows;

  INLINE void load_q(DecodeShared<C>& shared, const Args& args, const RowTile& tile, Scaler scaled) {
    using Row = Basis<K, 1, WARP_SIZE>;
    constexpr int COUNT = ceil_div(CHANNELS, WARP_SIZE);
    for (int row = warp_index(); row < C::ROWS; row += C::WARPS) {
      const char* q = tile.q_row(args, row);
      float x[COUNT], amax = 0x1p-100f, sum = 0;
      UNROLL for (int i = 0; i < COUNT; ++i)
        x[i] = Row::channel(i) < K::WIDTH ? load_float(q + 2 * Row::channel(i), Spec::Q_TYPE) : 0;
      Row::rotate(x);
      UNROLL for (const float each : x) amax = fmaxf(amax, fabsf(each));
      const float power = power_below(fminf(warp_max(amax), 0x1p110f));
      UNROLL for (int i = 0; i < COUNT; ++i)
        if (Row::channel(i) < CHANNELS) sum += shared.rotated_q[row].values[Row::channel(i)] = x[i] * reciprocal(power);
      sum = warp_sum(sum);
      if (lane_index() == 0) shared.rotated_q[row].power = power, shared.rotated_q[row].sum = sum;
    }
    __syncthreads();
    rows = shared.rotated_q + lane_index() % 4 * 2;
    UNROLL for (int n = 0; n < ROW_TILES; ++n) {
      const float* q = shared.rotated_q[n * 8 + lane_index() / 4].values;
      UNROLL for (int field = 0; field < 2 * K::STEPS; ++field) {
        const int column = lane_index() % 4 * 2;
        const float lift = IS_SUBNORMAL ? 1 << (14 - subnormal_position<K>(field % K::FIELDS)) : 1;
        const float a = q[channel_of<K>(field, column)] * lift, b = q[channel_of<K>(field, column + 1)] * lift;
        const uint32 pair = high[n][field / 2][field % 2] = pack<TYPE>(a, b);
        low[n][field / 2][field % 2] = pack<TYPE>(a - low_of<TYPE>(pair), b - high_of<TYPE>(pair));
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        zeros[n][i] = IS_SUBNORMAL ? -(K::ZERO + K::HALF) * UNIT * rows[8 * n + i].sum : 0;
        factors[n][i] = scaled.factor * rows[8 * n + i].power * (1 / UNIT);
      }
    }
  }

  template <int KEY_TILES>
  INLINE void multiply(const char* stage, Scaler scaled, float (&scores)[ROW_TILES][KEY_TILES][4]) const {
    const RotatedTile<K> tile = {stage};
    float means[ROW_TILES][2];
    if constexpr (K::MEAN_BLOCK > 0) multiply_mean(tile, means);
    UNROLL for (int m = 0; m < KEY_TILES; ++m) {
      float dots[ROW_TILES][4];
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int i = 0; i < 4; ++i) dots[n][i] = zeros[n][i % 2];
      for_operands<K, false>(stage, 16 * m, 1, [&](int step, const uint32(&k)[4], const auto&) {
        UNROLL for (int n = 0; n < ROW_TILES; ++n) {
          mma<TYPE>(dots[n], k, high[n][step][0], high[n][step][1]);
          mma<TYPE>(dots[n], k, low[n][step][0], low[n][step][1]);
        }
      });
      if constexpr (K::HAS_REMAINDERS)
        for_operands<Remainders<K>, false>(stage, 16 * m, 1, [&](int step, const uint32(&k)[4], const auto&) {
          UNROLL for (int n = 0; n < ROW_TILES; ++n) mma<TYPE>(dots[n], k, high[n][step][0], high[n][step][1]);
        });
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int i = 0; i < 4; ++i) {
          const float scale = tile.scale(2 * m + i / 2);
          scaled.factor = factors[n][i % 2];
          scores[n][m][i] = scaled(K::MEAN_BLOCK ? fmaf(dots[n][i], scale, means[n][i % 2]) : dots[n][i] * scale);
        }
    }
  }

 private:
  // The eight lanes that have the same rows divide the channels.
  INLINE void multiply_mean(const RotatedTile<K>& tile, float (&dots)[ROW_TILES][2]) const {
    UNROLL for (auto& pair : dots) pair[0] = pair[1] = 0;
    UNROLL for (int first = 0; first < K::WIDTH; first += 32) {
      const int channel = first + lane_index() / 4 * 4;
      if (first + 32 > K::WIDTH && channel >= K::WIDTH) continue;
      const uint32 codes = load<uint32>(tile.mean().codes + channel);
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int i = 0; i < 2; ++i) {
          const float4 loaded = load<float4>(rows[8 * n + i].values + channel);
          const float q[] = {loaded.x, loaded.y, loaded.z, loaded.w};
          UNROLL for (int c = 0; c < 4; ++c) dots[n][i] = fmaf(q[c], signed_byte(codes, c), dots[n][i]);
        }
    }
    UNROLL for (auto& pair : dots)
      UNROLL for (float& dot : pair) dot = warp_sum<4>(dot) * (tile.mean_step() * UNIT);
  }
};

// A weight times a scale may lie anywhere in float32's range. So in float16 each row has a gain, a power of two that
// keeps the largest such product so far near 2^8, and the row's sums carry that gain.
template <class C>
struct RotatedValues<C, true> {
  using V = typename C::StagedV;
  static constexpr Type TYPE = Spec::Q_TYPE;
  static constexpr int ROW_TILES = C::ROWS / 8, KEY_TILES = C::WARP_KEYS / 16;
  static constexpr bool HAS_GAIN = TYPE == Type::FLOAT16;
  static constexpr float MAX_GAIN = 0x1p100f;
  // A small value's elements cancel its block's mean, so their weights need a high and a low part to be as exact.
  static constexpr int PARTS = V::MEAN_BLOCK > 0 ? 2 : 1;
  using Sums = float[ROW_TILES][V::STEPS][4];

  float gains[ROW_TILES][2];
  float halves[ROW_TILES][4] = {};  // This is V::HALF's term, yet to be added to every channel of a row.

  INLINE RotatedValues() {
    UNROLL for (auto& pair : gains) pair[0] = pair[1] = HAS_GAIN ? MAX_GAIN : 1;
  }

  // Makes `out` the plain sums, until `apply_gains`.
  INLINE void remove_gains(Sums& out) {
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (auto& sums : out[n]) {
          if constexpr (V::HALF > 0) sums[i] += halves[n][i];
          if constexpr (HAS_GAIN) sums[i] *= reciprocal(gains[n][i % 2]);
        }
        halves[n][i] = 0;
      }
  }

  // The gain rises as a row's earlier terms fall.
  INLINE void rescale(int n, int i, float factor) {
    if constexpr (HAS_GAIN) gains[n][i] = fminf(power_below(gains[n][i] * reciprocal(factor)), MAX_GAIN);
  }

  INLINE void apply_gains(Sums& out) const {
    if constexpr (HAS_GAIN)
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (auto& sums : out[n])
          UNROLL for (int i = 0; i < 4; ++i) sums[i] *= gains[n][i % 2];
  }

  template <class Warp>
  INLINE void multiply(Warp& warp, const char* stage, float shift) {
    const RotatedTile<V> tile = {stage};
    float p[ROW_TILES][2][2 * KEY_TILES], of_mean[ROW_TILES][2], max_terms[ROW_TILES][2];
    bool would_overflow = false;
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        float total = 0;
        UNROLL for (int j = 0; j < 2 * KEY_TILES; ++j) {
          const float weight = warp.softmax[n][i].add(warp.score(n, i, j), shift);
          total += weight, p[n][i][j] = weight * tile.scale(j);
          max_terms[n][i] = j ? fmaxf(fabsf(max_terms[n][i]), fabsf(p[n][i][j])) : p[n][i][j];
        }
        if constexpr (V::MEAN_BLOCK > 0) {
          of_mean[n][i] = warp_sum<4>(total) * tile.mean_step();
          max_terms[n][i] = fmaxf(max_terms[n][i], fabsf(of_mean[n][i]));
        }
        would_overflow |= max_terms[n][i] * gains[n][i] > 0x1p15f;
      }
    if (HAS_GAIN && __any_sync(ALL_LANES, would_overflow)) {
      remove_gains(warp.out);
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int i = 0; i < 2; ++i)
          gains[n][i] = fminf(gains[n][i], power_below(0x1p9f * reciprocal(warp_max<4>(max_terms[n][i]))));
      apply_gains(warp.out);
    }

    UNROLL for (int m = 0; m < KEY_TILES; ++m) {
      uint32 b[ROW_TILES][PARTS][2];
      UNROLL for (int n = 0; n < ROW_TILES; ++n) {
        UNROLL for (int j = 2 * m; j < 2 * m + 2; ++j) {
          float first = gained(p[n][0][j], n, 0), second = gained(p[n][1][j], n, 1);
          UNROLL for (auto& part : b[n]) {
            const uint32 pair = pack<TYPE>(first, second);
            part[j % 2] = movmatrix(pair), first -= low_of<TYPE>(pair), second -= high_of<TYPE>(pair);
          }
        }
        constexpr uint32 HALVES = twice(0x8000) | powers_of<TYPE>(0.5f);
        if constexpr (V::HALF > 0)
          UNROLL for (const auto& part : b[n]) mma<TYPE>(halves[n], {HALVES, HALVES, HALVES, HALVES}, part[0], part[1]);
      }
      for_operands<V, true>(stage, 16 * m, 1, [&](int step, const uint32(&v)[4], const auto&) {
        UNROLL for (int n = 0; n < ROW_TILES; ++n)
          UNROLL for (const auto& part : b[n]) mma<TYPE>(warp.out[n][step], v, part[0], part[1]);
      });
    }
    if constexpr (V::MEAN_BLOCK > 0)
      UNROLL for (int field = 0; field < 2 * V::STEPS; ++field) {
        const int channel = channel_of<V>(field, lane_index() / 4);
        const float code = tile.mean().codes[16 * V::STEPS > V::WIDTH ? min(channel, V::WIDTH - 1) : channel];
        UNROLL for (int row = 0; row < 2 * ROW_TILES; ++row) {
          float& sum = warp.value(row, field);
          sum = fmaf(gained(of_mean[row / 2][row % 2], row / 2, row % 2), code, sum);
        }
      }
  }

  // Returns the results that this warp has just stored to the original basis.
  static INLINE void rotate_back(DecodeShared<C>& shared) {
    using Row = Basis<V, 1, WARP_SIZE>;
    constexpr int COUNT = ceil_div(V::WIDTH, WARP_SIZE);
    __syncwarp();
    NO_UNROLL for (auto& result : shared.results[warp_index()]) {
      float x[COUNT];
      UNROLL for (int i = 0; i < COUNT; ++i)
        x[i] = Row::channel(i) < V::WIDTH ? result.values[Row::channel(i)] : 0;
      Row::rotate_back(x);
      UNROLL for (int i = 0; i < COUNT; ++i)
        if (Row::channel(i) < V::WIDTH) result.values[Row::channel(i)] = x[i];
    }
  }

 private:
  INLINE float gained(float x, int n, int i) const { return HAS_GAIN ? x * gains[n][i] : x; }
};
