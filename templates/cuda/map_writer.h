/*# Needs cuda/tile_map.h. #*/
//% if mods.mask_mod
//% include "common/verdict.h"
//% endif
// ---- The launch that writes the maps (cuda/map_writer.h)

constexpr int MAP_THREADS = ${limits.MAP_THREADS};

// Calls visit(head, query) for the rows first, first + stride and so on, of those that the masks can tell apart, for as
// long as it returns true.
template <class Visit>
INLINE void for_distinct_rows(const Args& args, const RowTile& tile, int first, int stride, Visit visit) {
  const int step = args.maps_by_head ? 1 : Spec::GQA;
  int row = first * step - uint32(tile.first_row) % step;
  while (row < tile.rows && visit(tile.head(row), tile.query(row))) row += stride * step;
}

// Tests pairs until it has met a kept and a hidden one. RUN keys are tested together, so that their loads overlap.
template <int RUN>
INLINE Verdict test_pairs(const Args& args, const RowTile& tile, Span keys) {
  Verdict found = {};
  for_distinct_rows(args, tile, 0, 1, [&](int head, int query) {
    const Span seen = keys_seen(args, tile.request, query);
    const int end = min(seen.end, keys.end);
    NO_UNROLL for (int first = max(seen.begin, keys.begin); first < end; first += RUN) {
      UNROLL for (int i = 0; i < RUN; ++i) {
        const bool kept = is_kept(args, tile.request, head, query, min(first + i, end - 1));
        found.some_kept |= kept, found.some_hidden |= !kept;
      }
      if (found.some_kept && found.some_hidden) return false;
    }
    return true;
  });
  return found;
}
//% if mods.mask_mod
${""}
// The whole warp must call this.
INLINE RowBounds bounds_of_rows(const Args& args, const RowTile& tile) {
  RowBounds rows;
  rows.clear();
  for_distinct_rows(args, tile, lane_index(), WARP_SIZE, [&](int head, int query) {
    rows.add(args, tile.request, head, query);
    return true;
  });
  UNROLL for (int i = 0; i < RowBounds::TERMS; ++i)
    UNROLL for (int bit = 1; bit < WARP_SIZE; bit *= 2) {
      Bounds<int64>& term = rows.terms[i];
      term.include({__shfl_xor_sync(ALL_LANES, term.low, bit), __shfl_xor_sync(ALL_LANES, term.high, bit)});
    }
  return rows;
}
//% endif
${""}
// A lane has one granule, and a warp one word, of a run of maps. So the keys' bounds serve several tiles of rows.
// tile_of(number, kv_head) may give a tile with no rows.
template <class C, class TileOf>
INLINE void write_maps(const Args& args, TileOf tile_of) {
  const int heads = args.maps_by_head ? args.kv_heads : 1, first = blockIdx.x / heads * args.map_run;
  const int granule = blockIdx.y * MAP_THREADS + threadIdx.x, word = granule / WARP_SIZE;
//% if mods.mask_mod
  KeyBounds key_bounds;
  int bounded_request = -1;
//% endif
  NO_UNROLL for (int number = first; number < min(first + args.map_run, args.maps); ++number) {
    const RowTile tile = tile_of(number, blockIdx.x % heads);
    if (tile.rows == 0 || tile.keys.begin >= tile.keys.end) continue;
    const Request& request = tile.request;
    const Granules<C> granules(args, request);
    if (!granules.has_word(request, word)) continue;
    const auto start = [&](int at) {
      const int last = granules.of(request.keys.end - 1);
      return at > last ? request.keys.end : max(granules.first_key(at), request.keys.begin);
    };
    const Span keys = {start(granule), start(granule + 1)};
    const bool is_seen = max(keys.begin, keys_seen(args, request, tile.query(0)).begin) <
                         min(keys.end, keys_seen(args, request, tile.query(C::ROWS)).end);
    Verdict verdict = {is_seen, is_seen};
//% if mods.mask_mod
    if (__any_sync(ALL_LANES, is_seen)) {
      if (bounded_request != request.index) {
        bounded_request = request.index;
        key_bounds.clear();
        for (int key = keys.begin; key < keys.end; ++key) key_bounds.add(args, request, tile.head(0), key);
      }
      const RowBounds row_bounds = bounds_of_rows(args, tile);
      if (is_seen) {
        const bounds::Truth kept = mask_mod(args, row_bounds, key_bounds);
        verdict = {kept.high, Spec::MASK || !kept.low};
      }
    }
//% endif
    if (verdict.some_kept && verdict.some_hidden) verdict = test_pairs<Granules<C>::LEAST_KEYS>(args, tile, keys);
    const MapWord bits = {__ballot_sync(ALL_LANES, verdict.some_kept), __ballot_sync(ALL_LANES, verdict.some_hidden)};
    if (lane_index() == 0) map_of<C>(args, tile)[word] = bits;
  }
}
