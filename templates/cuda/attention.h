/*# What every attention kernel begins with. #*/
//% include "common/prelude.h"
//% from "common/layout.h" import elements
${elements()}
//% include "common/attention.h"
//% include "common/tiles.h"
//% include "common/keys.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/elements.h"
//% include "cuda/rows.h"
//% include "cuda/carry.h"
//% include "cuda/lanes.h"
//% include "cuda/pieces.h"
//% include "cuda/seen_keys.h"
//% include "cuda/row_mask.h"
//% if k.format.rotate or v.format.rotate
//% include "cuda/basis.h"
//% endif
// ---- What all attention kernels use (cuda/attention.h)

constexpr int SCHEDULER_BYTES = ${limits.SCHEDULER_BYTES};

template <class F, int RUN, int LANES> struct Basis;  // Only kernels with a rotated format define it.

// A block's shared memory begins with the scheduler's bytes. Users of the rest take turns, with a barrier between them.
template <class T, int OFFSET = SCHEDULER_BYTES>
INLINE T& shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared + OFFSET / 16);
}

// Kernels read page 0 in place of a bad page, so a pool with no pages must keep them from reading at all.
template <class C>
INLINE Request checked_request(const Args& args, int index) {
  Request request = load_request(args, index);
  if (C::PAGED && args.pages == 0 && request.keys.begin < request.keys.end) request.valid = false, request.keys = {};
  return request;
}

constexpr int FIXED_SPLIT_KEYS = ${limits.FIXED_SPLIT_KEYS}, MAX_SPLITS = ${limits.MAX_SPLITS};

// With batch_invariant, the keys in each split of a tile that spans `keys`. It must depend on nothing else.
template <class C>
INLINE int fixed_split_keys(int keys) {
  return max<int>(FIXED_SPLIT_KEYS, ceil_div<uint32>(keys, MAX_SPLITS * C::KEYS) * C::KEYS);
}

// With batch_invariant, a list loses the padding at its end, which the batch's widest list decides. The whole warp must
// call this.
INLINE RowTile trimmed(const Args& args, RowTile tile) {
//% if spec.key_blocks and spec.batch_invariant
  if (tile.rows > 0 && tile.slots.end > 0) tile.slots.end = unpadded_entries(args, tile) * args.block_keys;
//% endif
  return tile;
}
