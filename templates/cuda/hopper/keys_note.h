/*# Needs cuda/warp_rows.h. #*/
// ---- Which keys a stage holds (cuda/hopper/keys_note.h)
//
// Only the producer goes through the keys. It says in a note which ones a stage holds, and ends each source with a
// stage of K that holds none. So the two sides cannot disagree on the number of turns, whatever the tables say.

template <int COUNT>
struct KeysNote {
  bool has_keys, needs_mask;
  bool has_bad_page;  // This is set only at the end of a source.

  // One whole warp must call this.
  template <class Keys>
  INLINE void write(const Keys& from) {
    const bool is_masked = from.needs_mask();
    if (lane_index() == 0) has_keys = true, needs_mask = is_masked;
    if (is_masked) describe(from);
  }
${""}
//% if spec.key_blocks
  int keys[COUNT];

  template <class Keys>
  INLINE void describe(const Keys& from) {
    UNROLL for (int n = 0; n < from.EACH; ++n) keys[n * WARP_SIZE + lane_index()] = from.own[n];
  }
//% else
  int first_key;
  Span present;
  Verdict verdicts[COUNT / WARP_SIZE];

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
