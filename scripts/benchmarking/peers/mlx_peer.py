from functools import partial

import mlx.core as mx
import numpy as np

mx.set_default_device(mx.cpu)


def evaluated(function, *arguments, **options):
    mx.eval(result := function(*arguments, **options))
    return result


def to_numpy(array):
    return np.array(array.astype(mx.float32))


def attention(race, work):
    q = mx.array(work.q if work.causal else work.q.reshape(1, work.kv_heads, -1, work.dim))
    attend = partial(
        evaluated, mx.fast.scaled_dot_product_attention, scale=work.scale, mask="causal" if work.causal else None
    )
    work.enter_peer(
        race, "MLX float32", lambda: partial(attend, q, mx.array(work.k), mx.array(work.v)), 32, output=to_numpy
    )


def quantize(race, work):
    if work.bits == 4:
        x = mx.array(work.x.view("u2")).view(mx.bfloat16)
        packed = evaluated(mx.quantize, x)
        call = partial(evaluated, mx.quantize, x) if work.encodes else partial(evaluated, mx.dequantize, *packed)
        work.enter_peer(
            race, "MLX affine4_g64", call, lambda out: to_numpy(mx.dequantize(*out) if work.encodes else out)
        )
