/*# Needs cpu/key_walk.h. #*/
//% set is_sparse = spec.mask or spec.key_blocks or mods.mask_mod
// ---- The tiles of keys that a kernel multiplies (cpu/key_tiles.h)

// What a kernel's vectors of scores run along.
enum class Along { ROWS, TOKENS };

template <class C> constexpr int PADDED_ROWS = round_up(C::ROWS, LANES);
//% if mods.score_mod or mods.mask_mod or spec.alibi
//% include "cpu/lanes.h"
//% endif
//% if mods.score_mod or mods.mask_mod
//% include "cpu/functions.h"
//% endif
//% if is_sparse
//% include "cpu/masks.h"
//% endif

// Gives each tile that some row sees. The last two stay valid, so that a kernel can look one tile ahead.
template <class C, Along ALONG>
struct KeyTiles {
  using Tile = ${"MaskedKeys" if is_sparse else "Keys"}<C>;

  Tile tiles[2];
  int newest;
//% if is_sparse
  Masks<C, ALONG> masks;
//% endif

  INLINE KeyWalk<C> start(const Args& args, const RowTile& tile) {
    newest = 0;
//% if is_sparse
    masks.start(args, tile);
//% endif
    return {args, tile};
  }

  NOINLINE const Tile* next(KeyWalk<C>& walk) {
    Tile& keys = tiles[newest ^= 1];
//% if is_sparse
    do walk.fill(keys);
    while (keys && !masks.test(walk.args, walk.tile, keys));
//% else
    walk.fill(keys);
//% endif
    return &keys;
  }
};
