/*# The headers of the templates that cpu/decode_config.h names. #*/
//% if "Word" in configs[0].products.values()
//% include "cpu/words.h"
//% endif
//% for role in configs[0].products
//% for method in configs | map(attribute="products") | map(attribute=role) | unique
//% include "cpu/" ~ role | lower ~ ("_words.h" if method == "Word" else "_float.h")
//% endfor
//% endfor
