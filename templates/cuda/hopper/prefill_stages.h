/*# Needs cuda/hopper/pipeline.h. #*/
// ---- What prefill's producer hands to its consumers (cuda/hopper/prefill_stages.h)
//
// Only the producer goes through the keys. It says in a note which ones a stage holds, and ends each source with a
// stage of K that holds none. So the two sides cannot disagree on the number of turns, whatever the tables say.

template <int COUNT>
struct KeysNote {
  bool has_keys, needs_mask;
  bool has_bad_page;  // This is set only at the end of a source.
//% if spec.key_blocks
  int keys[COUNT];

  // The whole warp must call this.
  template <class Keys>
  INLINE void describe(const Keys& from) {
    UNROLL for (int n = 0; n < from.EACH; ++n) keys[n * WARP_SIZE + lane_index()] = from.own[n];
  }
//% else
  int first_key;
  Span present;
  Verdict verdicts[COUNT / WARP_SIZE];

  // The whole warp must call this.
  template <class Keys>
  INLINE void describe(const Keys& from) {
    const Span span = from.present();
    if (lane_index() == 0) first_key = from.first_key, present = {first_key + span.begin, first_key + span.end};
    if constexpr (Spec::MASKS_KEYS)
      UNROLL for (int n = 0; n < COUNT / WARP_SIZE; ++n)
        if (const Verdict found = verdict_of(from, n * WARP_SIZE, WARP_SIZE); lane_index() == 0) verdicts[n] = found;
  }
//% endif
};

// A note, as masks take it.
//% if spec.key_blocks
template <int COUNT>
struct NotedKeys : GatheredKeys<COUNT> {
  const KeysNote<COUNT>& note;
};

template <int COUNT> INLINE int key_at(const NotedKeys<COUNT>& keys, int i) { return keys.note.keys[i]; }

template <class Rows, int COUNT>
INLINE void mask_noted(Rows& rows, const Args& args, const RowTile& tile, const KeysNote<COUNT>& note) {
  rows.mask(NotedKeys<COUNT>{{args, tile}, note});
}
//% else
struct ByPosition {
  static constexpr Storage STORAGE = Storage::ARRAYS;
};

template <int COUNT>
struct NotedKeys : KeyTile<ByPosition, COUNT> {
  const KeysNote<COUNT>& note;

  INLINE Verdict verdict(int i, int) const { return note.verdicts[i / WARP_SIZE]; }
};

template <class Rows, int COUNT>
INLINE void mask_noted(Rows& rows, const Args& args, RowTile tile, const KeysNote<COUNT>& note) {
  tile.keys = note.present;
  rows.mask(NotedKeys<COUNT>{{args, tile, note.first_key}, note});
}
//% endif
${""}
// Rows that stay rotated may be 16 times the originals. A tile of them that would pass float16's range is shrunk.
struct ValuesNote {
  static constexpr float SHRINK = 1.0f / 16;
  bool is_shrunk;
};

template <class S> constexpr bool MAY_SHRINK = S::V::IS_ROTATED && Spec::Q_TYPE == Type::FLOAT16;

template <class C>
struct HopperShared {
  using KPipeline = Pipeline<SwizzledTile<C::KEYS, Spec::HEAD_DIM>, KeysNote<C::KEYS>, C::STAGES>;
  using VPipeline = Pipeline<SwizzledTile<C::KEYS, Spec::V_HEAD_DIM>, ValuesNote, C::STAGES>;

  SwizzledTile<C::ROWS, Spec::HEAD_DIM> q;
  KPipeline k;
  VPipeline v;
};

template <class C>
struct Turns {
  typename HopperShared<C>::KPipeline::Turn k;
  typename HopperShared<C>::VPipeline::Turn v;

  INLINE explicit Turns(HopperShared<C>& shared) : k{&shared.k}, v{&shared.v} {}
};
