/*# Needs cuda/splits.h. #*/
// ---- One split for each block (cuda/grid_scheduler.h)
//
// For requests with many queries, whose tiles are enough for the GPU to balance. blockIdx.x names a KV head and a tile
// of rows, and blockIdx.y one of args.splits even splits of its keys. Late queries go first, since under `causal` they
// take longest.

// Packed requests may have any length. One spare number for each makes room for its last, partial tile. With
// key_blocks each block of queries may end in such a tile.
template <class C>
INLINE uint32 first_tile_number(const Args& args, int index) {
  if (!args.cu_seqlens_q.data) return index * args.row_tiles;
  const uint32 queries = integer_or(args.cu_seqlens_q, index, 0);
  return queries * Spec::GQA / C::ROWS + index + (Spec::KEY_BLOCKS ? queries / args.block_queries : 0);
}

// The request to which a tile's number belongs, or -1 if no request is well formed.
template <class C>
INLINE int find_request(const Args& args, uint32 number) {
  if (!args.cu_seqlens_q.data) return number / args.row_tiles;
  int low = -1;
  for (int high = Workspace::of(args).requests; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (first_tile_number<C>(args, middle) <= number) low = middle;
    else high = middle;
  }
  return low;
}

// The tile of that number. It has no rows if the number is spare, or if another launch serves its request.
template <class C>
INLINE RowTile numbered_tile(const Args& args, uint32 number, int kv_head) {
  const int index = find_request<C>(args, number);
  if (index < 0) return {};
  const Request request = checked_request<C>(args, index);
  const uint32 own = number - first_tile_number<C>(args, index);
  if (request.queries < args.min_queries || own >= count_row_tiles<C>(args, request)) return {};
  return row_tile<C>(args, request, kv_head, first_row_of<C>(args, request, own));
}

// Counts the requests before `end` that this launch serves. The whole warp must call this.
INLINE int count_served(const Args& args, int end) {
  int count = 0;
  for (int first = 0; first < end; first += WARP_SIZE) {
    const int index = first + lane_index();
    count += __popc(__ballot_sync(ALL_LANES, index < end && load_request(args, index).queries >= args.min_queries));
  }
  return count;
}

// Calls attend(split) for this block's split, if it has one.
template <class C, class Attend>
INLINE void for_splits(const Args& args, Attend attend) {
  const uint32 block = gridDim.x - 1 - blockIdx.x, number = block / args.kv_heads, kv_head = block % args.kv_heads;
  const RowTile whole = trimmed(args, numbered_tile<C>(args, number, kv_head));
  if (whole.rows == 0) return;
  const Request& request = whole.request;
  const int index = request.index;

  int splits = args.splits, earlier_requests = index;
//% if cache
  // A padded batch is planned as if it had one long request. If it has more, they share that one's splits.
  if (IS_CACHE<C> && !args.cu_seqlens_q.data && args.min_queries > 0 && splits > 1) {
    splits = max(splits / count_served(args, args.batch), 1), earlier_requests = count_served(args, index);
    if (blockIdx.y >= splits) return;
  }
//% endif

  const int64 earlier_queries = args.cu_seqlens_q.data ? request.first_query : int64(earlier_requests) * args.q_len;
  const int64 row = (earlier_queries * args.kv_heads + kv_head * request.queries) * Spec::GQA + whole.first_row;
  const RowTile tile = split_of<C>(whole, blockIdx.y, splits);

  // The kernels need all their registers, so the split lies in shared memory.
  static_assert(sizeof(Split) <= SCHEDULER_BYTES);
  Split& split = shared_memory<Split, 0>();
  if (threadIdx.x == 0) split = {tile, int(blockIdx.y), splits, Workspace::of(args).partials(row * splits)};
  __syncthreads();
  attend(split);
}
