/*# Needs common/prelude.h. qgen/kvcache/state.py writes the structs, and qgen/ir/cache_layout.py gives the sizes. #*/
// ---- A KVCache's state (common/cache.h)
//
// By position, a request's tokens lie in four places:
//
//   [0, keep_first)               unquantized, in the first slots of its residual
//   [keep_first, quantized_end)   quantized, in pages
//   [quantized_end, length)       unquantized, in the ring that is the rest of its residual
//   from length on                in the call's k_new and v_new, until the append that follows attention
//
// The host alone takes memory and writes tables. The device advances `length` and `quantized_end`, up to `limit`.

constexpr int PAGE_TOKENS = ${cache.page_tokens}, CACHE_BLOCK = ${cache.block};  // A block is quantized as a whole.
constexpr int HEAD_BYTES = ${cache.head_bytes};
constexpr int SLOT_BYTES = ${cache.slot_bytes}, SLOT_V_OFFSET = ${cache.slot_v_offset};

// Where each part begins within one KV head's share of a page. Its rows lie end to end.
struct PageOffsets {
  int codes, scales, biases;
};
//% for name, layout, start in [("K", cache.k, 0), ("V", cache.v, cache.page_v_offset)]
//% set at = layout.buffer_offsets((cache.page_tokens,))
constexpr PageOffsets ${name}_OFFSETS = {${start}, ${start + at.get("scales", 0)}, ${start + at.get("biases", 0)}};
//% endfor

// Slot i holds the position first + i, for i < count. A table's entries rise and do not overlap. One is short where a
// crop cut it, and hidden tokens may have none. From quantized_end on they are whole, in step with the blocks, and the
// request's own.
struct alignas(16) CachePage {
  char* data;
  int first, count;

  INLINE char* head(int kv_head) const { return data + int64(kv_head) * HEAD_BYTES; }
};

struct alignas(16) CachedRequest {
  int length, quantized_end;
  int hidden_begin, hidden_end;  // `keep_last` has hidden these. Both are 0 if it has hidden none.
  int limit;                     // There is room to grow this long.
  int pages, slots;              // These are the sizes of the table and of the residual.
  const CachePage* table;
  char* residual;

  // The last entry that begins at or before a position, or else 0.
  INLINE int entry_of(int position) const {
    int low = 0;
    for (int high = pages; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (table[middle].first <= position ? low : high) = middle;
    }
    return low;
  }

  // A slot of the residual has K's row, and V's at SLOT_V_OFFSET.
  INLINE char* slot(int kv_head, int index) const { return residual + (int64(kv_head) * slots + index) * SLOT_BYTES; }
};
static_assert(sizeof(CachedRequest) == 48, "Python packs this struct");

// The header never moves, so a captured step finds the requests wherever they are now.
struct CacheHeader {
  CachedRequest* requests;
  int batch;
  int has_failed;   // A step did not fit. Until the host clears this, no step does.
  uint32 arrivals;  // The append counts its blocks here, and leaves 0.
};

INLINE CacheHeader& cache_of(const Args& args) { return *reinterpret_cast<CacheHeader*>(args.cache.data); }

// The ring has room for the most tokens that can be waiting. It is 0 only if none ever do.
INLINE int ring_slots(const Args& args) { return args.keep_recent + (CACHE_BLOCK - 1); }

INLINE int slot_of(const Args& args, int position) {
  if (position < args.keep_first) return position;
  return args.keep_first + uint32(position - args.keep_first) % uint32(ring_slots(args));
}

// One request's part in a call. If its tokens do not fit in the cache, every field is 0.
struct Step {
  CachedRequest stored;
  int first_row, count;  // These are its rows of k_new and v_new.
  bool fits;

  INLINE int end() const { return stored.length + count; }

  // Every whole block that is older than keep_recent is quantized.
  INLINE int next_quantized_end(const Args& args) const {
    return stored.quantized_end + max(end() - stored.quantized_end - args.keep_recent, 0) / CACHE_BLOCK * CACHE_BLOCK;
  }
};

INLINE Step load_step(const Args& args, int index) {
  const CacheHeader& cache = cache_of(args);
  if (cache.has_failed || cache.batch != args.batch) return {};
  const bool is_packed = args.cu_seqlens_q.data && args.new_len > 0;
  const int64 begin = is_packed ? integer_or(args.cu_seqlens_q, index, 0) : 0;
  const int64 end = integer_or(is_packed ? args.cu_seqlens_q : args.seq_lens, index + is_packed, args.new_len);
  if (begin < 0 || end < begin || end > args.new_len || (index == 0 && begin != 0)) return {};
  const Step step = {cache.requests[index], int(begin), int(end - begin), true};
  if (is_packed && step.count > args.max_query_len) return {};
  return step.count <= min(step.stored.limit, args.kv_len) - step.stored.length ? step : Step{};
}
