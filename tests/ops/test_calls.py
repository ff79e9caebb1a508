"""The ways of calling attention, and what each mistake is told."""

import logging
import tracemalloc

import numpy as np
import pytest
import torch

import qgen
from qgen import reference
from qgen.reference.accuracy import relative_error
from tests.support import assert_matches_reference, make_qkv, needs_nvrtc, normal, to_pages

Q, K, V = make_qkv(batch=2)
PAGED_K, PAGED_V, TABLE = to_pages(K[:, :, :64], V[:, :, :64], 16)
PAGED = {"k": PAGED_K, "v": PAGED_V, "page_table": TABLE, "seq_lens": np.array([64, 3])}
SPEC = qgen.AttentionSpec(head_dim=64, gqa=4, k_format="affine4_g64", v_format="affine4_g64", softcap=True)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"q": Q[0]}, ValueError, r"q has shape \(4, 1, 64\)"),
        ({"q": Q.astype("f8")}, TypeError, "float64"),
        ({"q": Q[..., :32]}, ValueError, "head size 64 but q has 32"),
        ({"q": Q.tolist()}, TypeError, "q is a list"),
        ({"q": torch.ones(2, 4, 1, 64, requires_grad=True)}, ValueError, "inference only"),
        ({"q": normal(0, (1, 5, 1, 8)), **dict.fromkeys("kv", normal(0, (1, 2, 3, 8)))}, ValueError, "5 heads"),
        ({name: np.zeros((1, 1, 1, 1025), "f2") for name in "qkv"}, ValueError, "head_dim is 1025.* to 1024"),
        ({name: np.broadcast_to(Q[:1, :1], (1, 1, 2**30 + 1, 64)) for name in "qkv"}, ValueError, r"at most 2\*\*30"),
        ({"k": K.codes}, TypeError, "k has dtype uint32"),
        ({"v": V[:, :, :9]}, ValueError, "must agree"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"softcap": -1}, ValueError, "softcap"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"causal": None}, TypeError, "causal"),
        ({"seq_lens": [1, 71]}, ValueError, r"seq_lens\[1\] is 71"),
        ({"seq_lens": [1.0, 2.0]}, TypeError, "seq_lens has dtype"),
        ({"kv_start": [-1, 0]}, ValueError, r"kv_start\[0\] is -1"),
        ({"q_offset": [0, 2**62]}, ValueError, r"q_offset\[1\]"),
        ({"mask": np.ones(70)}, TypeError, "pass an additive mask as bias"),
        ({"bias": np.ones(69)}, ValueError, "must broadcast"),
        ({"sinks": np.ones(3)}, ValueError, "one for each query head"),
        ({"return_weights": True}, ValueError, "'last'"),
        ({"out": np.empty((2, 4, 1, 64), "f4")}, TypeError, "out has dtype"),
        ({"out": np.broadcast_to(Q[0], Q.shape)}, ValueError, "read-only"),
        ({"backend": "gpu"}, ValueError, "'cpu', 'cuda', 'sim'"),
        (PAGED | {"seq_lens": None}, ValueError, "needs seq_lens"),
        (PAGED | {"page_table": TABLE + 9}, ValueError, r"page_table\[0, \d\]"),
        ({"q": Q[:, :, 0], "cu_seqlens_q": [0, 2, 1]}, ValueError, "never fall"),
        ({"q": Q[:, :, 0], "cu_seqlens_q": [0, 1, 2], "return_weights": "all"}, ValueError, "do not go with"),
        ({"q": Q.repeat(3, 2), "max_query_len": 2}, ValueError, "3 queries for each request; max_query_len is 2"),
        ({"max_query_len": 1.0}, TypeError, "max_query_len is 1.0"),
        ({"seqlens": None}, TypeError, "no argument 'seqlens'; the nearest are .*seq_lens"),
        ({"score_mod": lambda s, b, h, q, k: s if q > k else -s}, TypeError, "np.where"),
        ({"score_mod": lambda s, b, h, q, k: np.cumsum(s)}, TypeError, "cumsum"),
        ({"score_mod": lambda s, b, h, q, k: sum(s * i for i in range(2000))}, TypeError, "1024"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "must return a bool"),
        ({"mask_mod": lambda b, h, q, k, doc: doc[k] > 0}, ValueError, "'doc', which is not in params"),
    ],
)  # fmt: skip
def test_mistakes_are_named(arguments, kind, message):
    with pytest.raises(qgen.QgenError, match=message) as caught:
        qgen.attention(**{"q": Q, "k": K, "v": V} | arguments)
    assert isinstance(caught.value, kind)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qgen.quantize(Q, "affine4g64"), "nearest are affine4_g64"),
        (lambda: qgen.quantize(np.ones((2, 80), "f2"), "affine4_g32"), "groups that fit: affine4_g16"),
        (lambda: qgen.quantize(Q, "q4_0", tensor_scale=0), "tensor_scale"),
        (lambda: qgen.quantize(Q, "affine4_g64", out=K), "out has shape"),
        (lambda: qgen.dequantize(Q), "must be a QTensor"),
        (lambda: qgen.merge([Q], []), "as many"),
        (lambda: qgen.merge([Q, Q], [Q[..., 0], Q[0, ..., 0]]), r"lses\[1\] has shape"),
        (lambda: qgen.compile(SPEC, "sm_70"), "sm_75"),
        (lambda: qgen.compile(SPEC)(Q, K, V), "needs softcap"),
        (lambda: qgen.compile(SPEC)(Q, K, V, softcap=1, causal=True), "spec says False"),
        (lambda: qgen.compile(SPEC)(Q[:, :2], K, V, softcap=1), "gqa=2"),
        (lambda: qgen.compile(SPEC)(Q, K, V, cap=1), "no argument 'cap'"),
    ],
)
def test_other_calls_name_their_mistakes(call, message):
    with pytest.raises(qgen.QgenError, match=message):
        call()


