"""Data that looks like real models', and the promise of docs/attention.md ("Accuracy") for each head."""

from dataclasses import dataclass

import numpy as np

import qgen
from qgen import reference
from qgen.ir.dtypes import NAMES, NUMPY
from qgen.reference.accuracy import BOUNDS
from tests.support import normal, run_on

# A float32 score may be off by this share of the sum of its products' magnitudes.
SCORE_ROUNDING = 2.0**-20
TRAITS = (
    "dominant first key", "quiet first value", "massive q", "massive k", "massive v", "massive token", "dead k channel",
    "key biases", "value mean", "tiny k", "tiny v",
)  # fmt: skip


@dataclass(frozen=True)
class RealisticCase:
    traits: tuple[str, ...]
    dtype: str = "float16"
    formats: tuple[str, str] = ("affine4_g64", "affine4_g64")
    queries: int = 1
    keys: int = 600
    dim: int = 128
    heads: tuple[int, int] = (4, 1)
    seed: int = 0

    def arrays(self):
        """q, k and v in float32."""
        random, has = np.random.default_rng(self.seed), set(self.traits).__contains__
        assert set(self.traits) <= set(TRAITS)
        q = normal(self.seed, (1, self.heads[0], self.queries, self.dim))
        k, v = (normal(self.seed + i, (1, self.heads[1], self.keys, self.dim)) for i in (1, 2))
        in_q, in_k, in_v, sink, *biased = random.permutation(self.dim)[:8]
        tiny = 1e-3 if self.dtype == "float16" else 1e-20

        if has("dominant first key"):  # It scores 8 to 21 above the others.
            q[..., sink], k[..., sink] = 4, 0
            k[:, :, 0, sink] = random.uniform(8, 21) * self.dim**0.5 / 4
        if has("value mean"):
            v += 3
        if has("quiet first value"):
            v[:, :, 0] *= 10 ** random.uniform(-4, -2)
        if has("massive q"):
            q[..., in_q] = 1000
        if has("dead k channel"):
            k[..., in_q] = 0
        if has("massive k"):
            k[..., in_k] *= 1000
        if has("massive v"):
            v[..., in_v] *= 1000
        if has("massive token"):
            k[:, :, random.integers(self.keys)] *= 2500
            v[:, :, random.integers(self.keys)] *= 2500
        if has("key biases"):
            k[..., biased] += random.uniform(100, 500, 4) * random.choice([-1, 1], 4)
        if has("tiny k"):
            k *= tiny
        if has("tiny v"):
            v *= tiny
        return [np.clip(x, -6e4, 6e4) if self.dtype == "float16" else x for x in (q, k, v)]

    def check(self, backend):
        q, *kv = (x.astype(NUMPY[self.dtype]) for x in self.arrays())
        packed = [reference.quantize(x, format) for x, format in zip(kv, self.formats, strict=True)]
        assert_each_head_keeps_the_promise(backend, q, *packed)


def allowed_errors(q, k, v, on_tensor_cores, scale=None, **options):
    """The true output, and the L2 error that each head may have, as [B, Hq]."""
    dtype, limits = q.dtype, {"float16": 2.0**-24, "bfloat16": 2.0**-133, "float32": 2.0**-149}
    k, v = (reference.dequantize(x, "float32") if isinstance(x, qgen.QTensor) else x for x in (k, v))
    q, k, v = (x.astype("f8") for x in (q, k, v))
    gqa, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5 if scale is None else scale

    def rounded(x):
        return x.astype(dtype).astype("f8")

    def norms(x):
        return np.sqrt(np.square(x).sum(axis=(2, 3)))

    def times(rows, matrix):
        return (rows.reshape(*k.shape[:2], -1, rows.shape[-1]) @ matrix).reshape(*q.shape[:3], -1)

    true, weights = reference.attention(q, k, v, scale=scale, return_weights="all", **options)
    _, plain = reference.attention(q, rounded(k), v, scale=scale, return_weights="all", **options)
    plain_error = norms(rounded(times(rounded(plain), rounded(v))) - true)

    # An error e in a key's score moves the output by e * weight * (value - output).
    moves = np.square(weights * SCORE_ROUNDING * abs(scale) * times(np.abs(q), np.abs(k).swapaxes(2, 3)))
    distances = np.square(v).sum(-1).repeat(gqa, 1)[:, :, None] - 2 * times(true, v.swapaxes(2, 3))
    score_error = np.sqrt((moves * np.maximum(distances + np.square(true).sum(-1, keepdims=True), 0)).sum(axis=(2, 3)))
    last_place = limits[NAMES[dtype]] * np.sqrt(true[0, 0].size)  # No output can be finer than its type.
    size = norms(true)
    if on_tensor_cores:  # Their weights have 16 bits, whose errors do not cancel when the terms happen to.
        size = np.maximum(size, np.sqrt(times(np.square(weights), np.square(v)).sum(axis=(2, 3))))
    return true, np.max([BOUNDS[NAMES[dtype]] * size, 2 * plain_error, score_error + last_place], axis=0)


def assert_each_head_keeps_the_promise(backend, q, k, v, **options):
    out = run_on(backend, qgen.attention, q, k, v, **options)
    true, allowed = allowed_errors(q, k, v, not backend.startswith("cpu") and q.itemsize == 2, **options)
    shares = np.sqrt(np.square(out.astype("f8") - true).sum(axis=(2, 3))) / allowed
    assert (shares <= 1).all(), f"the heads err by {shares.round(2).tolist()} times what they may"
