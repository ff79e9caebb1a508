/*# Needs cuda/splits.h. #*/
//% include "cuda/softmax.h"
//% include "cuda/vectors.h"
//% include "cuda/prefill_tiles.h"
//% include "cuda/warp_rows.h"
// ---- Attention for many rows, on tensor cores (cuda/prefill.h)
//
// V is loaded while K is multiplied, and the next K while V is. Where V lies in K, one tile serves both products, and
// the next is loaded into the other meanwhile.
//
// A rotated K returns to the original basis as it is decoded. That costs about what a second mma for the low part of a
// rotated q would, and leaves only the rounding that plain attention has. V stays rotated, and the output is rotated
// back, unless several warps hold a row or V has a table.

template <class C>
struct PrefillShared {
  static constexpr int K_STEPS = ceil_div(Spec::HEAD_DIM, 16), V_STEPS = WarpRows<C>::V_STEPS;
  static constexpr bool IS_OUTPUT_ROTATED = C::V::IS_ROTATED && C::V_PARTS == 1 && ${not v.is_rotated_table};
  static constexpr int V_CHANNELS = 16 * V_STEPS * C::V_PARTS;
  static constexpr int K_CHANNELS = max(16 * K_STEPS, Spec::V_IN_K ? V_CHANNELS : 0);
  using KLoad = TileLoad<C, typename C::KReader, K_CHANNELS, C::COPIES_K, C::K::IS_ROTATED>;
//% if spec.v_in_k
  using VLoad = KLoad;
//% else
  using VLoad = TileLoad<C, typename C::VReader, V_CHANNELS, C::COPIES_V, C::V::IS_ROTATED && !IS_OUTPUT_ROTATED>;
//% endif

  SharedTile<C::ROWS, K_CHANNELS> q;
  typename KLoad::To k;
  typename VLoad::To v;
};

template <class C>
struct PrefillWarp : WarpRows<C> {
  using Shared = PrefillShared<C>;
  using Rows = WarpRows<C>;
  using Rows::KEY_STEPS, Rows::LANE_KEYS, Rows::ROW_TILES, Rows::V_STEPS;
  using Rows::first_row, Rows::out, Rows::score, Rows::scores, Rows::softmax;
  static constexpr int K_STEPS = Shared::K_STEPS;

  INLINE void multiply_keys(const Shared& shared, const typename Shared::KLoad::To& keys, Scaler scaled) {
    const uint32 tile_bytes = 16 * keys.ROW_BYTES, lane = lane_index();
    const uint32 q_corner = shared.q.address(first_row() + lane % 16, lane / 16);
    const uint32 k_corner = keys.address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (auto& dots : scores[m]) dots[0] = dots[1] = dots[2] = dots[3] = 0;
    UNROLL for (int step = 0; step < K_STEPS; ++step) {
      uint32 q[ROW_TILES][4], k[4];
      UNROLL for (int m = 0; m < ROW_TILES; ++m) ldmatrix(q[m], q_corner + m * tile_bytes + 32 * step);
      UNROLL for (int n = 0; n < KEY_STEPS; ++n) {
        ldmatrix(k, k_corner + n * tile_bytes + 32 * step);
        UNROLL for (int m = 0; m < ROW_TILES; ++m) {
          mma<Spec::Q_TYPE>(scores[m][2 * n], q[m], k[0], k[1]);
          mma<Spec::Q_TYPE>(scores[m][2 * n + 1], q[m], k[2], k[3]);
        }
      }
    }
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (auto& dots : scores[m])
        UNROLL for (float& dot : dots) dot = scaled(dot);
  }

  INLINE void update_row_max() {
    float lane_max[ROW_TILES][2];
    bool needs_rescale = false;
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        lane_max[m][i] = score(m, i, 0);
        UNROLL for (int j = 1; j < LANE_KEYS; ++j) lane_max[m][i] = fmaxf(lane_max[m][i], score(m, i, j));
        needs_rescale |= softmax[m][i].needs_rescale(lane_max[m][i]);
      }
    if (!__any_sync(ALL_LANES, needs_rescale)) return;
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        const float rescale = softmax[m][i].update_max(lane_max[m][i]);
        UNROLL for (auto& sums : out[m]) sums[2 * i] *= rescale, sums[2 * i + 1] *= rescale;
      }
  }

  INLINE void multiply_values(const typename Shared::VLoad::To& values, float shift) {
    const int first_vector = warp_index() % C::V_PARTS * 2 * V_STEPS;
    const uint32 corner = values.address(lane_index() % 16, first_vector + lane_index() / 16);
    UNROLL for (int step = 0; step < KEY_STEPS; ++step) {
      uint32 p[ROW_TILES][4], v[4];
      UNROLL for (int m = 0; m < ROW_TILES; ++m)
        UNROLL for (int a = 0; a < 4; ++a) {
          const int i = a % 2, j = 4 * step + a / 2 * 2;
          p[m][a] = pack<Spec::Q_TYPE>(softmax[m][i].add(score(m, i, j), shift),
                                       softmax[m][i].add(score(m, i, j + 1), shift));
        }
      UNROLL for (int n = 0; n < V_STEPS; ++n) {
        ldmatrix_trans(v, corner + 16 * step * values.ROW_BYTES + 32 * n);
        UNROLL for (int m = 0; m < ROW_TILES; ++m) {
          mma<Spec::Q_TYPE>(out[m][2 * n], p[m], v[0], v[1]);
          mma<Spec::Q_TYPE>(out[m][2 * n + 1], p[m], v[2], v[3]);
        }
      }
    }
  }
};

