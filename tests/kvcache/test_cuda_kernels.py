"""The CUDA attention kernels over a KVCache: their PTX in the simulator, and what they build to."""

from dataclasses import replace

import numpy as np
import pytest

import qgen
from qgen import AttentionSpec, KVPolicy, reference
from qgen.codegen.attention import plan_attention
from qgen.codegen.variant import Problem, over_cache, variant_of
from qgen.ir.target import CUDA_ARCHS, Target
from qgen.kvcache.geometry import geometry_of
from qgen.reference.accuracy import BOUNDS, relative_error
from qgen.runtime import nvrtc
from qgen.runtime.simulated import counting
from qgen.tuning import sass, static
from tests.support import needs_nvrtc, normal

pytestmark = needs_nvrtc
SLOW = pytest.mark.slow

HEADS, GQA, DIM = 2, 2, 32
POLICY = KVPolicy("affine4_t16", "affine8_g32", keep_first=3, keep_recent=20)
QUICK_ARCHS = ("sm_75", "sm_90")
PRESETS = [
    ("affine8_g64", "affine8_g64"),
    ("affine8_g64", "affine4_g64"),
    ("affine4_t64", "affine4_g64"),
    ("affine2_t32", "affine2_g64"),
]


def tokens(seed, cache, rows):
    return [normal(seed + i, (cache.batch, HEADS, rows, cache.head_dim), cache.dtype) for i in range(2)]


def worn_cache(policy=POLICY, dtype="float16", dim=DIM, **options):
    """Three requests of 517, 150 and 2 tokens. The first two have pages that crops cut short, and wrapped rings."""
    cache = qgen.KVCache(policy, 3, HEADS, dim, dtype, backend="sim", **options)
    cache.append(*tokens(0, cache, 130), lengths=[130, 100, 2])
    cache.crop([55, 90, 0])
    cache.append(*tokens(2, cache, 442), lengths=[442, 140, 0])
    return cache


def check(cache, rows, lengths=None, hidden=(0, 0), dtype=None, **options):
    """Takes a step, and holds its results against the reference. Returns the launches that attend."""
    q, new = normal(4, (cache.batch, HEADS * GQA, rows, cache.head_dim), dtype or cache.dtype), tokens(5, cache, rows)
    counts, stored = np.array(lengths or [rows] * cache.batch), cache.seq_lens.copy()
    ends = stored + counts
    dense = np.zeros((2, cache.batch, HEADS, ends.max(), cache.head_dim), "f4")
    dense[..., : stored.max(), :] = cache.dequantize()
    for b, count in enumerate(counts):
        dense[:, b, :, stored[b] : ends[b]] = np.stack(new)[:, b, :, :count]
        new[0][b, :, count:] = new[1][b, :, count:] = np.nan
    is_masked = "mask" in options or "mask_mod" in options
    with counting() as launches:
        out, lse, *weights = cache.attend(q, *new, lengths=lengths, return_lse=True, **options)

    kind, positions = options.pop("return_weights", None), np.arange(ends.max())
    is_shown = (positions < hidden[0]) | (positions >= np.reshape(hidden[1], (-1, 1, 1, 1)))
    options |= {"mask": options.get("mask", True) & is_shown, "seq_lens": ends, "q_offset": stored}
    options.pop("batch_invariant", None)
    true, true_lse, true_weights = reference.attention(q, *dense, return_lse=True, return_weights="all", **options)
    for b, count in enumerate(counts):
        true[b, :, count:], true_lse[b, :, count:], true_weights[b, :, count:] = 0, -np.inf, 0
    assert relative_error(out, true) <= BOUNDS[str(q.dtype)]
    np.testing.assert_allclose(lse, true_lse, atol=3e-2 if str(q.dtype) == "bfloat16" else 5e-3)
    if kind:
        last = true_weights[np.arange(cache.batch), :, counts - 1]
        wanted = {"all": true_weights, "last": last, "sum": true_weights.sum(2)}[kind]
        np.testing.assert_allclose(weights[0], wanted, rtol=5e-3, atol=1e-5)
    launches = [each for each in launches if each.launch.module.name != "append"]
    maps = [each for each in launches if each.launch.prepares]
    assert len(maps) == is_masked * len({each.launch.module for each in launches})
    return [each for each in launches if not each.launch.prepares]


