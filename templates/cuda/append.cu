//% include "common/prelude.h"
//% include "common/cache.h"
//% include "cuda/encoder.h"
//% include "common/append.h"

// ---- Appending to a KVCache (cuda/append.cu)

template <class C>
INLINE void quantize_tokens(const Task& task) {
  using F = typename C::F;
  const uint32 rows = uint32(task.quantized.count()) / F::TOKEN_BLOCK, spans = task.heads * rows * C::SPANS;
  // A warp stays together, so its last lanes may have nothing to do.
  NO_UNROLL for (uint32 first = warp_index() * WARP_SIZE / F::LANES; first < spans; first += THREADS / F::LANES) {
    const uint32 index = first + lane_index() / F::LANES, row = min(index, spans - 1) / C::SPANS, at = index % C::SPANS;
    const int head = task.first_head + row / rows, position = task.quantized.begin + row % rows * F::TOKEN_BLOCK;
    const Fragment<F> fragment(index < spans ? task.first_span<C>(head, position) : RowSpan<F>{}, C::WIDTH, at);
    if constexpr (F::TOKEN_BLOCK == 1) {
      encode_channel_block(fragment);
    } else {
      encode_token_blocks(fragment, C::ROW_BYTES, [&](int token) {
        return task.row<C>(head, position + token) + at * (F::WIDTH * F::VALUE_BYTES);
      });
    }
  }
}

//% if k.centres or v.centres
template <class C>
INLINE void centre_tokens(const Task& task) {
  NO_UNROLL for (int head = task.first_head; head < task.first_head + task.heads; ++head)
    NO_UNROLL for (int position = task.quantized.begin; position < task.quantized.end; position += C::F::MEAN_BLOCK)
      encode_centred_block(task.first_span<C>(head, position), C::ROW_BYTES, C::SCALE_ROW_BYTES,
                           [&](int token) { return task.row<C>(head, position + token); });
}

//% endif
${""}
template <class C>
INLINE void copy_vector(const Task& task, int head, int position, int byte) {
  const int count = min(C::RESIDUAL_BYTES - byte, 16);
  const Bytes<16> bytes = read_alone<16, C::F::VALUE_BYTES>(task.new_row<C>(head, position) + byte, count);
  bytes.write<16>(task.residual_row<C>(head, position) + byte);  // A slot's rows are padded to whole vectors.
}

INLINE void copy_to_residual(const Task& task) {
  constexpr int SLOT_VECTORS = SLOT_BYTES / 16;
  const Positions first = task.first_tokens(), recent = task.recent_tokens();
  const uint32 tokens = first.count() + recent.count();
  for (uint32 index = threadIdx.x; index < task.heads * tokens * SLOT_VECTORS; index += THREADS) {
    const uint32 slot = index / SLOT_VECTORS;
    const int head = task.first_head + slot / tokens, token = slot % tokens, byte = index % SLOT_VECTORS * 16;
    const int position = token < first.count() ? first.begin + token : recent.begin + (token - first.count());
    if (byte < SLOT_V_OFFSET) copy_vector<K>(task, head, position, byte);
    else copy_vector<V>(task, head, position, byte - SLOT_V_OFFSET);
  }
}

// Each block checks all requests by itself. That is cheap, since there are only a few blocks for each SM.
INLINE bool all_steps_fit(const Args& args) {
  bool fit = true;
  for (int request = threadIdx.x; request < args.batch; request += THREADS) fit &= load_step(args, request).fits;
  return !__syncthreads_or(!fit);
}

// The last block to arrive may change what all the others have read.
INLINE bool is_last_to_arrive(uint32* arrivals) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(arrivals, 1) == gridDim.x - 1;
    if (is_last) {
      __threadfence();
      atomicExch(arrivals, 0);
    }
  }
  return __syncthreads_or(is_last);
}

KERNEL(THREADS) append(const Args args) {
  const bool fits = all_steps_fit(args);
  const int tasks = fits ? count_tasks(args, args.task_heads) : 0;
  NO_UNROLL for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
    const Task task(args, args.task_heads, index);
    ${"centre" if k.centres else "quantize"}_tokens<K>(task);
    ${"centre" if v.centres else "quantize"}_tokens<V>(task);
    if (!task.owns_residual) continue;
    __syncthreads();  // New tokens may take the slots of those that were just read.
    copy_to_residual(task);
  }

  CacheHeader& cache = cache_of(args);
  if (!is_last_to_arrive(&cache.arrivals)) return;
  if (fits) {
    for (int request = threadIdx.x; request < args.batch; request += THREADS) advance(args, request);
  } else if (threadIdx.x == 0) {
    cache.has_failed = 1;
  }
}

}  // namespace qgen
