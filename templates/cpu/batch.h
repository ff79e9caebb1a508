/*# Needs common/keys.h and cpu/pool.h. #*/
// ---- Checking the batch, and clearing its padding (cpu/batch.h)
//
// The host does not read lengths or page tables, so every launch checks all requests before it writes anything.

template <class C>
INLINE bool has_bad_page(const Args& args, const Request& request) {
  bool found = false;
  if constexpr (C::PAGED) {
    if (request.keys.begin == request.keys.end) return false;
    const RowTile whole = {request, 0, 0, 0, request.keys, request.keys, 0};
    KeyTile<C, 0x7fffffff>::first(args, whole).for_pages([&](int, int, Place place) { found |= place.page < 0; });
  }
  return found;
}

// This is load_request, compiled only once. A request that another launch serves has no queries here.
NOINLINE inline Request served_request(const Args& args, int index) {
  Request request = load_request(args, index);
  if (request.queries < args.min_queries || request.queries > args.max_queries) request.queries = 0;
  return request;
}

// Calls visit(request) for each request, unless it finds bad indices first.
template <class C, class Visit>
INLINE bool check_requests(const Args& args, Visit visit) {
  if (integer_or(args.cu_seqlens_q, 0, 0) != 0) return false;
  for (int index = 0; index < args.batch; index++) {
    const Request request = served_request(args, index);
    if (!request.valid || has_bad_page<C>(args, request)) return false;
    visit(request);
  }
  return true;
}

// Gives one head's queries from `first` on the result of a row that sees no key.
inline void clear_rows(const Args& args, int index, int head, int64 first) {
  constexpr int ROW_BYTES = Spec::V_HEAD_DIM * size_of(Spec::OUT_TYPE);
  const int64 together = args.out.stride[2] == ROW_BYTES ? args.q_len - first : 1;
  for (int64 query = first; query < args.q_len; query += together)
    __builtin_memset(args.out.at(index, head, query), 0, together * ROW_BYTES);
  if (args.lse.data)
    for (int64 query = first; query < args.q_len; query++) store<float>(args.lse.at(index, head, query), -INF);
}

// Queries past the end of cu_seqlens_q belong to no request. The launch that serves requests of no queries takes them.
inline Status clear_padding(const Args& args, const Pool& pool, int threads) {
  if (args.min_queries > 0) return DONE;
  const int heads = args.kv_heads * Spec::GQA;
//% if cache
  // It also takes those past a request's own length, which may be most of `out`.
  if (args.seq_lens.data) {
    const int64 tasks = int64(args.batch) * heads;
    if (tasks * args.q_len * Spec::V_HEAD_DIM < 1 << 18) threads = 1;
    return parallel_for(pool, threads, tasks, 0, true, [&](int64 task, void*) {
      const int index = int(task / heads);
      clear_rows(args, index, int(task % heads), load_request(args, index).queries);
    });
  }
//% endif
  const int64 first = max<int64>(integer_or(args.cu_seqlens_q, args.batch, args.q_len), 0);
  for (int head = 0; head < heads; head++) clear_rows(args, 0, head, first);
  return DONE;
}
