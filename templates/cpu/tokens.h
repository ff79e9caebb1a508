/*# Needs cpu/key_walk.h and cpu/rows.h. #*/
// ---- The addresses of a key tile's rows of K or V (cpu/tokens.h)

constexpr int CACHE_LINE = 64;

// Key tiles begin at a multiple of this, so that they cut no block of tokens in an odd place.
template <class S>
constexpr int key_alignment(int keys) { return min(keys, max(S::K::TOKEN_UNIT, S::V::TOKEN_UNIT)); }

// Tokens outside the row tile's keys may hold anything, so a row of zeros stands for each of them.
template <class C, class F>
struct TokenRows {
  static constexpr bool IN_CACHE_PAGES = C::STORAGE == Storage::CACHE_PAGES;

  const char* codes[C::KEYS];
  Span present;
  int key_count;

  // Each run of keys has its scales ([0]) and biases ([1]) at an address of its own.
  struct Page {
    int token, count;
    const char* rows[2];
  } pages[Keys<C>::MOST_RUNS];
  int page_count;
  int64 strides[2];

  template <class AnyTensor>
  NOINLINE void locate(const Args& args, const RowTile& tile, const Keys<C>& keys, const AnyTensor& stored) {
    static const char ZEROS[F::ROW_BYTES] = {};
    using Addresses = Vec<int64>;
    constexpr int STEP = LENGTH<Addresses>;
    present = keys.present, key_count = keys.count;
    if (has_gaps())
      for (int token = 0; token < C::KEYS; token += STEP) store(codes + token, int64(ZEROS) + Addresses{});
    const AnyTensor tensor = stored;  // No store can change these copies, so their strides stay in registers.
    const RowTile own_tile = tile;
    const int runs = page_count = keys.run_count;

    // A prefetch waits for its address to be translated. In so short a loop, the runs' TLB misses overlap.
    if constexpr (Spec::KEY_BLOCKS || C::PAGED)
      for (int index = 0; index < runs; index++) {
        const Rows rows = rows_at<F>(args, own_tile, tensor, keys.runs[index].place).codes;
        __builtin_prefetch(rows.first), __builtin_prefetch(rows.first + (keys.runs[index].count - 1) * rows.stride);
      }

    for (int index = 0; index < runs; index++) {
      const int token = keys.runs[index].token, count = keys.runs[index].count;
      const RunRows run = rows_at<F>(args, own_tile, tensor, keys.runs[index].place);
      const int64 row = int64(run.codes.first), stride = run.codes.stride;
      Addresses rows = row + by_lane<Addresses>([](int i) { return i; }) * stride;
      int i = 0;
      for (; i + STEP <= count; i += STEP, rows += STEP * stride) store(codes + token + i, rows);
      for (; i < count; i++) store(codes + token + i, row + i * stride);
      if constexpr (F::HAS_SCALE && !F::RECORD_BYTES) {
        Page& page = pages[index];
        page.token = token, page.count = count;
        page.rows[0] = prefetch_rows<F::SCALES_PER_ROW * F::SCALE_BYTES, F::TOKEN_BLOCK>(run.scales, count);
        strides[0] = run.scales.stride;
        if constexpr (F::BIAS_ROW_BYTES > 0) {
          page.rows[1] = prefetch_rows<F::BIAS_ROW_BYTES, F::TOKEN_UNIT>(run.biases, count);
          strides[1] = run.biases.stride;
        }
      }
    }
  }

  INLINE bool has_gaps() const { return key_count < C::KEYS; }

  // The vectors of tokens that need scales. They go in twos. Only a KVCache's pages and lists give many short tiles.
  INLINE int vectors() const {
    return (IN_CACHE_PAGES || Spec::KEY_BLOCKS ? round_up(present.end, 2 * LANES) : C::KEYS) / LANES;
  }

  // Whether a block of the tile's tokens has the scales and biases of the one before it, as grains of one block may.
  INLINE bool repeats_scales(int block) const {
    if (!Spec::KEY_BLOCKS || block == 0 || block >= page_count) return false;
    const auto is_shared = [&](int part) { return pages[block].rows[part] == pages[block - 1].rows[part]; };
    return is_shared(0) && (F::BIAS_ROW_BYTES == 0 || is_shared(1));
  }

  // A loop over the other tensor calls this at each of its STEPS, so that memory is busy all the time.
  template <int STEPS>
  INLINE void prefetch(int step) const {
    constexpr int KEYS = C::KEYS, PER_STEP = ceil_div(KEYS, STEPS);
    if (!C::PREFETCHES || (PER_STEP * STEPS > KEYS && step * PER_STEP >= KEYS)) return;
    constexpr int PER_LINE = IN_CACHE_PAGES ? max(CACHE_LINE / F::ROW_BYTES, 1) : 1;  // There, rows lie end to end.
    UNROLL for (int i = 0; i < PER_STEP; i += PER_LINE) {
      const char* row = codes[KEYS % PER_STEP ? min(step * PER_STEP + i, KEYS - 1) : step * PER_STEP + i];
      UNROLL for (int byte = 0; byte < F::ROW_BYTES - 1; byte += CACHE_LINE) __builtin_prefetch(row + byte);
      if (!IN_CACHE_PAGES) __builtin_prefetch(row + F::ROW_BYTES - 1);  // Elsewhere they may lie anyhow.
    }
  }

 private:
  // Each row of scales or biases has BYTES, and serves this many TOKENS. Returns the first.
  template <int BYTES, int TOKENS>
  static INLINE const char* prefetch_rows(Rows shared, int count) {
    const auto [row, stride] = shared;
    const int rows = ceil_div<unsigned>(count, TOKENS);
    const int64 step = stride == BYTES ? CACHE_LINE : stride;
    const int steps = stride == BYTES ? ceil_div<unsigned>(rows * BYTES, CACHE_LINE) : rows;
    for (int i = 0; i < steps; i++) __builtin_prefetch(row + i * step);
    __builtin_prefetch(row + (rows - 1) * stride + BYTES - 1);
    return row;
  }
};

// Where V is K's first channels, K's rows serve both.
template <class C, class F> using Tokens = TokenRows<C, ${"typename C::K" if spec.v_in_k else "F"}>;

struct NothingAhead {
  template <int STEPS> INLINE void prefetch(int) const {}
};
