/*# The headers of the templates that cpu/decode_config.h names. #*/
//% if "Word" in products.values()
//% include "cpu/words.h"
//% endif
//% for role, method in products.items()
//% include "cpu/" ~ role | lower ~ ("_words.h" if method == "Word" else "_float.h")
//% endfor
