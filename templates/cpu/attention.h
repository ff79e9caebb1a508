/*# What every attention kernel on the CPU begins with. #*/
//% from "common/layout.h" import elements
//% include "common/prelude.h"
${elements()}
//% include "common/attention.h"
//% include "common/tiles.h"
//% include "common/keys.h"
//% include "cpu/vector.h"
//% include "cpu/pool.h"
//% include "cpu/rows.h"
//% include "cpu/rotation.h"
//% include "cpu/runs.h"
//% if cache
//% include "common/pieces.h"
//% include "cpu/cache_keys.h"
//% include "cpu/cache_pieces.h"
//% endif
//% include "cpu/tokens.h"
//% include "cpu/dequantizer.h"
//% include "cpu/math.h"
//% include "cpu/softmax.h"
//% include "cpu/scores.h"
