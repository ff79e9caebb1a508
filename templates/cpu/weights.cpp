//% include "cpu/decode_tile.h"

// ---- Attention weights (cpu/weights.cpp)
//
// They come from scores and a softmax of their own, so they sum to 1 whatever the main kernel has rounded.

struct Weigher {
  ${methods[0]}Keys keys;
  Tokens<K> tokens[2];
  Scores scores[ROWS];
  RunningSoftmax softmax[ROWS];

  // Calls visit(row, first_key, vectors) once `scores[row]` holds each run's.
  template <class Visit>
  INLINE void for_scores(const Args& args, const Tile& tile, Visit visit) {
    tokens[0].locate(args, tile, tile.origin);
    for (int first_key = tile.origin, now = 0; first_key < tile.keys.end; first_key += KEYS, now ^= 1) {
      const int vectors = vectors_of(tile, first_key);
      tokens[now ^ 1].locate(args, tile, first_key + KEYS);
      keys.sides.load(args, tile, tokens[now]);
      keys.score(scores, tile.rows, tokens[now], vectors, tokens[now ^ 1]);
      for (int row = 0; row < tile.rows; row++) {
        finish_scores(scores[row], vectors, args, tile, row, first_key);
        visit(row, first_key, vectors);
      }
    }
  }

  // Unless they are summed, scores wait in the output for their denominator. Otherwise they are computed again.
  void weigh(const Args& args, const Tile& tile) {
    const auto output = [&](int row, int key) {
      return reinterpret_cast<float*>(args.weights.at(tile.request.index, tile.head(row), tile.query(row))) + key;
    };
    keys.start(args, tile);
    for (int row = 0; row < tile.rows; row++) softmax[row].start();
    for_scores(args, tile, [&](int row, int first_key, int vectors) {
      const auto [begin, end] = tokens_of(tile, first_key);
      if (!args.is_summed)
        __builtin_memcpy(output(row, first_key + begin), floats_of(scores[row]) + begin, 4 * (end - begin));
      softmax[row].absorb(scores[row], scores[row], vectors, 0);
    });

    float largest[ROWS], inverse[ROWS];
    for (int row = 0; row < tile.rows; row++) {
      const Denominator whole(args, tile.head(row), softmax[row].largest, softmax[row].total());
      largest[row] = whole.largest, inverse[row] = whole.inverse();
    }
    const auto normalise = [&](int row, const float* from, float* to, int count) {
      const auto weigh_some = [&](int first, int bytes) INLINE_LAMBDA {
        Floats score = {}, earlier = {};
        __builtin_memcpy(&score, from + first, bytes);
        if (args.is_summed) __builtin_memcpy(&earlier, to + first, bytes);
        const Floats weight = exp_below(score, pivot_of(splat(largest[row]))) * inverse[row];
        earlier += score == -INF ? Floats{} : weight;
        __builtin_memcpy(to + first, &earlier, bytes);
      };
      for (int first = 0; first + LANES <= count; first += LANES) weigh_some(first, VECTOR_BYTES);
      weigh_some(count / LANES * LANES, count % LANES * 4);
    };
    if (args.is_summed) {
      for_scores(args, tile, [&](int row, int first_key, int) {
        const auto [begin, end] = tokens_of(tile, first_key);
        normalise(row, floats_of(scores[row]) + begin, output(row, first_key + begin), end - begin);
      });
    } else {
      for (int row = 0; row < tile.rows; row++)
        normalise(row, output(row, tile.keys.begin), output(row, tile.keys.begin), tile.keys.end - tile.keys.begin);
    }
  }
};

// A task has one KV head, and `task_queries` of the queries from `first_query` on. It owns their rows of the output.
KERNEL int weights(const Args& args, const Pool& pool, int threads) {
  const int queries = args.q_len - args.first_query, parts = max(ceil_div(queries, args.task_queries), 1);
  const int64 tasks = int64(args.batch) * args.kv_heads * parts;
  if (double(args.batch) * args.kv_heads * queries * GQA * args.kv_len * K::WIDTH < 1 << 19) threads = 1;
  return parallel_for(pool, threads, tasks, sizeof(Weigher), true, [&](int64 task, void* scratch) {
    Request request = load_request(args, int(task / parts / args.kv_heads));
    const int kv_head = task / parts % args.kv_heads, first = args.first_query + task % parts * args.task_queries;
    request.queries = min(first + args.task_queries, args.q_len);
    for (int head = kv_head * GQA; head < (kv_head + 1) * GQA; head++)
      for (int query = first; query < (args.weights.stride[2] ? request.queries : first + 1); query++)
        __builtin_memset(args.weights.at(request.index, head, query), 0, 4 * int64(args.kv_len));
    for (int row = first * GQA; row < request.queries * GQA; row += ROWS) {
      const Tile tile = split_of<KEYS, ALIGN>(tile_of<ROWS>(args, request, kv_head, row), 0, 1);
      static_cast<Weigher*>(scratch)->weigh(args, tile);
    }
  });
}

}  // namespace qgen
