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
  INLINE KeyTile ahead(int steps) const {
    KeyTile later = *this;
    while (steps--) ++later;
    return later;
  }
  INLINE void operator++() { move_to(end_key); }
  INLINE explicit operator bool() const { return first_key < end_key; }

  INLINE Span present() const { return {max(tile.keys.begin - first_key, 0), end_key - first_key}; }

  INLINE bool needs_mask(int count = COUNT) const {
    return Spec::ADJUSTS_SCORES || Spec::MASKS_KEYS || first_key < tile.seen_by_all.begin ||
           first_key + count > min(tile.seen_by_all.end, end_key);
  }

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

template <class F, class C, class Visit>
INLINE void for_runs(const KeyTile<C>& keys, const PageTensor& tensor, Visit visit) {
  constexpr int SCALE_ROW_BYTES = F::SCALES_PER_ROW * F::SCALE_BYTES;
  auto [token, end] = keys.present();
  for (const CachePage* page = keys.page; token < end; page++) {
    const int slot = keys.first_key + token - page->first, count = min(page->count - slot, end - token);
    const char* head = page->head(keys.tile.kv_head);
    const char* scales = head + tensor.offsets.scales + uint32(slot) / F::TOKEN_BLOCK * SCALE_ROW_BYTES;
    const char* biases = head + tensor.offsets.biases + uint32(slot) / F::TOKEN_UNIT * F::BIAS_ROW_BYTES;
    visit(Run{token, count, {head + tensor.offsets.codes + slot * F::ROW_BYTES, F::ROW_BYTES},
              {scales, SCALE_ROW_BYTES}, {biases, F::BIAS_ROW_BYTES}});
    token += count;
  }
}

// K or V of the unquantized tokens, whose tiles are like those of any array.
struct RowsTensor {
  int slot_offset;
  const Array<3>& new_rows;
  static constexpr float scale = 1;
};

template <class F, class C, class Visit>
INLINE void for_runs(const KeyTile<C>& keys, const RowsTensor& tensor, Visit visit) {
  const Args& args = keys.args;
  const RowTile& tile = keys.tile;
  const CachedRequest& stored = stored_request(args, tile);
  for (auto [token, end] = keys.present(); token < end;) {
    const int key = keys.first_key + token;
    Run run = {token, end - token};
    if (key < stored.length) {
      const int slot = slot_of(args, key), turn = slot - args.keep_first;
      run.count = min(min(run.count, stored.length - key), turn < 0 ? -turn : ring_slots(args) - turn);
      run.codes = {stored.slot(tile.kv_head, slot) + tensor.slot_offset, SLOT_BYTES};
    } else {
      const int row = tile.request.first_query + key - stored.length;
      run.codes = {tensor.new_rows.at(tile.request.index, tile.kv_head, row), tensor.new_rows.stride[2]};
    }
    visit(run);
    token += run.count;
  }
}
