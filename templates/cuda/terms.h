/*# Needs common/attention.h. qgen/ir/stages.py splits the function. #*/
//% macro terms(name, index, position, origin, stage)
struct ${name}Terms {
//% for type in stage.types
  ${type} term${loop.index0};
//% endfor

  static INLINE ${name}Terms of(const Args& args, const Request& request, int head, int ${index}) {
    [[maybe_unused]] const int64 b = request.index, h = head, ${position} = request.${origin} + ${index};
//% for declaration in stage.declarations
    ${declaration}
//% endfor
    return {${stage.results | join(", ")}};
  }
};
//% endmacro
// ---- is_kept in stages (cuda/terms.h)
//
// What mask_mod computes of a row alone, or of a key alone, is a term. One lane can compute it for all.

// This many neighbouring rows get the same answers.
constexpr int LIKE_ROWS = ${"1" if spec.mask or mod_reads_head else "Spec::GQA"};

${terms("Row", "query", "q_pos", "q_origin", mask_stages.row)}
// They are the same for all heads of a group.
${terms("Key", "key", "kv_pos", "kv_origin", mask_stages.key)}
INLINE bool is_kept(const Args& args, const Request& request, int head, int query, int key, RowTerms of_row,
                    KeyTerms of_key) {
  if (Spec::MASK && !load<uint8>(args.mask.at(request.index, head, query, key))) return false;
//% for declaration in mask_stages.pair.declarations
  ${declaration}
//% endfor
  return ${mask_stages.pair.results[0]};
}
