"""Attention over rotated, centred and half-zero formats, and over codes that straddle bytes."""

import numpy as np
import pytest

import qgen
from qgen import Format, KVPolicy, reference
from qgen.ir.dtypes import NUMPY
from qgen.reference.rotation import rotate
from tests.kvcache.test_cpu_kernels import check_step, worn_cache
from tests.realistic import TRAITS, RealisticCase, allowed_errors, assert_each_head_keeps_the_promise
from tests.support import BACKENDS, assert_matches_reference, make_qkv, normal, to_pages

SMALL = ("rot3_m64", "rot2")


def symmetric(element, reach, zero=0, **options):
    def encode(x):
        scale = np.maximum(np.abs(x).max(axis=-1, keepdims=True), 2.0**-100) / reach
        return x / scale + zero, scale

    return Format(element=element, zero=zero, encode=encode, **({"block": "row", "scale": "float32"} | options))


def centred(element, reach, center, **options):
    return symmetric(element, reach, rotate=True, center=center, scale="relative", **options)


def drifting(formats, dtype="float16", queries=1, keys=320, dim=64, sizes=(1, 1, 1), batch=1):
    """Each 64 tokens have a mean of their own, so that a wrong block's mean shows."""
    q = normal(0, (batch, 4, queries, dim)) * sizes[0]
    tensors = []
    for seed in (1, 2):
        means = normal(seed + 2, (batch, 1, keys // 64 + 1, dim)).repeat(64, 2)[:, :, :keys]
        x = (normal(seed, (batch, 1, keys, dim)) + means) * sizes[seed]
        tensors.append(reference.quantize(x.astype(NUMPY[dtype]), formats[seed - 1]))
    return q.astype(NUMPY[dtype]), *tensors


def spoiled(tensor, begin, end):
    """`tensor` with 0xFF in every byte that serves only tokens outside `begin` to `end`."""
    parts = [part.copy() for part in (tensor.codes, tensor.scales, tensor.biases) if part is not None]
    for part, tokens in zip(parts, (1, 1, tensor.format.center), strict=False):
        part.view("u1")[:, :, : begin // tokens] = part.view("u1")[:, :, -(-end // tokens) :] = 0xFF
    return qgen.QTensor(tensor.format, *parts, tensor_scale=tensor.tensor_scale, dtype=tensor.dtype)


def realistic_cases(count, **kernel):
    for seed in range(count):
        traits = np.random.default_rng(seed).choice(TRAITS, 1 + seed % 3, replace=False)
        yield RealisticCase(tuple(traits), seed=seed, **kernel)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    "traits", [("key biases", "value mean"), ("massive q", "dead k channel"), ("dominant first key", "tiny v")], ids=str
)
def test_each_head_keeps_the_promise(traits, queries, backend):
    RealisticCase(traits, "bfloat16", SMALL, queries, keys=200, dim=64).check(backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("sizes", [(1e-20, 1e20, 1e20), (1e20, 1e-20, 1e-20)], ids=["huge", "tiny"])
def test_the_range_of_bfloat16(sizes, queries, backend):
    assert_matches_reference(backend, *drifting(SMALL, "bfloat16", queries, keys=130, sizes=sizes))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("begin", "end", "queries"), [(0, 320, 1), (70, 201, 1), (130, 131, 1), (70, 201, 40)])
def test_keys_may_begin_and_end_inside_a_block(begin, end, queries, backend):
    q, *kv = drifting(("rot2_m64", "rot5_m64"), queries=queries, dim=80)
    k, v = (qgen.QTensor(x.format, x.codes, x.scales, x.biases, tensor_scale=0.75, dtype=x.dtype) for x in kv)
    k, v = (spoiled(x, begin, end) for x in (k, v))
    assert_matches_reference(backend, q, k, v, kv_start=np.array([begin]), seq_lens=np.array([end]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_pages_a_window_and_weights(backend):
    q, k, v = drifting(("rot6_m64", "rot3_m64"), dim=96, batch=2)
    k, v, table = to_pages(k, v, 64)
    options = {"page_table": table, "seq_lens": np.array([301, 70]), "causal": True, "window": 200}
    assert_matches_reference(backend, q, k, v, return_weights="last", **options)


@pytest.mark.native
@pytest.mark.parametrize("kept", [None, 1200])
@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 90, 0]], ids=str)
def test_a_cpu_cache_merges_rotated_pages_with_plain_rows(lengths, kept):
    check_step(worn_cache(KVPolicy("rot3_m64", "rot3", keep_first=4, keep_recent=20), kept=kept), lengths, causal=True)


def test_codes_that_straddle_bytes_under_several_scales_on_the_cpu():
    assert_matches_reference("cpu", *make_qkv("float16", "affine5_g32", "affine3_g16", dims=(96, 96)))


WIDER = [
    ("rot4_m64", "rot4", 128), ("rot2", "rot2_m64", 256), ("rot3", "rot6", 80), ("rot5_m64", "float16", 96),
    ("affine3_t64", "rot4_m64", 64), ("affine6_g16", "affine6_g16", 48), ("affine3_g64", "affine6_g64", 128),
    (symmetric("int3", 3), symmetric("int5", 15, block=32, rotate=True), 96),
    (symmetric("uint4", 7.5, 7.5, block=32), symmetric("uint3", 3.5, 3.5, block=16), 64),
    (symmetric("uint6", 31.5, 31.5, block=32, axis="token"), symmetric("uint7", 63.5, 63.5, rotate=True), 64),
    (centred("e4m3", 448, 256), centred("e2m1", 6, 128), 64),
    (centred("int6", 31, 128, gain=0.5), centred("e4m3", 448, 256), 32),
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "queries"), [("float16", 1), ("bfloat16", 40), ("float32", 40)])
@pytest.mark.parametrize(("k", "v", "dim"), WIDER, ids=lambda x: getattr(x, "name", None))
def test_more_formats_on_the_cpu(k, v, dim, dtype, queries):
    assert_each_head_keeps_the_promise("cpu", *drifting((k, v), dtype, queries, keys=700, dim=dim))
    for case in realistic_cases(24, dtype=dtype, formats=(k, v), queries=queries, keys=330, dim=dim):
        case.check("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("formats", "dim"), [(SMALL, 64), (("rot2", "rot2_m64"), 256)], ids=str)
def test_float32_scores_round_in_the_basis_of_the_keys_on_the_cpu(formats, dim):
    for case in realistic_cases(60, dtype="float32", keys=330, dim=dim):
        q, *kv = case.arrays()
        k, v = map(reference.quantize, kv, formats)
        true, allowed = allowed_errors(q, k, v, False)
        _, if_rotated = allowed_errors(rotate(q), rotate(reference.dequantize(k)), v, False)
        errors = np.linalg.norm(qgen.attention(q, k, v, backend="cpu") - true, axis=(2, 3))
        assert (errors <= np.maximum(allowed, if_rotated)).all()
