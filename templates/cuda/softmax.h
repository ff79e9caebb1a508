/*# Needs cuda/attention.h. #*/
// ---- The online softmax of the tensor-core kernels (cuda/softmax.h)
//
// A key's weight is 2^shift * exp(score - row_max). The row_max follows the scores only when one has passed it by more
// than SLACK, so nearly every tile gets by without a shuffle and without rescaling the output.

constexpr float SLACK = 8 / LOG2_E;

// The weights' shift. In float16 they should be large, to keep their bits. In bfloat16 they must sum to less than 1,
// since values may be nearly as large as a float32.
INLINE float shift_of(const RowTile& tile) {
  return Spec::Q_TYPE == Type::FLOAT16 ? 6 : __clz((tile.keys.end - tile.keys.begin) | 1) - 40;
}

// Turns a dot product into a score, before biases and masks.
struct Scaler {
  float factor, cap;

  INLINE Scaler(const Args& args, float k_factor)
      : factor(args.scale * k_factor / (Spec::SOFTCAP ? args.softcap : 1)), cap(args.softcap) {}
  INLINE float operator()(float dot) const {
    return Spec::SOFTCAP ? __fmul_rn(cap, fast_tanh(dot * factor)) : __fmul_rn(dot, factor);
  }
};

// The softmax of one row. The lanes that share it differ only in the bits from FIRST_BIT up to END_BIT.
template <int FIRST_BIT, int END_BIT>
struct OnlineSoftmax {
  float row_max = -0x1.fffffep127f, sum = 0;  // The sum is of this lane's weights.

  INLINE bool needs_rescale(float lane_max) const { return lane_max - row_max > SLACK; }

  // Returns the factor that rescales earlier terms.
  INLINE float update_max(float lane_max) {
    const float old_max = row_max;
    row_max = fmaxf(row_max, warp_max<FIRST_BIT, END_BIT>(lane_max));
    const float rescale = exp_below(old_max, row_max);
    sum *= rescale;
    return rescale;
  }

  INLINE float add(float score, float shift) {
    const float weight = ex2(fmaf(score - row_max, LOG2_E, shift));
    sum += weight;
    return weight;
  }

  INLINE float row_sum(float shift) const { return warp_sum<FIRST_BIT, END_BIT>(sum) * ex2(-shift); }
};
