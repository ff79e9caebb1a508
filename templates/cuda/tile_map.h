/*# Needs cuda/pieces.h, and a mask or a mask_mod. codegen/cuda/tile_map.py plans it. #*/
// ---- Which keys the masks leave to a tile of rows (cuda/tile_map.h)
//
// A launch before the attending one divides each request's keys into at most 1,024 granules, and writes two bits for
// each granule and tile of rows. So a warp holds a tile's whole map in two registers, and its loop loads none of it.

// Each field has a bit for each of 32 granules. Only pairs that keys_seen allows count.
struct alignas(8) MapWord {
  uint32 some_kept, some_hidden;
};
static_assert(WARP_SIZE * sizeof(MapWord) == ${limits.MAP_BYTES}, "Python sizes the workspace");

// Granules depend on the request alone, as batch_invariant needs, and line up with its usual tiles of keys.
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

  // The verdict on the `count` keys from first_key + i on.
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
