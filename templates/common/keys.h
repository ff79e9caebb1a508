/*# Needs common/tiles.h. #*/
// ---- Tiles of keys, wherever they lie (common/keys.h)
//
// A kernel is a template over a config C, which is a source of keys and a schedule. The source has the formats K and V,
// its STORAGE, PAGED, and k(args, tile) and v(args, tile), which give their arrays. The schedule has at least ROWS,
// KEYS and ALIGN.

// Where a source's keys lie. Each back end specialises KeyTile for a KVCache's pages and unquantized rows.
enum class Storage { ARRAYS, CACHE_PAGES, CACHE_ROWS };

// The arrays of K or of V, each indexed [page, KV head, slot]. Without pages, that is [request, KV head, key].
struct Tensor {
  const Array<3>&codes, &scales, &biases;
  float scale;  // This is the tensor scale of the tile's KV head.
};

struct Place {
  int page, slot;  // The page is negative if the table names one that the pool lacks.
};

// A key's entry in the page table, as it was loaded. Nothing has used it yet, so the load may still be under way.
struct PageEntry {
  uint32 low, high;
  int slot;
};

// The iterator over a row tile's keys, COUNT at a time. Only this knows which keys come next and where they lie.
template <class C, int COUNT = C::KEYS, Storage = C::STORAGE>
struct KeyTile {
  const Args& args;
  const RowTile& tile;
  int first_key;

  // Several warps may divide each step of C::KEYS keys. Then `turn` is the warp's number.
  static INLINE KeyTile first(const Args& args, const RowTile& tile, int turn = 0) {
    return {args, tile, tile.origin + turn * COUNT};
  }
  INLINE KeyTile ahead(int steps) const { return {args, tile, first_key + steps * C::KEYS}; }
  INLINE void operator++() { first_key += C::KEYS; }
  INLINE explicit operator bool() const { return first_key < tile.keys.end; }

  // The keys that may be read, counted from first_key. The others may hold anything.
  INLINE Span present() const {
    return {clamp(tile.keys.begin - first_key, 0, COUNT), clamp(tile.keys.end - first_key, 0, COUNT)};
  }

  // Whether any of the `count` keys from first_key + i on may be read.
  INLINE bool has_any(int i, int count) const {
    return first_key + i + count > tile.keys.begin && first_key + i < tile.keys.end;
  }

  // Whether any of the first `count` keys is hidden from some row, or has its score adjusted.
  INLINE bool needs_mask(int count = COUNT) const {
    return Spec::ADJUSTS_SCORES || Spec::MASKS_KEYS || first_key < tile.seen_by_all.begin ||
           first_key + count > tile.seen_by_all.end;
  }

  // Where key first_key + i lies, or else the nearest key that may be read. The row tile must have one.
  INLINE Place place(int i) const { return place(look_up(i)); }

  // The same in two steps, for a kernel that has other work to do while the page number is on its way.
  INLINE PageEntry look_up(int i) const {
    const int key = clamp(first_key + i, tile.keys.begin, tile.keys.end - 1);
    if constexpr (!C::PAGED) return {uint32(tile.request.index), 0, key};
    const int entry = uint32(key) / uint32(args.page_size);
    return load_entry(entry, key - entry * args.page_size);
  }

  INLINE Place place(PageEntry entry) const {
    const bool is_in_pool = !C::PAGED || (entry.high == 0 && entry.low < uint32(args.pages));
    return {is_in_pool ? int(entry.low) : -1, entry.slot};
  }

//% if not target.is_cuda
  // Calls visit(i, count, place) for each run of present keys that lie side by side, from key first_key + i on.
  template <class Visit>
  INLINE void for_pages(Visit visit) const {
    auto [i, end] = present();
    if constexpr (C::PAGED) {
      const int page_size = args.page_size;
      int entry = uint32(first_key + i) / page_size, slot = uint32(first_key + i) % page_size;
      for (int count; i < end; i += count, entry++, slot = 0) {
        count = min(page_size - slot, end - i);
        visit(i, count, place(load_entry(entry, slot)));
      }
    } else if (i < end) {
      visit(i, end - i, Place{tile.request.index, first_key + i});
    }
  }

//% endif
 private:
  INLINE PageEntry load_entry(uint32 entry, int slot) const {
    const char* number = args.page_table.at(tile.request.index, entry);
    return {load<uint32>(number), args.page_table.type == Type::INT32 ? 0 : load<uint32>(number + 4), slot};
  }
};
