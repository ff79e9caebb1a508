/*# The meaning of a spec, for every kernel on every target: which keys a query sees, and what a score becomes. #*/
//% if cache
//% include "common/cache.h"
//% endif
//% if mods.score_mod or mods.mask_mod
//% include "common/numpy.h"

// ---- The user's functions

//% for param in spec.params
//% set slot, type = loop.index0, param_types[loop.index0]
//% if param.ndim == 0
INLINE ${type} param${slot}(const Args& args) { return ${type}(args.param${slot}); }
//% else
INLINE ${type} param${slot}(const Args& args/*% for axis in range(param.ndim) %*/, int64 i${axis}/*% endfor %*/) {
  const char* element = args.param${slot}.data;
//% for axis in range(param.ndim)
  element += clamp<int64>(i${axis}, 0, args.param${slot}_size${axis} - 1) * args.param${slot}.stride[${axis}];
//% endfor
//% if type == "float"
  return load_float(element, ${param.dtype | type});
//% else
  return load<${"uint8" if type == "bool" else type}>(element);
//% endif
}
//% endif
//% endfor
//% endif
//% for role, type, score in [("score_mod", "float", "float score, "), ("mask_mod", "bool", "")] if mods[role]
${""}
INLINE ${type} ${role}(const Args& args, ${score}int64 b, int64 h, int64 q_pos, int64 kv_pos) {
//% for declaration in mods[role][0]
  ${declaration}
//% endfor
  return ${mods[role][1][0]};
}
//% endfor
// ---- The variant (common/attention.h)

struct Spec {
  static constexpr int HEAD_DIM = ${spec.head_dim}, V_HEAD_DIM = ${spec.v_head_dim};
  static constexpr bool V_IN_K = ${spec.v_in_k};  // V is K's first channels.
  static constexpr int GQA = ${spec.gqa};  // query heads for each KV head
  static constexpr Type Q_TYPE = ${spec.dtype | type}, OUT_TYPE = ${spec.out_dtype | type};
  static constexpr bool CAUSAL = ${spec.causal}, WINDOW = ${spec.window}, SOFTCAP = ${spec.softcap};
  static constexpr bool MASK = ${spec.mask}, BIAS = ${spec.bias}, ALIBI = ${spec.alibi};
  static constexpr bool BATCH_INVARIANT = ${spec.batch_invariant}, KEY_BLOCKS = ${spec.key_blocks};
  // These say whether adjust_score and is_kept do anything.
  static constexpr bool ADJUSTS_SCORES = ${spec.bias or spec.alibi or mods.score_mod is not none};
  static constexpr bool MASKS_KEYS = ${spec.mask or mods.mask_mod is not none};
};

struct Span {
  int begin, end;  // begin <= end
};

// One entry of the batch. Queries and keys are counted from 0 within it.
struct Request {
  int index;
  int first_query, queries;   // Query i lies at first_query + i in q, out and lse.
  Span keys;                  // These are the keys in use.
  int64 q_origin, kv_origin;  // These are the positions of query 0 and key 0.
  bool valid;                 // Lengths come unchecked. If they are wrong, `keys` is empty.
//% if cache
  Span hidden;  // `keep_last` has dropped these from the middle of `keys`.
//% endif
};

