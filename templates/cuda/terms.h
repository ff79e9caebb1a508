/*# Needs common/attention.h. qgen/ir/stages.py splits the function. #*/
//% from "common/stage.h" import stage_function
//% macro terms(name, stage)
struct ${name}Terms {
//% for type in stage.types
  ${type} term${loop.index0};
//% endfor

//% call stage_function("static INLINE %sTerms of" % name, name, stage.declarations)
    return {${stage.results | join(", ")}};
//% endcall
};
//% endmacro
// ---- is_kept in stages (cuda/terms.h)
//
// What mask_mod computes of a row alone, or of a key alone, is a term. One lane can compute it for all.

// This many neighbouring rows get the same answers.
constexpr int SAME_MASK_ROWS = ${"1" if spec.mask or mod_reads_head else "Spec::GQA"};

${terms("Row", mask_stages.row)}
// A key's terms are the same for all heads of a group.
${terms("Key", mask_stages.key)}
INLINE bool is_kept(const Args& args, const Request& request, int head, int query, int key, RowTerms of_row,
                    KeyTerms of_key) {
  if (Spec::MASK && !load<uint8>(args.mask.at(request.index, head, query, key))) return false;
//% for declaration in mask_stages.pair.declarations
  ${declaration}
//% endfor
  return ${mask_stages.pair.results[0]};
}
