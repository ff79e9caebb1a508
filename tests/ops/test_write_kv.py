import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.codegen.write_kv import plan_write_kv
from qgen.formats.catalogue import row_layout
from qgen.ir.target import PORTABLE_ARCHS, Target
from qgen.runtime import nvrtc
from qgen.runtime.simulated import counting
from tests.golden_cases import assert_same_bytes
from tests.support import BACKENDS, download, map_parts, needs_nvrtc, normal, upload

PAGES, HEADS, PAGE_SIZE = 5, 3, 7


def pool_of(format, width, tensor_scale=None):
    """Full of other tokens, and laid out as [pages, page_size, heads, width]."""
    tensor = reference.quantize(normal(width, (PAGES, PAGE_SIZE, HEADS, width), "float16"), format).transpose(1, 2)
    if tensor.format.is_plain:
        return tensor.codes
    return qgen.QTensor(format, tensor.codes, tensor.scales, tensor.biases, tensor_scale)


def parts_of(pool):
    parts = (pool.codes, pool.scales, pool.biases) if isinstance(pool, qgen.QTensor) else (pool,)
    return [part for part in parts if part is not None]


def written(pool, values, slots):
    """The parts that the pool should have afterwards."""
    format, tensor_scale = (
        (pool.format, pool.tensor_scale) if isinstance(pool, qgen.QTensor) else (pool.dtype.name, None)
    )
    parts, rows = [part.copy() for part in parts_of(pool)], reference.quantize(values[:, :, None], format, tensor_scale)
    for part, new in zip(parts, parts_of(rows), strict=True):
        for token, slot in enumerate(slots):
            if 0 <= slot < PAGES * PAGE_SIZE:
                part[slot // PAGE_SIZE, :, slot % PAGE_SIZE] = new[token, :, 0]
    return parts


def assert_parts(pool, expected):
    for part, wanted in zip(parts_of(pool), expected, strict=True):
        assert_same_bytes(part, wanted)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("k_pool", "v_pool", "index_type"),
    [
        (("affine4_g32", 96, [0.5, 3.0, 0.37]), ("fp8_e4m3", 40, 0.02), np.int32),
        (("float32", 24), ("q4_0", 64), np.int64),
    ],
)
def test_tokens_reach_their_slots_and_nothing_else_changes(backend, k_pool, v_pool, index_type):
    pools = [pool_of(*k_pool), pool_of(*v_pool)]
    slots = np.random.default_rng(0).permutation(np.arange(-4, PAGES * PAGE_SIZE, dtype=index_type))[:30]
    k, v = np.split(normal(1, (30, HEADS, k_pool[1] + v_pool[1]), "float16"), [k_pool[1]], axis=-1)
    expected = [written(pool, values, slots) for pool, values in zip(pools, (k, v), strict=True)]
    arguments = [k, v, *pools, slots]
    arguments = map_parts(arguments, upload) if backend == "cuda" else arguments
    qgen.write_kv(*arguments, backend=backend)
    for pool, parts in zip(arguments[2:4], expected, strict=True):
        assert_parts(map_parts(pool, download) if backend == "cuda" else pool, parts)


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_slot_beyond_the_pools_is_refused_before_anything_is_written(backend):
    k_pool, v_pool = pool_of("float32", 24), pool_of("q4_0", 64)
    k, v = normal(0, (2, HEADS, 24), "float16"), normal(1, (2, HEADS, 64), "float16")
    with pytest.raises(qgen.QgenError, match=r"slots\[1\] is 35; the pools have 35 slots"):
        qgen.write_kv(k, v, k_pool, v_pool, [0, 35], backend=backend)
    assert_parts(k_pool, parts_of(pool_of("float32", 24)))


@needs_nvrtc
def test_the_one_cuda_launch_skips_slots_that_the_host_cannot_see(monkeypatch):
    monkeypatch.setattr("qgen.runtime.executable.Executable.check_indices", lambda self: None)
    k_pool, v_pool, slots = pool_of("float32", 24), pool_of("q4_0", 64), [35, 34, 2**32 + 1]
    k, v = normal(0, (3, HEADS, 24), "float16"), normal(1, (3, HEADS, 64), "float16")
    expected = written(v_pool, v, slots)
    with counting() as launches:
        qgen.write_kv(k, v, k_pool, v_pool, slots, backend="sim")
    assert len(launches) == 1
    assert_parts(v_pool, expected)