INLINE Request load_request(const Args& args, int index) {
  constexpr int64 MAX_POSITION = 1ll << 60;
  const int64 q_begin = integer_or(args.cu_seqlens_q, index, 0);
//% if cache
  // seq_lens counts the real rows of k_new, and so of q. Hidden keys with none in use before them just move the start.
  const Step step = load_step(args, index);
  const int64 real_rows = args.seq_lens.data && step.fits ? min(step.count, args.q_len) : args.q_len;
  const int64 q_end = integer_or(args.cu_seqlens_q, index + 1, real_rows);
  const int64 k_end = step.fits ? step.end() : -1, start = min(integer_or(args.kv_start, index, 0), k_end);
  const bool has_gap = start < step.stored.hidden_begin;
  const int64 k_begin = has_gap ? start : max<int64>(start, step.stored.hidden_end);
//% else
  const int64 q_end = integer_or(args.cu_seqlens_q, index + 1, args.q_len);
  const int64 k_begin = integer_or(args.kv_start, index, 0);
  const int64 k_end = integer_or(args.seq_lens, index, args.kv_len);
//% endif
  const int64 q_offset = integer_or(args.q_offsets, index, args.q_offset);
  const int64 kv_offset = integer_or(args.kv_offsets, index, args.kv_offset);

  Request request;
  request.index = index;
  request.valid = 0 <= q_begin && q_begin <= q_end && q_end <= args.q_len && q_end - q_begin <= args.max_query_len &&
                  uint64(k_begin) <= uint64(args.kv_len) && uint64(k_end) <= uint64(args.kv_len) &&
                  q_offset == clamp(q_offset, -MAX_POSITION, MAX_POSITION) &&
                  kv_offset == clamp(kv_offset, -MAX_POSITION, MAX_POSITION);
  request.first_query = int(clamp<int64>(q_begin, 0, args.q_len));
  request.queries = int(clamp<int64>(q_end, request.first_query, args.q_len)) - request.first_query;
  request.keys = request.valid ? Span{int(min(k_begin, k_end)), int(k_end)} : Span{0, 0};
//% if cache
  request.hidden = has_gap ? Span{step.stored.hidden_begin, step.stored.hidden_end} : Span{0, 0};
//% endif
  request.kv_origin = request.valid ? kv_offset : 0;
  const int64 newest = request.kv_origin + request.keys.end - request.queries;
  request.q_origin = request.valid && args.has_q_offset ? q_offset : newest;
  return request;
}

// The keys that the lengths, `causal` and `window` let a query see. Both ends rise with the query.
INLINE Span keys_seen(const Args& args, const Request& request, int query) {
  const int64 own_key = request.q_origin + query - request.kv_origin;
  Span seen = request.keys;
  if constexpr (Spec::CAUSAL) seen.end = int(clamp<int64>(own_key + 1, seen.begin, seen.end));
  if constexpr (Spec::WINDOW) seen.begin = int(clamp<int64>(own_key + 1 - args.window, seen.begin, seen.end));
  return seen;
}

// A key's number for the schedulers, which do not count a cache's hidden keys.
INLINE int scheduled_number(const Request& request, int position) {
//% if cache
  return position - (clamp(position, request.hidden.begin, request.hidden.end) - request.hidden.begin);
//% else
  return position;
//% endif
}

INLINE Span keys_scheduled(const Args& args, const Request& request, int query) {
  const Span seen = keys_seen(args, request, query);
  return {scheduled_number(request, seen.begin), scheduled_number(request, seen.end)};
}

// Applies bias, ALiBi and score_mod to a capped score. Here and in is_kept, the query and the key must exist.
INLINE float adjust_score(const Args& args, const Request& request, int head, int query, int key, float score) {
  [[maybe_unused]] const int64 q_pos = request.q_origin + query, kv_pos = request.kv_origin + key;
  if constexpr (Spec::BIAS) score += load_float(args.bias.at(request.index, head, query, key), args.bias.type);
  if constexpr (Spec::ALIBI) {
    const float slope = load_float(args.alibi_slopes.at(head), args.alibi_slopes.type);
    score -= slope * float(max(q_pos - kv_pos, kv_pos - q_pos));
  }
//% if mods.score_mod
  score = score_mod(args, score, request.index, head, q_pos, kv_pos);
//% endif
  return score;
}

// The masks that keys_seen does not cover. A hidden key's score is replaced by -inf, never added to: it may be NaN.
INLINE bool is_kept(const Args& args, const Request& request, int head, int query, int key) {
  bool kept = true;
  if constexpr (Spec::MASK) kept = load<uint8>(args.mask.at(request.index, head, query, key));
//% if mods.mask_mod
  kept = kept && mask_mod(args, request.index, head, request.q_origin + query, request.kv_origin + key);
//% endif
  return kept;
}

// The attention sink: a logit that joins a row's denominator once, and has no value.
INLINE float sink_of(const Args& args, int head) {
  return args.sinks.data ? load_float(args.sinks.at(head), args.sinks.type) : -INF;
}
