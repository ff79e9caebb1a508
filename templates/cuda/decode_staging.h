/*# codegen/cuda/staging.py computes the layout. #*/
// ---- A warp's tile of keys in shared memory (cuda/decode_staging.h)
//
// Each warp has stages of its own, so the main loop needs no barrier. Rows lie as they do in the cache, still packed,
// an odd number of 16 bytes apart so that eight of them fill the banks.

template <class C> using WarpKeys = SeenKeys<C, C::WARP_KEYS>;

// The rows of one array, each of which serves TOKENS tokens. LANES lanes copy a row, in vectors of VECTOR bytes.
template <int OFFSET, int BYTES_, int PITCH, int VECTOR_, int LANES_, int TOKENS_>
struct StagedArray {
  static constexpr int BYTES = BYTES_, VECTOR = VECTOR_, LANES = LANES_, TOKENS = TOKENS_;
  static INLINE int pitch(int tokens) { return uint32(tokens) / TOKENS * PITCH; }
  static INLINE int row(int token) { return OFFSET + pitch(token); }
};
using Absent = StagedArray<0, 0, 0, 16, 1, 1>;

// Where V lies in K, its staged arrays are K's, and nothing of it is copied.
struct NoArrays {
  using Codes = Absent;
  using Scales = Absent;
  using Biases = Absent;
};
template <class C> using CopiedV = ${"NoArrays" if spec.v_in_k else "typename C::StagedV"};

// One KV head's rows of an array in the cache. Their base address is computed once, outside the loop.
template <class C, class A>
struct HeadRows {
  const Array<3>& array;
  const char* start;

  INLINE HeadRows(const Array<3>& array, const RowTile& tile)
      : array(array), start(array.at(C::PAGED ? 0 : tile.request.index, tile.kv_head)) {
    asm("" : "+l"(start));  // Otherwise the compiler takes the sum apart, and adds array.data in the loop.
  }

  // With pages, lane i has the place of key i, and works out that row's address for the lanes that copy it.
  INLINE const char* row(const WarpKeys<C>& keys, Place place, int token) const {
    if constexpr (!C::PAGED) return start + uint32(keys.first_key + token) / A::TOKENS * array.stride[2];
    const char* own = start + uint32(place.page) * array.stride[0] + uint32(place.slot) / A::TOKENS * array.stride[2];
    if constexpr (A::LANES == 1 && A::TOKENS == 1) return own;
    return reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, uint64(own), token));
  }
};

template <class C, class F>
struct HeadTensor {
  HeadRows<C, typename F::Codes> codes;
  HeadRows<C, typename F::Scales> scales;
  HeadRows<C, typename F::Biases> biases;

  INLINE HeadTensor(const Tensor& tensor, const RowTile& tile)
      : codes(tensor.codes, tile), scales(tensor.scales, tile), biases(tensor.biases, tile) {}
};

// cp.async cannot move fewer than 4 bytes. Narrower vectors wait in registers until `finish`, so nothing stalls.
template <class C, class A>
struct ArrayCopy {
  static constexpr int ROWS = A::BYTES ? ceil_div(C::WARP_KEYS, A::TOKENS) : 0, PASS_ROWS = WARP_SIZE / A::LANES;
  static constexpr int STRIDE = A::LANES * A::VECTOR, VECTORS = ceil_div(A::BYTES, STRIDE), PASSES = ROWS / PASS_ROWS;
  static constexpr bool IS_ASYNC = A::VECTOR >= 4;
  uint32 held[IS_ASYNC ? 1 : PASSES * VECTORS];

  // Where a pass writes only a little of each row, it takes rows far enough apart to lie in different banks.
  static INLINE int token_of(int pass) {
    int row = lane_index() / A::LANES;
    if constexpr (PASS_ROWS >= 8 && A::BYTES > 16 && (STRIDE == 32 || STRIDE == 64))
      row = row / 8 * 8 + row % (128 / STRIDE) * (STRIDE / 16) + row % 8 / (128 / STRIDE);
    return (pass * PASS_ROWS + row) * A::TOKENS;
  }

