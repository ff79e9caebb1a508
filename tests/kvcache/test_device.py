"""What a cache asks of a GPU: launches, transfers, graphs and memory."""

import numpy as np
import pytest

import qgen
from qgen import KVCache, KVPolicy, reference
from qgen.kvcache.policy import PRESETS
from qgen.reference.accuracy import relative_error
from tests.support import captured, download, normal, upload

cupy = pytest.importorskip("cupy")

POLICY = KVPolicy("affine4_t16", "affine4_g32", keep_first=3, keep_recent=5)


def tokens(seed, count, batch=2, heads=1, dim=32):
    return normal(seed, (batch, heads, count, dim), "float16")


def make(policy=POLICY, device="cuda"):
    cache, move = KVCache(policy, 2, 1, 32, device=device), upload if device == "cuda" else np.array
    cache.append(move(tokens(0, 60)), move(tokens(1, 60)), lengths=[60, 21])
    return cache


def step_arrays():
    return [upload(tokens(seed, 1, heads=heads)) for seed, heads in ((2, 2), (3, 1), (4, 1))]


def assert_same_tokens(cache, other):
    for ours, theirs in zip(cache.dequantize(), other.dequantize(), strict=True):
        np.testing.assert_array_equal(
            *(each if isinstance(each, np.ndarray) else each.get() for each in (ours, theirs))
        )


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in ("4bit-rot", "2bit-rot", "2bit", "k8v4") else name
        for name in PRESETS
    ],
)
def test_a_step_within_the_reserve_is_two_launches_and_nothing_else(standin, preset):
    standin.simulates = False
    cache, prompt = KVCache(preset, 2, 1, 64, device="cuda"), upload(tokens(0, 400, dim=64))
    q, k = upload(tokens(1, 1, heads=4, dim=64)), upload(tokens(2, 1, dim=64))
    cache.append(prompt, prompt, lengths=[400, 333])
    cache.reserve(300)
    step = cache.prepare(q, k, k, causal=True)
    cache.attend(q, k, k, causal=True)
    for cropped in (0, 3, 170):
        cache.crop(cropped)
        cupy.empty(2**20, "u1")  # A crop may have taken the block that the pool had for a step's result.
        standin.take()
        for _ in range(45):
            cache.attend(q, k, k, causal=True), step()
        assert cache.seq_lens[0] - cache.seq_lens[1] == 67
        assert standin.take() == {"launches": 2 * 90}


def test_a_packed_step_needs_nothing_from_the_gpu(standin):
    cache, twin = make(), make(device="cpu")
    cache.reserve(9)
    arrays, starts = [download(each)[:, :, 0] for each in step_arrays()], np.array([0, 0, 1])
    on_gpu = [upload(each) for each in (*arrays, starts)]
    standin.take()
    out = cache.attend(*on_gpu[:3], cu_seqlens_q=on_gpu[3], max_query_len=1)
    assert standin.take() | {"mallocs": 0} == {"launches": 2, "mallocs": 0}
    assert relative_error(download(out), twin.attend(*arrays, cu_seqlens_q=starts)) < 2e-3
    assert cache.seq_lens.tolist() == [60, 22]

    on_gpu[3].set(np.array([0, 2, 1]))
    assert np.isnan(download(cache.attend(*on_gpu[:3], cu_seqlens_q=on_gpu[3], max_query_len=1))).all()
    with pytest.raises(qgen.QgenError, match="bad lengths on the GPU"):
        cache.attend(*step_arrays())
    assert cache.seq_lens.tolist() == [60, 22]
    assert_same_tokens(cache, twin)


@pytest.mark.parametrize(
    ("steps", "is_prepared"), [(14, False), (14, True), pytest.param(200, True, marks=pytest.mark.slow)]
)
def test_a_replayed_step_gives_what_eager_steps_give(any_gpu, steps, is_prepared):
    """Even the short runs quantize a block and fill a page."""
    cache, arrays = make(), step_arrays()
    cache.reserve(steps)
    twin, start = cache.copy(), cache.seq_lens
    twin.copy().attend(*arrays, causal=True)
    step = cache.prepare(*arrays, causal=True) if is_prepared else lambda: cache.attend(*arrays, causal=True)
    replay, out, _ = captured(step)
    assert (cache.seq_lens == start).all()
    for t in range(steps):
        for at, array in enumerate(arrays):
            array.set(normal(3 * t + at, array.shape, "float16"))
        replay()
        np.testing.assert_array_equal(download(out), download(twin.attend(*arrays, causal=True)))
    assert (cache.seq_lens == start + steps).all()
    assert_same_tokens(cache, twin)


