/*# Needs cuda/hopper/pipeline.h and cuda/hopper/keys_note.h. #*/
// ---- What prefill's producer hands to its consumers (cuda/hopper/prefill_stages.h)

struct ValuesNote {
  bool is_shrunk;  // The tile was multiplied by SHRINK.
};

template <class S> constexpr bool STAYS_ROTATED = S::V::IS_ROTATED && ${not v.is_rotated_table};
template <class S> constexpr bool MAY_SHRINK = STAYS_ROTATED<S> && Spec::Q_TYPE == Type::FLOAT16;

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
