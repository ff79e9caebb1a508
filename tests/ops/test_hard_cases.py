"""Faults that other attention kernels have had. Unless a test says otherwise, q is 0, so weights are uniform."""

import mmap

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.codegen.attention import plan_attention
from qgen.codegen.variant import Problem, variant_of
from qgen.ir.dtypes import NUMPY
from qgen.ir.target import Target
from tests.strategies import new_format
from tests.support import BACKENDS, HOST_BACKENDS, assert_matches_reference, make_qkv, map_parts, run_on

# Each reaches another kernel: decode, prefill, and float32's.
KERNELS = {"few": ("float16", 1), "many": ("bfloat16", 40), "float32": ("float32", 1)}


class Rig:
    def __init__(self, backend, dtype, heads):
        self.backend, self.dtype, self.heads = backend, NUMPY[dtype], heads

    def tokens(self, values):
        """[1, 1, tokens, 64], in which each token is one value throughout."""
        return np.array(values, self.dtype)[None, None, :, None].repeat(64, 3)

    def __call__(self, v, k=None, q=(0,), scale=1, **options):
        """Each query's output, which must be the same in all heads and channels, and its LSE."""
        v = self.tokens(v) if isinstance(v, list) else v
        k = np.zeros(v.shape, self.dtype) if k is None else self.tokens(k) if isinstance(k, list) else k
        q = self.tokens(q).repeat(self.heads, 1).repeat(len(options.get("seq_lens", [0])), 0)
        out, lse = run_on(self.backend, qgen.attention, q, k, v, scale=scale, return_lse=True, **options)
        assert (out == out[:, :1, :, :1]).all()
        return pytest.approx(out[:, 0, :, 0].astype("f4").ravel().tolist(), rel=4e-3), lse[:, 0].ravel().tolist()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=KERNELS)
def attend(request, backend):
    return Rig(backend, *KERNELS[request.param])


def test_no_visible_key(attend):
    assert attend([1, 3], mask=np.zeros(2, bool)) == ([0], [-np.inf])
    out, lse = attend(attend.tokens([1, 3]).repeat(2, 0), seq_lens=[0, 2])
    assert out == [0, 2] and lse[0] == -np.inf
    assert attend([]) == ([0], [-np.inf])


def test_junk_past_the_length(attend):
    def junky(values):
        packed = reference.quantize(attend.tokens(values + [0] * 13), "affine4_g64")
        map_parts(packed, lambda part: (part.view("u1")[:, :, 3:].fill(0xFF), part)[1])
        return packed

    assert attend(junky([1, 2, 3]), junky([0, 0, 0]), seq_lens=[3], page_table=np.array([[0, -1, -1]]))[0] == [2]
    assert attend(junky([1, 2, 3]), junky([0, 0, 0]), seq_lens=[3])[0] == [2]


def test_nan_in_a_masked_key(attend):
    assert attend([1, 9, 3], k=[0, np.nan, 0], mask=np.array([True, False, True]))[0] == [2]


def test_causal_with_fewer_or_more_queries_than_keys(attend):
    assert attend([0, 1, 2, 3, 4], q=[0, 0], causal=True)[0] == [1.5, 2]
    assert attend([1, 3], q=[0, 0, 0], causal=True)[0] == [0, 1, 2]


def test_a_window_counts_the_query_itself(attend):
    assert attend([0, 1, 2, 3, 4], window=2)[0] == [3.5]


def test_the_softcap_comes_before_the_mask(attend):
    assert attend([0, 1], softcap=1, mask=np.array([True, False]))[0] == [0]


def test_empty_splits(attend):
    assert attend([5] + [7] * 2999, seq_lens=[1])[0] == [5]
    assert attend([7] * 2999 + [5], mask=np.arange(3000) == 2999)[0] == [5]


def test_merging_nothing(backend):
    nothing, none = np.full((2, 64), np.nan, "f4"), np.full(2, -np.inf, "f4")
    out, lse = run_on(backend, qgen.merge, [nothing, nothing], [none, none])
    assert not out.any() and (lse == -np.inf).all()


