/*# Needs common/keys.h, common/cache.h and cpu/runs.h. #*/
// ---- Tiles of keys in a KVCache (cpu/cache_keys.h)
//
// The row tile is one piece, so its keys lie all in pages or all outside them.

// A tile begins in step with its page's blocks, and runs on through the pages that follow. It ends early where a crop
// has cut a block, since the next block's scales could not begin in mid-vector.
template <class C, int COUNT>
struct KeyTile<C, COUNT, Storage::CACHE_PAGES> {
  const Args& args;
  const RowTile& tile;
  const CachePage* page;  // This one holds first_key.
  int first_key, end_key;

  static INLINE KeyTile first(const Args& args, const RowTile& tile) {
    const CachedRequest& stored = stored_request(args, tile);
    KeyTile keys = {args, tile, stored.table + stored.entry_of(tile.keys.begin)};
    keys.move_to(tile.keys.begin);
    return keys;
  }
  INLINE void operator++() { move_to(end_key); }
  INLINE explicit operator bool() const { return first_key < end_key; }

  INLINE Span present() const { return {max(tile.keys.begin - first_key, 0), end_key - first_key}; }

 private:
  static INLINE int end_of(const CachePage* page) { return page->first + page->count; }

  INLINE void move_to(int key) {
    first_key = end_key = key;
    if (key >= tile.keys.end) return;
    while (end_of(page) <= key) page++;
    first_key -= uint32(key - page->first) % C::ALIGN;
    const int limit = first_key + min(COUNT, tile.keys.end - first_key);
    const CachePage* last = page;
    while (end_of(last) < limit && last->count % CACHE_BLOCK == 0) last++;
    end_key = min(end_of(last), limit);
  }
};

// K or V within the pages.
struct PageTensor {
  PageOffsets offsets;
  static constexpr float scale = 1;
};

// A place's page is its entry in the request's table.
template <class C>
INLINE Run run_from(In<Storage::CACHE_PAGES>, const Args& args, const RowTile& tile, int key, int count) {
  const CachedRequest& stored = stored_request(args, tile);
  const CachePage* table = stored.table;
  int entry = min<uint32>(uint32(key - table->first) / PAGE_TOKENS, stored.pages - 1);  // Crops and gaps move it.
  if (uint32(key - table[entry].first) >= uint32(table[entry].count)) entry = stored.entry_of(key);
  const int slot = key - table[entry].first;
  return {{entry, slot}, min(count, table[entry].count - slot)};
}

template <class F>
INLINE RunRows rows_at(const Args& args, const RowTile& tile, const PageTensor& tensor, Place place) {
  constexpr int SCALE_ROW_BYTES = F::SCALES_PER_ROW * F::SCALE_BYTES;
  const char* head = stored_request(args, tile).table[place.page].head(tile.kv_head);
  const uint32 slot = place.slot;
  return {{head + tensor.offsets.codes + slot * F::ROW_BYTES, F::ROW_BYTES},
          {head + tensor.offsets.scales + slot / F::TOKEN_BLOCK * SCALE_ROW_BYTES, SCALE_ROW_BYTES},
          {head + tensor.offsets.biases + slot / F::TOKEN_UNIT * F::BIAS_ROW_BYTES, F::BIAS_ROW_BYTES}};
}

// K or V of the unquantized tokens, whose tiles are like those of any array.
struct RowsTensor {
  int slot_offset;
  const Array<3>& new_rows;
  static constexpr float scale = 1;
};

enum { IN_RESIDUAL, IN_CALL };  // These stand for a place's page.

template <class C>
INLINE Run run_from(In<Storage::CACHE_ROWS>, const Args& args, const RowTile& tile, int key, int count) {
  const int length = stored_request(args, tile).length;
  if (key >= length) return {{IN_CALL, tile.request.first_query + key - length}, count};
  const int slot = slot_of(args, key), in_ring = slot - args.keep_first;
  return {{IN_RESIDUAL, slot}, min(min(count, length - key), in_ring < 0 ? -in_ring : ring_slots(args) - in_ring)};
}

template <class F>
INLINE RunRows rows_at(const Args& args, const RowTile& tile, const RowsTensor& tensor, Place place) {
  if (place.page == IN_CALL)
    return {{tensor.new_rows.at(tile.request.index, tile.kv_head, place.slot), tensor.new_rows.stride[2]}};
  return {{stored_request(args, tile).slot(tile.kv_head, place.slot) + tensor.slot_offset, SLOT_BYTES}};
}
