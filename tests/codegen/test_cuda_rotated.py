"""What is particular to CUDA in attention over rotated formats: 16-bit operands, and a KVCache's two bases."""

import numpy as np
import pytest

import qgen
from qgen import Format, KVPolicy, reference
from qgen.codegen.attention import plan_attention
from qgen.codegen.variant import Problem, variant_of
from qgen.formats import amax, rms
from qgen.ir.dtypes import NUMPY
from qgen.ir.target import CUDA_ARCHS, Target
from qgen.reference.rotation import rotate_back
from qgen.runtime import nvrtc
from qgen.runtime.simulated import counting
from qgen.tuning import sass, static
from tests.codegen.test_cuda import default_of, machine_code, spec_of
from tests.kvcache.test_cuda_kernels import check, hide, names, options_by_position, tokens
from tests.realistic import TRAITS, RealisticCase, assert_each_head_keeps_the_promise
from tests.support import assert_matches_reference, make_qkv, needs_nvrtc, normal, to_pages

pytestmark = needs_nvrtc
SLOW = pytest.mark.slow

PRESET = ("rot3_m64", "rot3")
KERNELS = [
    ("float16", PRESET, 1),
    pytest.param("bfloat16", PRESET, 20, marks=SLOW),
    pytest.param("bfloat16", PRESET, 1, marks=SLOW),
    pytest.param("float16", PRESET, 20, marks=SLOW),
    pytest.param("float16", ("rot6", "rot4_m64"), 4, marks=SLOW),
    pytest.param("bfloat16", ("rot2", "rot5_m64"), 1, marks=SLOW),
]
MIXTURES = [
    ("massive q", "dead k channel"),
    ("massive q", "key biases"),
    ("dominant first key", "quiet first value"),
    ("dominant first key", "quiet first value", "massive token"),
    ("tiny k", "tiny v", "dominant first key", "quiet first value"),
]


def _by_amax(largest):
    return lambda x: (x * (largest / np.maximum(amax(x), 1e-30)), amax(x) / largest)


def _affine(x):
    low = x.min(axis=-1, keepdims=True)
    step = (x.max(axis=-1, keepdims=True) - low) / 15
    return (x - low) / step, step, low


def _midway(x):
    return x / amax(x) * 7.5 + 7.5, amax(x) / 7.5


LEVELS = [-2.152, -1.344, -0.756, -0.2451, 0.2451, 0.756, 1.344, 2.152]
TABLE = Format(element=LEVELS, block="row", scale="float32", rotate=True, encode=lambda x: (x / rms(x), rms(x)))
SIGNED = Format(element="int8", block="row", scale="relative", rotate=True, center=128, encode=_by_amax(127))
FLOAT = Format(element="e4m3", block="row", scale="bfloat16", rotate=True, encode=_by_amax(448))
BLOCKS = Format(element="uint4", block=32, scale="float16", bias=True, rotate=True, encode=_affine)
MIDWAY = Format(element="uint4", zero=7.5, block=32, scale="float16", encode=_midway)


def kernel_of(*arrays, **options):
    with counting() as launches:
        assert_matches_reference("sim", *arrays, **options)
    return launches[0].launch.module.name


@pytest.mark.parametrize(("dtype", "formats", "queries"), KERNELS)
def test_each_head_keeps_the_promise(dtype, formats, queries):
    for seed, traits in enumerate([*zip(TRAITS), *MIXTURES]):
        RealisticCase(traits, dtype, formats, queries, keys=300, seed=seed).check("sim")


@pytest.mark.parametrize(("dtype", "formats", "queries"), KERNELS)
def test_rows_of_extreme_sizes(dtype, formats, queries):
    """These signs rotate into one channel, which is 11 times as large as any of the row's own."""
    channels = np.arange(128)
    signs = np.where(np.bitwise_count(channels & channels >> 1) % 2, -1, 1)
    large, small = (7e3, 4e-4) if dtype == "float16" else (1e20, 1e-20)
    q, k, v = (
        signs * normal(seed, (1, heads, rows, 1)).clip(-1, 1) + normal(seed, (1, heads, rows, 128)) / 8
        for seed, (heads, rows) in enumerate([(4, queries), (1, 200), (1, 200)])
    )
    for sizes in [(large, small, large), (small, large, small)]:
        ours, *kv = ((x * size).astype(NUMPY[dtype]) for x, size in zip((q, k, v), sizes, strict=True))
        assert_each_head_keeps_the_promise("sim", ours, *map(reference.quantize, kv, formats), scale=0.004)


