/*# Needs common/keys.h. #*/
// ---- Runs of keys that lie side by side (cpu/runs.h)

struct Rows {
  const char* first;
  int64 stride;
};

// The `count` keys from `token` on, within a key tile. Tokens may share a row of scales, or of biases.
struct Run {
  int token, count;
  Rows codes, scales, biases;
};

// Calls visit(run) for each run of the present keys. There is one of these for each kind of storage.
template <class F, class C, class Visit>
INLINE void for_runs(const KeyTile<C>& keys, const Tensor& tensor, Visit visit) {
  keys.for_pages([&](int token, int count, Place place) INLINE_LAMBDA {
    const int page = max(place.page, 0);  // The table was checked, but another thread may have changed it since.
    const auto rows = [&](const Array<3>& array, int row) INLINE_LAMBDA {
      return Rows{array.at(page, keys.tile.kv_head, row), array.stride[2]};
    };
    const int block = unsigned(place.slot) / F::TOKEN_BLOCK, unit = unsigned(place.slot) / F::TOKEN_UNIT;
    visit(Run{token, count, rows(tensor.codes, place.slot), rows(tensor.scales, block), rows(tensor.biases, unit)});
  });
}
