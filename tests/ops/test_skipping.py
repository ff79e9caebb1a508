"""Kernels pass over the tiles that a mask hides, and over the test where it keeps all. No result may show it."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings

import qgen
from qgen import reference
from tests import strategies
from tests.support import BACKENDS, BACKENDS_SLOW_SIM, assert_matches_reference, make_qkv, normal, run_on, to_pages

SLOW = pytest.mark.slow
REQUESTS = 8
OFFSETS = [(0, 0), (200, 0), (-70, -300), (2**31 - 150, 2**31 - 250), (2**60 - 500, 2**60 - 600), (2**60, -(2**60))]


def assert_sees_the_same_keys(backend, batch, heads, lengths, dtype="float16", **options):
    """With q at zero every key weighs the same, so the LSE counts a row's keys and the output says which they are."""
    q, k = (np.zeros((batch, count, length, 16), dtype) for count, length in zip(heads, lengths, strict=True))
    v = np.random.default_rng(0).integers(-99, 99, k.shape).astype(dtype)
    out, lse = run_on(backend, qgen.attention, q, k, v, return_lse=True, out_dtype="float32", **options)
    true_out, true_lse = reference.attention(q, k, v, return_lse=True, **options)
    counts = np.rint(np.exp(true_lse))
    np.testing.assert_array_equal(np.rint(np.exp(lse)), counts)
    np.testing.assert_allclose(out * counts[..., None], true_out * counts[..., None], atol=0.1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rounds", [2, pytest.param(25, marks=SLOW)])
def test_skipping_never_changes_a_result(backend, rounds):
    is_simulated = backend == "sim"

    # Hypothesis begins with the simplest masks, and each example after those costs two compiles.
    @settings(max_examples=rounds + (not is_simulated) * rounds, phases=[Phase.generate])
    @given(strategies.masks_by_request(REQUESTS), strategies.seeds)
    def holds(source, seed):
        options = {"mask_mod": strategies.function_of(source), "params": strategies.make_params(seed)}
        pairs = np.random.default_rng(seed).permutation(OFFSETS)[: 1 if is_simulated else None]
        for q_offset, kv_offset in pairs.tolist():
            for queries in (2, 70 if is_simulated else 300):
                at = {"q_offset": q_offset, "kv_offset": kv_offset}
                assert_sees_the_same_keys(backend, REQUESTS, (2, 1), (queries, 330), **options, **at)

    holds()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_comparison_that_fails_only_at_the_edge_of_a_tile(backend):
    options = {"q_offset": [15, 31, 63, 127, 255], "mask_mod": lambda b, h, q_pos, kv_pos: kv_pos < q_pos}
    assert_sees_the_same_keys(backend, 5, (2, 1), (1, 330), **options)


def patchwork(seed, shape, size=(40, 70)):
    """Patches that are hidden, kept, or hidden or kept but for one entry."""
    random = np.random.default_rng(seed)
    coarse = random.random((*shape[:2], -(-shape[2] // size[0]), -(-shape[3] // size[1]))) < 0.5
    mask = coarse.repeat(size[0], 2).repeat(size[1], 3)[..., : shape[2], : shape[3]]
    return mask ^ (random.random(shape) < 3 / mask[0, 0].size)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=SLOW)])
def test_one_entry_of_a_mask_decides_its_tile(backend, queries, dtype):
    for seed, shape in enumerate([(2, 4, queries, 600), (1, 1, queries, 600), (2, 1, 1, 600)]):
        mask = patchwork(seed, shape, (100, 150))
        assert_sees_the_same_keys(backend, 2, (4, 2), (queries, 600), dtype, mask=mask, kv_start=[0, 37])


def documents(b, h, q_pos, kv_pos, document):
    return document[q_pos] == document[kv_pos]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [1, 70])
def test_a_hidden_tile_is_not_read(backend, queries):
    """A masked value that was multiplied would spoil its rows, so these are finite only near the kept ones."""
    q, k, v = make_qkv(k="float16", heads=(2, 1), lengths=(queries, 1536), dims=(16, 16))
    document = np.arange(1536) // 512
    true = reference.attention(q, k[:, :, 1024:], v[:, :, 1024:])
    v[:, :, :768] = np.nan
    for options in ({"mask_mod": documents, "params": {"document": document}}, {"mask": document == 2}):
        np.testing.assert_allclose(run_on(backend, qgen.attention, q, k, v, **options), true, atol=2e-3)


@pytest.mark.parametrize("backend", BACKENDS_SLOW_SIM)
@pytest.mark.parametrize("format", ["affine4_t16", pytest.param("rot4_m64", marks=SLOW)])
def test_skipping_over_pages_of_packed_requests(backend, format):
    _, k, v = make_qkv(k=format, v="affine8_g32", batch=3, heads=(2, 1), lengths=(1, 448), dims=(32, 32))
    k, v, table = to_pages(k, v, 64)
    assert_matches_reference(
        backend, normal(0, (152, 2, 32), "float16"), k, v, page_table=table, seq_lens=[448, 301, 90], causal=True,
        cu_seqlens_q=[0, 1, 150, 152], mask_mod=documents, params={"document": np.arange(448) // 170},
    )  # fmt: skip
