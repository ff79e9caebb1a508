/*# Turns a Conversion into the config `F` of spans and encoders. It follows the target's encoder.h if it encodes. #*/
//% from "common/layout.h" import describe
//% macro configure(name, conversion)
//% set format, threads = conversion.span.format, conversion.threads
//% if conversion.encodes and conversion.rotates
${configure(name ~ "Block", conversion.staged)}
//% endif
${describe(name ~ "Layout", conversion.span)}
struct ${name} : ${name}Layout {
  static constexpr Type VALUE = ${("float32" if conversion.is_staged else conversion.dtype) | type};
  static constexpr int VALUE_BYTES = size_of(VALUE);
  static constexpr bool RAGGED = ${conversion.is_ragged};  // A row's last span may be short.
  static constexpr int ROW_TOKENS = ${conversion.row_tokens};  // A span covers this many tokens.
//% if threads
  static constexpr int LANES = ${threads.lanes}, VECTORS = ${threads.vectors}, VECTOR = ${threads.vector};
//% endif
//% if conversion.encodes
  static constexpr bool IS_STAGED = ${conversion.is_staged};  // Values come from an earlier pass, not from the caller.
//% endif
//% if conversion.is_staged and format.center
  static constexpr int SCALE_BYTES = 4;  // Relative scales wait as float32 until their largest is known.
//% endif
//% if conversion.encodes and conversion.rotates
  using Block = ${name}Block;
//% elif conversion.encodes
  static constexpr bool TIES_AWAY = ${format.rounding == "away"}, SATURATES = ${format.saturate};
//% if conversion.table_steps

  static INLINE Int nearest_level(Real x) {
    Int code = integer(${conversion.table_steps[0][1]});
//% for midpoint, code in conversion.table_steps[1:]
    code = x > real(${midpoint | literal}) ? integer(${code}) : code;
//% endfor
    return code;
  }
//% endif
${""}
  template <class Blocks>
  static INLINE ${"void" if threads else "auto"} encode(Blocks& blocks) {
//% set capture = "&" if threads else "="
//% for statement in conversion.statements
//% if not statement.result
    ${statement.head}
//% elif statement.body or statement.head | length + statement.result | length > 73
    ${statement.head}, [${capture}](Real x, auto own) {
//% for line in statement.body
      ${line}
//% endfor
      return ${statement.result};
    });
//% else
    ${statement.head}, [${capture}](Real x, auto own) { return ${statement.result}; });
//% endif
//% endfor
  }
//% endif
};
//% endmacro
