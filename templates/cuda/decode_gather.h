/*# Needs cuda/decode_staging.h and cuda/listed_keys.h. #*/
// ---- Copying listed keys into a warp's stages (cuda/decode_gather.h)
//
// Lane i works out the addresses of slot i's rows, for the lanes that copy them. Where scales or means span tokens, a
// stage has room for those of one block of tokens. So the slots of a tile then go in groups, one for each such block.

// The most tokens that lie in one row of every array whose rows span tokens, or 0 if there is no such array.
template <class C>
CONSTEXPR int group_tokens() {
  const int spans[] = {C::K::TOKEN_BLOCK, C::K::TOKEN_UNIT, C::V::TOKEN_BLOCK, C::V::TOKEN_UNIT};
  int common = 0;
  for (const int tokens : spans)
    for (int rest = tokens > 1 ? tokens : 0, next = 0; rest; common = rest, rest = next) next = common % rest;
  return common;
}

// The slots that one stage takes.
struct SlotGroup {
  uint32 slots;

  INLINE int leader() const { return __ffs(slots) - 1; }
  INLINE bool has_any(int i, int count) const { return count > 1 ? slots : slots >> i & 1; }
};

template <class C>
struct Loader {
  static constexpr int GROUP_TOKENS = group_tokens<C>();
  const Tensor k, v;
  WarpKeys<C> keys;
  int started[C::STAGES] = {};  // This lane's key in each of the latest stages, oldest first.
  bool has_bad_page = false;

  // The tiles as they arrive. It steps once for each `start`, and reads no list itself.
  struct Arrived : GatheredKeys<C::WARP_KEYS> {
    const Loader& loader;
    INLINE void operator++() { this->own[0] = loader.started[1]; }
  };

  INLINE explicit Loader(const WarpKeys<C>& first)
      : k(C::k(first.args, first.tile)), v(C::v(first.args, first.tile)), keys(first) {}

  // Call this once all stages but one have been started.
  INLINE Arrived arrived() const { return {{keys.args, keys.tile, {started[1]}}, *this}; }

  INLINE StageCopy<C> start(char* stage) {
    auto place = keys.places[0];
    bool is_taken = keys.own[0] != NO_KEY;
    SlotGroup group = {__ballot_sync(ALL_LANES, is_taken)};
    if constexpr (GROUP_TOKENS > 0) {
      const int block_start = keys.own[0] - uint32(place.slot) % GROUP_TOKENS;
      is_taken &= block_start == from_lane(block_start, group.leader());
      group = {__ballot_sync(ALL_LANES, is_taken)};
    }
    if constexpr (C::PAGED && !IS_CACHE<C>)
      if (place.page < 0) has_bad_page = true, place.page = 0;

    StageCopy<C> copy;
    copy.stage = stage;
    gather(copy.k, stage, group, row_at<typename C::StagedK>(k, place));
    gather(copy.v, stage, group, row_at<typename C::StagedV>(v, place));
    cp_async_commit();

    UNROLL for (int i = 1; i < C::STAGES; ++i) started[i - 1] = started[i];
    started[C::STAGES - 1] = is_taken ? keys.own[0] : NO_KEY;
    if (is_taken) keys.own[0] = NO_KEY;
    if (GROUP_TOKENS == 0 || !keys) ++keys;
    return copy;
  }

 private:
  template <class F, class Found>
  INLINE PackedRow row_at(const Tensor& tensor, Found place) const {
    if constexpr (IS_CACHE<C>) {
      return F::row(place);
    } else {
      const int page = C::PAGED ? place.page : keys.tile.request.index, head = keys.tile.kv_head;
      const uint32 slot = place.slot;
      return {tensor.codes.at(page, head, slot), tensor.scales.at(page, head, slot / F::Scales::TOKENS),
              tensor.biases.at(page, head, slot / F::Biases::TOKENS)};
    }
  }

  template <class A>
  static INLINE void gather(ArrayCopy<C, A>& copy, char* stage, SlotGroup group, const char* own) {
    copy.start(stage, group, [&](int token) {
      return A::LANES == 1 && A::TOKENS == 1 ? own : from_lane(own, A::TOKENS > 1 ? group.leader() : token);
    });
  }

  template <class F>
  static INLINE void gather(TensorCopy<C, F>& copy, char* stage, SlotGroup group, PackedRow own) {
    gather(copy.codes, stage, group, own.codes);
    gather(copy.scales, stage, group, own.scales);
    gather(copy.biases, stage, group, own.biases);
  }
};
