from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_platforms", "cpu")


def finished(function, *arguments):
    return function(*arguments).block_until_ready()


def attention(race, work):
    @jax.jit
    def attend(q, k, v):
        scores = jnp.einsum("bhrd,bhkd->bhrk", q.reshape(1, work.kv_heads, -1, work.dim) * work.scale, k)
        if work.causal:
            scores = jnp.where(jnp.tile(jnp.tri(work.queries, dtype=bool), (work.gqa, 1)), scores, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    def make():
        return partial(finished, attend, *(jnp.array(values) for values in (work.q, work.k, work.v)))

    work.enter_peer(race, "JAX float32", make, 32, output=np.asarray)


def quantize(race, work):
    if work.bits == 8:
        x = jnp.asarray(work.x)
        source, dtype = (x, jnp.float8_e4m3fn) if work.encodes else (x.astype(jnp.float8_e4m3fn), jnp.bfloat16)
        work.enter_peer(race, "JAX fp8_e4m3", partial(finished, jax.jit(lambda x: x.astype(dtype)), source), np.asarray)
