"""The wgmma prefill kernel: its PTX in the simulator, and what it builds to. None of this is a time."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qgen
from qgen import AttentionSpec, KVPolicy, reference
from qgen.arrays import indices
from qgen.codegen.attention import candidates, plan_attention, typical_problem
from qgen.codegen.variant import Problem, variant_of
from qgen.formats import names
from qgen.ir.target import Target
from qgen.runtime import nvrtc
from qgen.runtime.select import backend_named
from qgen.runtime.simulated import counting
from qgen.tuning import sass
from tests import strategies
from tests.kvcache import test_cuda_kernels as cached
from tests.realistic import TRAITS, RealisticCase, assert_each_head_keeps_the_promise
from tests.support import assert_matches_reference, make_qkv, map_parts, needs_nvrtc, normal, to_pages

pytestmark = needs_nvrtc
SLOW = pytest.mark.slow
BACKEND, TARGET = "sim:sm_90a", Target("sm_90a")


@pytest.fixture
def launches():
    """The test must reach the wgmma kernel."""
    with counting() as counted:
        yield counted
    assert "wgmma_prefill" in {each.launch.entry for each in counted}


@pytest.fixture
def one_processor(monkeypatch):
    """Keys are then never split."""
    monkeypatch.setattr(type(backend_named(BACKEND)), "processors", 1)


def check(*tensors, **options):
    return assert_matches_reference(BACKEND, *tensors, **options)


def variant(format, dtype="float16", **fields):
    fields = {"head_dim": 128, "gqa": 4, "dtype": dtype, "k_format": format, "v_format": format} | fields
    return variant_of(AttentionSpec(**fields))


def kernels(variant, queries=2048, target=TARGET):
    return [each.kernel for each in candidates(variant, Problem(1, 8, queries, 2048, 132), target)]


def test_it_is_the_default_where_it_fits_and_the_portable_kernel_remains():
    for format in names():
        for dims in ((128, 128), (256, 256)):
            offered = kernels(variant(format, head_dim=dims[0], v_head_dim=dims[1]))
            assert offered[0] == "wgmma_prefill" and "prefill" in offered, format
    assert kernels(variant("int8", head_dim=192, v_head_dim=128))[0] == "wgmma_prefill"
    assert set(kernels(variant("int8", head_dim=96))) == set(kernels(variant("int8"), 16)) == {"prefill"}
    assert set(kernels(variant("int8"), target=Target("sm_90"))) == {"prefill"}
    assert set(kernels(variant("int8", "float32"))) == {"general"}


# ---- Results


@pytest.mark.usefixtures("launches")
def test_pages_splits_and_requests_without_keys(monkeypatch):
    q, k, v = make_qkv("float16", "float16", "affine4_g64", batch=3, lengths=(40, 1120))
    k, v, table = to_pages(k, v, 16)
    sinks = normal(3, 4)
    check(q, k, v, page_table=table, causal=True, seq_lens=[1120, 0, 29], kv_start=[5, 0, 0], sinks=sinks)
    for scale in (0, -0.2, 30):
        check(q, k, v, page_table=table, causal=True, seq_lens=[400, 128, 129], sinks=sinks, scale=scale)

    monkeypatch.setattr(indices, "_check_pages", lambda *_: None)  # A table on a GPU is not checked either.
    table[0, -1], table[2, 0] = -1, 10**6
    out = qgen.attention(q, k, v, page_table=table, causal=True, seq_lens=[1120, 128, 9], backend=BACKEND)
    assert np.isnan(out[0, :, -1]).all() and np.isfinite(out[1]).all() and np.isnan(out[2, :, -1]).all()


@SLOW
@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize(
    ("dtype", "k", "v", "dims"),
    [
        ("bfloat16", "affine4_g64", "affine8_g32", (128, 128)),
        ("float16", "affine8_g64", "affine3_g16", (64, 64)),
        ("bfloat16", "affine5_g32", "affine2_g16", (192, 128)),
        ("float16", "affine4_t32", "affine6_t16", (128, 128)),
        ("float16", "q4_1", "q8_0", (256, 256)),
        ("bfloat16", "q4_0", "nvfp4", (64, 128)),
        ("bfloat16", "fp8_e4m3", "fp8_e5m2", (128, 64)),
        ("float16", "fp8_e5m2", "fp8_e4m3", (192, 192)),
        ("float16", "int8", "mxfp8", (64, 64)),
        ("bfloat16", "bfloat16", "bfloat16", (256, 256)),
        ("bfloat16", "float32", "float16", (64, 64)),
        ("float16", "rot4", "rot4", (128, 128)),
        ("bfloat16", "rot4", "rot3", (192, 128)),
        ("float16", "rot2", "rot2", (256, 256)),
        ("bfloat16", "rot4", "rot4", (256, 256)),
        ("bfloat16", "rot5", "rot4", (128, 192)),
        ("float16", "rot6", "rot4", (64, 64)),
        ("float16", "rot3", "rot4_m64", (128, 128)),
    ],
)
def test_every_way_of_decoding(dtype, k, v, dims):
    check(*make_qkv(dtype, k, v, lengths=(35, 420), dims=dims), causal=True)


@SLOW
@pytest.mark.usefixtures("launches")
def test_any_mix_of_formats_and_options():
    @settings(max_examples=20)
    @given(spec=strategies.wgmma_specs(), data=st.data())
    def holds(spec, data):
        for _ in range(3):
            data.draw(strategies.wgmma_cases(spec, 450)).check(BACKEND)

    holds()


@SLOW
@pytest.mark.usefixtures("launches")
def test_arrays_may_be_misaligned():
    def shifted(array):
        padded = np.zeros((*array.shape[:-1], array.shape[-1] + 1), array.dtype)
        padded[..., 1:] = array
        return padded[..., 1:]

    check(*map_parts(make_qkv("float16", "affine4_g64", "float16", lengths=(35, 300)), shifted))


@SLOW
@pytest.mark.usefixtures("launches")
def test_masks_biases_and_functions():
    tensors = make_qkv("float16", "int8", batch=2, lengths=(70, 700))
    mask = normal(3, (2, 4, 70, 700)) < 1
    mask[..., 100:450] = mask[1, :, :32] = False  # Some tiles are skipped, and one tile of rows keeps none.
    check(
        *tensors, mask=mask, bias=normal(4, mask.shape), softcap=5.0, window=600, causal=True,
        score_mod=lambda score, b, h, q_pos, kv_pos: score + (kv_pos % 3), mask_mod=lambda b, h, q, kv: kv % 7 != h,
    )  # fmt: skip


@SLOW
@pytest.mark.usefixtures("launches")
def test_listed_keys():
    tensors = make_qkv("float16", "float16", "affine4_g64", lengths=(96, 700))
    lists = np.random.default_rng(0).permutation(np.arange(-6, 30))[None, None, None].repeat(3, 2).astype("i4")
    lists[..., 1, :] = -1
    check(*tensors, key_blocks=lists, block_size=(32, 24), causal=True)


@SLOW
@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize("is_invariant", [False, True])
def test_a_packed_batch(is_invariant):
    q, k, v = make_qkv("bfloat16", "fp8_e4m3", batch=3, lengths=(80, 300))
    options = {"cu_seqlens_q": [0, 45, 46, 80], "seq_lens": [300, 100, 34], "batch_invariant": is_invariant}
    check(q[0].swapaxes(0, 1), k, v, causal=True, **options)


@SLOW
@pytest.mark.parametrize("policy", [("affine4_t16", "affine8_g32"), ("rot4", "rot4")], ids="-".join)
def test_a_cache_with_short_pages_and_hidden_tokens(policy, launches):
    cache = qgen.KVCache(KVPolicy(*policy, keep_first=3, keep_recent=20), 3, cached.HEADS, 64, backend=BACKEND)
    cache.append(*cached.tokens(0, cache, 130), lengths=[130, 100, 2])
    cache.crop([55, 90, 0])
    cache.append(*cached.tokens(2, cache, 442), lengths=[442, 140, 0])
    hidden, lengths = cached.hide(cache, 300, 90), [40, 1, 35]
    options = cached.options_by_position(cache, 40, lengths) if "rot4" not in policy else {"causal": True}
    launches += cached.check(cache, 40, lengths, hidden, **options)


@SLOW
@pytest.mark.usefixtures("launches", "one_processor")
def test_carried_sums_follow_a_rising_row_max():
    q, k, v = normal(0, (1, 4, 20, 64)), normal(1, (1, 1, 9000, 64)), normal(2, (1, 1, 9000, 64))
    q[..., 0], k[..., 0] = 4, np.linspace(0, 16, 9000)
    assert_each_head_keeps_the_promise(BACKEND, *(x.astype("f2") for x in (q, k, v)))


@SLOW
@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize(
    ("dtype", "format"), [("float16", "affine4_g64"), ("bfloat16", "affine8_g64"), ("float16", "rot4")]
)
def test_any_mix_of_traits(dtype, format):
    for seed in range(20):
        drawn = random.Random(seed).sample(TRAITS, 1 + seed % 5)
        RealisticCase(tuple(drawn), dtype, (format, format), 40, keys=200, seed=seed).check(BACKEND)


@SLOW
@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize("format", ["rot4", "rot4_m64"])  # Only the first's scales say beforehand that they will.
def test_rotated_values_may_pass_the_range_of_float16(format):
    q, k, _ = make_qkv("float16", "rot4", lengths=(35, 420), dims=(128, 128))
    v = normal(2, (1, 1, 420, 128))
    v[:, :, 140:300:7] = 30000 * np.sign(v[:, :, 140:300:7])
    v[:, :, 150] = 30000 * (-1.0) ** np.array([(c & c >> 1).bit_count() for c in range(128)])  # It turns into a spike.
    check(q, k, reference.quantize(v.astype("f2"), format), causal=True)


@SLOW
@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize(("dtype", "format", "width"), [("bfloat16", "rot4", 256), ("float16", "rot6", 64)])
def test_sums_of_the_most_extreme_codes_fit_their_bytes(dtype, format, width):
    q, k, v = make_qkv(dtype, format, "rot4", lengths=(35, 420), dims=(width, width))
    vectors = np.arange(width // 8)
    for key in range(2 * len(vectors)):  # Each is a row of the Hadamard matrix between vectors, or its negative.
        is_full = [((key // 2 & vector).bit_count() + key) % 2 for vector in vectors.tolist()]
        k.codes.view("u1")[0, 0, key] = np.repeat(is_full, k.codes.view("u1").shape[-1] // len(vectors)) * 255
    check(q, k, v, causal=True, scale=0.01)


# ---- Costs


def built(variant):
    module = plan_attention(variant, typical_problem(variant, "prefill"), TARGET).main.module
    report = nvrtc.ptxas_report(module.source, TARGET, module.name)
    assert module.name == "wgmma_prefill" and "C75" not in report
    assert "Used 168 registers" in report  # With fewer, the consumers would wait forever for theirs.
    return module, report


@pytest.mark.usefixtures("one_processor")
@pytest.mark.parametrize(
    ("format", "issue_clocks", "overlapped"),
    [
        ("affine4_g64", 1700, 60),
        pytest.param("float16", 1700, 60, marks=SLOW),
        pytest.param("fp8_e4m3", 1700, 60, marks=SLOW),
        pytest.param("rot4", 1700, 52, marks=SLOW),
    ],
)
def test_a_tile_keeps_to_its_budget(format, issue_clocks, overlapped):
    module, report = built(variant(format, causal=True))
    assert " 0 bytes spill stores" in report

    code = sass.disassemble(nvrtc.compile_cubin(module.source, TARGET, module.name))[module.name]
    loops = sass.consumer_loop(code), sass.producer_loop(code)
    assert not any(loop.has_inner_loops for loop in loops)  # So `explain` gives this same count.
    consumer, producer = (loop.steady for loop in loops)
    assert sass.count_mnemonics(consumer)["HGMMA"] == 16
    assert 2 * len(consumer) + len(producer) <= issue_clocks  # Each of an SM's four schedulers has three warps.
    scores_done, values_done = (at for at, each in enumerate(consumer) if each.opcode.startswith("WARPGROUP.DEPBAR"))
    assert sass.count_mnemonics(consumer[scores_done:values_done])["MUFU"] >= overlapped  # of 64

    with counting() as counted:
        for keys in (256, 512):
            check(*make_qkv("float16", format, lengths=(32, keys), dims=(128, 128)), causal=True)
    short, long = (each.counters for each in counted)
    assert long.wgmma_clocks - short.wgmma_clocks == 2 * 2048
    assert long.shared_clocks - short.shared_clocks <= 2 * 2300
    assert long.bank_conflicts == 0


@SLOW
@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 256, "paged": True, "dtype": "bfloat16"},
        {"head_dim": 64, "mask": True, "bias": True, "softcap": True},
        {"head_dim": 192, "v_head_dim": 128, "key_blocks": True},
    ],
    ids=lambda fields: "-".join(map(str, fields)),
)
def test_no_option_makes_ptxas_serialise_the_products(fields):
    built(variant("affine4_g64", **fields))
