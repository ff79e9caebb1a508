/*# Needs cuda/hopper/prefill_stages.h and cuda/hopper/row_finder.h. #*/
// ---- The warpgroup that decodes K and V (cuda/hopper/prefill_producer.h)
//
// V is on its way from memory while K is decoded, and the next K while V is.

template <class C>
struct Producer {
  using Barrier = NamedBarrier<2, WARPGROUP_SIZE>;
  const Args& args;
  Turns<C> turns;
  bool has_bad_page = false;

  template <class S>
  INLINE void supply(const RowTile& tile) {
    for_pieces<S>(args, tile, [&](const RowTile& piece) { supply_piece<S>(piece); });
    if constexpr (S::PAGED) has_bad_page = Barrier::any(has_bad_page);
    turns.k.acquire();
    if (is_leader()) turns.k.note().has_keys = false, turns.k.note().has_bad_page = has_bad_page;
    turns.k.template commit<false>();
    ++turns.k;
  }

 private:
  static INLINE bool is_leader() { return threadIdx.x == C::THREADS; }

  // The tile is a copy, so that it stays in registers.
  template <class S>
  INLINE void supply_piece(const RowTile tile) {
    const typename S::KReader k_reader = {S::k(args, tile), tile.kv_head};
    const typename S::VReader v_reader = {S::v(args, tile), tile.kv_head};
    const RowFinder<S, typename S::KReader> k_rows(k_reader, tile);
    const RowFinder<S, typename S::VReader> v_rows(v_reader, tile);
    typename S::template KLoad<S> k;
    typename S::template VLoad<S> v;

    auto keys = SeenKeys<S>::first(args, tile);
    if (!keys) return;
    Places<S> places(keys, has_bad_page);
    k.start(k_rows, places);
    NO_UNROLL for (bool has_next = true; has_next; ++turns.k, ++turns.v) {
      v.start(v_rows, places);
      turns.k.acquire();
      if (warp_index() == C::WARPS) turns.k.note().write(keys);
      k.finish(turns.k.stage(), k_reader);
      turns.k.template commit<k.IS_COPIED>();

      ++keys;
      if ((has_next = bool(keys))) k.start(k_rows, places = Places<S>(keys, has_bad_page));
      turns.v.acquire();
//% if has.rotation
      if constexpr (MAY_SHRINK<S>) finish_within_range(v, v_reader);
//% else
      static_assert(!MAY_SHRINK<S>);
//% endif
      if constexpr (!MAY_SHRINK<S>) v.finish(turns.v.stage(), v_reader);
      turns.v.template commit<v.IS_COPIED>();
    }
  }

//% if has.rotation
  template <class Load, class Reader>
  INLINE void finish_within_range(Load& v, const Reader& reader) const {
    float shrink = 1;
    if constexpr (Load::KNOWS_BOUND) {
      if (Barrier::any(v.bound(reader) > 65504)) shrink = SHRINK;
      v.finish(turns.v.stage(), reader, shrink);
    } else {
      bool overflows;
      NO_UNROLL do {
        pin(shrink);  // Otherwise the compiler copies the body for the second try.
        if (shrink != 1) v.restart();
        overflows = Barrier::any(v.finish(turns.v.stage(), reader, shrink) > 65504 && shrink == 1);
        if (overflows) shrink = SHRINK;
      } while (overflows);
    }
    if (is_leader()) turns.v.note().is_shrunk = shrink != 1;
  }
//% endif
};
