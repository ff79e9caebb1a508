"""The CPU's attention kernels over a KVCache whose tokens lie in every kind of place."""

from dataclasses import replace

import numpy as np
import pytest

import qgen
from qgen import KVPolicy, reference
from qgen.codegen.attention import plan_attention
from qgen.codegen.variant import Problem, over_cache, variant_of
from qgen.formats.builtin import _affine
from qgen.ir.cache_layout import CacheLayout
from qgen.ir.target import Target
from qgen.reference.accuracy import BOUNDS, relative_error
from tests.support import normal

BATCH, HEADS, GQA, DIM = 3, 2, 3, 64
POLICY = KVPolicy("affine4_t64", "affine4_g64", keep_first=4, keep_recent=20)
LONG_BLOCKS = _affine(8, 256, "token", "affine8_t256")


def tokens(seed, rows, dtype, heads=HEADS):
    return normal(seed, (BATCH, heads, rows, DIM), dtype)


def worn_cache(policy=POLICY, dtype="float16", kept=None):
    """Crops have cut its blocks and its ring has wrapped. The first request is long enough to be split."""
    cache = qgen.KVCache(policy, BATCH, HEADS, DIM, dtype, backend="cpu")
    for seed, (lengths, cropped) in enumerate([([700, 300, 2], [203, 101, 0]), ([300, 9, 0], 0), ([900, 170, 1], 0)]):
        cache.append(tokens(seed, 900, dtype), tokens(seed + 10, 900, dtype), lengths=lengths)
        cache.crop(cropped)
    if kept:
        cache.keep_last(kept, keep_first=9)
    return cache


def check_step(cache, lengths, q_dtype=None, **options):
    """Compares a step with the reference, one request at a time. A mask or bias is a function of its shape."""
    rows, stored, dtype = max(lengths), cache.seq_lens, q_dtype or cache.dtype
    q, new = tokens(20, rows, dtype, HEADS * GQA), [tokens(seed, rows, cache.dtype) for seed in (21, 22)]
    for b, count in enumerate(lengths):
        q[b, :, count:] = new[0][b, :, count:] = new[1][b, :, count:] = np.nan
    old, width = cache.dequantize(), (stored + lengths).max()
    for name in {"mask", "bias"} & options.keys():
        options[name] = options[name]((BATCH, HEADS * GQA, rows, width))
    out, lse, *weights = cache.attend(q, *new, lengths=lengths, return_lse=True, **options)

    for b, count in enumerate(lengths):
        assert not out[b, :, count:].any()
        assert (lse[b, :, count:] == -np.inf).all()
        if count == 0:
            assert not any(each[b].any() for each in weights)
            continue
        k, v = (np.concatenate([x[b, :, : stored[b]], y[b, :, :count]], 1)[None] for x, y in zip(old, new, strict=True))
        end = stored[b] + count
        own = options | {name: options[name][b, :, :count, :end] for name in {"mask", "bias"} & options.keys()}
        own["mask"] = own.get("mask", True) & k[0, 0].any(-1)  # Hidden tokens dequantize to zeros.
        true, true_lse, *true_weights = reference.attention(q[b : b + 1, :, :count], k, v, return_lse=True, **own)
        assert relative_error(out[b, :, :count], true[0]) <= BOUNDS[dtype]
        np.testing.assert_allclose(lse[b, :, :count], true_lse[0], atol=2e-2)
        for got, wanted in zip(weights, true_weights, strict=True):
            padded = np.zeros(got[b].shape)
            padded[tuple(map(slice, wanted[0].shape))] = wanted[0]
            np.testing.assert_allclose(got[b], padded, rtol=5e-3, atol=1e-7)


@pytest.mark.parametrize("kept", [None, 1200, 10])
@pytest.mark.parametrize("weights", ["all", "last", "sum"])
@pytest.mark.parametrize("lengths", [[1, 1, 1], [3, 0, 5], [1, 90, 0], [100, 2, 7]], ids=str)
def test_a_step_sees_every_token_at_its_position(lengths, weights, kept):
    check_step(worn_cache(kept=kept), lengths, causal=True, return_weights=weights)


def test_a_packed_step_gives_what_a_padded_one_does():
    lengths = [1, 90, 2]
    padded = [tokens(seed, 90, "float16", heads) for seed, heads in enumerate((HEADS * GQA, HEADS, HEADS))]

    def pack(x):
        return np.concatenate([x[b, :, :count].swapaxes(0, 1) for b, count in enumerate(lengths)])

    out = worn_cache().attend(*map(pack, padded), cu_seqlens_q=np.cumsum([0, *lengths]), causal=True)
    np.testing.assert_array_equal(out, pack(worn_cache().attend(*padded, lengths=lengths, causal=True)))


@pytest.mark.slow
@pytest.mark.parametrize("kept", [None, 1200])
@pytest.mark.parametrize(
    "options",
    [
        {"mask": lambda shape: normal(0, shape) > 0, "bias": lambda shape: normal(1, shape), "softcap": 2.0},
        {"causal": True, "window": 333, "sinks": normal(2, HEADS * GQA), "alibi_slopes": np.full(HEADS * GQA, 0.01)},
        {"mask_mod": lambda b, h, q, kv: (q - kv) % 3 != 1, "kv_offset": 7, "batch_invariant": True},
    ],
    ids=["arrays", "window", "function"],
)
def test_options_go_by_position(options, kept):
    for lengths in ([2, 40, 1], [40, 1, 0]):
        check_step(worn_cache(kept=kept), lengths, return_weights="all", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "dtype", "q_dtype"),
    [
        (KVPolicy("affine2_t16", "affine4_t32", keep_first=70, keep_recent=0), "bfloat16", "bfloat16"),
        (KVPolicy(LONG_BLOCKS, "q4_0", keep_first=0, keep_recent=5), "float16", "float16"),
        (KVPolicy("q8_0", "float16", keep_first=0, keep_recent=0), "float16", "float32"),
    ],
    ids=["short blocks", "long blocks", "no blocks"],
)
def test_other_formats(policy, dtype, q_dtype):
    for lengths in ([2, 40, 1], [40, 1, 0]):
        check_step(worn_cache(policy, dtype, kept=1500), lengths, q_dtype, causal=True, return_weights="last")


def test_a_padded_batch_is_planned_like_a_packed_one():
    variant = variant_of(qgen.AttentionSpec(head_dim=DIM, gqa=GQA))
    variant = over_cache(variant, CacheLayout(variant.k, variant.v, variant.k, variant.v, 64))
    step = Problem(batch=32, kv_heads=HEADS, q_len=1, kv_len=1024, processors=2, new_len=1)
    alone, _append = plan_attention(variant, step, Target("avx2")).launches
    mixed = replace(step, q_len=512, new_len=512, padded=True)
    short, long, _append = plan_attention(variant, mixed, Target("avx2")).launches
    assert (short.module, long.entry) == (alone.module, "prefill")
