/*# Needs cpu/runs.h, and over a KVCache cpu/cache_keys.h. #*/
// ---- Filling tiles with a row tile's keys (cpu/key_walk.h)

// With these, a row's keys need not be one span, so each pair of a row and a token has a bit (cpu/masks.h).
constexpr bool IS_SPARSE = Spec::MASKS_KEYS || Spec::KEY_BLOCKS;

// Listed keys come from anywhere, so where tokens share scales, each GRAIN tokens of a tile get a copy of their own.
constexpr int GRAIN = 16;
constexpr int shared_in_tile(int tokens) { return Spec::KEY_BLOCKS ? min(tokens, GRAIN) : tokens; }

// A tile of keys. A token is a place in it.
template <class C>
struct Keys {
  static constexpr bool IS_ONE_RUN = C::STORAGE == Storage::ARRAYS && !C::PAGED && !Spec::KEY_BLOCKS;
  static constexpr int MOST_RUNS = IS_ONE_RUN ? 1 : C::KEYS;

  Span present;  // No token outside these has a key. With key_blocks, some within them may have none either.
  int count;     // This many have one.
//% if spec.key_blocks
  int key_of[C::KEYS];  // Unless scores are adjusted or masked, only each run's first is set.
//% else
  int first_key;
//% endif
  int run_count;
  struct : Run {
    int token;
  } runs[MOST_RUNS];

  INLINE explicit operator bool() const { return count > 0; }

  // How many vectors of tokens the tile needs. They go in twos.
  INLINE int vectors() const { return round_up(present.end, 2 * LANES) / LANES; }

  INLINE int key(int token) const { return ${"key_of[token]" if spec.key_blocks else "first_key + token"}; }

  // Calls visit(token, key, count) for spans of consecutive keys, which together are all of the tile's.
  template <class Visit>
  INLINE void for_spans(Visit visit) const {
    if constexpr (Spec::KEY_BLOCKS)
      for (int i = 0; i < run_count; i++) visit(runs[i].token, key(runs[i].token), runs[i].count);
    else visit(present.begin, key(present.begin), count);
  }

  INLINE void add(int token, Run run) { runs[run_count++] = {run, token}, count += run.count; }
};

//% if spec.key_blocks
// An entry of a query's list in key_blocks.
INLINE int64 listed_block(const Args& args, const Request& request, int kv_head, int query, int entry) {
  const int list = uint32(query) / uint32(args.block_queries);
  return load_integer(args.key_blocks.at(request.index, kv_head, list, entry), args.key_blocks.type);
}

// The part of `within` that lies in a block. A negative block has no keys.
INLINE Span keys_of_block(const Args& args, int64 block, Span within) {
  const int64 first = clamp<int64>(block, -1, 1ll << 31) * args.block_keys;
  return {int(clamp<int64>(first, within.begin, within.end)),
          int(clamp<int64>(first + args.block_keys, within.begin, within.end))};
}

// Packs the listed keys into full tiles, in the order of the list.
template <class C>
struct KeyWalk {
  static constexpr bool HAS_GRAINS = C::K::TOKEN_UNIT > 1 || C::V::TOKEN_UNIT > 1;
  static_assert(max(C::K::TOKEN_UNIT % GRAIN, C::V::TOKEN_UNIT % GRAIN) <= 1, "A grain lies in one block of tokens");

  const Args& args;
  const RowTile& tile;
  int query, entry, end_entry;
  Span left = {};  // These keys of the last entry are still to come.

  INLINE KeyWalk(const Args& args, const RowTile& tile)
      : args(args), tile(tile), query(tile.query(0)), entry(tile.slots.begin / args.block_keys),
        end_entry(tile.extent() > 0 ? ceil_div<uint32>(tile.slots.end, args.block_keys) : entry) {}

  INLINE void fill(Keys<C>& keys) {
    keys.present = {}, keys.count = keys.run_count = 0;
    if constexpr (Spec::ADJUSTS_SCORES || Spec::MASKS_KEYS) __builtin_memset(keys.key_of, 0, sizeof keys.key_of);
    for (int token = 0; token < C::KEYS && has_keys();) {
      Run run = run_from<C>(In<C::STORAGE>{}, args, tile, left.begin, min(left.end - left.begin, C::KEYS - token));
      if constexpr (HAS_GRAINS) run.count = min(run.count, GRAIN - run.place.slot % GRAIN);
      keys.add(token, run);
      if constexpr (Spec::ADJUSTS_SCORES || Spec::MASKS_KEYS)
        for (int i = 1; i < run.count; i++) keys.key_of[token + i] = left.begin + i;
      keys.key_of[token] = left.begin;
      left.begin += run.count, keys.present.end = token + run.count;
      token += HAS_GRAINS ? GRAIN : run.count;
    }
  }

 private:
  INLINE bool has_keys() {
    for (; left.begin == left.end && entry < end_entry; entry++) {
      const int64 block = listed_block(args, tile.request, tile.kv_head, query, entry);
      if (uint64(block) >= uint64(args.kv_len)) continue;
      // A split may begin or end within a block.
      const int64 shift = (block - entry) * args.block_keys;
      const auto key_at = [&](int slot) { return int(clamp<int64>(slot + shift, tile.keys.begin, tile.keys.end)); };
      left = keys_of_block(args, block, {key_at(tile.slots.begin), key_at(tile.slots.end)});
    }
    return left.begin < left.end;
  }
};
//% else
template <class C>
struct KeyWalk {
  const Args& args;
  const RowTile& tile;
  KeyTile<C> next;

  INLINE KeyWalk(const Args& args, const RowTile& tile) : args(args), tile(tile), next(KeyTile<C>::first(args, tile)) {}

  INLINE void fill(Keys<C>& keys) {
    keys.present = next.present(), keys.first_key = next.first_key, keys.count = keys.run_count = 0;
    for (int token; (token = keys.present.begin + keys.count) < keys.present.end;)
      keys.add(token, run_from<C>(In<C::STORAGE>{}, args, tile, keys.key(token), keys.present.end - token));
    if (next) ++next;
  }
};
//% endif
