"""What a call asks of a GPU: launches, streams, graphs and memory, counted by the stand-in."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.reference.accuracy import relative_error
from tests.support import captured, download, make_qkv, map_parts, normal, to_pages, upload

cupy = pytest.importorskip("cupy")


def on_gpu(value):
    return map_parts(value, upload)


def is_right(out, arguments):
    return relative_error(download(out), reference.attention(**map_parts(arguments, download))) < 2e-3


def decode_arguments(dtype="float16", *, paged=False, ragged=False, packed=False):
    q, k, v = make_qkv(dtype, batch=3, lengths=(1, 704))
    arguments = {"q": q, "k": k, "v": v}
    if ragged or paged:
        arguments["seq_lens"] = np.array([700, 0, 33] if ragged else [704] * 3, "i4")
    if paged:
        arguments["k"], arguments["v"], arguments["page_table"] = to_pages(k, v, 16)
    if packed:
        arguments |= {"q": q[:, :, 0], "cu_seqlens_q": np.array([0, 1, 1, 2], "i4"), "max_query_len": 1}
    return on_gpu(arguments)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("kind", ["", "ragged", "paged", "paged ragged", "paged ragged packed"])
def test_decode_is_one_launch_and_nothing_else(standin, dtype, kind):
    arguments = decode_arguments(dtype, **dict.fromkeys(kind.split(), True))
    standin.take()
    out = qgen.attention(**arguments)
    assert standin.take() | {"mallocs": 0} == {"launches": 1, "mallocs": 0}
    call = qgen.prepare(**arguments)
    assert "launches" not in standin.take()
    again = call()
    assert standin.take() == {"launches": 1}
    assert is_right(out, arguments) and (download(again) == download(out)).all()


def test_a_batch_that_mixes_prefill_and_decode_is_two_launches(standin):
    arguments = decode_arguments(paged=True)
    arguments |= on_gpu({"q": normal(0, (45, 4, 64), "float16"), "cu_seqlens_q": np.array([0, 1, 41, 42])})
    standin.take()
    out = qgen.attention(**arguments, causal=True)
    assert standin.take() | {"mallocs": 0} == {"launches": 2, "mallocs": 0}
    assert is_right(out, arguments | {"causal": True})


def test_a_growing_cache_is_planned_only_when_it_doubles(standin, monkeypatch):
    standin.simulates, planned, plan = False, [], qgen.ops.attention.plan_attention
    monkeypatch.setattr("qgen.ops.attention.plan_attention", lambda *given: planned.append(1) or plan(*given))
    q, k, v = on_gpu(make_qkv(lengths=(1, 1024)))
    for keys in range(257, 1025):
        qgen.attention(q, k[:, :, :keys], v[:, :, :keys], scale=1 / keys)
    assert len(planned) == 2


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_graph_sees_new_queries_lengths_and_pages_and_owns_its_memory(any_gpu, is_prepared):
    arguments = decode_arguments(paged=True, ragged=True, packed=True)
    arguments["sinks"] = upload(np.arange(4, dtype="i1"))  # This one needs a converted copy.
    qgen.attention(**arguments)
    call = qgen.prepare(**arguments) if is_prepared else lambda: qgen.attention(**arguments, return_lse=True)[0]
    replay, out, stream = captured(call)
    gc.collect()
    with stream:  # Pools keep what is freed for the stream that it was allocated on.
        others = [upload(np.full(size, 7, "u1")) for size in (16, 400, 4000, 9000, 30000) for _ in range(4)]
    for seed, lengths, starts in ((1, [700, 0, 33], [0, 1, 1, 2]), (2, [1, 704, 650], [0, 1, 2, 3])):
        for name, values in (
            ("q", normal(seed, (3, 4, 64), "float16")),
            ("seq_lens", np.array(lengths, "i4")),
            ("cu_seqlens_q", np.array(starts, "i4")),
            ("page_table", np.roll(download(arguments["page_table"]), 5)),
        ):
            arguments[name].set(values)
        replay()
        assert is_right(out, arguments)
    assert all((download(other) == 7).all() for other in others)


@pytest.mark.parametrize("option", ["mask", "key_blocks"])
def test_a_graph_skips_what_a_new_mask_or_list_hides(any_gpu, option):
    blocks = np.array([[3, 40, -1], [41, 0, 17]], "i4")
    masks = (blocks[..., None] == np.arange(704) // 16).any(axis=1)
    first, second = masks if option == "mask" else blocks.reshape(2, 1, 1, 1, 3)
    arguments = decode_arguments() | {option: upload(first)} | ({} if option == "mask" else {"block_size": (1, 16)})
    assert is_right(qgen.attention(**arguments), arguments)
    replay, out, _ = captured(lambda: qgen.attention(**arguments))
    arguments[option].set(second)
    replay()
    assert is_right(out, arguments)


@pytest.mark.parametrize("option", [{"seq_lens": [9]}, {"seq_lens": np.array([9])}, {"bias": 0.5}], ids=str)
def test_the_hosts_data_cannot_be_captured_unless_it_was_prepared(any_gpu, option):
    tensors = on_gpu(make_qkv())
    expected, call = download(qgen.attention(*tensors, **option)), qgen.prepare(*tensors, **option)
    with pytest.raises(qgen.QgenError, match=r"qgen\.prepare"):
        captured(lambda: qgen.attention(*tensors, **option))
    if any(isinstance(value, np.ndarray) for value in option.values()):  # It could change, so each call sends it.
        with pytest.raises(qgen.QgenError, match="put arrays whose contents will change on the GPU"):
            captured(call)
    else:
        replay, out, _ = captured(call)
        replay()
        np.testing.assert_array_equal(download(out), expected)


def test_a_prepared_call_sends_lists_once_and_host_arrays_each_time(standin):
    q, k, v = on_gpu(make_qkv())
    call = qgen.prepare(q, k, v, kv_start=[3], seq_lens=(lengths := np.array([70])))
    standin.take()
    lengths[0] = 20
    out = call(kv_start=upload(np.array([5])))
    assert standin.take() | {"mallocs": 0} == {"launches": 1, "uploads": 2, "mallocs": 0}  # One is the test's own.
    assert is_right(out, {"q": q, "k": k, "v": v, "seq_lens": [20], "kv_start": [5]})
    with pytest.raises(qgen.QgenError, match=r"kv_start is .* on the host; .* on GPU 0, where its list was sent"):
        call(kv_start=[5])


def test_a_page_table_on_the_host_is_checked_against_a_list_of_lengths(standin):
    arguments = decode_arguments(paged=True)
    call = qgen.prepare(**arguments | {"page_table": (table := download(arguments["page_table"])), "seq_lens": [9] * 3})
    table[1, 0] = 9999
    with pytest.raises(qgen.QgenError, match=r"page_table\[1, 0\] is 9999"):
        call()


def test_preparing_waits_for_the_launches_whose_scratch_memory_it_inherits(standin):
    arguments = decode_arguments()
    qgen.attention(**arguments)
    standin.take()
    qgen.prepare(**arguments)
    assert standin.take() == {"syncs": 1}


def workspace_of(launch):
    offsets = qgen.prepare(**decode_arguments())._call.executable.loaded.offsets
    return int.from_bytes(launch.parameters[offsets["workspace"] :][:8], "little")


def test_two_streams_share_no_scratch_memory(standin):
    arguments, streams = decode_arguments(), [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    standin.launches.clear()
    for stream in streams * 2:
        with stream:
            qgen.attention(**arguments)
    launches = standin.launches[:]
    first, second = ({workspace_of(each) for each in launches if each.stream == stream.ptr} for stream in streams)
    assert first and second and 0 not in first and not first & second


def test_many_threads_share_no_scratch_memory(standin, monkeypatch):
    """All of them are held between binding and launching, on one stream."""
    arguments, together, workspaces = decode_arguments(), threading.Barrier(4), []
    expected, run, turn = (
        download(qgen.attention(**arguments)),
        qgen.runtime.executable.Executable.run,
        threading.Lock(),
    )

    def run_together(executable):
        workspaces.append(executable.views[-1].extent)
        together.wait(30)
        with turn:
            run(executable)

    monkeypatch.setattr(qgen.runtime.executable.Executable, "run", run_together)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda _: qgen.attention(**arguments), range(4)))
    assert all((download(out) == expected).all() for out in outs)
    edges = [edge for extent in sorted(workspaces) for edge in extent]
    assert len(edges) == 8 and edges == sorted(edges)


def scattered(array):
    return array.repeat(2, -1)[..., ::2]


def test_copies_go_to_the_stream_of_q(standin, standin_torch):
    torch, (q, k, v) = standin_torch, make_qkv(k="float16")
    as_tensor = {name: torch.from_numpy(array).cuda() for name, array in (("q", q), ("k", k.repeat(2, -1)))}
    cupy_q, cupy_k, cupy_v, cupy_out = on_gpu((q, scattered(k), v, scattered(np.empty_like(q))))
    mine, side = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    for given, stream in (((as_tensor["q"], cupy_k), side.cuda_stream), ((cupy_q, as_tensor["k"][..., ::2]), mine.ptr)):
        mine.use()
        standin.launches.clear()
        with torch.cuda.stream(side):
            qgen.attention(*given, cupy_v, seq_lens=[60], out=cupy_out)
        assert [launch.stream for launch in standin.launches] == [stream] * 3
        assert cupy.cuda.get_current_stream() is mine
        assert relative_error(download(cupy_out), reference.attention(q, k, v, seq_lens=[60])) < 2e-3


def test_pytorch_tensors_and_the_operator_take_one_launch(standin, standin_torch):
    from qgen.integrations.torch import attention as operator

    torch, (q, k, v) = standin_torch, make_qkv(k="float16", batch=2, lengths=(1, 700))
    packed = {"q": q[:, :, 0], "k": k, "v": v, "cu_seqlens_q": np.array([0, 1, 1])}
    tensors = map_parts(packed, lambda array: torch.from_numpy(array).cuda())
    call = qgen.prepare(**tensors, max_query_len=1)
    for attend in (qgen.attention, operator, lambda **_: call()):
        standin.take()
        out = attend(**tensors, max_query_len=1)
        assert standin.take() | {"mallocs": 0} == {"launches": 1, "mallocs": 0}
        assert out.is_cuda and relative_error(out.cpu(), reference.attention(**packed)) < 2e-3
    assert cupy.get_default_memory_pool().total_bytes() == 0


@pytest.mark.parametrize("current", [1, 2])
def test_arrays_on_another_gpu_leave_gpu_0_alone(standin_gpu, current):
    with standin_gpu(devices=3, sms=2) as gpu:
        cupy.cuda.Device(1).use()
        q, k, v = on_gpu(map_parts(make_qkv(), scattered))
        cupy.cuda.Device(current).use()
        gpu.selected = ()
        out, lse = qgen.attention(q, k, v, seq_lens=[9], return_lse=True)
        results = [qgen.prepare(q, k, v, seq_lens=[9])(), qgen.merge([out], [lse])[0]]
        results.append(qgen.dequantize(qgen.quantize(out, "q8_0")))
        cache = qgen.KVCache("8bit", 1, 4, 64, device="cuda:1")
        results.append(cache.attend(out, out, out))
        assert 0 not in gpu.selected and cupy.cuda.runtime.getDevice() == current
        assert {launch.device for launch in gpu.launches} == {result.device.id for result in results} == {1}
        cupy.cuda.Device(1).use()
        assert all(relative_error(download(result), download(out)) < 1e-2 for result in results)


def test_float8_codes_that_need_a_copy(any_gpu):
    q, k, v = make_qkv(k="fp8_e4m3")
    as_float8 = [
        qgen.QTensor("fp8_e4m3", upload(scattered(each.codes)).view(qgen.ir.dtypes.NUMPY["float8_e4m3fn"]))
        for each in (k, v)
    ]
    assert relative_error(download(qgen.attention(upload(q), *as_float8)), reference.attention(q, k, v)) < 2e-3
    qgen.quantize(qgen.dequantize(as_float8[1]), "fp8_e4m3", out=as_float8[0])
    np.testing.assert_array_equal(download(qgen.dequantize(as_float8[0])), reference.dequantize(v))


def test_elements_that_lie_askew(any_gpu):
    def askew(array):
        moved = np.empty(array.nbytes + 1, "u1")[1:].view(array.dtype).reshape(array.shape)
        moved[...] = array
        return moved

    arguments = dict(zip("qkv", make_qkv(), strict=True)) | {"seq_lens": np.array([60], "i2"), "bias": normal(0, 70)}
    out = qgen.attention(**on_gpu(map_parts(arguments, askew)))
    assert relative_error(download(out), reference.attention(**arguments)) < 2e-3