  // Calls visit(index in `held`, byte of the row, its place in the stage) for each of this lane's vectors in a pass.
  template <class Visit>
  static INLINE void for_vectors(char* stage, int pass, Visit visit) {
    char* row = stage + A::row(token_of(0)) + A::row(pass * PASS_ROWS * A::TOKENS) - A::row(0);
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const int byte = v * STRIDE + lane_index() % A::LANES * A::VECTOR;
      if ((v + 1) * STRIDE <= A::BYTES || byte < A::BYTES) visit(pass * VECTORS + v, byte, row + byte);
    }
  }

  // Absent keys become zeros, codes and scales alike, since the cache may hold anything there.
  template <class Keys, class RowOf>
  INLINE void start(char* stage, const Keys& keys, RowOf row_of) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const char* row = row_of(token_of(pass));
      const bool wanted = keys.has_any(token_of(pass), A::TOKENS);
      for_vectors(stage, pass, [&](int index, int byte, char* to) {
        if constexpr (IS_ASYNC) cp_async<A::VECTOR>(shared_address(to), row + byte, wanted);
        else held[index] = !wanted ? 0 : A::VECTOR == 2 ? load<uint16>(row + byte) : load<uint8>(row + byte);
      });
    }
  }

  INLINE void finish(char* stage) const {
    if constexpr (!IS_ASYNC)
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        for_vectors(stage, pass, [&](int index, int, char* to) {
          if constexpr (A::VECTOR == 2) store<uint16>(to, held[index]);
          else store<uint8>(to, held[index]);
        });
  }
};

template <class C, class F>
struct TensorCopy {
  ArrayCopy<C, typename F::Codes> codes;
  ArrayCopy<C, typename F::Scales> scales;
  ArrayCopy<C, typename F::Biases> biases;

  INLINE void start(char* stage, const HeadTensor<C, F>& tensor, const WarpKeys<C>& keys, Place place) {
    codes.start(stage, keys, [&](int token) { return tensor.codes.row(keys, place, token); });
    scales.start(stage, keys, [&](int token) { return tensor.scales.row(keys, place, token); });
    biases.start(stage, keys, [&](int token) { return tensor.biases.row(keys, place, token); });
  }

  // A KVCache's tiles have addresses of their own.
  INLINE void start(char* stage, const WarpKeys<C>& keys) {
    codes.start(stage, keys, [&](int token) { return F::row(keys.unchecked_place(token)).codes; });
    scales.start(stage, keys, [&](int token) { return F::row(keys.unchecked_place(token)).scales; });
    biases.start(stage, keys, [&](int token) { return F::row(keys.unchecked_place(token)).biases; });
  }

  INLINE void finish(char* stage) const { codes.finish(stage), scales.finish(stage), biases.finish(stage); }
};

// A tile of keys on its way. It has arrived after `finish`, a wait for its cp.async group, and a __syncwarp.
template <class C>
struct StageCopy {
  char* stage;
  TensorCopy<C, typename C::StagedK> k;
  TensorCopy<C, CopiedV<C>> v;

  INLINE void finish() const { k.finish(stage), v.finish(stage); }
};

//% if spec.key_blocks
//% include "cuda/decode_gather.h"
//% else
// Starts the copies of a warp's tiles, in order. It looks up each tile's pages while the tile before is copied, so that
// no copy waits for the page table.
template <class C, bool = IS_CACHE<C>>
struct Loader {
  const HeadTensor<C, typename C::StagedK> k;
  const HeadTensor<C, CopiedV<C>> v;
  WarpKeys<C> keys;
  PageEntry entry;
  bool has_bad_page = false;

  INLINE explicit Loader(const WarpKeys<C>& first)
      : k(C::k(first.args, first.tile), first.tile), v(C::v(first.args, first.tile), first.tile), keys(first),
        entry(first.look_up(lane_index() % C::WARP_KEYS)) {}

  INLINE StageCopy<C> start(char* stage) {
    Place place = keys.place(entry);
    if (C::PAGED && place.page < 0) has_bad_page = true, place.page = 0;
    if constexpr (C::PAGED) entry = keys.ahead(1).look_up(lane_index() % C::WARP_KEYS);
    StageCopy<C> copy;
    copy.stage = stage;
    copy.k.start(stage, k, keys, place);
    copy.v.start(stage, v, keys, place);
    cp_async_commit();
    ++keys;
    return copy;
  }
};
//% endif
//% if cache and not spec.key_blocks
${""}
// A KVCache's iterators look ahead by themselves, and only qgen writes its tables.
template <class C>
struct Loader<C, true> {
  static constexpr bool has_bad_page = false;
  WarpKeys<C> keys;

  INLINE explicit Loader(const WarpKeys<C>& first) : keys(first) {}

  INLINE StageCopy<C> start(char* stage) {
    StageCopy<C> copy;
    copy.stage = stage;
    copy.k.start(stage, keys);
    copy.v.start(stage, keys);
    cp_async_commit();
    ++keys;
    return copy;
  }
};
//% endif
