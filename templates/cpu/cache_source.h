/*# Needs cpu/cache_keys.h and the `elements()` of common/layout.h. It goes last, so that no kernel can name it. #*/
//% from "common/layout.h" import describe_both
// ---- A KVCache's keys and values (cpu/cache_source.h)

${describe_both("", k, v)}
struct Source {
  using K = KFormat;
  using V = VFormat;
  static constexpr Storage STORAGE = Storage::CACHE_PAGES;
  static constexpr bool PAGED = false;
  static INLINE PageTensor k(const Args&, const RowTile&) { return {K_OFFSETS}; }
  static INLINE PageTensor v(const Args&, const RowTile&) { return {V_OFFSETS}; }
};

${describe_both("Residual", cache.residual_k, cache.residual_v)}
struct RowsSource {
  using K = ResidualKFormat;
  using V = ResidualVFormat;
  static constexpr Storage STORAGE = Storage::CACHE_ROWS;
  static constexpr bool PAGED = false;
  static INLINE RowsTensor k(const Args& args, const RowTile&) { return {0, args.k_new}; }
  static INLINE RowsTensor v(const Args& args, const RowTile&) { return {SLOT_V_OFFSET, args.v_new}; }
};
