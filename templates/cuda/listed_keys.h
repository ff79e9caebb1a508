/*# Needs cuda/pieces.h. #*/
// ---- Tiles of the keys that key_blocks lists (cuda/listed_keys.h)
//
// A tile gathers COUNT slots of the list, so blocks of any size fill it. Lane l of every warp finds the keys of slots
// l, l + 32 and so on, and the others get them by a shuffle. The whole warp must call all that is here.

constexpr int NO_KEY = -1;

INLINE const char* list_of(const Args& args, const RowTile& tile) {
  return args.key_blocks.at(tile.request.index, tile.kv_head, uint32(tile.query(0)) / uint32(args.block_queries));
}

// The list's length, without the negative entries at its end.
INLINE int unpadded_entries(const Args& args, const RowTile& tile) {
  const char* signs = list_of(args, tile) + (args.key_blocks.type == Type::INT32 ? 0 : 4);
  for (int end = args.listed_blocks; end > 0; end -= WARP_SIZE) {
    const int entry = end - 1 - lane_index();
    const bool is_listed = entry >= 0 && load<int>(signs + entry * args.key_blocks.stride[3]) >= 0;
    if (const uint32 lanes = __ballot_sync(ALL_LANES, is_listed)) return end + 1 - __ffs(lanes);
  }
  return 0;
}

// Item i of those that the lanes hold in turn.
template <class T, int EACH>
INLINE T from_lanes(const T (&own)[EACH], int i) {
  T found = from_lane(own[0], i % WARP_SIZE);
  UNROLL for (int n = 1; n < EACH; ++n)
    if (const T other = from_lane(own[n], i % WARP_SIZE); i >= n * WARP_SIZE) found = other;
  return found;
}

// Finds where one source holds a key, in two steps, so that nothing waits for a page table.
template <class C, Storage = C::STORAGE>
struct KeyFinder {
  using Lookup = PageEntry;
  using Found = Place;
  const Args& args;
  const RowTile& tile;

  INLINE KeyFinder(const Args& args, const RowTile& tile) : args(args), tile(tile) {}
  INLINE bool holds(int) const { return true; }
  INLINE Lookup look_up(int key) const { return KeyTile<C>{args, tile, key}.look_up(0); }
  INLINE Found place(int key, Lookup entry) const { return KeyTile<C>{args, tile, key}.place(entry); }
};
//% if cache
${""}
// A cache's finders serve all of it as one piece, since a list may name keys anywhere.
struct CacheFinder {
  const Args& args;
  const RowTile& tile;
  const CachedRequest stored;

  INLINE CacheFinder(const Args& args, const RowTile& tile)
      : args(args), tile(tile), stored(stored_request(args, tile)) {}
  INLINE bool is_hidden(int key) const { return tile.request.hidden.begin <= key && key < tile.request.hidden.end; }
  INLINE bool is_quantized(int key) const { return args.keep_first <= key && key < stored.quantized_end; }
};

template <class C>
struct KeyFinder<C, Storage::CACHE_PAGES> : CacheFinder {
  using Lookup = CachePage;
  using Found = PagePlace;
  using CacheFinder::CacheFinder;

  INLINE bool holds(int key) const { return is_quantized(key) && !is_hidden(key); }

  // This is the key's entry unless pages before it have been cut or dropped.
  INLINE Lookup look_up(int key) const {
    return stored.table[min<int>(uint32(key - args.keep_first) / PAGE_TOKENS, stored.pages - 1)];
  }

  INLINE Found place(int key, Lookup page) const {
    if (uint32(key - page.first) >= uint32(page.count)) page = stored.table[stored.entry_of(key)];
    return {page.head(tile.kv_head), key - page.first};
  }
};

template <class C>
struct KeyFinder<C, Storage::CACHE_ROWS> : CacheFinder {
  struct Lookup {};
  using Found = RowPlace;
  using CacheFinder::CacheFinder;

  INLINE bool holds(int key) const { return !is_quantized(key) && !is_hidden(key); }
  INLINE Lookup look_up(int) const { return {}; }

