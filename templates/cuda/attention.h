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
//% include "cuda/lanes.h"
//% include "cuda/pieces.h"
//% if spec.key_blocks
//% include "cuda/listed_keys.h"
//% elif has_maps
//% include "cuda/tile_map.h"
//% endif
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

// With batch_invariant, the keys in each split of a tile that spans `keys`. Nothing else may have a say in it.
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

// Kernels go through keys with this iterator. One that SKIPS may find no tile in a piece that has keys.
template <class C, int COUNT = C::KEYS>
using SeenKeys = ${"ListedTile" if spec.key_blocks else "MappedTile" if has_maps else "KeyTile"}<C, COUNT>;
constexpr bool SKIPS = Spec::KEY_BLOCKS || Spec::MASKS_KEYS;

// The tile's key number i. The whole warp must call this, since a listed tile's overload shuffles.
template <class C, int COUNT> INLINE int key_at(const KeyTile<C, COUNT>& keys, int i) { return keys.first_key + i; }

// Calls visit(keys) for each tile of keys of one source. The whole block must call this.
template <class C, class Visit>
INLINE void for_key_tiles(const Args& args, const RowTile& tile, Visit visit) {
  for_pieces<C>(args, tile, [&](const RowTile& piece) {
    for (auto keys = SeenKeys<C>::first(args, piece); keys; ++keys) visit(keys);
  });
}

// What the masks do to `count` of the tile's keys, from number i on. Without a map, any pair may be hidden. The whole
// warp must call this.
template <class Keys>
INLINE Verdict verdict_of(const Keys& keys, int i, int count) {
  return ${"keys.verdict(i, count)" if has_maps else "{true, Spec::MASKS_KEYS}"};
}

// The key, or for one that the tile lacks, some key that masks and biases have.
INLINE int existing_key(const RowTile& tile, int key) {
  return Spec::KEY_BLOCKS ? max(key, tile.request.keys.begin) : clamp(key, tile.keys.begin, tile.keys.end - 1);
}

// Applies biases, masks and the user's functions to one row. An iterator's needs_mask says where they can be skipped.
struct RowMask {
  const Args& args;
  const RowTile& tile;
  int head, query;
  Span seen;
  bool tests;  // Without this, is_kept is left to the caller.

  template <class C, int COUNT>
  INLINE RowMask(const KeyTile<C, COUNT>& keys, int row, bool tests) : RowMask(keys.args, keys.tile, row, tests) {
    seen = {max(seen.begin, tile.keys.begin), min(seen.end, tile.keys.end)};
    // After a short page's keys come slots whose positions belong to the next page.
    if constexpr (C::STORAGE == Storage::CACHE_PAGES) seen.end = min(seen.end, keys.first_key + keys.present().end);
  }
//% if spec.key_blocks
${""}
  template <int COUNT>
  INLINE RowMask(const GatheredKeys<COUNT>& keys, int row, bool tests) : RowMask(keys.args, keys.tile, row, tests) {}
//% endif
${""}
  INLINE float operator()(int key, float score) const {
    const int existing = existing_key(tile, key);
    score = adjust_score(args, tile.request, head, query, existing, score);
    const bool is_seen = seen.begin <= key && key < seen.end;
    return is_seen && (!tests || is_kept(args, tile.request, head, query, existing)) ? score : -INF;
  }

 private:
  INLINE RowMask(const Args& args, const RowTile& tile, int row, bool tests)
      : args(args), tile(tile), head(tile.head(row)), query(tile.query(row)),
        seen(keys_seen(args, tile.request, query)), tests(tests) {}
};
