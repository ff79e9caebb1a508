/*# Needs common/pieces.h and cpu/cache_keys.h. #*/
// ---- One kernel for each kind of piece in a KVCache (cpu/cache_pieces.h)

template <template <class> class Kernel, class PagesConfig, class RowsConfig>
struct CachePieces {
  static_assert(PagesConfig::ROWS == RowsConfig::ROWS, "Both kernels take the same row tiles");

  union {  // A kernel keeps nothing from one piece to the next.
    Kernel<PagesConfig> pages;
    Kernel<RowsConfig> rows;
  };

  // Calls visit(kernel, piece) for each piece that has keys, in the order of their positions.
  template <class Visit>
  INLINE void for_pieces(const Args& args, const RowTile& tile, Visit visit) {
    const int end = tile.request.keys.end, quantized_end = stored_request(args, tile).quantized_end;
    const bool has_pages = quantized_end > args.keep_first;  // If not, all the other tokens make one piece.
    const int bounds[] = {0, has_pages ? args.keep_first : 0, has_pages ? quantized_end : 0, end};
    NO_UNROLL for (int i = 0; i < 6; i++) {
      const int place = i / 2;
      const RowTile piece = piece_of(tile, {bounds[place], bounds[place + 1]}, i % 2);
      if (piece.keys.begin == piece.keys.end) continue;
      if (place == 1) visit(pages, piece);
      else visit(rows, piece);
    }
  }
};
