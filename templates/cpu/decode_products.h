/*# The headers of the templates that cpu/decode_config.h names. #*/
//% if "Word" in configs[0].products.values()
//% include "cpu/words.h"
//% endif
//% for role in configs[0].products
//% set methods = configs | map(attribute="products") | map(attribute=role) | list
//% if "Float" in methods or role == "QK"
//% include "cpu/" ~ role | lower ~ "_float.h"
//% endif
//% if "Word" in methods
//% include "cpu/" ~ role | lower ~ "_words.h"
//% endif
//% endfor
