/*# Needs cuda/hopper/tile_load.h. #*/
// ---- Where one head's packed rows lie (cuda/hopper/row_finder.h)
//
// What their addresses have in common is added up once. It goes through a shuffle, or else ptxas would save registers
// by adding it up again for every tile.

template <class S, class Reader>
struct RowFinder {
  using F = typename Reader::F;
  const Reader& reader;
  PackedRow head = {};

  // The whole warp must call this.
  INLINE RowFinder(const Reader& reader, const RowTile& tile) : reader(reader) {
    if constexpr (S::STORAGE == Storage::ARRAYS) {
      const auto start = [&](const Array<3>& array, uint32 lane_bytes, int lane) {
        const uint64 first = uint64(array.at(S::PAGED ? 0 : tile.request.index, reader.kv_head, 0));
        const uint64 own = __shfl_sync(ALL_LANES, first + threadIdx.x % KEY_LANES * lane_bytes, lane);
        return static_cast<const char*>(__cvta_global_to_generic(own));
      };
      // Lanes share scales and biases. Those addresses vary by lane only so that the compiler must keep the shuffle.
      const Tensor& arrays = reader.tensor;
      head = {start(arrays.codes, RUN_BYTES, lane_index() % KEY_LANES), start(arrays.scales, 1, 0),
              start(arrays.biases, 1, 0)};
    }
  }

  template <class Where>
  INLINE PackedRow row(Where place) const {
    if constexpr (S::STORAGE == Storage::ARRAYS) {
      const auto offset = [&](const Array<3>& array, uint32 tokens) {
        return (S::PAGED ? uint32(place.page) * array.stride[0] : 0) + uint32(place.slot) / tokens * array.stride[2];
      };
      const Tensor& arrays = reader.tensor;
      // A lane keeps the address of its own run. TileDecode adds what is taken off here, so neither costs anything.
      return {head.codes + offset(arrays.codes, 1) - threadIdx.x % KEY_LANES * RUN_BYTES,
              head.scales + offset(arrays.scales, F::TOKEN_BLOCK), head.biases + offset(arrays.biases, F::TOKEN_UNIT)};
    } else {
      return reader.row(place);
    }
  }

 private:
  static constexpr uint32 RUN_BYTES = RUN_VECTORS * Reader::CODE_BYTES;
};