@pytest.mark.parametrize("queries", [20, pytest.param(1, marks=SLOW)])
def test_rotated_values_may_pass_float16s_range(queries):
    """Some rows of K and V are 300,000 in one rotated channel, and so 37,500 in each of their own."""
    q, *kv = (
        normal(seed, (1, heads, rows, 64)) for seed, (heads, rows) in enumerate([(4, queries), (1, 200), (1, 200)])
    )
    for x in kv:
        x *= 1000
        x[:, :, 70:90] += rotate_back(np.eye(20, 64, dtype="f4") * 3e5)
    k, v = (reference.quantize(x.astype("f2"), SIGNED) for x in kv)
    assert_each_head_keeps_the_promise("sim", q.astype("f2"), k, v, scale=1e-5)


@SLOW
def test_keys_may_decode_to_several_times_float16s_range():
    q, v = (normal(0, (1, 4, 40, 64)) * 1e-4).astype("f2"), normal(1, (1, 1, 256, 64), "float16")
    k, v = (reference.quantize(x, "rot2") for x in (np.sign(v) * 55000, v))
    assert np.abs(reference.dequantize(k, "float32")).max() > 2 * 65504
    assert_matches_reference("sim", q, k, v, scale=0.02)


@SLOW
def test_a_huge_q_may_gather_in_one_rotated_channel():
    q = (rotate_back(np.eye(4, 128, dtype="f4")) * 1e31).astype(NUMPY["bfloat16"])[None, :, None]
    k, v = (reference.quantize(normal(seed, (1, 1, 200, 128)) * size, "rot3") for seed, size in enumerate([1e-30, 1]))
    assert_matches_reference("sim", q, k, v)


def test_values_of_any_size_may_follow_each_other():
    """Scores rise by e^60 while values fall by 10^8, or the reverse, so the weights' gain must move both ways."""
    q, k, v = RealisticCase((), keys=640).arrays()
    ramp = np.linspace(0, 1, 640)
    q[..., 0] = np.array([1, -1, 0.2, 0])[:, None] * 26
    k[..., 0] = ramp * 26
    for sizes in (10 ** (4 - 8 * ramp), 10 ** (8 * ramp - 4)):
        kv = (x.astype("f2") for x in (k, v * sizes[:, None]))
        assert_each_head_keeps_the_promise("sim", q.astype("f2"), *map(reference.quantize, kv, PRESET))


@SLOW
@pytest.mark.parametrize(("dtype", "queries"), [("float16", 1), ("bfloat16", 1), ("bfloat16", 20), ("float32", 1)])
def test_long_splits_carry_their_sums(dtype, queries, monkeypatch):
    monkeypatch.setattr("qgen.runtime.simulated.SimulatedBackend.processors", 0)
    RealisticCase(("value mean", "key biases"), dtype, PRESET, queries, keys=17000).check("sim")


def test_a_cache_changes_basis_between_its_sources():
    cache = qgen.KVCache(KVPolicy("rot4", "rot4", keep_first=3, keep_recent=20), 1, 2, 32, backend="sim")
    cache.append(*tokens(0, cache, 60))
    assert names(check(cache, 1)) == ["decode"]


@SLOW
@pytest.mark.parametrize(
    ("dtype", "dim", "rows", "kernel"),
    [
        ("float16", 80, 2, "decode"),
        ("bfloat16", 96, 40, "prefill"),
        ("float16", 64, 40, "prefill"),
        ("bfloat16", 256, 1, "decode"),
        ("float32", 96, 3, "general"),
    ],
)
def test_crops_and_gaps_may_cut_a_caches_centred_blocks(dtype, dim, rows, kernel):
    policy = KVPolicy("rot3_m64", "rot4_m64", keep_first=3, keep_recent=20)
    cache = qgen.KVCache(policy, 3, 2, dim, dtype, backend="sim")
    cache.append(*(x + x.dtype.type(1) for x in tokens(0, cache, 160)), lengths=[160, 100, 2])
    cache.crop([55, 90, 0])
    cache.append(*tokens(2, cache, 300), lengths=[300, 140, 0])
    hidden = hide(cache, 200, 90)
    launches = check(cache, rows, hidden=hidden, return_weights="last", **options_by_position(cache, rows))
    assert names(launches) == [kernel, "weights", "weights"]


