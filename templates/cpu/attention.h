/*# What every attention kernel on the CPU begins with. #*/
//% from "common/layout.h" import elements
//% include "common/prelude.h"
${elements()}
//% include "common/attention.h"
//% include "common/tiles.h"
//% include "common/keys.h"
//% include "cpu/vector.h"
//% include "cpu/pool.h"
//% include "cpu/math.h"
//% include "cpu/rows.h"
//% if k.format.rotate or v.format.rotate
//% include "cpu/rotation.h"
//% else
template <int WIDTH> void rotate(Floats* row);  // Only branches that are compiled out name these.
template <int WIDTH> void rotate_back(Floats* row);
template <int WIDTH> struct BlockMean;
//% endif
//% include "cpu/runs.h"
//% if cache
//% include "common/pieces.h"
//% include "cpu/cache_keys.h"
//% include "cpu/cache_pieces.h"
//% endif
//% include "cpu/key_walk.h"
//% include "cpu/tokens.h"
//% include "cpu/dequantizer.h"
//% include "cpu/softmax.h"
//% include "cpu/key_tiles.h"
//% include "cpu/adjuster.h"
//% include "cpu/scores.h"
