import copy
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

import qgen
from qgen import KVCache, KVPolicy, reference
from qgen.kvcache.place import Place
from qgen.reference.accuracy import relative_error
from tests.support import HOST_BACKENDS, normal

POLICY = KVPolicy("affine4_t16", "affine4_g32", keep_first=3, keep_recent=5)


def tokens(seed, count, batch=2, heads=2, dim=32):
    return normal(seed, (batch, heads, count, dim), "float16")


@pytest.fixture
def cache():
    """It has first tokens, two sealed runs and recent tokens, of different lengths in its two requests."""
    cache = KVCache(POLICY, 2, 2, 32)
    cache.append(tokens(0, 60), tokens(1, 60), lengths=[60, 45])
    cache.crop(18)
    cache.append(tokens(2, 30), tokens(3, 30))
    return cache


@pytest.mark.parametrize(
    ("name", "head_dim", "policy"),
    [
        ("8bit", 128, KVPolicy("affine8_g64")),
        ("k8v4", 96, KVPolicy("affine8_g32", "affine4_g32")),
        ("4bit", 80, KVPolicy("affine4_t64", "affine4_g16", 4, 128)),
        ("2bit", 64, KVPolicy("affine2_t32", "affine2_g64", 4, 128)),
        ("q8_0", 64, KVPolicy("q8_0", "q8_0")),
    ],
)
def test_presets(name, head_dim, policy):
    assert KVCache(name, 1, 1, head_dim).policy == policy


def test_a_sealed_token_never_drifts():
    cache, k, v = KVCache("4bit", 1, 1, 64), tokens(0, 2000, 1, 1, 64), tokens(1, 2000, 1, 1, 64)
    for t in range(2000):
        cache.append(k[:, :, t : t + 1], v[:, :, t : t + 1])
    sealed = np.s_[:, :, 4 : 4 + 29 * 64]
    for stored, given, format in zip(cache.dequantize(), (k, v), ("affine4_t64", "affine4_g64"), strict=True):
        expected = given.astype("f4")
        expected[sealed] = reference.dequantize(reference.quantize(given[sealed], format), "float32")
        np.testing.assert_array_equal(stored, expected)


