import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import qgen
from qgen import KVCache, KVPolicy
from tests.support import normal

STORED = Path(__file__).parents[1] / "stored"


def tokens(seed, count, batch=3, dim=32):
    return normal(seed, (batch, 1, count, dim), "float16")


def make(policy=None, **options):
    """It has a short page, shared pages, hidden tokens and a ring that has wrapped."""
    cache = KVCache(policy or KVPolicy("affine4_t16", "affine4_g32", 3, 5), 2, 1, 32, **options)
    cache.append(tokens(0, 200, 2), tokens(1, 200, 2), lengths=[200, 90])
    cache.crop(18)
    cache.reorder([0, 1, 0])
    cache.append(tokens(2, 30), tokens(3, 30), lengths=[30, 11, 2])
    cache.keep_last(70, keep_first=2)
    return cache


def assert_go_on_alike(first, second):
    for step in range(3):
        np.testing.assert_array_equal(first.dequantize(), second.dequantize())
        for cache in (first, second):
            cache.append(tokens(step, 41), tokens(step + 9, 41))
            cache.crop([0, 25, 80])


@pytest.mark.parametrize("policy", [None, qgen.formats.codebook([-1, -0.3, 0.3, 1], block=32)])
def test_a_loaded_cache_goes_on_as_the_original(tmp_path, policy):
    cache = make(policy, max_bytes=10**6, page_size=128)
    cache.save(tmp_path / "cache")
    loaded = KVCache.load(str(tmp_path / "cache"))
    assert (loaded.policy, loaded.page_size, loaded.max_bytes) == (cache.policy, 128, 10**6)
    assert_go_on_alike(cache, loaded)


def test_version_1_still_loads_and_is_what_save_writes(tmp_path):
    assert_go_on_alike(KVCache.load(STORED / "cache_v1.safetensors"), make())
    make().save(tmp_path / "cache")
    np.testing.assert_equal(*map(safetensors.numpy.load_file, (tmp_path / "cache", STORED / "cache_v1.safetensors")))


def rotated():
    cache = KVCache(KVPolicy("rot3_m64", "rot3", keep_first=4, keep_recent=8), 1, 1, 32)
    cache.append(*(normal(seed, (1, 1, 150, 32), "float16") for seed in (0, 1)))
    cache.crop(50)
    return cache


def test_version_1_with_rotated_pages_still_loads_and_is_what_save_writes(tmp_path):
    stored = STORED / "rotated_cache_v1.safetensors"
    np.testing.assert_array_equal(KVCache.load(stored).dequantize(), rotated().dequantize())
    rotated().save(tmp_path / "cache")
    np.testing.assert_equal(*map(safetensors.numpy.load_file, (tmp_path / "cache", stored)))


def test_a_file_has_nothing_of_cropped_or_released_tokens(tmp_path):
    for secret in (1, 2):
        cache = KVCache("affine4_g32", 3, 1, 32)
        cache.append(tokens(0, 10), tokens(0, 10))
        cache.append(tokens(secret, 40), tokens(secret, 40))
        cache.crop(40)
        cache.save(tmp_path / str(secret))
    np.testing.assert_equal(*(safetensors.numpy.load_file(tmp_path / name) for name in "12"))


def test_an_empty_cache_is_saved_too(tmp_path):
    for batch in (0, 2):
        KVCache("4bit", batch, 1, 64, "bfloat16").save(tmp_path / "cache")
        assert KVCache.load(tmp_path / "cache").seq_lens.tolist() == [0] * batch


def set_entry(name, index, value):
    return lambda metadata, tensors: tensors[name].__setitem__(index, value)


def set_setting(**changes):
    return lambda metadata, _: metadata.update(settings=json.dumps(json.loads(metadata["settings"]) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda metadata, _: metadata.pop("format"), "does not say that it is a qgen.KVCache"),
        (lambda metadata, _: metadata.update(version="2"), "version 2; this qgen reads 1, so upgrade"),
        (lambda metadata, _: metadata.update(settings="[]"), "settings are damaged"),
        (lambda _, tensors: tensors.pop("pages"), "its settings need"),
        (lambda _, tensors: tensors.update(unquantized=tensors["unquantized"][1:]), "unquantized tokens"),
        (lambda _, tensors: tensors.update(pages=tensors["pages"].astype("f2")), "a tensor of F16"),
        (set_setting(dtype="f2,("), "dtype is"),
        (set_setting(head_dim=64), "its settings need"),
        (set_setting(kv_heads="1"), "kv_heads is '1'"),
        (set_setting(policy={"k": "affine4", "v": "affine4"}), "'affine4' is unknown"),
        (set_entry("entries", (0, 0), 99), "outside its pages"),
        (set_entry("entries", (0, 2), 65), "outside its pages"),
        (set_entry("entries", (-1, 2), 1), "request 2's lengths"),
        (set_entry("requests", (1, 0), 2**40), "request 1's lengths"),
        (set_entry("requests", (0, 4), 1), "do not add up"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, damage, message):
    with safetensors.safe_open(STORED / "cache_v1.safetensors", "np") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(STORED / "cache_v1.safetensors")
    damage(metadata, tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "cache", metadata)
    with pytest.raises(qgen.QgenError, match=f"cache is not a cache that qgen can load: .*{message}"):
        KVCache.load(tmp_path / "cache")


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_cut_file_is_refused(tmp_path, size):
    (tmp_path / "cache").write_bytes((STORED / "cache_v1.safetensors").read_bytes()[:size])
    with pytest.raises(qgen.QgenError, match="cut short"):
        KVCache.load(tmp_path / "cache")


def test_a_save_that_fails_leaves_what_was_there(tmp_path, monkeypatch):
    def run_out(tensors, path, metadata):
        Path(path).write_text("half")
        raise OSError("No space left on device")

    for call in (lambda: KVCache.load(tmp_path / "no/such"), lambda: make().save(tmp_path / "no/such")):
        with pytest.raises(qgen.QgenError, match="No such file"):
            call()
    (tmp_path / "cache").write_text("before")
    monkeypatch.setattr(safetensors.numpy, "save_file", run_out)
    with pytest.raises(OSError, match=r"cannot be saved as .* No space left"):
        make().save(tmp_path / "cache")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]
