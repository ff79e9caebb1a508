/*# Needs cuda/seen_keys.h. #*/
// ---- Biasing and masking one row's scores (cuda/row_mask.h)

// A key that is safe to look up in masks and biases: this one, or another if it is only padding.
INLINE int existing_key(const RowTile& tile, int key) {
  return Spec::KEY_BLOCKS ? max(key, tile.request.keys.begin) : clamp(key, tile.keys.begin, tile.keys.end - 1);
}

// Applies biases, masks and the user's functions to one row. An iterator's needs_mask says where they can be skipped.
struct RowMask {
  const Args& args;
  const RowTile& tile;
  int head, query;
  Span seen;
  bool tests;  // Without this, is_kept is left to the caller.

  template <class C, int COUNT>
  INLINE RowMask(const KeyTile<C, COUNT>& keys, int row, bool tests) : RowMask(keys.args, keys.tile, row, tests) {
    seen = {max(seen.begin, tile.keys.begin), min(seen.end, tile.keys.end)};
    // After a short page's keys come slots whose positions belong to the next page.
    if constexpr (C::STORAGE == Storage::CACHE_PAGES) seen.end = min(seen.end, keys.first_key + keys.present().end);
  }
//% if spec.key_blocks
${""}
  template <int COUNT>
  INLINE RowMask(const GatheredKeys<COUNT>& keys, int row, bool tests) : RowMask(keys.args, keys.tile, row, tests) {}
//% endif
${""}
  INLINE float operator()(int key, float score) const {
    const int existing = existing_key(tile, key);
    score = adjust_score(args, tile.request, head, query, existing, score);
    const bool is_seen = seen.begin <= key && key < seen.end;
    return is_seen && (!tests || is_kept(args, tile.request, head, query, existing)) ? score : -INF;
  }

 private:
  INLINE RowMask(const Args& args, const RowTile& tile, int row, bool tests)
      : args(args), tile(tile), head(tile.head(row)), query(tile.query(row)),
        seen(keys_seen(args, tile.request, query)), tests(tests) {}
};
