/*# Needs cuda/attention.h. #*/
// ---- Packed and padded queries (cuda/packing.h)
//
// cu_seqlens_q comes unchecked. Requests are well formed for as long as it rises from 0 and stays within q. Each of
// those owns its rows. The rows that are left over are zeros if all requests are well formed, and NaN if not.

// How many of cu_seqlens_q's entries come before the first invalid one. The whole block must call this.
template <class C>
INLINE int count_valid_entries(const Args& args) {
  int count = args.batch + 1;
  for (int i = threadIdx.x; i <= args.batch; i += C::THREADS) {
    const int64 before = integer_or(args.cu_seqlens_q, max(i - 1, 0), 0), start = integer_or(args.cu_seqlens_q, i, 0);
    if (start < before || uint64(start) > uint64(i > 0 ? args.q_len : 0)) count = min(count, i);
  }
  UNROLL for (int bit = 1; bit < WARP_SIZE; bit *= 2) count = min(count, __shfl_xor_sync(ALL_LANES, count, bit));
  auto& counts = shared_memory<int[C::WARPS]>();
  if (lane_index() == 0) counts[warp_index()] = count;
  __syncthreads();
  UNROLL for (const int other : counts) count = min(count, other);
  __syncthreads();
  return count;
}

// The whole warp writes a row that has seen no key, or with `is_invalid` a row of NaN.
INLINE void fill_row(const Args& args, int index, int head, int query, bool is_invalid) {
  char* out = args.out.at(index, head, query);
  NO_UNROLL for (int channel = lane_index(); channel < Spec::V_HEAD_DIM; channel += WARP_SIZE)
    store_float<Spec::OUT_TYPE>(out + size_of(Spec::OUT_TYPE) * channel, is_invalid ? NOT_A_NUMBER : 0.0f);
  if (lane_index() == 0 && args.lse.data)
    store<float>(args.lse.at(index, head, query), is_invalid ? NOT_A_NUMBER : -INF);
}

// Returns the number of well-formed requests, and fills this block's part of the rows that none of them owns.
template <class C>
INLINE int fill_unowned_rows(const Args& args) {
  const int entries = count_valid_entries<C>(args), requests = max(entries - 1, 0);
  const uint32 heads = args.kv_heads * Spec::GQA, owned = entries ? integer_or(args.cu_seqlens_q, requests, 0) : 0;
  const uint32 warps = gridDim.x * C::WARPS;
  for (uint32 row = owned * heads + blockIdx.x * C::WARPS + warp_index(); row < args.q_len * heads; row += warps)
    fill_row(args, 0, row % heads, row / heads, entries <= args.batch);
  return requests;
}

// With a KVCache, seq_lens may leave a request fewer queries than q has rows. This fills the block's part of the rest.
template <class C>
INLINE void fill_padding(const Args& args) {
  const uint32 q_len = args.q_len, warps = gridDim.x * C::WARPS;
  for (uint32 token = blockIdx.x * C::WARPS + warp_index(); token < args.batch * q_len; token += warps) {
    const int index = token / q_len, query = token % q_len;
    if (query < load_request(args, index).queries) continue;
    NO_UNROLL for (int head = 0; head < args.kv_heads * Spec::GQA; ++head) fill_row(args, index, head, query, false);
  }
}
