/*# Needs cuda/splits.h. #*/
//% include "cuda/softmax.h"
//% include "cuda/vectors.h"
//% include "cuda/unpack.h"
//% include "cuda/routes.h"
//% include "cuda/warp_rows.h"
//% include "cuda/hopper/wgmma.h"
//% include "cuda/hopper/pipeline.h"
//% include "cuda/hopper/tile_load.h"
//% include "cuda/hopper/keys_note.h"
//% include "cuda/hopper/mla_consumer.h"
// ---- Latent attention, by specialised warpgroups (cuda/hopper/mla.h)
//
// A tile of K is decoded once, and its first channels are V. The output of 64 rows fills two warpgroups' registers, so
// each of two consumers has half of its channels. The first, the scorer, also multiplies q by K and takes the softmax.
//
// Only the producer goes through the keys, and it ends each split with a stage that holds none. All three warpgroups
// take every turn, and count turns on from split to split. So each wait has its arrivals, whatever the tables say.

template <class C>
INLINE bool produce(const Args& args, const RowTile& tile, MlaTurn<C>& turn) {
  const typename C::KReader reader = {C::k(args, tile), tile.kv_head};
  const bool is_noting = warp_index() == C::WARPS - 1, is_leader = is_noting && lane_index() == 0;
  bool has_bad_page = false;

  for_pieces<C>(args, tile, [&](const RowTile& piece) {
    auto keys = SeenKeys<C>::first(args, piece);
    if (!keys) return;
    Places<C> places(keys, has_bad_page);
    NO_UNROLL for (; keys; ++keys, ++turn) {
      typename C::Load load;
      load.start(reader, places);
      auto next = keys;  // Its pages are looked up while this tile is on its way.
      ++next;
      if (next) places = Places<C>(next, has_bad_page);

      turn.acquire();
      if (is_noting) turn.note().keys.write(keys);
      load.finish(turn.stage(), reader);
      turn.template commit<load.IS_COPIED>();
    }
  });

  turn.acquire();
  if (is_leader) turn.note().keys.has_keys = false;
  turn.template commit<false>();
  ++turn;
  cp_async_commit();
  cp_async_wait<0>();
  return has_bad_page;
}

template <class C>
INLINE void attend_mla(const Args& args, const Split& split, MlaTurn<C>& turn) {
  // Registers are evened out only after this barrier. Otherwise the producer could take back those a consumer awaits.
  using End = NamedBarrier<3, C::THREADS>;
  const int warpgroup = warpgroup_index();
  if (warpgroup == 2) {
    lower_registers<C::PRODUCER_REGISTERS>();
    End::any(produce<C>(args, split.tile, turn));
    raise_registers<EVEN_REGISTERS>();
  } else if (warpgroup == 0) {
    raise_registers<C::SCORER_REGISTERS>();
    MlaConsumer<C> scorer(args, split, turn);
    scorer.run_scorer();
    scorer.finish(End::any(false));
    lower_registers<EVEN_REGISTERS>();
  } else {
    raise_registers<C::FOLLOWER_REGISTERS>();
    MlaConsumer<C> follower(args, split, turn);
    follower.run_follower();
    follower.finish(End::any(false));
    lower_registers<EVEN_REGISTERS>();
  }
  Merger<C>(split).finish(args);
}