def test_a_captured_write_follows_the_slots_on_the_gpu(standin):
    import cupy

    pools = pool_of("float32", 24), pool_of("q4_0", 64)
    k, v, slots = normal(0, (2, HEADS, 24), "float16"), normal(1, (2, HEADS, 64), "float16"), np.array([-1, -1])
    expected, arguments = written(pools[1], v, [9, 35]), map_parts([k, v, *pools, slots], upload)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        qgen.write_kv(*arguments)
        stream.begin_capture()
        qgen.write_kv(*arguments)
        graph = stream.end_capture()
        arguments[-1].set(np.array([9, 35]))
        graph.launch(stream)
        stream.synchronize()
    assert_parts(map_parts(arguments[3], download), expected)


def test_pools_may_interleave_but_not_overlap():
    size, rows = qgen.formats.nbytes("affine4_g64", (4, 64)), np.ones((1, 2, 64), "f2")
    memory = np.zeros((4, 2, 2 * size), "u1")
    k_pool, v_pool, early = (
        qgen.QTensor.from_buffer("affine4_g64", memory[..., at:], (4, 64)) for at in (0, size, 128)
    )
    with pytest.raises(qgen.QgenError, match="k_pool and v_pool share memory"):
        qgen.write_kv(rows, 2 * rows, k_pool, early, [5])
    qgen.write_kv(rows, 2 * rows, k_pool, v_pool, [5])
    assert [qgen.dequantize(pool)[1, 0, 1, 0] for pool in (k_pool, v_pool)] == [1, 2]


def test_tokens_may_move_within_their_pool():
    k_pool, v_pool = (normal(seed, (1, 1, 600, 8)) for seed in (0, 1))
    expected = np.roll(k_pool, 1, axis=2)
    k, v = (pool[0].swapaxes(0, 1) for pool in (k_pool, v_pool))
    qgen.write_kv(k, v, k_pool, v_pool, (np.arange(600) + 1) % 600)
    assert_same_bytes(k_pool, expected)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"k_pool": qgen.QTensor.zeros("affine4_t16", (5, 3, 16, 32))}, "16 tokens share their scales"),
        (lambda: {"k_pool": qgen.QTensor.zeros("affine4_g32", (5, 3, 7, 32), "float32")}, "it must have k's, float16"),
        (lambda: {"k_pool": pool_of("fp8_e4m3", 32)[[0, 1, 2, 3, 4]]}, r"is a copy.*pool\[index\] = qgen.quantize"),
        (lambda: {"k_pool": pool_of("int8", 64)[..., :32]}, "other channels share its scales"),
        (lambda: {"k_pool": pool_of("float16", 64)[..., ::2]}, "a pool is never copied"),
        (lambda: {"v_pool": read_only(pool_of("float16", 32))}, "v_pool is read-only"),
        (lambda: dict.fromkeys(("k_pool", "v_pool"), pool_of("float16", 32)), "share memory"),
        (lambda: {"v_pool": pool_of("float16", 32)[:4]}, "only the last axis may differ"),
        (lambda: {"v_pool": pool_of("float16", 32)[0]}, r"it must be \[pages,"),
        (lambda: {"v": np.ones((2, 3, 16), np.float16)}, r"v_pool takes \[tokens, 3, 32\]"),
        (lambda: {"v": np.ones((1, 3, 32), np.float16)}, "k has 2 tokens but v has 1"),
        (lambda: {"k": np.ones((2, 3, 32))}, "k has dtype float64"),
        (lambda: {"slots": [0.0, 1.0]}, "int32 or int64"),
        (lambda: {"slots": [0]}, "each of 2 tokens"),
    ],
)
def test_bad_arguments(change, message):
    k = np.ones((2, HEADS, 32), np.float16)
    arguments = {"k": k, "v": k, "k_pool": pool_of("float16", 32), "v_pool": pool_of("float16", 32), "slots": [0, 1]}
    with pytest.raises(qgen.QgenError, match=message):
        qgen.write_kv(**arguments | change())


@needs_nvrtc
@pytest.mark.parametrize("arch", PORTABLE_ARCHS)
def test_it_builds(arch):
    layouts, target = [row_layout(format, 64, "bfloat16") for format in ("fp8_e5m2", "bfloat16")], Target(arch)
    module = plan_write_kv(layouts, ["bfloat16"] * 2, target, 1, 1).main.module
    assert nvrtc.compile_cubin(module.source, target, module.name).startswith(b"\x7fELF")
