"""MLA decode over one latent head, whose values are the first channels of its keys."""

from functools import partial

import numpy as np

import qgen
from qgen.ir.dtypes import NUMPY
from qgen.reference.accuracy import BOUNDS

from ..attention import copied
from ..race import to_numpy
from .method import GpuRace, finished, on_gpu

DIM, V_DIM, DTYPE = 576, 512, "bfloat16"


def race(
    heads: int, tokens: int, batch: int, formats: tuple[str, ...], backends: tuple[str, ...], calls_in_a_graph: int
) -> GpuRace:
    race = GpuRace(f"MLA decode, {heads} heads, B={batch}, {tokens:,} tokens", calls_in_a_graph)
    random = np.random.default_rng(0)
    query, latent = (
        random.standard_normal((1, *shape, DIM), np.float32).astype(NUMPY[DTYPE]) for shape in ((heads, 1), (1, tokens))
    )
    q, cache = (on_gpu(values, DTYPE, batch) for values in (query, latent))
    for format in formats:
        with race.attempt(f"qgen {format}"):
            k = qgen.quantize(cache, format)
            last = copied(k[-1:], lambda part: part.view(f"u{part.itemsize}").get().view(part.dtype))
            expected = qgen.reference.attention(query, last, last[..., :V_DIM]).repeat(batch, 0)
            for backend in backends:
                with race.attempt(name := f"qgen {format}, {backend}"):
                    race.add_captured(
                        name, [partial(qgen.attention, q, k, k[..., :V_DIM], backend=backend)], expected,
                        BOUNDS[DTYPE], output=lambda out: to_numpy(finished(out)),
                        flops=2 * batch * heads * tokens * (DIM + V_DIM),
                    )  # fmt: skip
    return race
