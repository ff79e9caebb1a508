"""The CuPy launch code, over the stand-in for CUDA. Tests marked gpu run on a real one where there is one."""

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.arrays.libraries import CUPY_LIBRARY
from qgen.reference.accuracy import relative_error
from qgen.runtime import nvrtc
from tests.support import assert_matches_reference, download, make_qkv, map_parts, normal, run_on, to_pages, upload

cupy = pytest.importorskip("cupy")


@pytest.fixture(params=["standin", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "standin":
        request.getfixturevalue("standin")


@pytest.mark.parametrize("queries", [1, 40])
def test_attention(any_gpu, queries):
    tensors = make_qkv(lengths=(queries, 600))
    assert_matches_reference("cuda", *tensors, scale=2**-3, seq_lens=[590], sinks=[0, 1, 2, 3], return_weights="last")


def test_a_cache(any_gpu):
    q, k, v = (normal(seed, (1, 1, 40, 32), "float16") for seed in range(3))
    on_gpu, on_host = (
        qgen.KVCache(qgen.KVPolicy("affine4_t16", keep_first=2), 1, 1, 32, device=d) for d in ("cuda", "cpu")
    )
    for _ in range(2):
        out = download(on_gpu.attend(*map(upload, (q, k, v)), causal=True))
        assert relative_error(out, on_host.attend(q, k, v, causal=True)) < 2e-3
    np.testing.assert_array_equal(map_parts(on_gpu.dequantize(), download), on_host.dequantize())


def test_a_captured_graph_sees_new_values(any_gpu):
    q, k, v = (cupy.ones((1, 1, length, 64), "f2") for length in (1, 600, 600))
    out = qgen.attention(q, k, v)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        qgen.attention(q, k, v, out=out)
        stream.begin_capture()
        qgen.attention(q, k, v, out=out)
        graph = stream.end_capture()
        v[...] = 2
        graph.launch(stream)
        stream.synchronize()
    assert (out.get() == 2).all()


@pytest.mark.parametrize(("dtype", "queries"), [("float16", 1), ("float16", 40), ("float32", 1)])
def test_bad_indices_on_the_gpu_give_nan_for_their_request_alone(any_gpu, dtype, queries):
    q, k, v = make_qkv(dtype, batch=2, lengths=(queries, 64))
    *pools, table = to_pages(k, v, 16)
    good = {"page_table": table, "seq_lens": np.array([64, 64]), "kv_start": np.array([0, 0])}
    expected = reference.attention(q, *pools, **good)[1]
    for name, bad in [("seq_lens", 65), ("seq_lens", -1), ("kv_start", -9), ("page_table", 10), ("page_table", -1)]:
        broken = good[name].copy()
        broken.flat[0] = bad
        out = run_on("cuda", qgen.attention, q, *pools, **good | {name: broken})
        assert np.isnan(out[0]).all() and relative_error(out[1], expected) < 2e-3
    packed = np.ascontiguousarray(q.swapaxes(1, 2)).reshape(-1, 4, 64)
    starts = np.array([0, 2**31 - 1, 2 * queries], "i4")
    assert np.isnan(run_on("cuda", qgen.attention, packed, *pools, **good, cu_seqlens_q=starts)).all()


def test_launches_follow_the_callers_stream_and_never_wait(standin, monkeypatch):
    q, k, v = map_parts(make_qkv(lengths=(1, 600)), upload)
    standin.take()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        qgen.attention(q, k, v, seq_lens=[600])
    monkeypatch.setattr(CUPY_LIBRARY, "stream", lambda device: 1234)  # as PyTorch's would say
    qgen.dequantize(k)
    launched = [(each.entry, each.stream) for each in standin.launches]
    assert launched == [("decode", stream.ptr), ("dequantize", 1234)]
    assert "syncs" not in standin.take()


def test_the_simulator_compiles_with_cupys_options(standin, monkeypatch, tmp_path):
    seen, compile = [], cupy.cuda.compiler._NVRTCProgram.compile

    def noting(program, options=(), *rest):
        seen.extend(options)
        return compile(program, options, *rest)

    monkeypatch.setattr(cupy.cuda.compiler._NVRTCProgram, "compile", noting)
    cupy.RawModule(
        code=f'extern "C" __global__ void f() {{}}  // {tmp_path} {np.random.default_rng().random()}'
    ).compile()
    assert {option for option in seen if not option.startswith(("-I", "-arch"))} == set(nvrtc.CUPY_OPTIONS)


def test_arrays_in_the_wrong_place_are_refused(standin):
    q, k, v = make_qkv()
    with pytest.raises(qgen.QgenError, match="k is on the host but q is on GPU 0"):
        qgen.attention(upload(q), k, v)
    with pytest.raises(qgen.QgenError, match="takes CuPy arrays or CUDA tensors"):
        qgen.attention(q, k, v, backend="cuda")


@pytest.mark.gpu
def test_pages_past_four_gigabytes():
    pages = 2**32 // 2048 + 2
    pool = cupy.empty((pages, 1, 16, 64), "f2")
    pool[pages // 2], pool[pages - 1] = 7, 9
    q = cupy.zeros((1, 1, 1, 64), "f2")
    assert (qgen.attention(q, pool, pool, page_table=[[pages // 2, pages - 1]], seq_lens=[32]).get() == 8).all()


@pytest.fixture
def torch():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    return torch


@pytest.mark.gpu
def test_a_graph_on_pytorchs_side_stream(torch):
    q, k, v = (torch.ones((1, 1, length, 64), dtype=torch.bfloat16, device="cuda") for length in (1, 600, 600))
    qgen.attention(q, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = qgen.attention(q, k, v)
    v.fill_(2)
    graph.replay()
    assert out.is_cuda and (out == 2).all()


@pytest.mark.gpu
def test_a_cache_of_pytorch_tensors(request):
    torch = request.getfixturevalue("standin_torch" if request.config.getoption("--standin") else "torch")
    q, k, v = torch.randn((3, 2, 2, 300, 64), dtype=torch.bfloat16).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        cache = qgen.KVCache("4bit", 2, 2, 64, q.dtype, device=q.device)
        cache.append(k, v)
        out, (keys, values) = cache.attend(q, causal=True).float().cpu(), (each.cpu() for each in cache.dequantize())
        assert relative_error(out, reference.attention(q.cpu(), keys, values, causal=True)) < 1e-2
