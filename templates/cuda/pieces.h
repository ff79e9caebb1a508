/*# Needs common/keys.h and cuda/ptx.h. #*/
//% if cache
//% include "cuda/cache_keys.h"
//% endif
// ---- The passes that a kernel makes over a split's keys (cuda/pieces.h)
//
// Arrays are one source of keys, in one piece. A KVCache is two: the kernel's config C reads its pages, and
// Unquantized<C> the rest. Each has a piece for every run of positions in which it holds keys. With key_blocks
// each source is one piece, from which the iterator picks that source's keys.

template <class C> constexpr bool IS_CACHE = C::STORAGE != Storage::ARRAYS;
template <class C> struct Unquantized;

// Calls visit(piece) for each piece that has keys. A scheduler numbered those of `tile`; a piece goes by position.
template <class C, class Visit>
INLINE void for_pieces(const Args& args, const RowTile& tile, Visit visit) {
  if (tile.keys.begin >= tile.keys.end) return;
//% if cache and not spec.key_blocks
  constexpr bool IS_PAGES = C::STORAGE == Storage::CACHE_PAGES;
  NO_UNROLL for (int i = 0; i < (IS_PAGES ? 2 : 4); ++i) {
    const Span quantized = {args.keep_first, max(stored_request(args, tile).quantized_end, args.keep_first)};
    const Span positions = IS_PAGES ? quantized : i < 2 ? Span{0, quantized.begin} : Span{quantized.end, args.kv_len};
    const RowTile piece = piece_of(tile, positions, i % 2);
    if (piece.keys.begin < piece.keys.end) visit(piece);
  }
//% else
  visit(tile);
//% endif
}

// Rounds `begin` down to where a tile's steps start. In a cache they then line up with pages, unless a crop cut one.
template <class C>
INLINE int origin_of(const Args& args, const Request& request, int begin) {
//% if cache
  return begin - uint32(begin + (request.hidden.end - request.hidden.begin) - args.keep_first) % C::ALIGN;
//% else
  return begin - begin % C::ALIGN;
//% endif
}
