/*# It follows cpu/channel_encoder.h. #*/
//% include "cpu/rotation.h"
//% include "common/rotated_values.h"
// ---- Encoding rotated rows (cpu/rotated_encoder.h)

// Whether a row needs neither the tensor's scale nor the bound, as nearly all do not. It also prefetches.
template <class F>
INLINE bool is_ready(const char* values, float tensor_scale) {
  constexpr bool PAIRS = BlockGroup<F>::PAIRS;
  constexpr int SIZE = F::WIDTH * F::VALUE_BYTES, STEP = BlockGroup<F>::BITS_STEP;
  Int largest = {};
  UNROLL_BY(8) for (int at = 0; at < SIZE; at += STEP) {
    __builtin_prefetch(values + at + PREFETCH_BYTES);
    if (F::VALUE != Type::FLOAT16) Extreme<Order::MAGNITUDE, PAIRS>::take(largest, BlockGroup<F>::bits_at(values + at));
  }
  if constexpr (PAIRS) largest = higher(largest, Int(Uints(largest) << 16));
  return tensor_scale == 1 && from_bits(max_of_lanes(largest))[0] < VALUE_BOUND;
}

// Calls use(source), where source(v) is a row's vector over the tensor's scale and bounded.
template <class F, class Use>
INLINE void with_bounded(const char* values, float tensor_scale, Use use) {
  const auto plain = [=](int v) INLINE_LAMBDA { return load_floats<F::VALUE>(values + v * LANES * F::VALUE_BYTES); };
  if (is_ready<F>(values, tensor_scale)) return use(plain);
  const Reader<F> read{tensor_scale};
  use([=](int v) INLINE_LAMBDA { return bounded(read.over_scale(plain(v))); });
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

  INLINE void add(const RowSpan<F>& span, int64, int64, int64) {
    add_staged(span, stage(span.values, span.tensor_scale));
  }
  INLINE void flush() { blocks.flush(); }

  NOINLINE Real* stage(const char* values, float tensor_scale) {
    Real* const row = rows[added++ % LANES];
    with_bounded<F>(values, tensor_scale, [=](auto source) INLINE_LAMBDA { rotate<F::WIDTH>(row, source); });
    return row;
  }

  INLINE void add_staged(const RowSpan<F>& span, Real* row) {
    blocks.add({reinterpret_cast<char*>(row), span.codes, span.scales, span.biases, 1, 1}, F::WIDTH, 0,
               F::SCALES_PER_ROW);
  }
};
