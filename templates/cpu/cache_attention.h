/*# Needs cpu/cache_pieces.h and cpu/partial.h. #*/
// ---- Attention over a KVCache (cpu/cache_attention.h)

// Attends over each piece of a task's keys, and merges the partials.
template <template <class> class Kernel, class PagesConfig, class RowsConfig>
struct OverCache {
  using Config = PagesConfig;
  static constexpr int TASKS_PER_THREAD = Kernel<Config>::TASKS_PER_THREAD;
  static constexpr int INVARIANT_SPLITS = Kernel<Config>::INVARIANT_SPLITS;

  CachePieces<Kernel, PagesConfig, RowsConfig> kernels;
  Partial later[Config::ROWS];

  NOINLINE void attend(const Args& args, const RowTile& tile, Partial* partials) {
    bool is_first = true;
    kernels.for_pieces(args, tile, [&](auto& kernel, const RowTile& piece) INLINE_LAMBDA {
      kernel.attend(args, piece, is_first ? partials : later);
      if (!is_first) merge(partials, later, tile.rows);
      is_first = false;
    });
    if (is_first) clear(partials, tile.rows);
  }
};
