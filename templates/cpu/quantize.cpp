//% from "common/conversion.h" import configure
//% include "common/prelude.h"
//% include "cpu/pool.h"
//% include "cpu/encoder.h"
//% include "common/tensor.h"
//% include "cpu/tensor.h"

// ---- Quantizing (cpu/quantize.cpp)

template <class F>
FLATTEN void encode_spans(const Args& args, int64 first, int64 end, Output output) {
//% if conversion.centres
  const int64 value_stride = args.values.stride[2];
  for_spans<F>(args, first, end, [&](const RowSpan<F>& span, int) INLINE_LAMBDA {
    encode_centred_block(span, args.codes.stride[2], args.scales.stride[2],
                         [=](int token) { return span.values + token * value_stride; });
  });
//% elif not has.token_blocks
  static_assert(F::TOKEN_BLOCK == 1);
  ChannelBlocks<F> blocks(output);
  for_rows<F>(args, first, end, [&](const RowSpan<F>& row, int64 at, int64 stop) INLINE_LAMBDA {
    blocks.add(row, args.width, at, stop);
  });
  blocks.flush();
//% else
  const int64 value_stride = args.values.stride[2], code_stride = args.codes.stride[2];
  // A span goes down a tile of tokens, which memory serves slowly. So where rows lie end to end, each span fetches
  // a share of the next tile in the order of its addresses.
  const bool dense = value_stride == args.width * F::VALUE_BYTES && 8 * code_stride == args.width * F::BITS;
  for_rows<F>(args, first, end, [&](const RowSpan<F>& row, int64 at, int64 stop) INLINE_LAMBDA {
    for (; at < stop; at++) {
      const RowSpan<F> span = row + at, share = row + at * F::TOKEN_BLOCK;
      const Prefetch<F> next{dense ? share.values + F::TOKEN_BLOCK * value_stride : nullptr,
                             share.codes + F::TOKEN_BLOCK * code_stride};
      encode_token_blocks(span, span_channels<F>(args.width, at), code_stride,
                          [=](int token) { return span.values + token * value_stride; }, next);
    }
  });
//% endif
}

${configure("Config", conversion)}
KERNEL int quantize(const Args& args, const Pool& pool, int threads) {
  return for_tasks<Config>(args, pool, threads,
                           [&](int64 first, int64 end, Output to) { encode_spans<Config>(args, first, end, to); });
}

}  // namespace qgen