@SLOW
@pytest.mark.parametrize(
    ("dtype", "queries", "kernel"),
    [("float16", 1, "decode"), ("bfloat16", 3, "decode"), ("bfloat16", 20, "prefill"), ("float32", 2, "general")],
)
@pytest.mark.parametrize(
    ("formats", "dim"),
    [(("rot6_m64", "rot6"), 64), (("rot2", "rot6_m64"), 80), (("rot4_m64", "rot3"), 96), (PRESET, 256)],
)
def test_pages_may_be_cut_anywhere(formats, dim, dtype, queries, kernel):
    q, k, v = make_qkv(dtype, *formats, batch=2, lengths=(queries, 256), dims=(dim, dim))
    k, v, table = to_pages(k, v, 64)
    options = {"seq_lens": np.array([250, 131]), "kv_start": np.array([0, 77]), "softcap": 5.0, "window": 150}
    assert kernel_of(q, k, v, page_table=table, causal=True, **options) == kernel


@pytest.mark.parametrize(
    ("formats", "dtype", "queries", "kernel"),
    [
        ((MIDWAY, MIDWAY), "float16", 1, "decode"),
        pytest.param((MIDWAY, MIDWAY), "bfloat16", 1, "decode", marks=SLOW),
        pytest.param((MIDWAY, "rot4"), "float16", 20, "prefill", marks=SLOW),
        pytest.param((TABLE, TABLE), "bfloat16", 1, "decode", marks=SLOW),
        pytest.param((SIGNED, FLOAT), "float16", 1, "decode", marks=SLOW),
        pytest.param((FLOAT, SIGNED), "bfloat16", 1, "decode", marks=SLOW),
        pytest.param(("rot4", "affine4_t16"), "float16", 1, "decode", marks=SLOW),
        pytest.param(("float16", "rot4"), "float16", 1, "decode", marks=SLOW),
        pytest.param((BLOCKS, BLOCKS), "float16", 1, "prefill", marks=SLOW),
    ],
)
def test_users_formats_take_the_tensor_cores(formats, dtype, queries, kernel):
    assert kernel_of(*make_qkv(dtype, *formats, lengths=(queries, 200))) == kernel


@SLOW
def test_a_rotated_tables_levels_are_not_rounded():
    for seed in range(4):
        RealisticCase(("massive q", "dead k channel"), formats=(TABLE, TABLE), seed=seed).check("sim")


@SLOW
def test_warps_may_divide_a_rotated_rows_channels():
    assert kernel_of(*make_qkv("bfloat16", *PRESET, lengths=(20, 100), dims=(64, 512))) == "prefill"


@SLOW
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("formats", [PRESET, ("rot4", "rot4")])
def test_prefill_does_not_spill_in_its_main_loop(formats, dtype, dim):
    workload, schedule = default_of(spec_of(formats[0], dtype, v_format=formats[1], head_dim=dim), "sm_90", "prefill")
    loop = sass.main_loop(machine_code(static.launch_of(workload, schedule), workload.backend.target))
    assert not {"LDL", "STL"} & sass.count_mnemonics(loop.steady).keys()


def modules_of(spec, target):
    problems = Problem(1, 8, 1, 4096, 100, weights="last"), Problem(1, 8, 64, 4096, 100)
    return {each.module for problem in problems for each in plan_attention(variant_of(spec), problem, target).launches}


@SLOW
@pytest.mark.parametrize("arch", CUDA_ARCHS)
def test_every_kernel_builds(arch):
    for module in modules_of(spec_of("rot3_m64", "bfloat16", v_format="rot4", head_dim=64), Target(arch)):
        assert nvrtc.compile_cubin(module.source, Target(arch), module.name).startswith(b"\x7fELF")


@pytest.mark.parametrize("format", ["affine4_g64", "rot4"])
def test_only_rotated_formats_bring_the_rotation(format):
    for module in modules_of(spec_of(format), Target("sm_90")):
        assert ("hadamard_size" in module.source) == (format == "rot4")
