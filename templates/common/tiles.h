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

  // Rows past the last stand for the last, so that padding needs no guards until it is stored.
  INLINE int query(int row) const { return uint32(first_row + min(row, rows - 1)) / Spec::GQA; }
  INLINE int head(int row) const { return kv_head * Spec::GQA + uint32(first_row + min(row, rows - 1)) % Spec::GQA; }
  INLINE const char* q_row(const Args& args, int row) const {
    return args.q.at(request.index, head(row), request.first_query + query(row));
  }

  // The same rows over the keys from `begin` up to `end`, counted from the origin.
  INLINE RowTile slice(int begin, int end) const {
    RowTile part = *this;
    part.keys.begin = keys.begin + clamp(begin - (keys.begin - origin), 0, keys.end - keys.begin);
    part.keys.end = max(origin + min(end, keys.end - origin), part.keys.begin);
    part.origin = part.keys.begin < part.keys.end ? origin + begin : part.keys.end;
    part.seen_by_all.begin = clamp(seen_by_all.begin, part.keys.begin, part.keys.end);
    part.seen_by_all.end = clamp(seen_by_all.end, part.keys.begin, part.keys.end);
    return part;
  }
};

// The origin is the first key that is seen, rounded down to C::ALIGN. So neither padding nor hidden keys change how a
// sum is rounded.
template <class C>
INLINE RowTile row_tile(const Args& args, const Request& request, int kv_head, int first_row) {
  RowTile tile = {request, kv_head, first_row, clamp(request.queries * Spec::GQA - first_row, 0, C::ROWS)};
  const Span first = keys_scheduled(args, request, tile.query(0));
  const Span last = keys_scheduled(args, request, tile.query(C::ROWS));
  tile.keys = {first.begin, last.end};
  tile.seen_by_all = {last.begin, max(last.begin, first.end)};
  tile.origin = first.begin < last.end ? first.begin - first.begin % C::ALIGN : last.end;
  return tile;
}

// One of `splits` equal splits of a tile's keys, in whole multiples of C::KEYS.
template <class C>
INLINE RowTile split_of(const RowTile& tile, int split, int splits) {
  const int size = ceil_div<uint32>(tile.keys.end - tile.origin, C::KEYS * splits) * C::KEYS;
  return tile.slice(split * size, (split + 1) * size);
}
