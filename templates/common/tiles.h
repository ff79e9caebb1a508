/*# Needs common/attention.h. #*/
// ---- Tiles of rows (common/tiles.h)
//
// A request's rows on one KV head are its queries times the heads of the group: row = query * GQA + head % GQA.

struct RowTile {
  Request request;
  int kv_head;
  int first_row, rows;  // A tile with no rows has nothing to do.
  Span keys;            // Some row sees each of these keys, and a kernel must read no others.
  Span seen_by_all;     // keys_seen gives this part of `keys` to every row.
  int origin;           // The first tile of keys begins here, which may be a little before keys.begin.
//% if spec.key_blocks
  Span slots;           // Schedulers divide these instead. Slot s is key s % block_keys of entry s / block_keys.
//% endif

  // Rows past the last read as the last, so that padding needs no guards until it is stored.
  INLINE int query(int row) const { return uint32(first_row + min(row, rows - 1)) / Spec::GQA; }
  INLINE int head(int row) const { return kv_head * Spec::GQA + uint32(first_row + min(row, rows - 1)) % Spec::GQA; }
  INLINE const char* q_row(const Args& args, int row) const {
    return args.q.at(request.index, head(row), request.first_query + query(row));
  }

//% if spec.key_blocks
  // A scheduler divides this many keys.
  INLINE int extent() const { return slots.end - slots.begin; }

  // The same rows over a part of the extent.
  INLINE RowTile slice(int begin, int end) const {
    RowTile part = *this;
    part.slots = {slots.begin + min(begin, extent()), slots.begin + min(end, extent())};
    return part;
  }
//% else
  // A scheduler divides this many keys.
  INLINE int extent() const { return keys.end - origin; }

  // The same rows over a part of the extent.
  INLINE RowTile slice(int begin, int end) const {
    RowTile part = *this;
    part.keys.begin = keys.begin + clamp(begin - (keys.begin - origin), 0, keys.end - keys.begin);
    part.keys.end = max(origin + min(end, keys.end - origin), part.keys.begin);
    part.origin = part.keys.begin < part.keys.end ? origin + begin : part.keys.end;
    part.seen_by_all.begin = clamp(seen_by_all.begin, part.keys.begin, part.keys.end);
    part.seen_by_all.end = clamp(seen_by_all.end, part.keys.begin, part.keys.end);
    return part;
  }
//% endif
};

// With key_blocks a tile lies in one block of queries, so that its rows share a list.
INLINE int rows_in_block(const Args& args, const Request& request) {
  return (Spec::KEY_BLOCKS ? min(args.block_queries, request.queries) : request.queries) * Spec::GQA;
}

// A request has this many tiles on each KV head.
template <class C>
INLINE int count_row_tiles(const Args& args, const Request& request) {
  const int each = ceil_div<uint32>(rows_in_block(args, request), C::ROWS);
  return Spec::KEY_BLOCKS ? each * ceil_div<uint32>(request.queries, args.block_queries) : each;
}

// The first row of a request's tile. In the last block of queries it may lie past the end, and that tile has no rows.
template <class C>
INLINE int first_row_of(const Args& args, const Request& request, int number) {
  if constexpr (!Spec::KEY_BLOCKS) return number * C::ROWS;
  const uint32 rows = rows_in_block(args, request), each = ceil_div<uint32>(rows, C::ROWS);
  return number / each * rows + number % each * C::ROWS;
}

// The origin is the first key that is seen, rounded down to C::ALIGN. So neither padding nor hidden keys change how a
// sum is rounded.
template <class C>
INLINE RowTile row_tile(const Args& args, const Request& request, int kv_head, int first_row) {
  RowTile tile = {request, kv_head, first_row, clamp(request.queries * Spec::GQA - first_row, 0, C::ROWS)};
  if constexpr (Spec::KEY_BLOCKS) {
    const int rows = max(rows_in_block(args, request), 1);
    tile.rows = min(tile.rows, rows - first_row % rows);
  }
  const Span first = keys_scheduled(args, request, tile.query(0));
  const Span last = keys_scheduled(args, request, tile.query(C::ROWS));
  tile.keys = {first.begin, last.end};
  tile.seen_by_all = {last.begin, max(last.begin, first.end)};
  tile.origin = first.begin < last.end ? first.begin - first.begin % C::ALIGN : last.end;
//% if spec.key_blocks
  tile.slots = {0, first.begin < last.end ? args.listed_blocks * args.block_keys : 0};
//% endif
  return tile;
}

// One of `splits` equal splits of a tile's keys, in whole multiples of C::KEYS.
template <class C>
INLINE RowTile split_of(const RowTile& tile, int split, int splits) {
  const int size = ceil_div<uint32>(tile.extent(), C::KEYS * splits) * C::KEYS;
  return tile.slice(split * size, (split + 1) * size);
}
