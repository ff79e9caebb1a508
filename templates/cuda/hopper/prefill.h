/*# Needs cuda/splits.h. #*/
//% include "cuda/softmax.h"
//% include "cuda/vectors.h"
//% include "cuda/unpack.h"
//% include "cuda/routes.h"
//% include "cuda/warp_rows.h"
//% include "cuda/hopper/wgmma.h"
//% include "cuda/hopper/pipeline.h"
//% include "cuda/hopper/tile_load.h"
//% include "cuda/hopper/row_finder.h"
//% include "cuda/hopper/keys_note.h"
//% include "cuda/hopper/prefill_stages.h"
//% include "cuda/hopper/prefill_producer.h"
//% include "cuda/hopper/prefill_consumer.h"
// ---- Attention for many rows, by specialised warpgroups (cuda/hopper/prefill.h)
//
// The block's first C::THREADS are the consumers, and its last warpgroup is the producer. The producer exits when it
// has supplied all the keys, so the block's barriers in the merge wait only for the consumers.
//
// A rotated K returns to the original basis as it is decoded, and so does a V with a table. Any other V stays rotated,
// and the output is rotated back.

template <class C>
INLINE void produce(const Args& args, const RowTile& tile, HopperShared<C>& shared) {
  lower_registers<C::PRODUCER_REGISTERS>();
  Producer<C> producer = {args, Turns<C>(shared)};
  producer.template supply<C>(tile);
  if constexpr (IS_CACHE<C>) producer.template supply<Unquantized<C>>(tile);
  cp_async_commit();
  cp_async_wait<0>();
}

template <class C>
INLINE void consume(const Args& args, const Split& split, HopperShared<C>& shared, int warpgroup) {
  raise_registers<C::CONSUMER_REGISTERS>();
  const RowTile& tile = split.tile;
  stage_q<C>(shared.q, args, tile);

  Consumer<C> consumer(args, tile, uniform<C::THREADS>(shared), warpgroup);
  consumer.template attend<C>();
//% if has.rotation
  if constexpr (Routed<typename C::V, true>::IS_INTERLEAVED) deinterleave(consumer.rows);
  if constexpr (STAYS_ROTATED<C>) Basis<typename C::V, 2, 4>::rotate_rows_back(consumer.rows);
//% else
  static_assert(!Routed<typename C::V, true>::IS_INTERLEAVED && !C::V::IS_ROTATED);
//% endif
  float factor = output_factor<C, typename C::template VLoad<C>>(args, tile);
  if constexpr (IS_CACHE<C>) {
    using S = Unquantized<C>;
    using VLoad = typename S::template VLoad<S>;
    consumer.rows.scale_output(factor / output_factor<S, VLoad>(args, tile));
    consumer.template attend<S>();
    factor = output_factor<S, VLoad>(args, tile);
  }
  Merger<C> merger(split);
  consumer.rows.finish_rows(args, split, consumer.shift, factor, C::PAGED && consumer.has_bad_page);
  merger.finish(args);
}

template <class C>
INLINE void attend_wgmma_prefill(const Args& args, const Split& split) {
  auto& shared = swizzled_shared_memory<HopperShared<C>>();
  if (threadIdx.x == 0) shared.k.init(WARPGROUP_SIZE, C::THREADS), shared.v.init(WARPGROUP_SIZE, C::THREADS);
  __syncthreads();
  if (const int warpgroup = warpgroup_index(); warpgroup == C::THREADS / WARPGROUP_SIZE)
    produce<C>(args, split.tile, shared);
  else
    consume<C>(args, split, shared, warpgroup);
}
