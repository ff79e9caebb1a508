/*# Needs common/attention.h and cuda/ptx.h. The scalars of Args that it reads are those of codegen/cuda/splits.py. #*/
//% include "common/tiles.h"
// ---- Which rows and keys a block takes (cuda/tiles.h)
//
// blockIdx.x names a KV head and a tile of rows, and blockIdx.y a split of the keys that those rows see.

// With cu_seqlens_q: where each request's queries begin, as order_requests has left it.
INLINE int* request_starts(const Args& args) { return reinterpret_cast<int*>(args.workspace.data + args.starts_at); }

// cu_seqlens_q comes unchecked. Its running maximum, from 0 to q_len, gives every query to exactly one request.
KERNEL(WARP_SIZE) order_requests(const Args args) {
  int earlier = 0;
  for (int first = 0; first <= args.batch; first += WARP_SIZE) {
    const int index = first + threadIdx.x;
    const int64 given = index < args.batch ? integer_or(args.cu_seqlens_q, index, 0) : args.q_len;
    int start = index > 0 && uint64(given) <= uint64(args.q_len) ? max(int(given), earlier) : earlier;
    UNROLL for (int step = 1; step < WARP_SIZE; step *= 2) start = max(start, __shfl_up_sync(ALL_LANES, start, step));
    if (index <= args.batch) request_starts(args)[index] = start;
    earlier = __shfl_sync(ALL_LANES, start, WARP_SIZE - 1);
  }
}

// A request that another launch serves has no queries here.
INLINE Request served_request(const Args& args, int index) {
  Request request = load_request(args, index);
  if (args.cu_seqlens_q.data) {
    const int first = request_starts(args)[index], queries = request_starts(args)[index + 1] - first;
    request.valid &= first == request.first_query && queries == request.queries;
    request.first_query = first;
    request.queries = args.min_queries <= queries && queries <= args.max_queries ? queries : 0;
  }
  if (PAGED && args.pages == 0) request.valid &= request.keys.begin == request.keys.end;
  if (!request.valid) request.keys = {0, 0};
  return request;
}

// The last request whose `first_of(index)` is at most `wanted`.
template <class First>
INLINE int find_request(const Args& args, int wanted, First first_of) {
  int low = 0;
  for (int high = args.batch; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (first_of(middle) <= wanted) low = middle;
    else high = middle;
  }
  return low;
}

// This block's work. Late queries go first: under `causal` they take longest.
template <int ROWS, int KEYS, int ALIGN = 1>
INLINE Tile locate_tile(const Args& args) {
  const uint32 block = gridDim.x - 1 - blockIdx.x, slot = block / args.kv_heads;
  int index, row_tile;
  if (args.row_tiles) {
    index = slot / args.row_tiles, row_tile = slot % args.row_tiles;
  } else {  // Requests of any length. One spare slot for each makes room for its last, partial tile.
    const auto first_slot = [&](int i) { return request_starts(args)[i] * GQA / ROWS + i; };
    index = find_request(args, slot, first_slot), row_tile = slot - first_slot(index);
  }
  const Tile whole = tile_of<ROWS>(args, served_request(args, index), block % args.kv_heads, row_tile * ROWS);
  return split_of<KEYS, ALIGN>(whole, blockIdx.y, args.splits, args.split_keys);
}
