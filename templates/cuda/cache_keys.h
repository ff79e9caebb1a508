/*# Needs common/keys.h and cuda/ptx.h. #*/
//% include "common/pieces.h"
// ---- Tiles of keys in a KVCache (cuda/cache_keys.h)
//
// Both iterators go through one piece of a row tile, which must have keys. Their methods are those of common/keys.h.

struct PagePlace {
  const char* head;  // This is the KV head's share of the page.
  int slot;
};

struct RowPlace {
  const char *k, *v;
};

INLINE RowPlace new_token(const Args& args, const RowTile& tile, int token) {
  const int index = tile.request.index, row = tile.request.first_query + token;
  return {args.k_new.at(index, tile.kv_head, row), args.v_new.at(index, tile.kv_head, row)};
}

// Adds to a format the addresses of its rows in a page.
template <class F, bool IS_V>
struct InPages : F {
  static INLINE PackedRow row(PagePlace place) {
    constexpr PageOffsets AT = IS_V ? V_OFFSETS : K_OFFSETS;
    const int block = F::TOKEN_BLOCK > 1 ? uint32(place.slot) / F::TOKEN_BLOCK : place.slot;
    const char* scales = place.head + block * (F::SCALES_PER_ROW * F::SCALE_BYTES);
    const char* biases = F::MEAN_BLOCK ? place.head + uint32(place.slot) / F::TOKEN_UNIT * F::BIAS_ROW_BYTES : scales;
    return {place.head + place.slot * F::ROW_BYTES + AT.codes, scales + AT.scales, biases + AT.biases};
  }
};

template <class F, bool IS_V>
struct InRows : F {
  static INLINE PackedRow row(RowPlace place) { return {IS_V ? place.v : place.k}; }
};

// This is CachedRequest::entry_of for a whole warp, which finds one of 1,024 entries in two loads instead of ten.
INLINE int find_entry(const CachePage* table, int pages, int position) {
  int low = 0;
  for (int count = pages, stride; count > 1; count = min(stride, pages - low)) {
    stride = ceil_div<uint32>(count, WARP_SIZE);
    const int offset = lane_index() * stride;
    const bool is_before = offset > 0 && offset < count && table[low + offset].first <= position;
    low += __popc(__ballot_sync(ALL_LANES, is_before)) * stride;
  }
  return low;
}

// This iterator counts slots through the whole table, so a tile lies in one page and lines up with blocks of tokens.
template <class C, int COUNT>
struct KeyTile<C, COUNT, Storage::CACHE_PAGES> {
  static_assert(PAGE_TOKENS % COUNT == 0);
  const Args& args;
  const RowTile& tile;
  const CachePage* table;
  int pages;
  uint32 table_slot;
  CachePage next;  // The next step's entry is loaded a step early, so that nothing waits for the table.
  const char* head;
  int first_key, filled;  // The page has this many keys from first_key on, but none after the piece.

  // The whole warp must call this.
  static INLINE KeyTile first(const Args& args, const RowTile& tile, int turn = 0) {
    const CachedRequest& stored = stored_request(args, tile);
    KeyTile keys = {args, tile, stored.table, stored.pages};
    const int entry = find_entry(keys.table, keys.pages, tile.keys.begin);
    const uint32 slot = clamp(tile.keys.begin - keys.table[entry].first, 0, PAGE_TOKENS - 1);
    keys.table_slot = entry * PAGE_TOKENS + (slot / COUNT + turn) * COUNT - C::KEYS;
    keys.load_next();
    ++keys;
    return keys;
  }

  // It passes over the slots that a crop has emptied.
  INLINE void operator++() {
    bool is_inside;
    do {
      table_slot += C::KEYS;
      is_inside = table_slot / PAGE_TOKENS < pages && next.first < tile.keys.end;
      head = next.head(tile.kv_head);
      first_key = is_inside ? next.first + slot() : tile.keys.end;
      filled = next.count - slot();
      load_next();
    } while (is_inside && filled <= 0);
    filled = min(filled, tile.keys.end - first_key);
  }

  // Goes to the first later tile that does not end before `key`. The whole warp must call this.
  INLINE void skip_to(int key) {
    const int entry = find_entry(table, pages, key);
    const int wanted = entry * PAGE_TOKENS + clamp(key - table[entry].first, 0, PAGE_TOKENS - 1);
    table_slot += max(wanted - int(table_slot) - COUNT, 0) / C::KEYS * C::KEYS;
    load_next();
    ++*this;
  }

  INLINE KeyTile ahead(int steps) const {
    KeyTile keys = *this;
    for (; steps > 0; --steps) ++keys;
    return keys;
  }
  INLINE explicit operator bool() const { return filled > 0; }

  INLINE Span present() const { return {clamp(tile.keys.begin - first_key, 0, COUNT), clamp(filled, 0, COUNT)}; }
  INLINE bool has_any(int i, int count) const { return i + count > tile.keys.begin - first_key && i < filled; }
  INLINE bool needs_mask() const {
    return Spec::ADJUSTS_SCORES || Spec::MASKS_KEYS || first_key < tile.seen_by_all.begin ||
           first_key + COUNT > tile.seen_by_all.end || filled < COUNT;
  }

  // Past the last tile, this is some slot of a page of the table.
  INLINE PagePlace place(int i) const { return unchecked_place(max(min(i, present().end - 1), present().begin)); }
  INLINE PagePlace unchecked_place(int i) const { return {head, slot() + i}; }

 private:
  INLINE int slot() const { return table_slot % PAGE_TOKENS; }
  INLINE void load_next() { next = table[min<int>((table_slot + C::KEYS) / PAGE_TOKENS, pages - 1)]; }
};

// Each key finds its own row, so one pass takes the ring, wherever it wraps, and the new tokens after it.
template <class C, int COUNT>
struct KeyTile<C, COUNT, Storage::CACHE_ROWS> : KeyTile<C, COUNT, Storage::ARRAYS> {
  using Positions = KeyTile<C, COUNT, Storage::ARRAYS>;
  const char* residual;  // This is the KV head's first slot.
  int length;
  int slot_shift;  // A position plus this is its slot, until the ring wraps. In one piece it does so at most once.

  static INLINE KeyTile first(const Args& args, const RowTile& tile, int turn = 0) {
    const CachedRequest& stored = stored_request(args, tile);
    const int begin = tile.keys.begin, slot_shift = begin < stored.length ? slot_of(args, begin) - begin : 0;
    return {Positions::first(args, tile, turn), stored.slot(tile.kv_head, 0), stored.length, slot_shift};
  }
  INLINE KeyTile ahead(int steps) const { return {Positions::ahead(steps), residual, length, slot_shift}; }

  INLINE RowPlace place(int i) const {
    return place_of(clamp(this->first_key + i, this->tile.keys.begin, this->tile.keys.end - 1));
  }
  INLINE RowPlace unchecked_place(int i) const { return place_of(this->first_key + i); }

 private:
  INLINE RowPlace place_of(int key) const {
    const Args& args = this->args;
    const RowTile& tile = this->tile;
    if (key >= length) return new_token(args, tile, key - length);
    int slot = key + slot_shift;
    if (slot - args.keep_first >= ring_slots(args)) slot -= ring_slots(args);
    const char* k = residual + int64(slot) * SLOT_BYTES;
    return {k, k + SLOT_V_OFFSET};
  }
};
