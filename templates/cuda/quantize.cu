//% from "common/conversion.h" import configure
//% include "common/prelude.h"
//% include "cuda/encoder.h"
//% include "common/tensor.h"

// ---- Quantizing (cuda/quantize.cu)

template <class F>
INLINE void encode_span(const Args& args) {
//% if conversion.centres
  const RowSpan<F> span = first_span<F>(args, blockIdx.x);
  encode_centred_block(span, args.codes.stride[2], args.scales.stride[2],
                       [&](int token) { return span.values + token * args.values.stride[2]; });
//% else
  const Fragment<F> fragment =
      fragment_in_rows<F>(blockIdx.x, args.width, [&](int64 row) { return first_span<F>(args, row); });
//% if has.token_blocks
  encode_token_blocks(fragment, args.codes.stride[2],
                      [&](int token) { return fragment.span.values + token * args.values.stride[2]; });
//% else
  static_assert(F::TOKEN_BLOCK == 1);
  encode_channel_block(fragment);
//% endif
//% endif
}

${configure("Config", conversion)}
KERNEL(THREADS) quantize(const Args args) { encode_span<Config>(args); }

}  // namespace qgen
