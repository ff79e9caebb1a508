/*# Needs common/attention.h. #*/
// ---- Tiles of rows, and splits of their keys (common/tiles.h)
//
// A request's rows on one KV head are its queries times the heads of the group: row = query * GQA + head % GQA.

struct Tile {
  Request request;
  int kv_head;
  int first_row, rows;  // a tile with no rows has nothing to do
  Span keys;            // this split's share of those that any of its rows sees; it must read no others
  Span seen_by_all;     // the part of `keys` that keys_seen gives to every row
  int origin;           // where its first run of keys begins: keys.begin, rounded down to ALIGN

  // Rows past the last stand for the last, so that padding needs no guards until it is stored.
  INLINE int query(int row) const { return uint32(first_row + lesser(row, rows - 1)) / GQA; }
  INLINE int head(int row) const { return kv_head * GQA + uint32(first_row + lesser(row, rows - 1)) % GQA; }
  INLINE const char* q_row(const Args& args, int row) const {
    return args.q.at(request.index, head(row), request.first_query + query(row));
  }
};

template <int ROWS>
INLINE Tile tile_of(const Args& args, const Request& request, int kv_head, int first_row) {
  Tile tile = {request, kv_head, first_row, clamp(request.queries * GQA - first_row, 0, ROWS)};
  const Span first = keys_seen(args, request, tile.query(0)), last = keys_seen(args, request, tile.query(ROWS));
  tile.keys = {first.begin, last.end};
  tile.seen_by_all = {last.begin, greater(last.begin, first.end)};
  tile.origin = first.begin;
  return tile;
}

// Narrows a tile's keys to one of `splits`, each of `size` keys or else an even share, in whole runs of KEYS. They are
// counted from the first key that is seen, so neither padding nor hidden keys change how a sum is rounded.
template <int KEYS, int ALIGN = 1>
INLINE Tile split_of(Tile tile, int split, int splits, int size = 0) {
  const Span all = tile.keys;
  const int origin = all.begin - all.begin % ALIGN;
  if (size == 0) size = ceil_div<uint32>(all.end - origin, KEYS * splits) * KEYS;
  tile.origin = origin + split * size;
  tile.keys.begin = clamp(tile.origin, all.begin, all.end);
  if (split + 1 < splits) tile.keys.end = clamp(tile.origin + size, tile.keys.begin, all.end);
  if (tile.keys.begin == tile.keys.end) tile.origin = tile.keys.end;
  tile.seen_by_all.begin = clamp(tile.seen_by_all.begin, tile.keys.begin, tile.keys.end);
  tile.seen_by_all.end = clamp(tile.seen_by_all.end, tile.keys.begin, tile.keys.end);
  return tile;
}
