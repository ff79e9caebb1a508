/*# Needs common/cache.h and common/tiles.h. #*/
// ---- The pieces of a tile's keys in a KVCache (common/pieces.h)
//
// Schedulers divide a request's keys as if the hidden ones were not there. Kernels go by position, a piece at a time.

INLINE const CachedRequest& stored_request(const Args& args, const RowTile& tile) {
  return cache_of(args).requests[tile.request.index];
}

// The part of a scheduler's tile that lies within `positions`, and before the hidden tokens or after them.
INLINE RowTile piece_of(const RowTile& tile, Span positions, int is_after) {
  const Span hidden = tile.request.hidden;
  const int shift = is_after ? hidden.end - hidden.begin : 0;
  const int begin = max(max(tile.keys.begin + shift, positions.begin), is_after ? hidden.end : 0);
  const int end = max(min(tile.keys.end + shift, is_after ? positions.end : min(positions.end, hidden.begin)), begin);
  RowTile piece = tile;
  piece.keys = {begin, end}, piece.origin = begin;
  piece.seen_by_all.begin = clamp(tile.seen_by_all.begin + shift, begin, end);
  piece.seen_by_all.end = clamp(tile.seen_by_all.end + shift, begin, end);
  return piece;
}
