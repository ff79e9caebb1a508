/*# Needs cuda/pieces.h. #*/
// ---- Scores in float32, on CUDA cores (cuda/scores.h)
//
// A warp owns WARP_ROWS rows and a lane LANE_KEYS keys. K and V pass through shared memory CHUNK channels at a time,
// decoded once for all rows.

constexpr int ROWS = ${schedule.rows}, KEYS = ${schedule.keys}, WARPS = ${schedule.warps}, CHUNK = ${chunk};
constexpr int THREADS = WARPS * WARP_SIZE, WARP_ROWS = ROWS / WARPS, LANE_KEYS = KEYS / WARP_SIZE;
constexpr int Q_WIDTH = ceil_div(K::WIDTH, CHUNK) * CHUNK;

struct alignas(16) Shared {
  float q[ROWS][Q_WIDTH];        // zero past the head size, as `chunk` is
  float chunk[KEYS][CHUNK + 4];  // the padding spreads a column over all banks
  float p[ROWS][KEYS];
};
static_assert(sizeof(Shared) == ${shared_bytes}, "Python sizes the launch");

INLINE Shared& shared_memory() {
  extern __shared__ Shared blocks_own[];
  return blocks_own[0];
}

// The threads that load one key lie side by side, so their reads coalesce.
constexpr int KEY_THREADS = CHUNK / PIECE, THREAD_KEYS = KEYS * KEY_THREADS / THREADS;

struct Places {
  Place of[THREAD_KEYS];

  INLINE static int key(int i) { return threadIdx.x / KEY_THREADS + i * (THREADS / KEY_THREADS); }

  INLINE Places(const Args& args, const Tile& tile, int first_key, bool& is_lost) {
    UNROLL for (int i = 0; i < THREAD_KEYS; ++i) of[i] = place_of(args, tile, first_key + key(i), is_lost);
  }
};

INLINE void load_q(const Args& args, const Tile& tile) {
  NO_UNROLL for (int row = threadIdx.x / WARP_SIZE; row < ROWS; row += WARPS) {
    const char* q = tile.q_row(args, row);
    for (int channel = threadIdx.x % WARP_SIZE; channel < Q_WIDTH; channel += WARP_SIZE)
      shared_memory().q[row][channel] = channel < K::WIDTH ? load_float(q + size_of(Q_TYPE) * channel, Q_TYPE) : 0.0f;
  }
}

// Replaces the chunk in shared memory. The loads start before the barrier that frees it.
template <class Source>
INLINE void load_chunk(const Source& source, const Places& places, int first_channel) {
  using F = typename Source::F;
  const int column = threadIdx.x % KEY_THREADS * PIECE, channel = first_channel + column;
  const bool is_whole = channel + PIECE <= F::WIDTH;
  typename Source::Piece pieces[THREAD_KEYS];
  if (is_whole)
    UNROLL for (int i = 0; i < THREAD_KEYS; ++i) pieces[i] = source.fetch(source.row(places.of[i]), channel / PIECE);
  __syncthreads();
  UNROLL for (int i = 0; i < THREAD_KEYS; ++i) {
    float x[PIECE] = {};
    if (is_whole) source.decode(pieces[i], channel / PIECE, source.tensor_scale, x);
    else if (channel < F::WIDTH)
      UNROLL for (int j = 0; j < F::WIDTH % PIECE; ++j)
        x[j] = value_at<F>(source.row(places.of[i]), channel + j, source.tensor_scale);
    float* to = &shared_memory().chunk[places.key(i)][column];
    store<float4>(to, {x[0], x[1], x[2], x[3]});
    store<float4>(to + 4, {x[4], x[5], x[6], x[7]});
  }
  __syncthreads();
}

INLINE int row_of_warp(int r) { return threadIdx.x / WARP_SIZE * WARP_ROWS + r; }
INLINE int key_of_lane(int j) { return threadIdx.x % WARP_SIZE + j * WARP_SIZE; }

// The finished scores of a tile of keys, with -inf for hidden ones. Every thread of the block must come here.
INLINE void compute_scores(const Args& args, const Tile& tile, const Places& places, int first_key,
                           float (&scores)[WARP_ROWS][LANE_KEYS]) {
  const Shared& shared = shared_memory();
  float dots[WARP_ROWS][LANE_KEYS] = {};
  NO_UNROLL for (int first = 0; first < K::WIDTH; first += CHUNK) {
    load_chunk(k_of(args, tile.kv_head), places, first);
    if (row_of_warp(0) >= tile.rows) continue;
    _Pragma("unroll 4") for (int c = 0; c < CHUNK; c += 4)
      UNROLL for (int j = 0; j < LANE_KEYS; ++j) {
        const float4 k = load<float4>(&shared.chunk[key_of_lane(j)][c]);
        UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
          const float4 q = load<float4>(&shared.q[row_of_warp(r)][first + c]);
          dots[r][j] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, dots[r][j]))));
        }
      }
  }

  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    const int head = tile.head(row_of_warp(r)), query = tile.query(row_of_warp(r));
    const Span seen = keys_seen(args, tile.request, query);
    UNROLL for (int j = 0; j < LANE_KEYS; ++j) {
      const int key = first_key + key_of_lane(j), existing = min(key, tile.keys.end - 1);
      float score = __fmul_rn(dots[r][j], args.scale);
      if constexpr (SOFTCAP) score = __fmul_rn(args.softcap, tanhf(score / args.softcap));
      score = adjust_score(args, tile.request, head, query, existing, score);
      const bool is_seen = seen.begin <= key && key < min(seen.end, tile.keys.end);
      scores[r][j] = is_seen && is_kept(args, tile.request, head, query, existing) ? score : -INF;
    }
  }
}

// One row's softmax so far. `sum` is this lane's share.
struct RunningSoftmax {
  float largest = -INF, sum = 0;

  // Turns scores into exp(score - largest), and returns the factor by which earlier terms shrink.
  INLINE float absorb(float (&scores)[LANE_KEYS]) {
    float top = largest;
    UNROLL for (int j = 0; j < LANE_KEYS; ++j) top = fmaxf(top, scores[j]);
    top = warp_max(top);
    const float shrink = exp_below(largest, pivot_of(top));
    largest = top;
    sum *= shrink;
    UNROLL for (int j = 0; j < LANE_KEYS; ++j) sum += scores[j] = exp_below(scores[j], pivot_of(top));
    return shrink;
  }
};
