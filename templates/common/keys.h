/*# Needs common/tiles.h. #*/
// ---- Tiles of keys, wherever they lie (common/keys.h)
//
// A kernel is a template over a config C, which is a source of keys and a schedule. The source has the formats K and V,
// PAGED, and k(args) and v(args), which give their arrays. The schedule has at least ROWS, KEYS and ALIGN.

// The arrays of K or of V, each indexed [page, KV head, slot]. Without pages, that is [request, KV head, key].
struct Tensor {
  const Array<3>&codes, &scales, &biases;
  float scale;
};

struct Place {
  int page, slot;  // The page is negative if the table names one that the pool lacks.
};

// The iterator over a row tile's keys, COUNT at a time. Only this knows which keys come next and where they lie.
template <class C, int COUNT = C::KEYS>
struct KeyTile {
  const Args& args;
  const RowTile& tile;
  int first_key;

  // Where several workers take turns at a step of C::KEYS keys, each says which it is.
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

  // Whether any of the first `count` keys is hidden from some row, or has its score adjusted.
  INLINE bool needs_mask(int count = COUNT) const {
    return Spec::ADJUSTS_SCORES || Spec::MASKS_KEYS || first_key < tile.seen_by_all.begin ||
           first_key + count > tile.seen_by_all.end;
  }

  // Where key first_key + i lies, or else the nearest key that may be read. The row tile must have one.
  INLINE Place place(int i) const {
    const int key = clamp(first_key + i, tile.keys.begin, tile.keys.end - 1);
    if constexpr (!C::PAGED) return {tile.request.index, key};
    const int entry = uint32(key) / uint32(args.page_size);
    return {page_at(entry), key - entry * args.page_size};
  }

  // Calls visit(i, count, place) for each run of present keys that lie side by side, from key first_key + i on.
  template <class Visit>
  INLINE void for_pages(Visit visit) const {
    auto [i, end] = present();
    if constexpr (C::PAGED) {
      const int page_size = args.page_size;
      int entry = uint32(first_key + i) / page_size, slot = uint32(first_key + i) % page_size;
      for (int count; i < end; i += count, entry++, slot = 0) {
        count = min(page_size - slot, end - i);
        visit(i, count, Place{page_at(entry), slot});
      }
    } else if (i < end) {
      visit(i, end - i, Place{tile.request.index, first_key + i});
    }
  }

 private:
  INLINE int page_at(int entry) const {
    const int64 page = load_integer(args.page_table.at(tile.request.index, entry), args.page_table.type);
    return uint64(page) < uint64(args.pages) ? int(page) : -1;
  }
};
