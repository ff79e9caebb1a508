/*# Needs cuda/pieces.h, and a mask or a mask_mod. codegen/cuda/tile_map.py plans it. #*/
//% if mods.mask_mod
//% include "common/verdict.h"
//% endif
// ---- Which keys the masks leave to a tile of rows (cuda/tile_map.h)
//
// A launch before the attending one divides each request's keys into at most 1,024 granules, and writes two bits for
// each granule and tile of rows. So a warp holds a tile's whole map in two registers, and its loop loads none of it.

constexpr int MAP_THREADS = ${limits.MAP_THREADS};

// Each has a bit for 32 granules. Only pairs that keys_seen allows count.
struct alignas(8) MapWord {
  uint32 some_kept, some_hidden;
};
static_assert(WARP_SIZE * sizeof(MapWord) == ${limits.MAP_BYTES}, "Python sizes the workspace");

// They follow from the request alone, as batch_invariant needs, and are in step with its usual tiles of keys.
template <class C>
struct Granules {
  static constexpr int LEAST_KEYS = ${limits.GRANULE_KEYS};
  int origin, shift;

  INLINE Granules(const Args& args, const Request& request) {
    const int begin = request.keys.begin;
//% if cache
    origin = begin - uint32(begin - args.keep_first) % ${limits.CACHE_GRANULE_ALIGN};
//% else
    origin = begin - begin % C::ALIGN;
//% endif
    shift = 32 - __clz(max(request.keys.end - origin - 1, 0) / (32 * WARP_SIZE) | LEAST_KEYS - 1);
  }

  INLINE int of(int key) const { return key - origin >> shift; }
  INLINE int first_key(int granule) const { return origin + (granule << shift); }
  INLINE bool has_word(const Request& request, int word) const { return 32 * word <= of(request.keys.end - 1); }
};

// Maps are numbered as the grid scheduler numbers tiles. The weights' tiles need not begin at row 0, hence the modulus.
template <class C>
INLINE MapWord* map_of(const Args& args, const RowTile& tile) {
  const uint32 index = tile.request.index, own = uint32(tile.first_row) / C::ROWS;
  const uint32 number = args.request_maps ? index * args.request_maps + own % args.request_maps
                                          : uint32(tile.request.first_query) * Spec::GQA / C::ROWS + index + own;
  const int64 map = args.maps_by_head ? int64(number) * args.kv_heads + tile.kv_head : number;
  return reinterpret_cast<MapWord*>(args.workspace.data + args.map_offset) + map * WARP_SIZE;
}

// The iterator that passes over hidden tiles. The whole warp must call it.
template <class C, int COUNT>
struct MappedTile : KeyTile<C, COUNT> {
  using Base = KeyTile<C, COUNT>;
  Granules<C> granules;
  MapWord word;

  static INLINE MappedTile first(const Args& args, const RowTile& tile, int turn = 0) {
    MappedTile keys = {Base::first(args, tile, turn), {args, tile.request}, {}};
    if (keys.granules.has_word(tile.request, lane_index())) keys.word = map_of<C>(args, tile)[lane_index()];
    keys.pass_hidden();
    return keys;
  }

  INLINE void operator++() { Base::operator++(), pass_hidden(); }

  INLINE MappedTile ahead(int steps) const {
    MappedTile keys = *this;
    for (; steps > 0; --steps) ++keys;
    return keys;
  }

  // It is for the `count` keys from first_key + i on.
  INLINE Verdict verdict(int i = 0, int count = COUNT) const {
    const int last = this->first_key + min(i + count, this->present().end) - 1;
    const uint32 bits = bits_from(granules.of(this->first_key + i)) & ~bits_from(granules.of(last) + 1);
    return {bool(__any_sync(ALL_LANES, word.some_kept & bits)), bool(__any_sync(ALL_LANES, word.some_hidden & bits))};
  }

  INLINE bool needs_mask() const {
    const Span all = this->tile.seen_by_all;
    return Spec::ADJUSTS_SCORES || verdict().some_hidden || this->first_key < all.begin ||
           this->first_key + COUNT > all.end || this->present().end < COUNT;
  }

 private:
  INLINE int first_granule() const { return granules.of(max(this->first_key, this->tile.keys.begin)); }

  // Of this lane's word, the bits of a granule and all later ones.
  static INLINE uint32 bits_from(int granule) { return ~0ull << clamp(granule - 32 * lane_index(), 0, 32); }

  INLINE int next_kept_key() const {
    const uint32 bits = word.some_kept & bits_from(first_granule()), lanes = __ballot_sync(ALL_LANES, bits);
    const int granule = __shfl_sync(ALL_LANES, 32 * lane_index() + __ffs(bits) - 1, __ffs(lanes) - 1);
    return lanes ? min(granules.first_key(granule), this->tile.keys.end) : this->tile.keys.end;
  }

  INLINE void pass_hidden() {
    for (int key; *this && (key = next_kept_key()) >= this->first_key + this->present().end;) {
      if constexpr (C::STORAGE == Storage::CACHE_PAGES) this->skip_to(key);
      else this->first_key += (max(key - this->first_key - COUNT, 0) / C::KEYS + 1) * C::KEYS;
    }
  }
};

// Calls visit(head, query) for the rows first, first + stride and so on, of those that the masks can tell apart, for as
// long as it returns true.
template <class Visit>
INLINE void for_distinct_rows(const Args& args, const RowTile& tile, int first, int stride, Visit visit) {
  const int step = args.maps_by_head ? 1 : Spec::GQA;
  int row = first * step - uint32(tile.first_row) % step;
  while (row < tile.rows && visit(tile.head(row), tile.query(row))) row += stride * step;
}

// It stops once it has met both kinds of pair. A run of keys is tested together, so that its loads overlap.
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
