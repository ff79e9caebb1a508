/*# Needs cpu/lanes.h and cpu/key_walk.h. #*/
//% set scalar_ops = vector_mods.values() | select | sum(attribute="scalar_ops", start=[]) | unique | sort
//% include "cpu/numpy.h"
// ---- The user's functions over vectors (cpu/functions.h)
//
// What a function computes of a row alone, or of a key alone, is a term. Terms are computed one by one into tables, and
// only the pair stage runs for each score. An array's offset along the axes that terms index is a term too.

template <int HALVES, int OFFSETS, int COUNT>
struct Terms {
  // A vector of padding spreads each column over the sets of the L1 cache.
  alignas(VECTOR_BYTES) int32 halves[max(HALVES, 1)][COUNT + LANES];
  int64 offsets[max(OFFSETS, 1)][COUNT];

  template <class T>
  INLINE void set(int index, int at, T value) {
    halves[index][at] = low_half(value);
    if constexpr (sizeof(T) == 8) halves[index + 1][at] = high_half(value);
  }
};

// The terms from `at` on, one in each lane, or else those at `at` in all lanes.
template <class Table, bool ARE_LANES>
struct TermsAt {
  const Table& table;
  int64 at;

  INLINE Ints half(int index) const {
    return ARE_LANES ? load<Ints>(table.halves[index] + at) : table.halves[index][at] + Ints{};
  }
  INLINE int64 offset(int index, int lane) const { return table.offsets[index][at + ARE_LANES * lane]; }
};

template <class T, class Side>
INLINE Lanes<T> term(Side side, int index) {
  return {side.half(index), sizeof(T) == 8 ? side.half(index + 1) : Ints{}};
}
//% for param in spec.params
//% set slot, type = loop.index0, param_types[loop.index0]
//% if param.ndim

INLINE int64 offset${slot}(const Args& args, int axis, int64 index) {
  const int64 sizes[] = {args.param${slot}_size${range(param.ndim) | join(", args.param%d_size" % slot)}};
  return clamp<int64>(index, 0, sizes[axis] - 1) * args.param${slot}.stride[axis];
}

INLINE ${type} element${slot}(const Args& args, int64 offset) {
//% if type == "float"
  return load_float(args.param${slot}.data + offset, ${param.dtype | type});
//% else
  return load<${"uint8" if type == "bool" else type}>(args.param${slot}.data + offset);
//% endif
}
//% endif
//% endfor
//% for name, printed in [("ScoreMod", vector_mods.score_mod), ("MaskMod", vector_mods.mask_mod)] if printed
${""}
struct ${name} {
//% for side, position, terms in [("Row", "q_pos", printed.row), ("Key", "kv_pos", printed.key)]
  template <int COUNT>
  struct ${side}Terms : Terms<${terms.halves}, ${terms.offsets}, COUNT> {
    INLINE void compute(const Args& args, int at, int64 b, int64 h, int64 ${position}) {
//% for statement in terms.statements
      ${statement}
//% endfor
    }
  };

//% endfor
  template <class Row, class Key>
  static INLINE auto pair(const Args& args, Row row, Key key, Lanes<float> score) {
//% for statement in printed.pair
    ${statement}
//% endfor
  }
};
//% endfor

template <class Mod, class C, Along ALONG>
struct Function {
  using RowTerms = typename Mod::template RowTerms<PADDED_ROWS<C>>;
  using KeyTerms = typename Mod::template KeyTerms<C::KEYS>;
  RowTerms row_terms;
  KeyTerms key_terms;

  NOINLINE void set_rows(const Args& args, const RowTile& tile) {
    const Request& request = tile.request;
    for (int row = 0; row < (ALONG == Along::ROWS ? round_up(tile.rows, LANES) : tile.rows); row++)
      row_terms.compute(args, row, request.index, tile.head(row), request.q_origin + tile.query(row));
  }

  // A function is defined at every position, so tokens that have no key need no guard.
  NOINLINE void set_keys(const Args& __restrict args, const RowTile& tile, const Keys<C>& keys) {
    const int64 b = tile.request.index, h = tile.head(0), origin = tile.request.kv_origin;
    for (int token = 0, end = keys.vectors() * LANES; token < end; token++)
      key_terms.compute(args, token, b, h, origin + keys.key(token));
  }

  // The vector that begins at this row and token.
  INLINE auto operator()(const Args& args, int row, int token, Floats score = Floats{}) const {
    return Mod::pair(args, TermsAt<RowTerms, ALONG == Along::ROWS>{row_terms, row},
                     TermsAt<KeyTerms, ALONG == Along::TOKENS>{key_terms, token}, lanes_of(score));
  }
};
