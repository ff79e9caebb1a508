/*# Needs cuda/attention.h. #*/
//% include "cuda/vectors.h"
// ---- Scores in float32, on CUDA cores (cuda/scores.h)
//
// A warp owns WARP_ROWS rows and a lane LANE_KEYS keys. K and V pass through shared memory in tiles of CHANNELS
// channels, decoded once for all rows. With KEEPS_K, K's tiles stay there side by side, and serve as V.

template <class C>
struct alignas(16) FloatShared {
  static constexpr int Q_WIDTH = ceil_div(Spec::HEAD_DIM, C::CHANNELS) * C::CHANNELS;
  static constexpr int KV_WIDTH = C::KEEPS_K ? Q_WIDTH : C::CHANNELS;
  float q[C::ROWS][Q_WIDTH];        // Both q and kv are zero past the head size.
  float kv[C::KEYS][KV_WIDTH + 4];  // The padding spreads a column over all banks.
  float p[C::ROWS][C::KEYS];

  // The column of kv at which the tile from this channel on begins.
  static INLINE int start_of(int first_channel) { return C::KEEPS_K ? first_channel : 0; }
};

template <class C> INLINE int row_of_warp(int r) { return warp_index() * C::WARP_ROWS + r; }
INLINE int key_of_lane(int j) { return lane_index() + j * WARP_SIZE; }

// Loads q into shared memory, rotated if source C's keys are.
template <class C>
INLINE void load_float_q(const Args& args, const RowTile& tile) {
  auto& shared = shared_memory<FloatShared<C>>();
  NO_UNROLL for (int row = warp_index(); row < C::ROWS; row += C::WARPS) {
    const char* q = tile.q_row(args, row);
    const auto element = [&](int at) {
      return at < Spec::HEAD_DIM ? load_float(q + size_of(Spec::Q_TYPE) * at, Spec::Q_TYPE) : 0.0f;
    };
    if constexpr (C::K::IS_ROTATED) {
      constexpr int COUNT = FloatShared<C>::Q_WIDTH / WARP_SIZE;
      using Row = Basis<typename C::K, 1, WARP_SIZE>;
      float x[COUNT];
      UNROLL for (int i = 0; i < COUNT; ++i) x[i] = element(Row::channel(i));
      Row::rotate(x);
      UNROLL for (int i = 0; i < COUNT; ++i) shared.q[row][Row::channel(i)] = x[i];
    } else {
      for (int at = lane_index(); at < shared.Q_WIDTH; at += WARP_SIZE) shared.q[row][at] = element(at);
    }
  }
}

// Calls visit(keys) for each tile of a cache's unquantized keys, which are never rotated.
template <class C, class Visit>
INLINE void for_unquantized_tiles(const Args& args, const RowTile& tile, Visit visit) {
  if constexpr (IS_CACHE<C>) {
    if (C::K::IS_ROTATED && tile.keys.begin < tile.keys.end) {
      __syncthreads();
      load_float_q<Unquantized<C>>(args, tile);
    }
    for_key_tiles<Unquantized<C>>(args, tile, visit);
  }
}

template <class C, class Visit>
INLINE void for_all_key_tiles(const Args& args, const RowTile& tile, Visit visit) {
  for_key_tiles<C>(args, tile, visit);
  for_unquantized_tiles<C>(args, tile, visit);
}

// Brings a tile of keys into shared memory. The threads that load one key lie side by side, so their reads coalesce.
template <class C>
struct FloatLoader {
  static constexpr int KEY_THREADS = C::CHANNELS / VECTOR, THREAD_KEYS = C::KEYS * KEY_THREADS / C::THREADS;
  decltype(static_cast<SeenKeys<C>*>(nullptr)->place(0)) places[THREAD_KEYS];

  INLINE static int key(int i) { return threadIdx.x / KEY_THREADS + i * (C::THREADS / KEY_THREADS); }

  INLINE FloatLoader(const SeenKeys<C>& keys, bool& has_bad_page) {
    UNROLL for (int i = 0; i < THREAD_KEYS; ++i) places[i] = readable_place(keys, key(i), has_bad_page);
  }

  INLINE void load_k(const SeenKeys<C>& keys, int first_channel) const {
    load(typename C::KReader{C::k(keys.args, keys.tile), keys.tile.kv_head}, first_channel);
  }

