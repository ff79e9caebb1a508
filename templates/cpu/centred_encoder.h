/*# It ends cpu/encoder.h, after cpu/rotated_encoder.h. #*/
// ---- Encoding the tokens that share a mean (cpu/centred_encoder.h)

// Stores the block's rotated mean, and leaves in `mean`, which must be zeros, the values that its codes stand for.
template <class F, class Values>
INLINE void encode_mean(const RowSpan<F>& span, Values values, Real (&mean)[F::WIDTH / LANES]) {
  for (int token = 0; token < span.tokens; token++)
    with_bounded<F>(values(token), span.tensor_scale, [&](auto source) INLINE_LAMBDA {
      UNROLL_BY(4) for (int v = 0; v < F::WIDTH / LANES; v++) mean[v] += source(v);
    });
  for (Real& x : mean) x = bounded(x / real(span.tokens));
  rotate<F::WIDTH>(mean);

  Int largest = {};
  for (const Real x : mean) largest = higher(largest, magnitude_bits(x));
  const Real step = mean_step(max_of_lanes(largest));
  store(span.biases + __builtin_offsetof(BlockMean<F::WIDTH>, step), step[0]);
  for (int channel = 0; channel < F::WIDTH; channel += FRAGMENT) {
    Codes codes;
    UNROLL for (int v = 0; v < VECTORS; v++) {
      Real& x = mean[channel / LANES + v];
      const Rounded rounded(x / step);
      codes[v] = rounded.code(), x = rounded.value() * step;
    }
    store(span.biases + channel, low_bytes(codes));
  }
}

// `values(token)` is that token's row.
template <class F, class Values>
void encode_centred_block(const RowSpan<F>& span, int64 code_stride, int64 scale_stride, Values values) {
  Real mean[F::WIDTH / LANES] = {}, scales[F::MEAN_BLOCK / LANES] = {};
  encode_mean(span, values, mean);

  ChannelBlocks<F> rows;
  for (int token = 0; token < span.tokens; token++) {
    Real* const row = rows.stage(values(token), span.tensor_scale);
    UNROLL_BY(4) for (int v = 0; v < F::WIDTH / LANES; v++) row[v] -= mean[v];
    rows.add_staged({nullptr, span.codes + token * code_stride, reinterpret_cast<char*>(scales) + 4 * token}, row);
  }
  rows.flush();

  Int largest = {};
  for (Real& scale : scales) largest = higher(largest, magnitude_bits(scale = bounded(scale)));
  largest = max_of_lanes(largest);
  store(span.biases + __builtin_offsetof(BlockMean<F::WIDTH>, scale_unit), scale_unit(largest)[0]);
  int codes[F::MEAN_BLOCK];
  for (int v = 0; v < F::MEAN_BLOCK / LANES; v++) store(codes + v * LANES, relative_scale(scales[v], largest));
  for (int token = 0; token < span.tokens; token++) span.scales[token * scale_stride] = char(codes[token]);
}
