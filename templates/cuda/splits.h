/*# Needs cuda/attention.h. #*/
//% include "cuda/arrivals.h"
// ---- Splits of a tile's keys, and their merge (cuda/splits.h)
//
// Splits are merged in groups, each by the last of its blocks to arrive. Most tiles have one group. Where one SM would
// take too long to read all the partials, the groups form a tree. Its shape and the order of every sum follow from the
// numbers of rows and splits alone, so it does not matter which block comes last.

// One block's part of a tile. The splits of a tile have the same rows, but may take their keys from different configs.
struct Split {
  RowTile tile;
  int index, count;
  Partial* partials;  // They are indexed [split, row], and unused if there is one split.

  INLINE Partial* partials_of(int split) const { return partials + split * tile.rows; }
  INLINE Partial* destination() const { return count > 1 ? partials_of(index) : nullptr; }
};

struct alignas(16) Workspace {
  int requests;  // With cu_seqlens_q, the first launch tells the second how many requests are well formed.

  static INLINE Workspace& of(const Args& args) { return *reinterpret_cast<Workspace*>(args.workspace.data); }
  INLINE Partial* partials(int64 first) { return reinterpret_cast<Partial*>(this + 1) + first; }
};
static_assert(sizeof(Workspace) == 16 && sizeof(Partial) == 16 + 16 * ceil_div(Spec::V_HEAD_DIM, 4),
              "Python sizes the workspace");

// The splits first, first + stride and so on. Their merged result replaces the first.
struct Group {
  int first, stride, members;  // Above the root there are no members.

  // The lowest group, of this stride or more, that holds the split `index` and at least one other.
  static INLINE Group of(const Split& split, int index, int stride) {
    if (stride >= split.count) return {};
    const int size = fan_in(split);
    for (;; stride *= size) {
      const int first = index - uint32(index) % (stride * size);
      const int members = min<int>(size, ceil_div<uint32>(split.count - first, stride));
      if (members > 1) return {first, stride, members};
    }
  }

  INLINE Group parent(const Split& split) const { return of(split, first, stride * fan_in(split)); }

  // A split is the second member of at most one group.
  INLINE uint64* counter(const Split& split) const {
    return members ? &split.partials_of(first + stride)->arrivals : nullptr;
  }

 private:
  // A level costs a fence, an atomic and a load, in which time an SM can read about LEVEL_BYTES.
  static INLINE int fan_in(const Split& split) {
    constexpr uint32 LEVEL_BYTES = 96 << 10;
    static_assert(LEVEL_BYTES / sizeof(Partial) <= Arrivals::COUNT);
    const int most = max(LEVEL_BYTES / uint32(sizeof(Partial)) / split.tile.rows, 4u);
    return split.count <= most ? most : min(most, int(ceilf(sqrtf(split.count))));
  }
};

// LANES lanes share a row. Each has VECTORS vectors of four channels, and loads them for BATCH members at a time.
template <class C>
struct RowMerge {
  static constexpr int ROW_VECTORS = ceil_div(Spec::V_HEAD_DIM, 4);
  static constexpr int WANTED_LANES = ceil_div(ROW_VECTORS, C::ROWS > 16 ? 4 : 1);
  static constexpr int LANES = WANTED_LANES > 16 ? 32 : WANTED_LANES > 8 ? 16 : 8;
  static constexpr int VECTORS = ceil_div(ROW_VECTORS, LANES), BATCH = max(C::MERGE_LOADS / VECTORS, 2);
  float row_max = -INF, sum = 0, values[VECTORS][4] = {};

  static INLINE int first_channel(int v) { return 4 * (v * LANES + lane_index() % LANES); }

  // Other SMs wrote the partials, so the loads go past L1.
  INLINE void absorb(const Partial* first, int stride, int members) {
    float2 totals[BATCH];
    float4 loaded[BATCH][VECTORS];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const Partial* partial = first + i * stride;
      totals[i] = i < members ? __ldcg(reinterpret_cast<const float2*>(partial)) : float2{-INF, 0};
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        const bool exists = i < members && first_channel(v) < Spec::V_HEAD_DIM;
        loaded[i][v] = exists ? __ldcg(reinterpret_cast<const float4*>(partial->values + first_channel(v))) : float4{};
      }
    }

    const float old_max = row_max;
    UNROLL for (const float2& total : totals) row_max = fmaxf(row_max, total.x);
    // The batch is summed by itself first, so that few additions round at the size of a dominant split.
    const float old_sum = __fmul_rn(sum, exp_below(old_max, finite_max(row_max)));
    float sums[BATCH], batch_sum = 0;
    UNROLL for (int i = 0; i < BATCH; ++i)
      batch_sum += sums[i] = __fmul_rn(totals[i].y, exp_below(totals[i].x, finite_max(row_max)));
    sum = old_sum + batch_sum;
    const float inverse = sum == 0 ? 0.0f : reciprocal(sum);
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      float batch[4] = {};
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const float x[] = {loaded[i][v].x, loaded[i][v].y, loaded[i][v].z, loaded[i][v].w};
        UNROLL for (int c = 0; c < 4; ++c) batch[c] = fmaf(sums[i] * inverse, x[c], batch[c]);
      }
      UNROLL for (int c = 0; c < 4; ++c) values[v][c] = fmaf(values[v][c], old_sum * inverse, batch[c]);
    }
  }
};

template <class C>
INLINE void merge_group(const Args& args, const Split& split, Group group, Partial* destination) {
  using Merge = RowMerge<C>;
  const int rows = split.tile.rows, stride = group.stride * rows;
  for (int first_row = 0; first_row < rows; first_row += C::THREADS / Merge::LANES) {
    const int row = first_row + threadIdx.x / Merge::LANES;
    Merge merge;
    NO_UNROLL for (int i = 0; i < group.members && row < rows; i += Merge::BATCH)
      merge.absorb(split.partials_of(group.first) + i * stride + row, stride, group.members - i);
    __syncwarp();  // The leader may overwrite what the row's other lanes have read.
    if (row >= rows) continue;
    const bool leader = lane_index() % Merge::LANES == 0;
    RowWriter writer = finish_row(args, split.tile, destination, row, merge.row_max, merge.sum, leader);
    writer.factor *= merge.sum;
    UNROLL for (int v = 0; v < Merge::VECTORS; ++v)
      UNROLL for (int c = 0; c < 4; ++c)
        if (const int channel = merge.first_channel(v) + c; channel < Spec::V_HEAD_DIM)
          writer.write(channel, merge.values[v][c]);
  }
}

// A block makes one of these as it starts on a split, and calls `finish` when it has written the split's rows.
template <class C>
class Merger {
  const Split& split;
  Arrivals arrivals;

 public:
  INLINE explicit Merger(const Split& split)
      : split(split), arrivals(Group::of(split, split.index, 1).counter(split)) {}

  INLINE void finish(const Args& args) {
    for (Group group = Group::of(split, split.index, 1); group.members && arrivals.is_last(group.members);) {
      const Group parent = group.parent(split);
      arrivals = Arrivals(parent.counter(split));
      merge_group<C>(args, split, group, parent.members ? split.partials_of(group.first) : nullptr);
      group = parent;
    }
  }
};
