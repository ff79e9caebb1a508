/*# A member function that computes mask_mod's terms of one "Row" or one "Key". The caller's block uses them. #*/
//% macro stage_function(declarator, side, declarations)
//% set index, axis = ("query", "q") if side == "Row" else ("key", "kv")
  ${declarator}(const Args& args, const Request& request, int head, int ${index}) {
    [[maybe_unused]] const int64 b = request.index, h = head, ${axis}_pos = request.${axis}_origin + ${index};
//% for declaration in declarations
    ${declaration}
//% endfor
${caller()}  }
//% endmacro
