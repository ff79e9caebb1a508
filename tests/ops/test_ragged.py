"""Batches of unequal requests, as an engine sends them: padded, packed, and now and then malformed."""

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.reference.accuracy import BOUNDS, relative_error
from qgen.runtime.simulated import SimulatedBackend, counting
from tests.golden_cases import assert_same_bytes
from tests.support import BACKENDS, assert_matches_reference, make_qkv, normal, run_on, to_pages

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
# With few queries, each reaches another CUDA kernel: decode, prefill and general.
KERNELS = {"few": ("float16", 4), "many": ("bfloat16", 40), "float32": ("float32", 4)}
each_kernel = pytest.mark.parametrize("kernel", KERNELS)
quick_kernels = pytest.mark.parametrize("kernel", ["few", "many", pytest.param("float32", marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def set_processors(monkeypatch):
    """With so few, one block takes several requests, and one request several blocks."""

    def choose(count):
        monkeypatch.setattr(SimulatedBackend, "processors", count)
        monkeypatch.setenv("QGEN_NUM_THREADS", str(count))

    choose(2)
    return choose


class Packed:
    """Paged requests with the given numbers of queries, and `spare` more rows of q. Each ends where its keys do."""

    def __init__(self, kernel, queries, lengths, spare=0):
        self.dtype, heads = KERNELS[kernel]
        _, k, v = make_qkv(self.dtype, batch=len(queries), heads=(2, 2), lengths=(0, -(-max(lengths) // 16) * 16))
        *self.pools, table = to_pages(k, v, 16)
        self.starts = np.cumsum([0, *queries], dtype="i4")
        self.q = normal(1, (self.starts[-1] + spare, 2 * heads, 64), self.dtype)
        self.options = {"page_table": table, "seq_lens": np.array(lengths, "i4"), "causal": True, "return_lse": True}

    def run(self, backend, **options):
        options = self.options | {"cu_seqlens_q": self.starts} | options
        return run_on(backend, qgen.attention, self.q, *self.pools, **options)

    def assert_right(self, result, rows, **options):
        owned = self.q[: self.starts[-1]]
        true_out, true_lse = reference.attention(owned, *self.pools, cu_seqlens_q=self.starts, **self.options | options)
        assert relative_error(result[0][rows], true_out[rows]) <= BOUNDS[self.dtype]
        np.testing.assert_allclose(result[1][rows], true_lse[rows], atol=4 * BOUNDS[self.dtype])


def run_unchecked(backend, monkeypatch, batch, **options):
    """What a GPU gives for arrays that the host cannot see. The CPU must refuse them, and then there is no result."""
    if backend == "cpu":
        with pytest.raises(qgen.QgenError):
            batch.run(backend, **options)
        return None
    monkeypatch.setattr("qgen.arrays.indices.check_contents", lambda *_, **__: None)
    return batch.run(backend, **options)


@each_kernel
def test_one_long_request_among_short_ones(backend, kernel):
    batch = Packed(kernel, [1] * 7, [30, 0, 1100, 1, 17, 0, 300])
    with counting() as launches:
        result = batch.run(backend, max_query_len=1)
    batch.assert_right(result, np.s_[:])
    assert len(launches) == (backend == "sim")


@pytest.mark.parametrize("options", [{}, {"window": 300, "kv_start": [0, 450, 3, 0]}])
def test_unequal_lengths_without_pages(backend, options):
    tensors = make_qkv(batch=4, heads=(8, 2), lengths=(3, 900))
    with counting() as launches:
        assert_matches_reference(backend, *tensors, seq_lens=[900, 700, 3, 0], causal=True, **options)
    assert len(launches) == (backend == "sim")


@quick_kernels
def test_prefill_and_decode_together_with_padding(backend, kernel):
    batch, sinks = (
        Packed(kernel, [1, 0, 9, 1, 0, 2], [600, 40, 530, 0, 0, 70], spare=3),
        normal(0, 2 * KERNELS[kernel][1]),
    )
    with counting() as launches:
        out, lse = batch.run(backend, sinks=sinks)
    batch.assert_right((out, lse), np.s_[:13], sinks=sinks)
    assert (out[13:] == 0).all() and (lse[13:] == -np.inf).all() and len(out) == 16
    assert len(launches) == 2 * (backend == "sim")


@pytest.mark.parametrize("rows", [2, 40])
def test_rows_with_no_request_at_all(backend, rows):
    batch = Packed("few", [1], [16], spare=rows - 1)
    nobody = {name: batch.options[name][:0] for name in ("page_table", "seq_lens")}
    out, lse = batch.run(backend, cu_seqlens_q=batch.starts[:1], **nobody)
    assert len(out) == rows and (out == 0).all() and (lse == -np.inf).all()


def test_more_requests_than_a_block_has_threads(backend):
    queries = [int(request % 37 == 0) for request in range(300)]
    batch = Packed("few", queries, [1 + request % 32 for request in range(300)])
    batch.assert_right(batch.run(backend, max_query_len=1), np.s_[:])


@each_kernel
@pytest.mark.parametrize("promise", [1, 17])
def test_a_broken_promise_spoils_its_own_request(backend, monkeypatch, kernel, promise):
    batch = Packed(kernel, [1, 19, promise], [300, 40, 30])
    if result := run_unchecked(backend, monkeypatch, batch, max_query_len=promise):
        assert all(np.isnan(each[1:20]).all() for each in result)
        batch.assert_right(result, [0, *range(20, 20 + promise)])


@pytest.mark.parametrize("promise", [None, 6])
@pytest.mark.parametrize(
    ("starts", "right_rows"),
    [([0, 6, 3, 9], 6), ([0, 6, 7, 10], 7), ([0, -1, 7, 9], 0), ([1, 6, 7, 9], 0), ([0, 6, 2**31 - 1, 0], 6)],
)
def test_rows_are_nan_from_where_cu_seqlens_q_goes_wrong(backend, monkeypatch, starts, right_rows, promise):
    batch = Packed("few", [6, 1, 2], [40, 30, 20])
    if result := run_unchecked(backend, monkeypatch, batch, cu_seqlens_q=np.array(starts, "i4"), max_query_len=promise):
        assert all(np.isnan(each[right_rows:]).all() for each in result)
        if right_rows:
            batch.assert_right(result, np.s_[:right_rows])


@quick_kernels
@pytest.mark.parametrize("page", [-1, 2**32 + 3])
def test_a_bad_page_in_one_split_spoils_its_own_request(backend, monkeypatch, kernel, page):
    batch = Packed(kernel, [1, 1], [800, 40])
    table = batch.options["page_table"].astype("i8")
    table[0, 30] = page
    if result := run_unchecked(backend, monkeypatch, batch, page_table=table, max_query_len=1):
        assert np.isnan(result[0][0]).all()
        batch.assert_right(result, np.s_[1:])


@quick_kernels
def test_batch_invariance_holds_on_any_number_of_processors(backend, set_processors, kernel):
    batch, results = Packed(kernel, [1, 1, 1], [1030, 20, 1100]), []
    options = {"batch_invariant": True, "out_dtype": "float32", "max_query_len": 1}
    for processors, first in [(1, 1), (132, 0)]:
        set_processors(processors)
        lengths = batch.options["seq_lens"] * (np.arange(3) >= first)
        with counting() as launches:
            results.append(batch.run(backend, seq_lens=lengths, **options))
        assert len(launches) == (backend == "sim")
    batch.assert_right(results[1], np.s_[:])
    for ours, theirs in zip(*results, strict=True):
        assert_same_bytes(ours[1:], theirs[1:])