  INLINE Found place(int key, Lookup) const {
    if (key >= stored.length) return new_token(args, tile, key - stored.length);
    const char* k = stored.slot(tile.kv_head, slot_of(args, key));
    return {k, k + SLOT_V_OFFSET};
  }
};
//% endif
${""}
// A tile's keys, as masks need them.
template <int COUNT>
struct GatheredKeys {
  static constexpr int EACH = ceil_div(COUNT, WARP_SIZE);
  const Args& args;
  const RowTile& tile;
  int own[EACH];  // A slot has NO_KEY if its entry is out of range, or no row sees its key, or another source holds it.

  // The first slot that has a key, or else -1.
  INLINE int first_present() const {
    int first = -1;
    UNROLL for (int n = EACH - 1; n >= 0; --n)
      if (const uint32 lanes = __ballot_sync(ALL_LANES, own[n] != NO_KEY)) first = n * WARP_SIZE + __ffs(lanes) - 1;
    return first;
  }

  INLINE explicit operator bool() const { return first_present() >= 0; }

  INLINE bool needs_mask() const {
    bool is_needed = Spec::ADJUSTS_SCORES || Spec::MASKS_KEYS;
    UNROLL for (const int key : own) {
      const int number = scheduled_number(tile.request, key);
      is_needed |= lane_index() < COUNT && (number < tile.seen_by_all.begin || number >= tile.seen_by_all.end);
    }
    return __any_sync(ALL_LANES, is_needed);
  }
};

template <int COUNT> INLINE int key_at(const GatheredKeys<COUNT>& keys, int i) { return from_lanes(keys.own, i); }

// The iterator, which passes over tiles with no key. It loads list entries two steps early, and page entries one.
template <class C, int COUNT>
struct ListedTile : GatheredKeys<COUNT> {
  using Finder = KeyFinder<C>;
  using GatheredKeys<COUNT>::EACH;
  using GatheredKeys<COUNT>::args;
  using GatheredKeys<COUNT>::tile;
  using GatheredKeys<COUNT>::own;

  Finder finder;
  const char* list;
  int first_slot;  // `blocks` has the list's entries for the slots from here on, two steps ahead of `own`.
  uint2 blocks[EACH];
  int offsets[EACH], next_keys[EACH];
  typename Finder::Lookup lookups[EACH];
  typename Finder::Found places[EACH];

  static INLINE ListedTile first(const Args& args, const RowTile& tile, int turn = 0) {
    ListedTile keys = {{args, tile}, {args, tile}, list_of(args, tile), tile.slots.begin + turn * COUNT};
    keys.load_blocks();
    keys.look_up_keys();
    ++keys;
    return keys;
  }

  INLINE void operator++() {
    do {
      UNROLL for (int n = 0; n < EACH; ++n)
        if ((own[n] = next_keys[n]) != NO_KEY) places[n] = finder.place(own[n], lookups[n]);
      look_up_keys();
    } while (!*this && first_slot - C::KEYS < tile.slots.end);
  }

  // Where slot i's key lies. A slot with none borrows another's, so that no unlisted key is read.
  INLINE auto place(int i) const {
    const int first = this->first_present();
    return from_lanes(places, from_lanes(own, i) == NO_KEY ? first : i);
  }

 private:
  // Read as unsigned, a negative entry is out of range like any other.
  INLINE void load_blocks() {
    UNROLL for (int n = 0; n < EACH; ++n) {
      const uint32 slot = first_slot + n * WARP_SIZE + lane_index(), entry = slot / uint32(args.block_keys);
      const char* at = list + entry * args.key_blocks.stride[3];
      offsets[n] = slot - entry * args.block_keys;
      blocks[n] = {~0u, 0};
      if (lane_index() >= COUNT || slot >= uint32(tile.slots.end)) continue;
      blocks[n].x = load<uint32>(at);
      if (args.key_blocks.type != Type::INT32) blocks[n].y = load<uint32>(at + 4);
    }
  }

  INLINE void look_up_keys() {
    UNROLL for (int n = 0; n < EACH; ++n) {
      const int key = min<uint64>(uint64(blocks[n].x) * uint32(args.block_keys) + uint32(offsets[n]), args.kv_len);
      const int number = scheduled_number(tile.request, key);
      const bool is_present = !blocks[n].y && tile.keys.begin <= number && number < tile.keys.end && finder.holds(key);
      next_keys[n] = is_present ? key : NO_KEY;
      if (is_present) lookups[n] = finder.look_up(key);
    }
    first_slot += C::KEYS;
    load_blocks();
  }
};
