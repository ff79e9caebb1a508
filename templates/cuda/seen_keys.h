/*# Needs cuda/pieces.h. #*/
// ---- A tile's verdict (cuda/seen_keys.h)

// What is_kept does to some keys of a tile. If both are set, each pair must be tested.
struct Verdict {
  bool some_kept, some_hidden;
};
//% if spec.key_blocks
//% include "cuda/listed_keys.h"
//% elif has_maps
//% include "cuda/tile_map.h"
//% include "cuda/map_writer.h"
//% endif
// ---- The iterator that this variant takes (cuda/seen_keys.h)

// Kernels go through keys with this iterator. If it SKIPS hidden tiles, it may find none in a piece that has keys.
template <class C, int COUNT = C::KEYS>
using SeenKeys = ${"ListedTile" if spec.key_blocks else "MappedTile" if has_maps else "KeyTile"}<C, COUNT>;
constexpr bool SKIPS = Spec::KEY_BLOCKS || Spec::MASKS_KEYS;

// The position of the tile's key number i. The whole warp must call this, since a listed tile's overload shuffles.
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
