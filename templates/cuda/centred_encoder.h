/*# It ends cuda/encoder.h, after cuda/rotated_encoder.h. #*/
// ---- Encoding the tokens that share a mean (cuda/centred_encoder.h)

// All threads of a block work on these tokens. The steps are called in order, with a barrier between any two.
template <class F>
struct CentredBlock {
  struct Shared {
    char* rows[F::MEAN_BLOCK];
    alignas(16) float averages[F::WIDTH];
    float scales[F::MEAN_BLOCK];
  };

  Shared& shared;
  const RowSpan<F>& span;

  INLINE BlockMean<F::WIDTH>& stored() const { return *reinterpret_cast<BlockMean<F::WIDTH>*>(span.biases); }

  // The order of the sum is fixed, so a thread takes one channel through all tokens.
  INLINE void average() const {
    for (int channel = threadIdx.x; channel < F::WIDTH; channel += THREADS) {
      Real sum = real(0);
#pragma unroll 8
      for (int token = 0; token < span.tokens; ++token) {
        const Real x = real(load_float(shared.rows[token] + channel * F::VALUE_BYTES, F::VALUE));
        sum = sum + bounded(span.tensor_scale != 1 ? unscaled(x, span.tensor_scale) : x);
      }
      shared.averages[channel] = (sum / real(span.tokens)).value;
    }
  }

  // Each row's lanes work out the rotated mean for themselves, and the first row's store it.
  INLINE void encode_mean(Vector<F> (&mean)[F::VECTORS]) const {
    const Fragment<F> fragment(span, F::WIDTH, 0);
    UNROLL for (int v = 0; v < F::VECTORS; ++v)
      UNROLL for (int i = 0; i < F::VECTOR; ++i)
        mean[v].x[i] = real(fragment.count(v) > 0 ? shared.averages[fragment.first_channel(v) + i] : 0);
    rotate(fragment, mean);

    Int largest = 0;
    UNROLL for (int v = 0; v < F::VECTORS; ++v)
      UNROLL for (int i = 0; i < F::VECTOR; ++i) largest = higher(largest, magnitude_bits(mean[v].x[i]));
    const Real step = mean_step(highest_of_lanes<F>(largest));
    if (threadIdx.x == 0) stored().step = step.value;
    UNROLL for (int v = 0; v < F::VECTORS; ++v) {
      Bytes<F::VECTOR> codes;
      UNROLL for (int i = 0; i < F::VECTOR; ++i) {
        const Rounded rounded(mean[v].x[i] / step);
        codes.put(8 * i, 8, rounded.code());
        mean[v].x[i] = rounded.value() * step;
      }
      if (threadIdx.x < F::LANES) codes.template write<4>(span.biases + fragment.first_channel(v), fragment.count(v));
    }
  }

  INLINE void encode_rows(int64 code_stride) const {
    Vector<F> mean[F::VECTORS];
    encode_mean(mean);
    NO_UNROLL for (int first = warp_index() * WARP_SIZE / F::LANES; first < span.tokens; first += THREADS / F::LANES) {
      const int token = first + lane_index() / F::LANES, at = min(token, span.tokens - 1);
      const RowSpan<F> own{shared.rows[at], span.codes + at * code_stride, reinterpret_cast<char*>(shared.scales + at),
                           nullptr, token < span.tokens, span.tensor_scale};
      ChannelBlock<F> row({own, F::WIDTH, 0});
      rotate(row.fragment, row.held);
      UNROLL for (int v = 0; v < F::VECTORS; ++v)
        UNROLL for (int i = 0; i < F::VECTOR; ++i) row.held[v].x[i] = row.held[v].x[i] - mean[v].x[i];
      encode_staged_row(row);
    }
  }

  INLINE void encode_scales(int64 scale_stride) const {
    const auto scale = [&](int token) { return bounded(real(shared.scales[token])); };
    Int largest = 0;
    for (int token = lane_index(); token < span.tokens; token += WARP_SIZE)
      largest = higher(largest, magnitude_bits(scale(token)));
    UNROLL for (int bit = 1; bit < WARP_SIZE; bit *= 2)
      largest = higher(largest, __shfl_xor_sync(ALL_LANES, largest, bit));
    if (threadIdx.x == 0) stored().scale_unit = scale_unit(largest).value;
    for (int token = threadIdx.x; token < span.tokens; token += THREADS)
      store<uint8>(span.scales + token * scale_stride, relative_scale(scale(token), largest));
  }
};

// `values(token)` is that token's row. Another call may follow at once: only `scales` is read after the last barrier.
template <class F, class Values>
INLINE void encode_centred_block(const RowSpan<F>& span, int64 code_stride, int64 scale_stride, Values values) {
  __shared__ typename CentredBlock<F>::Shared shared;
  const CentredBlock<F> block{shared, span};
  for (int token = threadIdx.x; token < span.tokens; token += THREADS) shared.rows[token] = values(token);
  __syncthreads();
  block.average();
  __syncthreads();
  block.encode_rows(code_stride);
  __syncthreads();
  block.encode_scales(scale_stride);
}
