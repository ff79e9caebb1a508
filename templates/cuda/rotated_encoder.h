/*# It ends cuda/encoder.h. #*/
//% include "cuda/exact_rotation.h"
// ---- Encoding rotated rows (cuda/rotated_encoder.h)
//
// A span is a whole row, and stays in registers. Its lanes hold each of its blocks just as that block's own would.

template <class F>
INLINE void encode_staged_row(const ChannelBlock<F>& row) {
  using Block = typename F::Block;
  const RowSpan<F>& span = row.fragment.span;
  UNROLL for (int v = 0; v < F::VECTORS; v += Block::VECTORS) {
    const int at = (v * F::LANES + row.fragment.lane) / (Block::VECTORS * Block::LANES);
    const RowSpan<Block> first{nullptr, span.codes, span.scales, span.biases, at < F::SCALES_PER_ROW ? span.tokens : 0};
    ChannelBlock<Block> block({first, F::WIDTH, at}, row.held + v);
    Block::encode(block);
  }
}

template <class F>
INLINE void encode_rotated_row(ChannelBlock<F>& row) {
  rotate(row.fragment, row.held);
  encode_staged_row(row);
}