//% if spec.v_in_k
// Adds a piece of source S to the warp's rows. The tile is a copy, so that it stays in registers.
template <class S, class C>
INLINE void attend_piece(PrefillWarp<C>& warp, const Args& args, const RowTile tile, float shift, bool& has_bad_page) {
  using Load = typename PrefillShared<S>::KLoad;
  auto& shared = shared_memory<PrefillShared<C>>();
  const typename S::KReader k = {S::k(args, tile), tile.kv_head};
  const Scaler scaled(args, Load::outer(k));

  auto keys = SeenKeys<S>::first(args, tile);
  Load(shared.k, k, keys, has_bad_page).finish(shared.k, k);
  Carry<PrefillWarp<C>, C::KEYS> carry;
  uint32 tiles = 0;
  for (; keys; ++keys) {
    auto &arrived = tiles % 2 ? shared.v : shared.k, &spare = tiles % 2 ? shared.k : shared.v;
    auto next_keys = keys;
    ++next_keys;
    __syncthreads();
    const Load next(spare, k, next_keys, has_bad_page);
    if (warp.first_row() < tile.rows) {
      warp.multiply_keys(shared, arrived, scaled);
      if (keys.needs_mask()) warp.mask(keys);
      warp.update_row_max();
      warp.multiply_values(arrived, shift);
    }
    next.finish(spare, k);
    carry.take(warp, ++tiles);
  }
  carry.give_back(warp, tiles);
}
//% else
// An iterator that SKIPS must search for its next tile, so it moves there now, and not again at the end of the loop.
template <class Keys>
INLINE auto next_tile(Keys& keys) {
  if constexpr (SKIPS) {
    ++keys;
    return keys;
  } else {
    return keys.ahead(1);
  }
}

// Adds a piece of source S to the warp's rows. The tile is a copy, so that it stays in registers.
template <class S, class C>
INLINE void attend_piece(PrefillWarp<C>& warp, const Args& args, const RowTile tile, float shift, bool& has_bad_page) {
  using KLoad = typename PrefillShared<S>::KLoad;
  using VLoad = typename PrefillShared<S>::VLoad;
  constexpr bool MAY_SHRINK = PrefillShared<S>::IS_OUTPUT_ROTATED && Spec::Q_TYPE == Type::FLOAT16;
  auto& shared = shared_memory<PrefillShared<C>>();
  const typename S::KReader k = {S::k(args, tile), tile.kv_head};
  const typename S::VReader v = {S::v(args, tile), tile.kv_head};
  const Scaler scaled(args, KLoad::outer(k));
  const bool has_rows = warp.first_row() < tile.rows;  // A warp with none only helps to load.

  auto keys = SeenKeys<S>::first(args, tile);
  KLoad(shared.k, k, keys, has_bad_page).finish(shared.k, k);
  Carry<PrefillWarp<C>, C::KEYS> carry;
  uint32 tiles = 0;
  while (keys) {
    __syncthreads();
    const VLoad values(shared.v, v, keys, has_bad_page);
    if (has_rows) {
      warp.multiply_keys(shared, shared.k, scaled);
      if (keys.needs_mask()) warp.mask(keys);
      warp.update_row_max();
    }
    bool is_shrunk = false;
    if constexpr (MAY_SHRINK) is_shrunk = values.finish_within_range(shared.v, v);
    else values.finish(shared.v, v);
    __syncthreads();
    const KLoad next_keys(shared.k, k, next_tile(keys), has_bad_page);
    if (is_shrunk) warp.scale_output(SHRINK);
    if (has_rows) warp.multiply_values(shared.v, shift);
    if (is_shrunk) warp.scale_output(1 / SHRINK);
    next_keys.finish(shared.k, k);
    carry.take(warp, ++tiles);
    if constexpr (!SKIPS) ++keys;
  }
  carry.give_back(warp, tiles);
}
//% endif
${""}
template <class C>
INLINE void attend_prefill(const Args& args, const Split& split) {
  const RowTile& tile = split.tile;
  const float shift = shift_of(tile);
  Merger<C> merger(split);
  PrefillWarp<C> warp;
  bool has_bad_page = false;

  if (tile.keys.begin < tile.keys.end) load_q<C>(shared_memory<PrefillShared<C>>().q, args, tile);
  for_pieces<C>(args, tile, [&](const RowTile& piece) { attend_piece<C>(warp, args, piece, shift, has_bad_page); });
  if constexpr (PrefillShared<C>::IS_OUTPUT_ROTATED) Basis<typename C::V, 2, 4>::rotate_rows_back(warp);
  float factor = output_factor<C, typename PrefillShared<C>::VLoad>(args, tile);
  if constexpr (IS_CACHE<C>) {
    using S = Unquantized<C>;
    using VLoad = typename PrefillShared<S>::VLoad;
    warp.scale_output(factor / output_factor<S, VLoad>(args, tile));
    for_pieces<S>(args, tile, [&](const RowTile& piece) { attend_piece<S>(warp, args, piece, shift, has_bad_page); });
    factor = output_factor<S, VLoad>(args, tile);
  }
  if constexpr (C::PAGED) has_bad_page = __syncthreads_or(has_bad_page);
  warp.finish_rows(args, split, shift, factor, has_bad_page);
  merger.finish(args);
}
