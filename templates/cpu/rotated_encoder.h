/*# It ends cpu/encoder.h. #*/
//% include "cpu/rotation.h"
//% include "common/rotated_values.h"
// ---- Encoding rotated rows (cpu/rotated_encoder.h)

// Calls visit(v, x) with each vector of a row, over the tensor's scale and bounded.
template <class F, class Visit>
INLINE void for_bounded(const char* values, float tensor_scale, Visit visit) {
  const Reader<F> read{tensor_scale};
  for_fragments<F>(F::WIDTH, [&](int channel, int) INLINE_LAMBDA {
    __builtin_prefetch(values + channel * F::VALUE_BYTES + PREFETCH_BYTES);
    Real x[VECTORS];
    read.fragment(x, values + channel * F::VALUE_BYTES, FRAGMENT);
    UNROLL for (int v = 0; v < VECTORS; v++) visit(channel / LANES + v, bounded(x[v]));
  });
}

// A span is a whole row. It is rotated onto the stack, where its blocks are encoded as any others are.
template <class F>
struct ChannelBlocks<F, true> {
  using Block = typename F::Block;
  static constexpr int ROW_VECTORS = F::WIDTH / LANES;
  ChannelBlocks<Block> blocks;
  Real rows[LANES][ROW_VECTORS];  // Fewer than LANES blocks ever wait, so these can be used in turn.
  unsigned added = 0;

  INLINE explicit ChannelBlocks(Output output = {}) : blocks(output) {}

  INLINE void add(const Span<F>& span, int64, int64, int64) { add_staged(span, stage(span.values, span.tensor_scale)); }
  INLINE void flush() { blocks.flush(); }

  INLINE Real* stage(const char* values, float tensor_scale) {
    Real* const row = rows[added++ % LANES];
    for_bounded<F>(values, tensor_scale, [&](int v, Real x) INLINE_LAMBDA { row[v] = x; });
    rotate<F::WIDTH>(row);
    return row;
  }

  INLINE void add_staged(const Span<F>& span, Real* row) {
    blocks.add({reinterpret_cast<char*>(row), span.codes, span.scales, span.biases, 1, 1}, F::WIDTH, 0,
               F::SCALES_PER_ROW);
  }
};