def names(launches):
    return [each.launch.module.name for each in launches]


def options_by_position(cache, rows, lengths=None):
    shape = (cache.batch, HEADS * GQA, rows, (cache.seq_lens + (lengths or rows)).max())
    return {"causal": True, "mask": normal(7, shape) < 1, "bias": normal(8, shape), "sinks": normal(9, HEADS * GQA)}


def hide(cache, kept, first):
    """Returns the hidden positions."""
    cache.keep_last(kept, first)
    return first, cache.seq_lens - kept


@pytest.mark.parametrize("gap", [None, (100, 2), (300, 90), (10, 0)])
def test_one_launch_decodes_over_every_piece(gap):
    cache = worn_cache()
    hidden = hide(cache, *gap) if gap else (0, 0)
    assert names(check(cache, 2, hidden=hidden, **options_by_position(cache, 2))) == ["decode"]


@pytest.mark.parametrize("kind", ["last", pytest.param("all", marks=SLOW), pytest.param("sum", marks=SLOW)])
@pytest.mark.parametrize("lengths", [[40, 1, 0], pytest.param([30, 2, 40], marks=SLOW)])
def test_a_padded_batch_is_two_launches_and_its_weights_go_by_position(lengths, kind):
    cache = worn_cache()
    hidden = hide(cache, 300, 90)
    launches = check(cache, 40, lengths, hidden, return_weights=kind, **options_by_position(cache, 40, lengths))
    assert names(launches) == ["decode", "prefill", "weights", "weights"]


@SLOW
def test_long_padded_requests_share_the_splits():
    cache, lengths = worn_cache(), [1, 30, 40]
    cache.append(*tokens(3, cache, 2300), lengths=[2300, 2300, 700])  # Their tables take two rounds to search.
    _, prefill = check(cache, 40, lengths, **options_by_position(cache, 40, lengths))
    assert prefill.launch.grid[1] >= 4


@SLOW
def test_new_tokens_may_be_misaligned():
    cache, q = worn_cache(), normal(4, (3, HEADS * GQA, 2, DIM), "float16")
    k, v = (normal(seed, (3, HEADS, 2, DIM + 1), "float16")[..., 1:] for seed in range(2))
    assert relative_error(cache.copy().attend(q, k, v), cache.attend(q, k.copy(), v.copy())) <= BOUNDS["float16"]


@SLOW
def test_float32_takes_the_general_kernel():
    cache = worn_cache(dtype="float32")
    assert names(check(cache, 3, [3, 0, 1], hide(cache, 300, 90), causal=True)) == ["general"]


def test_hidden_tokens_cost_nothing():
    def mma_count(length):
        cache = qgen.KVCache(POLICY, 1, HEADS, DIM, backend="sim")
        cache.append(*tokens(0, cache, length))
        (launch,) = check(cache, 2, hidden=hide(cache, 100, 2), **options_by_position(cache, 2))
        return launch.counters.mma

    assert mma_count(256 + 2048) == mma_count(256)


@SLOW
@pytest.mark.parametrize("rows", [1, 7, 40])
@pytest.mark.parametrize(
    ("k", "v", "dim", "dtype", "q_dtype", "page_size"),
    [
        ("affine4_t64", "affine4_g64", 128, "bfloat16", "bfloat16", 256),
        ("q4_0", "fp8_e4m3", 96, "bfloat16", "float16", 64),
        ("float16", "int8", 20, "float16", "float16", 192),
        ("nvfp4", "affine2_g32", 32, "float32", "float16", 64),
    ],
)
def test_formats_and_types(k, v, dim, dtype, q_dtype, page_size, rows):
    cache = worn_cache(KVPolicy(k, v, keep_first=4, keep_recent=9), dtype, dim, page_size=page_size)
    check(cache, rows, dtype=q_dtype, causal=True)


