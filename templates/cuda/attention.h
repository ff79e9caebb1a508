/*# What every attention kernel begins with. #*/
//% include "common/prelude.h"
//% from "common/layout.h" import elements
${elements()}
//% include "common/attention.h"
//% include "common/tiles.h"
//% include "common/keys.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/rows.h"
//% include "cuda/carry.h"
//% include "cuda/pieces.h"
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

// With batch_invariant, the keys in each split of a tile that spans `keys`. Nothing else may have a say in it.
template <class C>
INLINE int fixed_split_keys(int keys) {
  constexpr int MIN_KEYS = ${limits.FIXED_SPLIT_KEYS}, MAX_SPLITS = ${limits.MAX_SPLITS};
  return max<int>(MIN_KEYS, ceil_div<uint32>(keys, MAX_SPLITS * C::KEYS) * C::KEYS);
}

// Applies biases, masks and the user's functions to one row. KeyTile::needs_mask says where they can be skipped.
struct RowMask {
  const Args& args;
  const RowTile& tile;
  int head, query;
  Span seen;

  template <class C, int COUNT>
  INLINE RowMask(const KeyTile<C, COUNT>& keys, int row)
      : args(keys.args), tile(keys.tile), head(tile.head(row)), query(tile.query(row)) {
    seen = keys_seen(args, tile.request, query);
    seen = {max(seen.begin, tile.keys.begin), min(seen.end, tile.keys.end)};
    // After a short page's keys come slots whose positions belong to the next page.
    if constexpr (C::STORAGE == Storage::CACHE_PAGES) seen.end = min(seen.end, keys.first_key + keys.present().end);
  }

  INLINE float operator()(int key, float score) const {
    const int existing = clamp(key, tile.keys.begin, tile.keys.end - 1);
    score = adjust_score(args, tile.request, head, query, existing, score);
    return seen.begin <= key && key < seen.end && is_kept(args, tile.request, head, query, existing) ? score : -INF;
  }
};
