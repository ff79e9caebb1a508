/*# Needs cuda/ptx.h. #*/
// ---- Passing a value between lanes (cuda/lanes.h)

template <class T>
INLINE T from_lane(T own, int lane) {
  uint32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &own, sizeof own);
  UNROLL for (uint32& word : words) word = __shfl_sync(ALL_LANES, word, lane);
  memcpy(&own, words, sizeof own);
  return own;
}
