//% include "common/prelude.h"
//% include "cuda/encoder.h"
//% include "common/write_kv.h"

// ---- Quantizing K and V into pages (cuda/write_kv.cu)

template <class F>
INLINE void write_span(const Args& args, const Destination& to, uint32 block) {
  encode_channel_block(fragment_in_rows<F>(block, to.width, [&](int64 row) { return first_span<F>(args, to, row); }));
}

KERNEL(THREADS) write_kv(const Args args) {
  if (blockIdx.x < args.k_blocks) write_span<K>(args, k_destination(args), blockIdx.x);
  else write_span<V>(args, v_destination(args), blockIdx.x - args.k_blocks);
}

}  // namespace qgen