def test_a_compiled_kernel_is_attention():
    kernel = qgen.compile(SPEC, "cpu")
    for cap in (1.0, 1.0, 5.0):
        np.testing.assert_array_equal(kernel(Q, K, V, softcap=cap), qgen.attention(Q, K, V, softcap=cap))
    assert "#include" not in kernel.source and "KERNEL int decode" in kernel.source


@needs_nvrtc
def test_a_kernel_compiles_for_a_gpu_that_is_not_here():
    assert "mma.sync" in qgen.compile(SPEC, "sm_90").source


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_repeated_call_sees_new_arrays_and_still_checks_them(kind):
    def attend(q, out=None, **changes):
        options = PAGED | changes
        return qgen.attention(kind(q), **options, return_lse=True, out=out if out is None else kind(out))

    for seed, lengths in enumerate(([64, 3], [64, 3], [0, 17])):
        q, options = normal(seed, Q.shape, "float16"), {"seq_lens": np.array(lengths)}
        expected = reference.attention(q, **PAGED | options)
        for out in (None, np.empty_like(q), q):
            result, lse = attend(q, out, **options)
            assert type(result) is type(lse) is type(kind(q)) and relative_error(result, expected) < 2e-3
    out = np.ones_like(Q)
    for changes in ({"seq_lens": np.array([65, 3])}, {"page_table": -TABLE}):
        with pytest.raises(qgen.QgenError, match=r"\[0"):
            attend(Q, out, **changes)
    assert (out == 1).all()


def test_no_params_may_be_spelt_in_any_way():
    for nothing in (None, {}, (), []):
        np.testing.assert_array_equal(qgen.attention(Q, K, V, params=nothing), qgen.attention(Q, K, V))


def test_a_changed_constant_changes_the_result():
    reach = [3]
    for reach[0] in (3, 9):
        assert_matches_reference("cpu", Q, K, V, mask_mod=lambda b, h, q_pos, kv_pos: q_pos - kv_pos < reach[0])


def test_a_params_name_and_index_are_harmless():
    def odd(score, b, h, q_pos, kv_pos, **params):
        return score + params["*/ #error\n"][kv_pos * 2**40 - 2**41]

    assert_matches_reference("cpu", Q, K, V, score_mod=odd, params={"*/ #error\n": np.array([1.0, -1.0])})


@pytest.mark.parametrize("backend", ["cpu", pytest.param("sim", marks=needs_nvrtc)])
def test_sweeping_sizes_compiles_nothing_new(backend, caplog, monkeypatch, tmp_path):
    def sweep(cases):
        for batch, kv_heads, q_len, keys, cap in cases:
            tensors = make_qkv(batch=batch, heads=(3 * kv_heads, kv_heads), lengths=(q_len, keys))
            qgen.attention(*tensors, softcap=cap, window=keys, scale=1 / cap, backend=backend)

    sweep([(1, 1, 1, 9, 1), (1, 1, 30, 9, 1)])
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path))
    with caplog.at_level(logging.INFO, "qgen"):
        sweep([(3, 2, 1, 700, 2), (1, 4, 1, 1, 3), (2, 1, 50, 133, 4)])
    assert not caplog.records


@pytest.mark.native
@pytest.mark.parametrize(("queries", "keys", "form"), [(1, 32768, None), (1024, 1024, "sum")])
def test_a_call_allocates_little_beyond_its_output(queries, keys, form):
    q, (k, v) = normal(0, (1, 8, queries, 64), "float16"), normal(1, (2, 1, keys, 2, 64), "float16").swapaxes(2, 3)
    qgen.attention(q[:, :, :40], k[:, :, :9], v[:, :, :9], return_weights=form)
    tracemalloc.start()
    qgen.attention(q, k, v, return_weights=form)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < q.nbytes + 200_000


@needs_nvrtc
def test_a_kernel_shows_its_ptx_and_sass(monkeypatch):
    kernel = qgen.compile(SPEC, "sm_90")
    assert ".entry decode(" in kernel.ptx and ".target sm_90" in kernel.ptx and "HMMA" in kernel.sass
    monkeypatch.setattr("importlib.metadata.files", lambda name: [])
    monkeypatch.setenv("PATH", "")
    with pytest.raises(qgen.QgenError, match="pip install nvidia-cuda-nvdisasm"):
        _ = kernel.sass


@pytest.mark.parametrize("name", ["ptx", "sass", "prefill_ptx", "prefill_sass"])
def test_a_cpu_kernel_has_no_ptx_or_sass(name):
    with pytest.raises(qgen.QgenError, match="'cpu' has no"):
        getattr(qgen.compile(SPEC), name)