@pytest.mark.parametrize("step", [8000, 50])
def test_four_bits_take_a_third_of_sixteen(step):
    cache, new = KVCache("4bit", 1, 3, 64), tokens(0, step, 1, 3, 64)
    for _ in range(8000 // step):
        cache.append(new, new)
    assert 4.5 / 16 < cache.nbytes / (2 * 3 * 8000 * 64 * 2) <= 1 / 3


@pytest.mark.parametrize("window", [256, 6])
def test_a_sliding_window_frees_the_older_tokens(window):
    cache, sizes = KVCache("4bit", 1, 1, 64), []
    cache.append(tokens(0, 5000, 1, 1, 64), tokens(1, 5000, 1, 1, 64))
    whole = cache.nbytes
    for step in range(200):
        cache.keep_last(window)
        cache.append(tokens(step, 40, 1, 1, 64), tokens(step, 40, 1, 1, 64))
        sizes.append(cache.nbytes)
    assert max(sizes[50:]) <= max(sizes[:50]) < whole / 4


@pytest.mark.parametrize("form", ["last", "all", "sum"])
def test_attend_takes_attentions_options(cache, form):
    q, ends = tokens(4, 3, heads=4), cache.seq_lens
    options = {
        "mask": normal(5, (2, 1, 3, ends.max())) > -1, "bias": normal(6, (4, 1, ends.max())), "kv_start": [0, 7],
        "alibi_slopes": np.full(4, 0.01), "sinks": normal(7, 4), "kv_offset": 100, "out_dtype": "float32",
        "mask_mod": lambda b, h, q_pos, kv_pos: (kv_pos + b) % 7 > 0, "return_lse": True, "return_weights": form,
    }  # fmt: skip
    expected = reference.attention(q, *cache.dequantize(), seq_lens=ends, **options)
    for ours, theirs in zip(cache.attend(q, **options), expected, strict=True):
        assert relative_error(ours, theirs) < 2e-3


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("first", [2, 2**30])
def test_a_policy_may_keep_everything(backend, first):
    cache, q, k = (
        KVCache(KVPolicy(POLICY.k, POLICY.v, first, 2**30), 2, 2, 32, backend=backend),
        tokens(0, 1),
        tokens(1, 9),
    )
    cache.append(k, k)
    assert relative_error(cache.attend(q), reference.attention(q, k, k)) < 2e-3


def test_tensors_in_give_tensors_out():
    cache, (q, k, v) = KVCache("float16", 2, 2, 32, torch.float16), (torch.from_numpy(tokens(i, 9)) for i in range(3))
    out = torch.empty_like(q)
    assert cache.attend(q, k, v, causal=True, out=out) is out
    assert relative_error(out, reference.attention(q, k, v, causal=True)) < 2e-3
    cache.attend(q.numpy())
    assert torch.equal(cache.dequantize()[1], v.float())


def test_releasing_returns_the_memory(cache):
    cache.append(tokens(0, 2000), tokens(1, 2000))
    for t in range(4):
        cache.attend(tokens(t, 1), tokens(t + 4, 1), tokens(t + 8, 1))
    codes = weakref.ref(cache._keeper.state.chunks[-1].array)
    cache.release(0), cache.release(1)
    assert codes() is None and cache.nbytes < 50_000


@pytest.mark.parametrize("make", [KVCache.copy, copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_copy_goes_its_own_way(cache, make):
    cache.append(tokens(8, 1), tokens(8, 1))
    before, twin = cache.dequantize(), make(cache)
    twin.crop(1)
    twin.append(tokens(9, 1), tokens(9, 1))
    np.testing.assert_array_equal(cache.dequantize(), before)
    np.testing.assert_array_equal(twin.dequantize()[0][0, :, -1], tokens(9, 1)[0, :, 0])


@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_running_out_of_memory_leaves_the_cache_as_it_was(monkeypatch, failing_call):
    cache = KVCache(POLICY, 2, 2, 32)
    cache.reserve(10)
    cache.append(tokens(0, 10), tokens(1, 10))
    before, allocate, calls = (cache.dequantize(), cache.nbytes), Place.allocate, []

    def scarce(place, *shape):
        calls.append(shape)
        return allocate(place, *shape if len(calls) < failing_call else [2**60])

    with monkeypatch.context() as patch, pytest.raises(qgen.QgenError, match="the host has no room") as error:
        patch.setattr(Place, "allocate", scarce)
        cache.append(tokens(5, 500), tokens(6, 500))
    assert isinstance(error.value, MemoryError)
    np.testing.assert_equal((cache.dequantize(), cache.nbytes), before)


def test_max_bytes_can_be_used_up_but_not_passed():
    cache = KVCache(POLICY, 2, 2, 32, max_bytes=100_000)
    with pytest.raises(MemoryError, match="max_bytes is 100,000"):
        for step in range(999):
            before = cache.dequantize(), cache.nbytes
            cache.append(tokens(step, 7), tokens(step, 7))
    assert 90_000 < cache.nbytes <= 100_000
    for call in (lambda: cache.reserve(2**28), lambda: cache.reorder([0, 1] * 9)):
        with pytest.raises(qgen.QgenError, match="max_bytes"):
            call()
    np.testing.assert_equal((cache.dequantize(), cache.nbytes), before)
    cache.crop(9), cache.release(0), cache.append(tokens(0, 7), tokens(1, 7))
    assert cache.nbytes <= 100_000


def test_free_pages_do_not_count_against_max_bytes():
    cache, new = KVCache(POLICY, 4, 2, 32), tokens(0, 500, batch=4)
    cache.append(new, new)
    cache.max_bytes, before = cache.nbytes, cache.dequantize()[0]
    cache.reorder([1, 1, 1, 1])
    np.testing.assert_array_equal(cache.dequantize()[0], before[[1] * 4])

    cache, new = KVCache(KVPolicy("affine4_t16", "affine4_g32", 3, 128), 2, 2, 32), tokens(0, 2000)
    cache.append(new, new, lengths=[2000, 0])
    cache.max_bytes = cache.nbytes
    cache.crop([800, 0])
    cache.append(new, new, lengths=[0, 140])
    assert cache.nbytes <= cache.max_bytes


def test_beams_write_to_pages_of_their_own(cache):
    cache.reorder([0, 0])
    twin = cache.copy()
    for each in (cache, twin):
        each.append(tokens(4, 40), tokens(5, 40))
    np.testing.assert_array_equal(cache.dequantize(), twin.dequantize())
    for stored, seed in zip(cache.dequantize(), (4, 5), strict=True):
        assert np.abs(stored[:, :, -40:] - tokens(seed, 40)).max() < 0.6


def test_beams_that_come_to_share_their_pages_free_the_others():
    cache, new = KVCache("affine4_g32", 4, 2, 32), tokens(0, 2000, batch=4)
    cache.append(new, new)
    before = cache.nbytes
    cache.reorder([2] * 4)
    assert cache.nbytes < 0.4 * before


class Tagged(KVCache):
    def __init__(self, tag):
        super().__init__(POLICY, 2, 2, 32)
        self.tag = tag


@pytest.mark.parametrize("make", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_subclass_and_its_attributes_are_copied_too(make):
    twin = make(cache := Tagged([1]))
    assert type(twin) is Tagged and twin.tag == [1] and twin.tag is not cache.tag


def test_a_step_that_fails_takes_no_memory(cache):
    before, new = cache.nbytes, tokens(0, 900)
    for bad in ({"softcap": -1}, {"q_offset": [0, 2**61]}):
        with pytest.raises(qgen.QgenError, match=next(iter(bad))):
            cache.attend(new, new, new, **bad)
    assert cache.nbytes == before


@pytest.mark.parametrize("policy", ["4bit", "8bit", KVPolicy("affine4_t16", "affine4_g64")])
@pytest.mark.parametrize(("first", "crops"), [(0, 0), (4, 0), (4, 3)])
def test_a_window_keeps_its_tables_and_its_memory_flat(policy, first, crops):
    cache, new, sizes = KVCache(policy, 1, 1, 64), tokens(0, 50, 1, 1, 64), []
    for _ in range(400):
        cache.append(new, new)
        cache.crop(crops)
        cache.keep_last(300, first)
        sizes.append((cache.nbytes, len(cache._keeper.state.requests[0].table)))
    assert (np.max(sizes[100:], axis=0) <= np.max(sizes[:100], axis=0)).all()


@pytest.mark.parametrize("option", ["last", "sum", "mask"])
def test_weights_and_masks_take_no_more_memory_than_their_own(option):
    cache, new = KVCache(POLICY, 2, 2, 32), tokens(1, 256)
    cache.append(tokens(0, 4000), tokens(0, 4000))
    cache.reserve(512)

    def step():
        keys = cache.seq_lens.max() + 256
        options = {"mask": np.ones((1, 1, 1, keys), bool)} if option == "mask" else {"return_weights": option}
        cache.attend(new, new, new, lengths=[256, 100], **options)

    step()
    tracemalloc.start()
    step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 400_000  # Every query's weights would take 18 MB.


def test_out_may_share_memory_with_the_new_tokens(cache):
    q, k, twin = tokens(0, 1), tokens(1, 1), cache.copy()
    expected = twin.attend(q, k, k)
    np.testing.assert_array_equal(cache.attend(q, k, k, out=k), expected)
    np.testing.assert_array_equal(cache.dequantize(), twin.dequantize())


def test_a_prepared_step_serves_within_its_reserve(cache):
    cache.reserve(100)
    twin, (q, k), lengths = cache.copy(), (tokens(0, 1), tokens(1, 1)), np.array([1, 1])
    step, start = cache.prepare(q, k, k, lengths=lengths, causal=True), cache.seq_lens
    for t in range(100):
        q[...], k[...], lengths[1] = tokens(t, 1), tokens(t + 500, 1), t % 2
        np.testing.assert_array_equal(step(), twin.attend(q, k, k, lengths=lengths, causal=True))
    with pytest.raises(qgen.QgenError, match="past the cache's reserve"):
        step()
    assert (cache.seq_lens - start).tolist() == [100, 50]
    cache.crop(30)
    np.testing.assert_array_equal(cache.dequantize(), (twin.crop(30), twin.dequantize())[1])
    assert relative_error(step(), twin.attend(q, k, k, causal=True)) < 1e-3
    cache.append(tokens(0, 99), tokens(0, 99))
    with pytest.raises(qgen.QgenError, match="prepare it again"):
        step()
    cache.reorder([0])
    with pytest.raises(qgen.QgenError, match="prepared for 2 requests"):
        step()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.append(tokens(0, 2), tokens(0, 3)), r"v has shape \(2, 2, 3, 32\)"),
        (lambda c: c.append(tokens(0, 2).astype("f4"), tokens(0, 2)), "k has dtype float32"),
        (lambda c: c.append(tokens(0, 2), tokens(0, 2), lengths=[1, 3]), "lengths has the entry 3"),
        (lambda c: c.attend(tokens(0, 1), tokens(0, 1)), "v is a NoneType"),
        (lambda c: c.attend(tokens(0, 1), seq_lens=[1, 1]), "no argument 'seq_lens'"),
        (lambda c: c.attend(tokens(0, 1), mask=np.ones(5, bool)), "mask has shape"),
        (lambda c: c.attend(tokens(0, 1)[0], cu_seqlens_q=[0, 1]), r"cu_seqlens_q has shape \(2,\)"),
        (lambda c: c.attend(*[tokens(0, 2)[0]] * 3, cu_seqlens_q=[0, 2, 1]), "never fall"),
        (lambda c: c.attend(*[tokens(0, 2)[0]] * 3, cu_seqlens_q=[0, 2, 2], max_query_len=1), "max_query_len is 1"),
        (lambda c: c.prepare(tokens(0, 1), return_weights="last"), "cannot return weights"),
        (lambda c: c.reserve(-1), "tokens is -1"),
        (lambda c: c.keep_last(5, keep_first=0.5), "keep_first is 0.5"),
        (lambda c: KVCache("4bit", 1, 1, 64, max_bytes=8), "max_bytes is 8"),
        (lambda c: c.crop(-1), "n_removed"),
        (lambda c: c.reorder([0, 2]), "indices has the entry 2"),
        (lambda c: c.release(2), "b is 2"),
        (lambda c: KVCache("4bits", 1, 1, 64), "4bit"),
        (lambda c: KVCache("4bit", 1, 1, 64, page_size=16), "multiple of the block"),
        (lambda c: KVCache("4bit", 1, 1, 64, device="tpu"), "device is 'tpu'"),
    ],
)
def test_mistakes_are_named_and_change_nothing(cache, call, message):
    before = cache.dequantize()
    with pytest.raises(qgen.QgenError, match=message):
        call(cache)
    np.testing.assert_array_equal(cache.dequantize(), before)
