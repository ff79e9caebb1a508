/*# Needs common/cache.h and the target's encoder.h. #*/
//% from "common/conversion.h" import configure
// ---- Dividing an append into tasks (common/append.h)
//
// A task serves some heads of one request. The rows of k_new are cut every TILE_ROWS, and a block of tokens goes to the
// task that has its first row. The request's first task also has all blocks that begin in the ring, so it alone reads
// the residual, and can overwrite it as soon as it has encoded them.

constexpr int TILE_ROWS = ${tile_rows};

INLINE int later_tiles(const Args& args) { return max(args.new_len - 1, 0) / TILE_ROWS; }

INLINE int count_tasks(const Args& args, int task_heads) {
  const int tiles = args.batch + later_tiles(args) * (args.cu_seqlens_q.data ? 1 : args.batch);
  return tiles * ceil_div(args.kv_heads, task_heads);
}

// The last request of a packed batch that begins before a row.
INLINE int request_before(const Args& args, int row) {
  int low = 0;
  for (int high = args.batch; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (integer_or(args.cu_seqlens_q, middle, 0) < row ? low : high) = middle;
  }
  return low;
}

struct Positions {
  int begin, end;

  INLINE int count() const { return max(end - begin, 0); }
};

// Call this only if every request's step fits. `C` is the config of K or of V.
struct Task {
  const Args& args;
  int request, first_head, heads;
  bool owns_residual;
  Step step;
  Positions quantized;
  const CachePage* pages;  // The first holds quantized.begin.

  INLINE Task(const Args& args, int task_heads, int index) : args(args) {
    const int head_groups = ceil_div(args.kv_heads, task_heads), tile = index / head_groups;
    first_head = index % head_groups * task_heads;
    heads = min(task_heads, args.kv_heads - first_head);
    owns_residual = tile < args.batch;

    int row = 0;
    if (owns_residual) {
      request = tile;
    } else if (args.cu_seqlens_q.data) {
      row = (tile - args.batch + 1) * TILE_ROWS;
      request = request_before(args, row);
    } else {
      row = tile / args.batch * TILE_ROWS;
      request = tile % args.batch;
    }
    step = load_step(args, request);
    // Tiles are cut on the rows of k_new, so a packed request's first one is short.
    const int skipped = owns_residual ? -(step.first_row % TILE_ROWS) : row - step.first_row;
    quantized = {owns_residual ? step.stored.quantized_end : next_block(skipped), next_block(skipped + TILE_ROWS)};
    pages = quantized.count() > 0 ? step.stored.table + step.stored.entry_of(quantized.begin) : nullptr;
  }

  // The first boundary of a block at or after the step's token number `tokens`, but at most the new quantized_end.
  INLINE int next_block(int tokens) const {
    const int first = step.stored.quantized_end, before = step.stored.length + min(tokens, step.count) - first;
    return min(first + ceil_div(max(before, 0), CACHE_BLOCK) * CACHE_BLOCK, step.next_quantized_end(args));
  }

  // These new tokens stay unquantized.
  INLINE Positions first_tokens() const { return {step.stored.length, min(step.end(), args.keep_first)}; }
  INLINE Positions recent_tokens() const {
    return {max(step.stored.length, step.next_quantized_end(args)), step.end()};
  }

  template <class C>
  INLINE char* new_row(int head, int position) const {
    return C::new_rows(args).at(request, head, step.first_row + (position - step.stored.length));
  }

  template <class C>
  INLINE char* residual_row(int head, int position) const {
    return step.stored.slot(head, slot_of(args, position)) + C::SLOT_OFFSET;
  }

  template <class C>
  INLINE char* row(int head, int position) const {
    return position < step.stored.length ? residual_row<C>(head, position) : new_row<C>(head, position);
  }

  // The span that reads a token's row and writes to its page. The task's pages are all whole, so none is searched for.
  template <class C>
  INLINE RowSpan<typename C::F> first_span(int head, int position) const {
    const uint32 offset = position - pages->first, slot = offset % PAGE_TOKENS;
    char* const page = pages[offset / PAGE_TOKENS].head(head);
    return {row<C>(head, position),
            page + C::CODES + slot * C::ROW_BYTES,
            page + slot / C::F::TOKEN_BLOCK * C::SCALE_ROW_BYTES + C::SCALES,
            page + slot / C::F::TOKEN_UNIT * C::BIAS_ROW_BYTES + C::BIASES,
            C::F::TOKEN_UNIT,
            1};
  }
};

// Moves a request's lengths past its new tokens. No task may be running.
INLINE void advance(const Args& args, int request) {
  const Step step = load_step(args, request);
  CachedRequest& stored = cache_of(args).requests[request];
  stored.length = step.end();
  stored.quantized_end = step.next_quantized_end(args);
}

// ---- The cache's formats (common/append.h)

//% for name, layout, conversion in [("K", cache.k, k), ("V", cache.v, v)]
${configure(name ~ "Span", conversion)}
struct ${name} {
  using F = ${name}Span;
  static constexpr int WIDTH = ${layout.width}, SPANS = ceil_div(WIDTH, F::WIDTH);
  static constexpr int RESIDUAL_BYTES = WIDTH * F::VALUE_BYTES;  // An unquantized row has this many.
  static constexpr int ROW_BYTES = ${layout.row_bytes}, SCALE_ROW_BYTES = ${layout.scales_per_row} * F::SCALE_BYTES;
  static constexpr int CODES = ${name}_OFFSETS.codes, SCALES = ${name}_OFFSETS.scales, BIASES = ${name}_OFFSETS.biases;
  static constexpr int BIAS_ROW_BYTES = ${layout.bias_row_bytes};
  static constexpr int SLOT_OFFSET = ${"SLOT_V_OFFSET" if name == "V" else 0};

  static INLINE const Array<3>& new_rows(const Args& args) { return args.${name | lower}_new; }
};
${""}
//% endfor
