/*# Needs cuda/pieces.h and the constants of cuda/prefill.cu. #*/
// ---- Tiles of q, K and V in shared memory, in q's type (cuda/prefill_tiles.h)
//
// Rows are zero past the head size, and an odd number of 16 bytes apart so that eight of them fill the banks.

template <int COUNT, int CHANNELS>
struct SharedTile {
  static constexpr int PIECES = CHANNELS / PIECE;
  uint4 pieces[COUNT][PIECES + 1];

  INLINE uint32 address(int row, int piece) const { return shared_address(&pieces[row][piece]); }
};

template <int CHANNELS>
INLINE void load_q(SharedTile<ROWS, CHANNELS>& to, const Args& args, const Tile& tile) {
  for (int i = threadIdx.x; i < ROWS * to.PIECES; i += THREADS) {
    const int row = i / to.PIECES, piece = i % to.PIECES;
    const char* from = tile.q_row(args, row) + 16 * piece;
    if ((piece + 1) * PIECE <= K::WIDTH && uint64(from) % 16 == 0) {
      cp_async<16>(to.address(row, piece), from);
    } else {
      uint16* values = reinterpret_cast<uint16*>(&to.pieces[row][piece]);
      NO_UNROLL for (int j = 0; j < PIECE; ++j)
        values[j] = piece * PIECE + j < K::WIDTH ? load<uint16>(from + 2 * j) : 0;
    }
  }
}

// A tile of K or V on its way. It has arrived after `finish` and a barrier. Rows that are already what the mma takes go
// by cp.async. Others wait in registers, still packed, and are decoded once for all the block's rows.
template <class Source, int CHANNELS, bool IS_COPIED>
struct TileLoad {
  using F = typename Source::F;
  using To = SharedTile<KEYS, CHANNELS>;
  static constexpr int KEY_THREADS = 8, THREAD_KEYS = ceil_div(KEYS * KEY_THREADS, THREADS);
  static constexpr int KEY_PIECES = ceil_div(To::PIECES, KEY_THREADS);
  typename Source::Piece pieces[THREAD_KEYS][KEY_PIECES];
  PackedRow rows[THREAD_KEYS];

  // Decoded operands are half the values, since a value at the end of float16's range could round past it.
  static INLINE float outer(const Source& source) { return IS_COPIED ? source.tensor_scale : 2; }

  template <class Visit>
  static INLINE void for_pieces(Visit visit) {
    UNROLL for (int i = 0; i < THREAD_KEYS; ++i)
      UNROLL for (int j = 0; j < KEY_PIECES; ++j) {
        const int piece = threadIdx.x % KEY_THREADS + j * KEY_THREADS;
        const bool is_whole = (j + 1) * KEY_THREADS * PIECE <= F::WIDTH || (piece + 1) * PIECE <= F::WIDTH;
        const bool has_key = KEYS * KEY_THREADS >= THREADS || key(i) < KEYS;
        if (has_key && ((j + 1) * KEY_THREADS <= To::PIECES || piece < To::PIECES)) visit(i, j, piece, is_whole);
      }
  }

  static INLINE int key(int i) { return threadIdx.x / KEY_THREADS + i * (THREADS / KEY_THREADS); }

  INLINE TileLoad(To& to, const Source& source, const Args& args, const Tile& tile, int first_key, bool& is_lost) {
    UNROLL for (int i = 0; i < THREAD_KEYS; ++i)
      rows[i] = source.row(place_of(args, tile, first_key + key(i), is_lost));
    for_pieces([&](int i, int j, int piece, bool is_whole) {
      if constexpr (IS_COPIED) cp_async<16>(to.address(key(i), piece), rows[i].codes + 16 * piece, is_whole);
      else if (is_whole) pieces[i][j] = source.fetch(rows[i], piece);
    });
    cp_async_commit();
  }

  INLINE void finish(To& to, const Source& source) const {
    if constexpr (!IS_COPIED)
      for_pieces([&](int i, int j, int piece, bool is_whole) {
        float x[PIECE] = {};
        if (is_whole) source.decode(pieces[i][j], piece, source.tensor_scale / 2, x);
        else if (piece * PIECE < F::WIDTH)
          UNROLL for (int c = 0; c < F::WIDTH % PIECE; ++c)
            x[c] = value_at<F>(rows[i], piece * PIECE + c, source.tensor_scale / 2);
        to.pieces[key(i)][piece] = {pack<Q_TYPE>(x[0], x[1]), pack<Q_TYPE>(x[2], x[3]), pack<Q_TYPE>(x[4], x[5]),
                                    pack<Q_TYPE>(x[6], x[7])};
      });
    cp_async_wait<0>();
  }
};