  INLINE void load_v(const SeenKeys<C>& keys, int first_channel) const {
    load(typename C::VReader{C::v(keys.args, keys.tile), keys.tile.kv_head}, first_channel);
  }

 private:
  // The loads start before the barrier that frees the tile in shared memory.
  template <class Reader>
  INLINE void load(const Reader& reader, int first_channel) const {
    using F = typename Reader::F;
    const int column = threadIdx.x % KEY_THREADS * VECTOR, channel = first_channel + column;
    const bool is_whole = channel + VECTOR <= F::WIDTH;
    typename Reader::Vector vectors[THREAD_KEYS];
    if (is_whole)
      UNROLL for (int i = 0; i < THREAD_KEYS; ++i) vectors[i] = reader.fetch(reader.row(places[i]), channel / VECTOR);
    __syncthreads();
    UNROLL for (int i = 0; i < THREAD_KEYS; ++i) {
      float x[VECTOR] = {};
      if (is_whole) reader.decode(vectors[i], channel / VECTOR, reader.tensor.scale, x);
      else if (channel < F::WIDTH)
        UNROLL for (int j = 0; j < F::WIDTH % VECTOR; ++j)
          x[j] = value_at<F>(reader.row(places[i]), channel + j, reader.tensor.scale);
      float* to = &shared_memory<FloatShared<C>>().kv[key(i)][FloatShared<C>::start_of(first_channel) + column];
      store<float4>(to, {x[0], x[1], x[2], x[3]});
      store<float4>(to + 4, {x[4], x[5], x[6], x[7]});
    }
    __syncthreads();
  }
};

// Gives the finished scores of a tile of keys, with -inf for hidden ones. Every thread of the block must come here.
template <class C>
INLINE void compute_scores(const SeenKeys<C>& keys, const FloatLoader<C>& loader,
                           float (&scores)[C::WARP_ROWS][C::LANE_KEYS]) {
  const auto& shared = shared_memory<FloatShared<C>>();
  const Args& args = keys.args;
  const RowTile& tile = keys.tile;
  float dots[C::WARP_ROWS][C::LANE_KEYS] = {};
  NO_UNROLL for (int first = 0; first < Spec::HEAD_DIM; first += C::CHANNELS) {
    loader.load_k(keys, first);
    if (row_of_warp<C>(0) >= tile.rows) continue;
    _Pragma("unroll 4") for (int c = 0; c < C::CHANNELS; c += 4)
      UNROLL for (int j = 0; j < C::LANE_KEYS; ++j) {
        const float4 k = load<float4>(&shared.kv[key_of_lane(j)][shared.start_of(first) + c]);
        UNROLL for (int r = 0; r < C::WARP_ROWS; ++r) {
          const float4 q = load<float4>(&shared.q[row_of_warp<C>(r)][first + c]);
          dots[r][j] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, dots[r][j]))));
        }
      }
  }

  const bool tests = verdict_of(keys, 0, C::KEYS).some_hidden;
  UNROLL for (int r = 0; r < C::WARP_ROWS; ++r) {
    const RowMask masked(keys, row_of_warp<C>(r), tests);
    UNROLL for (int j = 0; j < C::LANE_KEYS; ++j) {
      float score = __fmul_rn(dots[r][j], args.scale);
      if constexpr (Spec::SOFTCAP) score = __fmul_rn(args.softcap, tanhf(score / args.softcap));
      scores[r][j] = masked(key_at(keys, key_of_lane(j)), score);
    }
  }
}

// One row's online softmax, with an exact row_max. The sum is of this lane's weights.
struct FloatSoftmax {
  float row_max = -INF, sum = 0;

  // Turns scores into exp(score - row_max), and returns the factor that rescales earlier terms.
  template <int COUNT>
  INLINE float add(float (&scores)[COUNT]) {
    const float old_max = row_max;
    UNROLL for (const float score : scores) row_max = fmaxf(row_max, score);
    row_max = warp_max(row_max);
    const float rescale = exp_below(old_max, finite_max(row_max));
    sum *= rescale;
    UNROLL for (float& score : scores) sum += score = exp_below(score, finite_max(row_max));
    return rescale;
  }
};

// A warp's rows, as a Carry takes them.
template <class C>
struct FloatRows {
  static constexpr int ROWS = C::WARP_ROWS, VALUES = 0;
  FloatSoftmax softmax[ROWS];

  INLINE FloatSoftmax& softmax_of(int r) { return softmax[r]; }
};
