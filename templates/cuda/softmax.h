/*# Needs cuda/splits.h. #*/
// ---- The softmax of the tensor-core kernels (cuda/softmax.h)
//
// A key's weight is 2^shift * exp(score - peak). The peak follows the largest score only when that has risen by more
// than SLACK, so nearly every tile gets by without a shuffle and without rescaling the output.

constexpr float SLACK = 8 / LOG2_E;

// Weights in float16 should be large, to keep their bits. In bfloat16 they must sum to less than 1, since values may be
// nearly as large as a float32.
INLINE float shift_of(const Tile& tile) {
  return Q_TYPE == Type::FLOAT16 ? 6 : __clz((tile.keys.end - tile.keys.begin) | 1) - 40;
}

// From a dot product to a score, before biases and masks.
struct Scaler {
  float factor, cap;

  INLINE Scaler(const Args& args, float k_factor)
      : factor(args.scale * k_factor / (SOFTCAP ? args.softcap : 1)), cap(args.softcap) {}
  INLINE float operator()(float dot) const {
    return SOFTCAP ? __fmul_rn(cap, fast_tanh(dot * factor)) : __fmul_rn(dot, factor);
  }
};

// Biases, masks and the user's functions, for one row. Without them, keys in tile.seen_by_all need none of this.
struct RowMask {
  int head, query;
  Span seen;

  INLINE RowMask(const Args& args, const Tile& tile, int row)
      : head(tile.head(row)), query(tile.query(row)), seen(keys_seen(args, tile.request, query)) {
    seen = {max(seen.begin, tile.keys.begin), min(seen.end, tile.keys.end)};
  }

  static INLINE bool is_needed(const Tile& tile, int first_key, int keys) {
    return ADJUSTS_SCORES || MASKS_KEYS || first_key < tile.seen_by_all.begin ||
           first_key + keys > tile.seen_by_all.end;
  }

  INLINE float operator()(const Args& args, const Tile& tile, int key, float score) const {
    const int existing = clamp(key, tile.keys.begin, tile.keys.end - 1);
    score = adjust_score(args, tile.request, head, query, existing, score);
    return seen.begin <= key && key < seen.end && is_kept(args, tile.request, head, query, existing) ? score : -INF;
  }
};

// One row, which the lanes that differ in bits FIRST_BIT up to END_BIT share.
template <int FIRST_BIT, int END_BIT>
struct Softmax {
  float peak = -0x1.fffffep127f, sum = 0;  // the sum is this lane's share

  // `top` is the largest of this lane's next scores.
  INLINE bool is_behind(float top) const { return top - peak > SLACK; }

  // Returns the factor by which earlier terms shrink.
  INLINE float catch_up(float top) {
    const float before = peak;
    peak = fmaxf(peak, warp_max<FIRST_BIT, END_BIT>(top));
    const float shrink = exp_below(before, peak);
    sum *= shrink;
    return shrink;
  }

  INLINE float weigh(float score, float shift) {
    const float weight = ex2(fmaf(score - peak, LOG2_E, shift));
    sum += weight;
    return weight;
  }

  INLINE float total(float shift) const { return warp_sum<FIRST_BIT, END_BIT>(sum) * ex2(-shift); }
};
