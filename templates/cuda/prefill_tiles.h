/*# Needs cuda/vectors.h. #*/
// ---- Tiles of q, K and V in shared memory, in q's type (cuda/prefill_tiles.h)
//
// Rows are zero past the head size, and an odd number of 16 bytes apart so that eight of them fill the banks.

template <int COUNT, int CHANNELS>
struct SharedTile {
  static constexpr int VECTORS = CHANNELS / VECTOR, ROW_BYTES = 16 * (VECTORS + 1);
  uint4 vectors[COUNT][VECTORS + 1];

  INLINE uint4& at(int row, int vector) { return vectors[row][vector]; }
  INLINE uint32 address(int row, int vector) const { return shared_address(&vectors[row][vector]); }
};

// A tile of K or V on its way. It has arrived after `finish` and a barrier. Rows that are already what the mma takes go
// by cp.async. Others wait in registers, still packed, and are decoded once for all the block's rows. With
// ROTATES_BACK they also return to the original basis, before they are rounded.
template <class C, class Reader, int CHANNELS, bool IS_COPIED, bool ROTATES_BACK>
struct TileLoad {
  using F = typename Reader::F;
  using To = SharedTile<C::KEYS, CHANNELS>;
  static constexpr int KEY_THREADS = 8, THREAD_KEYS = ceil_div(C::KEYS * KEY_THREADS, C::THREADS);
  static constexpr int KEY_VECTORS = ceil_div(To::VECTORS, KEY_THREADS);
  typename Reader::Vector vectors[THREAD_KEYS][KEY_VECTORS];
  PackedRow rows[THREAD_KEYS];
  bool is_idle;  // Past its last tile, an iterator that skips has no row that is safe to read.

  // Decoded operands are half the values, since a value at the end of float16's range could round past it. A row
  // that is rotated back needs more room, as its errors can gather in one channel.
  static constexpr float HEADROOM = ROTATES_BACK ? 8 : 2;
  static INLINE float outer(const Reader& reader) { return IS_COPIED ? reader.tensor.scale : HEADROOM; }

  static INLINE int key(int i) { return threadIdx.x / KEY_THREADS + i * (C::THREADS / KEY_THREADS); }

  template <class Visit>
  static INLINE void for_vectors(Visit visit) {
    UNROLL for (int i = 0; i < THREAD_KEYS; ++i)
      UNROLL for (int j = 0; j < KEY_VECTORS; ++j) {
        const int vector = threadIdx.x % KEY_THREADS + j * KEY_THREADS;
        const bool is_whole = (j + 1) * KEY_THREADS * VECTOR <= F::WIDTH || (vector + 1) * VECTOR <= F::WIDTH;
        const bool has_key = C::KEYS * KEY_THREADS >= C::THREADS || key(i) < C::KEYS;
        if (has_key && ((j + 1) * KEY_THREADS <= To::VECTORS || vector < To::VECTORS)) visit(i, j, vector, is_whole);
      }
  }

  INLINE TileLoad(To& to, const Reader& reader, const SeenKeys<C>& keys, bool& has_bad_page)
      : is_idle((SKIPS || Spec::V_IN_K) && !keys) {
    if (!is_idle) {
      UNROLL for (int i = 0; i < THREAD_KEYS; ++i) rows[i] = reader.row(readable_place(keys, key(i), has_bad_page));
      for_vectors([&](int i, int j, int vector, bool is_whole) {
        if constexpr (IS_COPIED) cp_async<16>(to.address(key(i), vector), rows[i].codes + 16 * vector, is_whole);
        else if (is_whole) vectors[i][j] = reader.fetch(rows[i], vector);
      });
    }
    cp_async_commit();
  }

  INLINE void finish(To& to, const Reader& reader) const {
    if (is_idle) return cp_async_wait<0>();
//% if has.rotation
    if constexpr (ROTATES_BACK)
      UNROLL for (int i = 0; i < THREAD_KEYS; ++i) finish_rotated(to, reader, i);
//% else
    static_assert(!ROTATES_BACK);
//% endif
//% if not only_copies
    if constexpr (!ROTATES_BACK && !IS_COPIED)
      for_vectors([&](int i, int j, int vector, bool is_whole) {
        float x[VECTOR] = {};
        if (is_whole) reader.decode(vectors[i][j], vector, reader.tensor.scale / HEADROOM, x);
        else if (vector * VECTOR < F::WIDTH)
          UNROLL for (int c = 0; c < F::WIDTH % VECTOR; ++c)
            x[c] = value_at<F>(rows[i], vector * VECTOR + c, reader.tensor.scale / HEADROOM);
        to.vectors[key(i)][vector] = pack_vector(x);
      });
//% else
    static_assert(IS_COPIED);
//% endif
    cp_async_wait<0>();
  }
//% if has.rotation
${""}
  // This is `finish` for rows that stay rotated. It returns whether it multiplied the tile by SHRINK. The whole block
  // must call it.
  INLINE bool finish_within_range(To& to, const Reader& reader) const {
    static_assert(F::WIDTH <= 256);
    float x[THREAD_KEYS][KEY_VECTORS][VECTOR] = {}, largest = 0;
    for_vectors([&](int i, int j, int vector, bool is_whole) {
      if (is_whole) reader.decode(vectors[i][j], vector, reader.tensor.scale / HEADROOM, x[i][j]);
      UNROLL for (const float each : x[i][j]) largest = fmaxf(largest, fabsf(each));
    });
    const bool is_shrunk = __syncthreads_or(largest > 65504);
    for_vectors([&](int i, int j, int vector, bool) {
      UNROLL for (float& each : x[i][j]) each *= is_shrunk ? SHRINK : 1;
      to.vectors[key(i)][vector] = pack_vector(x[i][j]);
    });
    return is_shrunk;
  }

 private:
  INLINE void finish_rotated(To& to, const Reader& reader, int own) const {
    using Row = Basis<F, VECTOR, KEY_THREADS>;
    float x[KEY_VECTORS][VECTOR] = {};
    const float factor = reader.tensor.scale * (Row::FACTOR / HEADROOM);
    for_vectors([&](int i, int j, int vector, bool is_whole) {
      if (i == own && is_whole) reader.decode(vectors[i][j], vector, factor, x[j]);
    });
    Row::rotate_scaled_back(reinterpret_cast<float(&)[KEY_VECTORS * VECTOR]>(x));
    for_vectors([&](int i, int j, int vector, bool) {
      if (i == own) to.vectors[key(i)][vector] = pack_vector(x[j]);
    });
  }
//% endif
};