@SLOW
@pytest.mark.parametrize("rows", [1, 40])
def test_scores_are_adjusted_by_position(rows):
    cache, slopes = worn_cache(), np.abs(normal(1, HEADS * GQA)) / 100
    options = {"window": 480, "softcap": 5.0, "alibi_slopes": slopes, "kv_start": [1, 20, 0], "kv_offset": 0}
    check(cache, rows, hidden=hide(cache, 300, 90), mask_mod=lambda b, h, i, j: (i + j) % 7 != 0, **options)


@SLOW
def test_an_invariant_request_gives_the_same_bits_alone():
    cache = worn_cache()
    cache.append(*tokens(3, cache, 1530), lengths=[1530, 0, 0])  # With the new token, it just fills two splits.
    alone, q, new = cache.copy(), normal(4, (3, HEADS * GQA, 1, DIM), "float16"), tokens(5, cache, 1)
    alone.reorder([0])
    together = cache.copy().attend(q, *new, batch_invariant=True)
    np.testing.assert_array_equal(alone.attend(q[:1], new[0][:1], new[1][:1], batch_invariant=True), together[:1])
    check(cache, 1, batch_invariant=True)


@SLOW
def test_packed_requests_find_their_own_new_tokens():
    cache, lengths = worn_cache(), [1, 40, 3]
    q, new = normal(4, (3, HEADS * GQA, 40, DIM), "float16"), tokens(5, cache, 40)

    def packed(array):
        return np.concatenate([array[b, :, :count].swapaxes(0, 1) for b, count in enumerate(lengths)])

    padded = cache.copy().attend(q, *new, lengths=lengths, causal=True)
    out = cache.attend(packed(q), *map(packed, new), cu_seqlens_q=np.cumsum([0, *lengths]), causal=True)
    assert relative_error(out, packed(padded)) <= BOUNDS["float16"]


def cached_variant(k, v, dim, dtype="float16"):
    spec = AttentionSpec(head_dim=dim, gqa=4, dtype=dtype, k_format=k, v_format=v)
    return over_cache(variant_of(spec), geometry_of(KVPolicy(k, v), 8, (dim, dim), dtype, 64).layout)


@pytest.mark.parametrize("arch", [pytest.param(arch, marks=() if arch in QUICK_ARCHS else SLOW) for arch in CUDA_ARCHS])
def test_every_kernel_builds(arch):
    kernels = {"general", "weights"} if arch == "sm_75" else {"decode", "prefill"}
    target, problem = Target(arch), Problem(2, 8, 64, 4096, 100, weights="last", new_len=64, padded=True)
    plan = plan_attention(cached_variant("affine4_t16", "affine8_g32", 32), problem, target)
    modules = {launch.module for launch in plan.launches if launch.module.name in kernels or arch not in QUICK_ARCHS}
    assert kernels <= {module.name for module in modules}
    for module in modules:
        assert nvrtc.compile_cubin(module.source, target, module.name).startswith(b"\x7fELF")


def first_loop(launch, target):
    """A cache's kernel has one for its pages, and then one for the rest."""
    code = sass.disassemble(nvrtc.compile_cubin(launch.module.source, target, launch.module.name))[launch.entry]
    mnemonics = [each.mnemonic for each in code]
    end = mnemonics.index("BAR", mnemonics.index("HMMA"))
    rest = [replace(each, opcode="NOP") if each.mnemonic == "HMMA" else each for each in code[end:]]
    return sass.main_loop(code[:end] + rest).steady


@SLOW
@pytest.mark.parametrize(("k", "v"), PRESETS)
def test_the_loop_over_pages_is_as_short_as_that_of_a_paged_call(k, v):
    target, variant, problem = Target("sm_90"), cached_variant(k, v, 128), Problem(8, 8, 1, 32768, 132, page_size=64)
    paged = variant_of(replace(variant.spec, paged=True))
    ours, theirs = (plan_attention(each, problem, target).launches[0] for each in (variant, paged))
    assert static.resources(ours, target).spill_bytes == 0 and ours.grid == theirs.grid
    assert len(first_loop(ours, target)) <= 1.05 * len(first_loop(theirs, target))
