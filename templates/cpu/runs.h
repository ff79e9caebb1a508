/*# Needs common/keys.h. #*/
// ---- Runs of keys that lie side by side (cpu/runs.h)
//
// Each kind of storage has a `run_from`, which finds a key, and a `rows_at`, which gives a place's addresses.

struct Run {
  Place place;
  int count;
};

struct Rows {
  const char* first;
  int64 stride;
};

// Tokens may share a row of scales, or of biases.
struct RunRows {
  Rows codes, scales, biases;
};

template <Storage> struct In {};

// The longest run of at most `count` keys from `key` on.
template <class C>
INLINE Run run_from(In<Storage::ARRAYS>, const Args& args, const RowTile& tile, int key, int count) {
  const auto [page, slot] = KeyTile<C>{args, tile, key}.place(0);
  // The table was checked, but another thread may have changed it since.
  return {{max(page, 0), slot}, C::PAGED ? min(count, args.page_size - slot) : count};
}

template <class F>
INLINE RunRows rows_at(const Args&, const RowTile& tile, const Tensor& tensor, Place place) {
  const auto rows = [&](const Array<3>& array, int row) INLINE_LAMBDA {
    return Rows{array.at(place.page, tile.kv_head, row), array.stride[2]};
  };
  const int block = unsigned(place.slot) / F::TOKEN_BLOCK, unit = unsigned(place.slot) / F::TOKEN_UNIT;
  return {rows(tensor.codes, place.slot), rows(tensor.scales, block), rows(tensor.biases, unit)};
}