def test_a_sink_counts_once(attend):
    sinks = np.zeros(attend.heads)
    assert attend([1] * 512, window=1, sinks=sinks)[0] == [0.5]
    assert attend([1] * 3000, mask=np.arange(3000) == 1500, sinks=sinks)[0] == [0.5]
    assert attend([1], mask=np.zeros(1, bool), sinks=sinks + 2) == ([0], [2])


def test_scores_beyond_float16(attend):
    assert attend([1, 3], k=[40, 40], q=[40], scale=1 / 8)[0] == [2]


def test_any_kind_of_scalar(attend):
    results = [attend([1, 3], k=[0, 1 / 64], q=[1], scale=two)[1] for two in (2, 2.0, np.float32(2), np.float64(2))]
    assert results == [results[0]] * 4 and results[0] == pytest.approx([np.log(1 + np.e**2)], rel=1e-3)


@pytest.mark.native
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_offsets_past_32_bits(attend):
    page_bytes = 16 * 64 * attend.dtype.itemsize
    far = [2**31 // page_bytes + 1, 2**32 // page_bytes + 1]
    pool = np.frombuffer(mmap.mmap(-1, (far[1] + 1) * page_bytes), attend.dtype).reshape(-1, 1, 16, 64)
    pool[far[0]], pool[far[1]] = 7, 9
    assert attend(pool, pool, page_table=np.array([far], np.int32), seq_lens=[32])[0] == [8]


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (14, 2), (71, 1)])
def test_odd_ratios(backend, heads, kv_heads):
    v = np.arange(kv_heads, dtype="f2")[None, :, None, None] * np.ones((1, 1, 5, 64), "f2") + 1
    out = run_on(backend, qgen.attention, np.zeros((1, heads, 1, 64), "f2"), v, v)
    assert out[0, :, 0, 0].tolist() == [1 + h // (heads // kv_heads) for h in range(heads)]


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dim", [80, 100, 7])
def test_odd_head_sizes(backend, dim, queries):
    assert_matches_reference(backend, *make_qkv(k="float16", dims=(dim, dim), lengths=(queries, 70)))


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_a_lone_row_takes_several_records_at_a_step(element):
    format = new_format(element=element, block=32, scale="float16", layout="records")
    assert_matches_reference("cpu", *make_qkv(k=format, heads=(1, 1), dims=(128, 128)))


def test_strided_views(backend):
    q, k, v = make_qkv(k="float16", batch=2, lengths=(3, 70))
    expected = run_on(backend, qgen.attention, q, k[:1].repeat(2, 0), v)
    for view in (np.ascontiguousarray(q.swapaxes(1, 2)).swapaxes(1, 2), q.repeat(2, 3)[..., ::2]):
        out = run_on(backend, qgen.attention, view, np.broadcast_to(k[:1], k.shape), v)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.native
@pytest.mark.parametrize("backend", [each for each in BACKENDS if each == "cpu" or each.values == ("cuda",)])
def test_a_big_batch(backend):
    ones = np.ones((65536, 1, 1, 32), "f2")
    assert (run_on(backend, qgen.attention, ones, ones, ones) == 1).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("batch", "keys"), [(65536, 1), (1, 2**30)])
def test_a_big_grid_is_legal(dtype, batch, keys):
    variant = variant_of(qgen.AttentionSpec(head_dim=32, dtype=dtype, batch_invariant=True))
    plan = plan_attention(variant, Problem(batch, 2, 1, keys, 132, weights="last"), Target("sm_90"))
    assert 132 <= plan.main.grid[0] < 4096 and plan.launches[1].grid[0] == 2 * batch
    assert all(1 <= x < 2**31 and 1 <= y <= 65535 and z == 1 for x, y, z in (each.grid for each in plan.launches))


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
@pytest.mark.parametrize("form", ["last", "sum", "all"])
def test_nothing_to_do(backend, shape, form):
    assert_matches_reference(backend, *make_qkv(batch=shape[0], lengths=shape[1:]), return_weights=form)
