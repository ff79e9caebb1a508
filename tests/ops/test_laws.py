"""What must hold between calls, with no reference."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qgen
from qgen.reference.accuracy import relative_error
from tests.golden_cases import assert_same_bytes
from tests.strategies import seeds
from tests.support import BACKENDS, BACKENDS_SLOW_SIM, make_qkv, normal, run_on, to_pages

everywhere = pytest.mark.parametrize("backend", BACKENDS)
few = settings(max_examples=6)
queries = st.sampled_from([1, 3, 40])


def tensors(seed, q_len, kv_len, batch=1):
    return make_qkv("float16", "affine4_t16", "affine8_g32", batch=batch, lengths=(q_len, kv_len), seed=seed)


@few
@given(seed=seeds, q_len=queries, page_size=st.sampled_from([16, 48, 192]), length=st.integers(0, 384))
@pytest.mark.parametrize("backend", BACKENDS_SLOW_SIM)
def test_paged_equals_contiguous(backend, seed, q_len, page_size, length):
    q, k, v = tensors(seed, q_len, 384)
    *pools, table = to_pages(k, v, page_size, seed)
    paged = run_on(backend, qgen.attention, q, *pools, page_table=table, seq_lens=[length], causal=True)
    assert relative_error(paged, run_on(backend, qgen.attention, q, k, v, seq_lens=[length], causal=True)) < 1e-3


@few
@given(seed=seeds, q_len=queries, cuts=st.lists(st.integers(0, 12), max_size=10))
@everywhere
def test_split_and_merged_equals_whole(backend, seed, q_len, cuts):
    (q, k, v), edges = tensors(seed, q_len, 192), [0, *sorted(16 * cut for cut in cuts), 192]
    options = {"causal": True, "q_offset": 150, "return_lse": True}
    parts = []
    for a, b in itertools.pairwise(edges):
        own = {"kv_offset": a, "sinks": None if parts else normal(0, 4)}
        parts.append(run_on(backend, qgen.attention, q, k[:, :, a:b], v[:, :, a:b], **own, **options))
    whole = run_on(backend, qgen.attention, q, k, v, sinks=normal(0, 4), **options)
    for merged, expected in zip(run_on(backend, qgen.merge, *zip(*parts, strict=True)), whole, strict=True):
        assert relative_error(merged, expected) < 1e-3


@few
@given(seed=seeds, chunk=st.sampled_from([33, 4, 64]))
@everywhere
def test_chunked_prefill_equals_one_pass(backend, seed, chunk):
    q, k, v = tensors(seed, 70, 70)
    chunks = [
        run_on(backend, qgen.attention, q[:, :, a : a + chunk], k[:, :, : a + chunk], v[:, :, : a + chunk], causal=True)
        for a in range(0, 70, chunk)
    ]
    assert relative_error(np.concatenate(chunks, 2), run_on(backend, qgen.attention, q, k, v, causal=True)) < 1e-3


@few
@given(seed=seeds, q_len=queries, scale=st.sampled_from([0.1, 3.0]))
@pytest.mark.parametrize("backend", BACKENDS_SLOW_SIM)
def test_weights_sum_to_one_and_give_the_output(backend, seed, q_len, scale):
    q, k, v = tensors(seed, q_len, 150)
    (out, every), (_, last), (_, summed) = (
        run_on(backend, qgen.attention, q, k, v, causal=True, scale=scale, return_weights=form)
        for form in ("all", "last", "sum")
    )
    np.testing.assert_allclose(every.sum(axis=-1), 1, atol=1e-5)
    assert relative_error(out, every @ qgen.reference.dequantize(v, "float32")) < 2e-3 * max(1, 4 * scale)
    np.testing.assert_allclose(last, every[:, :, -1], atol=1e-5)
    np.testing.assert_allclose(summed, every.sum(axis=2), atol=1e-5)


@few
@given(
    seed=seeds, q_len=st.sampled_from([1, 3, 9]), length=st.sampled_from([2100, 1025, 40]), threads=st.integers(2, 9)
)
@everywhere
def test_a_request_is_the_same_in_any_batch(backend, seed, q_len, length, threads):
    q, k, v = make_qkv(batch=2, lengths=(q_len, 2200), seed=seed)
    options = {"causal": True, "batch_invariant": True, "out_dtype": "float32"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QGEN_NUM_THREADS", "1")
        alone = run_on(backend, qgen.attention, q[1:], k[1:, :, 7:length], v[1:, :, 7:length], **options)
        patch.setenv("QGEN_NUM_THREADS", str(threads))
        options |= {"seq_lens": [300, length], "kv_start": [0, 7]}
        assert_same_bytes(run_on(backend, qgen.attention, q, k, v, **options)[1:], alone)
        packed = np.concatenate([normal(0, (5, 4, 64), "float16"), q[1].swapaxes(0, 1)])
        ragged = run_on(backend, qgen.attention, packed, k, v, cu_seqlens_q=[0, 5, 5 + q_len], **options)
    assert_same_bytes(ragged[5:], alone[0].swapaxes(0, 1))
