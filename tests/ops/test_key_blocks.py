"""`key_blocks`: each block of queries sees the blocks of keys on its list, and reads no others."""

import numpy as np
import pytest

import qgen
from qgen import KVPolicy, reference
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.reference.accuracy import BOUNDS, relative_error
from tests.strategies import block_lists
from tests.support import BACKENDS, HOST_BACKENDS, assert_matches_reference, make_qkv, normal, run_on, to_pages

SLOW = pytest.mark.slow
KEYS = 384


def lists(shape, size, keys=KEYS, seed=0):
    return {"key_blocks": block_lists(np.random.default_rng(seed), shape, -(-keys // size[1])), "block_size": size}


def as_mask(key_blocks, block_size, queries, keys, gqa=1):
    mask = (key_blocks[..., None] == np.arange(keys) // block_size[1]).any(axis=-2)
    mask = mask.repeat(block_size[0], axis=2)[:, :, :queries] if mask.shape[2] > 1 else mask
    return mask.repeat(gqa, axis=1) if mask.shape[1] > 1 else mask


def test_the_reference_reads_a_list_as_a_mask():
    q, k, v = make_qkv(batch=2, heads=(4, 2), lengths=(20, KEYS))
    listed = lists((2, 2, 3, 9), (8, 20))
    masked = reference.attention(q, k, v, causal=True, mask=as_mask(**listed, queries=20, keys=KEYS, gqa=2))
    np.testing.assert_array_equal(reference.attention(q, k, v, causal=True, **listed), masked)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "formats",
    [
        ("affine4_t64", "affine4_g64"),
        ("affine8_g64", "float16"),
        pytest.param(("rot4_m64", "rot4"), marks=SLOW),
        pytest.param(("q4_0", "affine2_t32"), marks=SLOW),
        pytest.param(("fp8_e4m3", "fp8_e5m2"), marks=SLOW),
    ],
)
def test_blocks_of_any_size_in_decode_and_prefill(backend, formats):
    for queries, size, entries in [
        (1, (1, 16), 9), (1, (1, 1), 150), (1, (4, 100), 2), (1, (1, 7), 0), (3, (1, 5), 30),
        (70, (32, 64), 3), (70, (50, 24), 6),
    ]:  # fmt: skip
        q, k, v = make_qkv("float16", *formats, batch=2, heads=(4, 2), lengths=(queries, KEYS))
        listed = lists((2, 2, -(-queries // size[0]), entries), size)
        assert_matches_reference(backend, q, k, v, causal=True, seq_lens=[KEYS, 301], kv_start=[0, 21], **listed)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("queries", "size"), [(1, (1, 1)), (1, (1, 24)), (40, (40, 3))])
def test_no_other_key_is_read(backend, queries, size):
    q, k, v = make_qkv("float16", "affine8_g64", "float16", heads=(4, 2), lengths=(queries, KEYS))
    listed = lists((1, 2, 1, KEYS // size[1] // 3), size)
    true = reference.attention(q, k, v, causal=True, **listed)
    is_unlisted = ~as_mask(**listed, queries=1, keys=KEYS)[:, :, 0]
    v[is_unlisted] = k.scales[is_unlisted] = np.nan
    assert relative_error(run_on(backend, qgen.attention, q, k, v, causal=True, **listed), true) <= BOUNDS["float16"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_entries_far_outside_the_keys_name_none(backend):
    q, k, v = make_qkv("float16", "affine8_g64", "float16", heads=(4, 2), lengths=(1, KEYS))
    far = np.array([[[[2**63 - 1, 3, -(2**63), 2**32, 2**28, 2**32 + 1, -(2**32) + 2, 2**60]]]])
    out = run_on(backend, qgen.attention, q, k, v, causal=True, key_blocks=far, block_size=(1, 16))
    assert relative_error(out, reference.attention(q, k[:, :, 48:64], v[:, :, 48:64])) <= BOUNDS["float16"]


def test_blocks_that_share_scales_keep_their_own_biases():
    q, k, v = make_qkv("float16", "affine4_t64", "affine4_g64", heads=(4, 2), lengths=(1, KEYS))
    k = qgen.QTensor(k.format, k.codes, np.broadcast_to(k.scales[:, :, :1], k.scales.shape), k.biases)
    assert_matches_reference("cpu", q, k, v, causal=True, key_blocks=[[[[1, 5, 9, 13]]]], block_size=(1, 16))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_listed_request_can_be_batch_invariant(backend):
    q, k, v = make_qkv(k="float16", batch=3, heads=(2, 1), lengths=(1, 3000), dims=(16, 16))
    blocks = lists((3, 1, 1, 150), (1, 16), 3000)["key_blocks"]
    options = {"block_size": (1, 16), "batch_invariant": True, "out_dtype": "float32"}
    together = run_on(backend, qgen.attention, q, k, v, key_blocks=blocks, **options)
    alone = run_on(backend, qgen.attention, q[1:2], k[1:2], v[1:2], key_blocks=blocks[1:2], **options)
    np.testing.assert_array_equal(alone, together[1:2])


def recent(b, h, q_pos, kv_pos):
    return (q_pos - kv_pos < 200) | (kv_pos % 7 == h)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=SLOW)])
def test_lists_over_pages_of_packed_requests(backend, dtype):
    _, k, v = make_qkv(dtype, "affine4_g32", batch=3, heads=(4, 2), lengths=(1, KEYS), dims=(32, 32))
    k, v, table = to_pages(k, v, 16)
    assert_matches_reference(
        backend, normal(0, (56, 4, 32), dtype), k, v, page_table=table, seq_lens=[KEYS, 301, 90], causal=True,
        cu_seqlens_q=[0, 1, 51, 54], mask_mod=recent, **lists((3, 2, 3, 11), (20, 24)),
    )  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["sum", pytest.param("all", marks=SLOW), pytest.param("last", marks=SLOW)])
def test_bias_mask_and_weights_go_by_position(backend, form):
    q, k, v = make_qkv(k="float16", heads=(4, 2), lengths=(5, KEYS), dims=(32, 32))
    by_position = {"bias": normal(1, (4, 5, KEYS)), "mask": normal(2, (5, KEYS)) < 1, "sinks": normal(3, 4)}
    assert_matches_reference(backend, q, k, v, return_weights=form, **by_position, **lists((1, 2, 3, 20), (2, 6)))


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize(
    "policy",
    [
        KVPolicy("affine4_t16", "affine8_g32", keep_first=3, keep_recent=20),
        *(pytest.param(preset, marks=SLOW) for preset in ("8bit", "4bit", "3bit-rot")),
    ],
)
def test_lists_over_a_cache_that_was_cropped_and_has_a_gap(backend, policy):
    cache = qgen.KVCache(policy, 2, 2, 32, backend=backend)
    cache.append(*normal(0, (2, 2, 2, 330, 32), "float16"), lengths=[330, 100])
    cache.crop([205, 90])
    cache.append(*normal(1, (2, 2, 2, 342, 32), "float16"), lengths=[342, 140])
    cache.keep_last(300, 90)
    gap_end = cache.seq_lens[:, None, None, None] - 300

    for queries, size, entries in [(1, (1, 16), 20), (2, (1, 1), 200), (1, (1, 100), 4), (40, (20, 24), 12)]:
        q, new = normal(2, (2, 4, queries, 32), "float16"), normal(3, (2, 2, 2, queries, 32), "float16")
        stored = cache.seq_lens
        dense = np.pad(cache.dequantize(), [(0, 0)] * 3 + [(0, queries), (0, 0)])
        for b, length in enumerate(stored):
            dense[:, b, :, length : length + queries] = new[:, b]
        positions = np.arange(dense.shape[3])
        options = {"causal": True, **lists((2, 2, -(-queries // size[0]), entries), size, len(positions))}
        shown = (positions < 90) | (positions >= gap_end)
        true = reference.attention(q, *dense, seq_lens=stored + queries, mask=shown, **options)
        assert relative_error(cache.attend(q, *new, **options), true) <= BOUNDS["float16"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prepared_call_reads_the_list_anew(backend):
    xp = pytest.importorskip("cupy") if backend == "cuda" else np
    q, k, v = make_qkv("float16", "float16", heads=(4, 2), lengths=(1, KEYS), dims=(32, 32))
    first, second = (lists((1, 2, 1, 6), (1, 16), seed=seed)["key_blocks"].astype(np.int32) for seed in (0, 1))
    bound = xp.asarray(first)
    call = qgen.prepare(*map(xp.asarray, (q, k, v)), key_blocks=bound, block_size=(1, 16), backend=backend)
    bound[...] = xp.asarray(second)
    true = reference.attention(q, k, v, key_blocks=second, block_size=(1, 16))
    assert relative_error(np.array(call().tolist()), true) <= BOUNDS["float16"]


@pytest.mark.parametrize("backend", [*HOST_BACKENDS, "reference"])
def test_a_repeated_block_is_named_before_anything_is_written(backend):
    q, k, v = make_qkv("float16", "affine8_g64", "float16", heads=(4, 2), lengths=(1, KEYS))
    blocks, out = np.array([[[[1, -1, -1, 2]], [[5, 0, 7, 5]]]]), np.ones_like(q)
    options = {} if backend == "reference" else {"out": out}
    with pytest.raises(ArgumentError, match=r"key_blocks\[0, 1, 0\] has block 5 twice"):
        run_on(backend, qgen.attention, q, k, v, causal=True, key_blocks=blocks, block_size=(1, 16), **options)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_size": None}, ArgumentError, "come together"),
        ({"key_blocks": None}, ArgumentError, "come together"),
        ({"block_size": 16}, ArgumentTypeError, "must be a pair"),
        ({"block_size": (4, 0)}, ArgumentError, r"block_size\[1\] is 0"),
        ({"block_size": (2, 16)}, ArgumentError, r"it must be \[1, 2, 4, n\]"),
        ({"block_size": (4, 2**29)}, ArgumentError, "3 blocks of 536870912 keys"),
        ({"key_blocks": np.zeros((1, 4, 2, 3), int)}, ArgumentError, "KV head"),
        ({"key_blocks": np.zeros((2, 3), int)}, ArgumentError, r"has shape \(2, 3\)"),
        ({"key_blocks": np.zeros((1, 2, 2, 3))}, ArgumentTypeError, "must be an integer"),
    ],
)
def test_bad_lists_are_named(options, error, message):
    q, k, v = make_qkv(heads=(4, 2), lengths=(8, KEYS))
    with pytest.raises(error, match=message):
        qgen.attention(q, k, v, **lists((1, 2, 2, 3), (4, 16)) | options)


def test_a_packed_request_needs_a_list_for_each_block_of_its_queries():
    _, k, v = make_qkv(batch=2, heads=(4, 2), lengths=(1, KEYS))
    with pytest.raises(ArgumentError, match="gives request 1 9 queries; key_blocks has lists for 8"):
        reference.attention(normal(0, (10, 4, 64)), k, v, cu_seqlens_q=[0, 1, 10], **lists((2, 2, 2, 3), (4, 16)))
