//% include "cpu/attention.h"
//% include "cpu/decode_products.h"

// ---- Attention weights (cpu/weights.cpp)
//
// They come from scores and a softmax of their own, so they sum to 1 whatever the main kernel has rounded.

template <class C>
struct Scorer {
  typename C::QK qk;
  Tokens<C, typename C::K> k[2];
  KeyTiles<C, Along::TOKENS> tiles;
  Adjuster<C, Along::TOKENS> adjuster;
  Scores<C> scores[C::ROWS];

  // Calls visit(keys, row, scores) with each key tile's scores for each row.
  template <class Visit>
  INLINE void for_scores(const Args& args, const RowTile& tile, Visit visit) {
    auto walk = tiles.start(args, tile);
    auto* keys = tiles.next(walk);
    k[0].locate(args, tile, *keys, C::k(args, tile));
    qk.start(args, tile);
    adjuster.set_rows(args, tile);
    for (int now = 0; *keys; now ^= 1) {
      const auto* next = tiles.next(walk);
      k[now ^ 1].locate(args, tile, *next, C::k(args, tile));
      qk.multiply(scores, tile.rows, k[now], keys->vectors(), k[now ^ 1]);
      adjuster.set_keys(args, tile, *keys);
      for (int row = 0; row < tile.rows; row++) {
        finish(args, tile, *keys, row);
        visit(*keys, row, scores[row]);
      }
      keys = next;
    }
  }

  // Both of a row's passes share this one copy of the user's functions.
  template <class Tile>
  NOINLINE void finish(const Args& args, const RowTile& tile, const Tile& keys, int row) {
    finish_scores(scores[row], args, tile, keys, row, adjuster);
  }

  // Outside a KVCache, all of a tile's keys are one piece.
  template <class Visit>
  INLINE void for_pieces(const Args& args, const RowTile& tile, Visit visit) { visit(*this, tile); }
};

template <class C, class Scorers>
struct Weights {
  Scorers scorers;
  OnlineSoftmax softmax[C::ROWS];

  // Unless they are summed, scores wait in the output for their denominator. Otherwise they are computed again.
  void write(const Args& args, const RowTile& tile) {
    const auto output = [&](int row, int key) {
      return reinterpret_cast<float*>(args.weights.at(tile.request.index, tile.head(row), tile.query(row))) + key;
    };
    for (int row = 0; row < tile.rows; row++) softmax[row].start();
    scorers.for_pieces(args, tile, [&](auto& scorer, const RowTile& piece) {
      if (IS_SPARSE && !args.is_summed)  // Keys that are skipped get no score.
        for (int row = 0; row < tile.rows; row++) {
          float* scores = output(row, 0);
          for (int key = piece.keys.begin; key < piece.keys.end; key++) store(scores + key, -INF);
        }
      scorer.for_scores(args, piece, [&](const auto& keys, int row, Floats* scores) {
        if (!args.is_summed)
          keys.for_spans([&](int token, int key, int count) {
            __builtin_memcpy(output(row, key), floats_of(scores) + token, 4 * count);
          });
        softmax[row].update(scores, keys.vectors(), 0);
      });
    });

    float row_max[C::ROWS], inverse[C::ROWS];
    for (int row = 0; row < tile.rows; row++) {
      const Denominator whole(args, tile.head(row), softmax[row].row_max, softmax[row].row_sum());
      row_max[row] = whole.row_max, inverse[row] = whole.inverse();
    }
    const auto normalise = [&](int row, const float* from, float* to, int count) {
      const auto normalise_vector = [&](int first, int bytes) INLINE_LAMBDA {
        Floats score = {}, earlier = {};
        __builtin_memcpy(&score, from + first, bytes);
        if (args.is_summed) __builtin_memcpy(&earlier, to + first, bytes);
        const Floats weight = softmax_term(score, finite_max(splat(row_max[row]))) * inverse[row];
        earlier += score == -INF ? Floats{} : weight;
        __builtin_memcpy(to + first, &earlier, bytes);
      };
      for (int first = 0; first + LANES <= count; first += LANES) normalise_vector(first, VECTOR_BYTES);
      normalise_vector(count / LANES * LANES, count % LANES * 4);
    };
    scorers.for_pieces(args, tile, [&](auto& scorer, const RowTile& piece) {
      if (args.is_summed) {
        scorer.for_scores(args, piece, [&](const auto& keys, int row, Floats* scores) {
          keys.for_spans([&](int token, int key, int count) {
            normalise(row, floats_of(scores) + token, output(row, key), count);
          });
        });
      } else {
        const auto [begin, end] = piece.keys;
        for (int row = 0; row < tile.rows; row++) normalise(row, output(row, begin), output(row, begin), end - begin);
      }
    });
  }
};

// A task has one KV head, and `task_queries` of the queries from `first_query` on. It owns their rows of the output.
template <class C, class Scorers>
inline Status run_weights(const Args& args, const Pool& pool, int threads) {
  using Kernel = Weights<C, Scorers>;
  constexpr int GQA = Spec::GQA;
  const int queries = args.q_len - args.first_query, per_head = max(ceil_div(queries, args.task_queries), 1);
  const int64 tasks = int64(args.batch) * args.kv_heads * per_head;
  if (double(args.batch) * args.kv_heads * queries * GQA * args.kv_len * Spec::HEAD_DIM < 1 << 19) threads = 1;
  return parallel_for(pool, threads, tasks, sizeof(Kernel), true, [&](int64 task, void* scratch) {
    Request request = load_request(args, int(task / per_head / args.kv_heads));
    const int kv_head = task / per_head % args.kv_heads;
    const int padding = args.q_len - request.queries;  // This many rows of q follow the request's last query.
    const int first = max(args.first_query - padding, 0) + task % per_head * args.task_queries;
    const int end = min(first + args.task_queries, args.q_len);
    for (int head = kv_head * GQA; head < (kv_head + 1) * GQA; head++)
      for (int query = first; query < (args.weights.stride[2] ? end : first + 1); query++)
        __builtin_memset(args.weights.at(request.index, head, query), 0, 4 * int64(args.kv_len));
    request.queries = min(request.queries, end);
    for (int row = first * GQA; row < request.queries * GQA;) {
      const RowTile tile = row_tile<C>(args, request, kv_head, row);
      static_cast<Kernel*>(scratch)->write(args, tile);
      row += tile.rows;
    }
  });
}
//% include "cpu/decode_config.h"

KERNEL int weights(const Args& args, const Pool& pool, int threads) {
  using Scorers = ${"CachePieces<Scorer, Config, RowsConfig>" if cache else "Scorer<Config>"};
  return run_weights<Config, Scorers>(args, pool, threads);
}

}  // namespace qgen