@pytest.mark.parametrize("option", ["key_blocks", pytest.param("mask_mod", marks=pytest.mark.slow)])
def test_a_replayed_sparse_step_sees_the_keys_that_it_appends(any_gpu, option):
    """The requests grow from 60 and 21 tokens, so each enters a listed block after the capture."""
    cache, arrays = make(), step_arrays()
    cache.reserve(6)
    if option == "key_blocks":
        blocks = np.array([8, 1, -1, 3, 7], np.int32).reshape(1, 1, 1, -1)
        options = {"key_blocks": upload(blocks), "block_size": (1, 8)}
        on_host = options | {"key_blocks": blocks}
    else:
        options = on_host = {"mask_mod": lambda b, h, q_pos, kv_pos: q_pos - kv_pos < 8}
    cache.copy().attend(*arrays, **options)
    replay, out, _ = captured(lambda: cache.attend(*arrays, **options))
    for step in range(6):
        arrays[2].set(tokens(10 + step, 1))
        # A step attends before it quantizes, so it sees the tokens as they were, and its own.
        k, v = (np.pad(download(each), [(0, 0), (0, 0), (0, 1), (0, 0)]) for each in cache.dequantize())
        ends = np.array([60, 21]) + step
        k[[0, 1], :, ends], v[[0, 1], :, ends] = (download(each)[:, :, 0] for each in arrays[1:])
        replay()
        expected = reference.attention(download(arrays[0]), k, v, seq_lens=ends + 1, **on_host)
        assert relative_error(download(out), expected) < 2e-3


def test_a_graph_sees_crops_and_stops_at_the_reserve(any_gpu):
    cache, twin, arrays = make(), make(device="cpu"), step_arrays()
    cache.append(*arrays[1:])
    cache = qgen.KVCache._restored(*cache._stored(), "cuda", None)  # It has no room to spare.
    twin.append(*map(download, arrays[1:]))
    cache.reserve(2)
    step = cache.prepare(*arrays)
    replay, out, _ = captured(step)
    replay(), twin.attend(*map(download, arrays))
    cache.crop(1), twin.crop(1)
    for _ in range(2):
        replay()
        assert relative_error(download(out), twin.attend(*map(download, arrays))) < 2e-3
    for _ in range(2):
        replay()
        assert np.isnan(download(out)).all()
    assert cache.seq_lens.tolist() == twin.seq_lens.tolist()
    with pytest.raises(qgen.QgenError, match="past the reserve"):
        cache.crop(0)
    assert_same_tokens(cache, twin)
    assert relative_error(download(cache.attend(*arrays)), twin.attend(*map(download, arrays))) < 2e-3


def test_only_steps_that_fit_can_be_captured(standin):
    cache, long = make(), upload(tokens(0, 200))
    for call in (lambda: cache.append(long, long), lambda: cache.crop(1), cache.dequantize, cache.copy):
        with pytest.raises(qgen.QgenError, match="while a CUDA graph is captured"):
            captured(call)
    assert_same_tokens(cache, make(device="cpu"))


@pytest.mark.parametrize("preset", ["4bit", "8bit"])
def test_a_growing_cache_holds_little_more_than_its_tokens(standin, preset):
    standin.simulates = False
    prompt, new = (cupy.empty((8, 8, count, 128), "f2") for count in (1024, 16))
    before, cache = standin.held, KVCache(preset, 8, 8, 128, device="cuda")
    cache.append(prompt, prompt)
    while cache.seq_lens[0] < 8192:
        cache.append(new, new)
        assert standin.held - before <= 1.3 * cache.nbytes
    exact, bits = (4 + 128 + 60, 4.5) if preset == "4bit" else (0, 8.5)
    assert cache.nbytes <= 1.15 * 8 * 8 * 2 * 128 * (2 * exact + (8192 - exact) * bits / 8)


@pytest.mark.parametrize("device", ["cuda", "torch.device"])
def test_a_pytorch_callers_cache_uses_its_allocator(standin_torch, device):
    torch, twin = standin_torch, KVCache(POLICY, 2, 1, 32)
    cache = KVCache(POLICY, 2, 1, 32, device=torch.device("cuda:0") if device == "torch.device" else device)
    cache.reserve(30)
    new = torch.from_numpy(tokens(0, 100)).cuda()
    cache.append(new, new), twin.append(tokens(0, 100), tokens(0, 100))
    state = cache._keeper.state
    assert all(isinstance(view.array, torch.Tensor) for view in (state.header, *state.arrays))
    np.testing.assert_array_equal(cache.dequantize()[0].cpu(), twin.dequantize()[0])


def test_a_saved_cache_moves_between_devices(any_gpu, tmp_path):
    on_host, q = make(device="cpu"), tokens(5, 1)
    on_host.save(tmp_path / "there")
    on_gpu = KVCache.load(tmp_path / "there", "cuda")
    out = download(on_gpu.attend(upload(q)))
    assert relative_error(out, reference.attention(q, *on_host.dequantize(), seq_lens=[60, 21])) < 2e-3
    on_gpu.reorder([1, 0, 0]), on_host.reorder([1, 0, 0])
    on_gpu.save(tmp_path / "back")
    assert_same_tokens(KVCache.load(tmp_path / "back"), on_host)
