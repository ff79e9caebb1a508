"""What masks and `key_blocks` save the CUDA kernels, as the simulator counts it over all launches."""

import numpy as np
import pytest

import qgen
from qgen import AttentionSpec, reference
from qgen.codegen.attention import every_module, plan_attention
from qgen.codegen.variant import Problem, variant_of
from qgen.ir.options import BlockLists
from qgen.ir.target import CUDA_ARCHS, Target
from qgen.reference.accuracy import BOUNDS, relative_error
from qgen.runtime import nvrtc
from qgen.runtime.select import backend_named
from qgen.runtime.simulated import SimulatedBackend, counting
from qgen.tuning.workload import Workload
from tests.support import make_qkv, needs_nvrtc, normal

pytestmark = needs_nvrtc
SLOW = pytest.mark.slow
WIDTH, GQA = 128, 4
MMA_PRODUCTS = 16 * 8 * 16
H100 = Target("sm_90")


def counted(call, *arrays, **options):
    """The result, the bytes read, the mma, and the kernels launched."""
    with counting() as launches:
        out = call(*arrays, **options)
    read = sum(each.counters.traffic.bytes_read for each in launches)
    return out, read, sum(each.counters.mma for each in launches), [each.launch.entry for each in launches]


def attention_counts(q, k, v, **options):
    out, *counts = counted(qgen.attention, q, k, v, backend="sim", **options)
    assert relative_error(out, reference.attention(q, k, v, **options)) <= BOUNDS["float16"]
    return counts


def mma_for(rows, keys):
    return rows * keys * 2 * WIDTH / MMA_PRODUCTS


def chosen(shape, among, count):
    order = np.broadcast_to(np.arange(among, dtype=np.int32), (*shape, among))
    return np.random.default_rng(0).permuted(order, axis=-1)[..., :count].copy()


@pytest.mark.parametrize(
    ("format", "block"),
    [("affine4_g64", 16), ("affine4_g64", 1), *(pytest.param(f, 16, marks=SLOW) for f in ("float16", "fp8_e4m3"))],
)
def test_top_k_decode_costs_what_it_lists(format, block):
    tokens, heads = 8192, 2
    q, k, v = make_qkv("float16", format, heads=(heads * GQA, heads), lengths=(1, tokens), dims=(WIDTH, WIDTH))
    blocks = chosen((1, heads, 1), tokens // block, tokens // block // 16)
    padded = np.concatenate([blocks, np.full((1, heads, 1, 64 // block), -1, np.int32)], axis=-1)
    read, mma, kernels = attention_counts(q, k, v, key_blocks=padded, block_size=(1, block))
    assert kernels == ["decode"]
    assert 1 <= read / ((k.nbytes + v.nbytes) / 16) <= 1.15
    assert mma == mma_for(8, heads * tokens / 16)  # An mma has eight rows of queries.


def documents(b, h, q_pos, kv_pos, doc):
    return (doc[q_pos] == doc[kv_pos]) & (q_pos >= kv_pos)


def documents_by_offsets(b, h, q_pos, kv_pos, doc, offsets):
    return (doc[q_pos] == doc[kv_pos]) & (q_pos - offsets[doc[q_pos]] >= kv_pos - offsets[doc[kv_pos]])


@pytest.mark.parametrize("mask_mod", [pytest.param(documents, marks=SLOW), documents_by_offsets])
def test_a_document_mask_costs_the_tiles_that_it_touches(mask_mod):
    offsets, tile_queries, tile_keys = np.array([0, 470, 610, 1024], np.int32), 32, 64
    tokens, doc = offsets[-1], np.arange(3, dtype=np.int32).repeat(np.diff(offsets))
    q, k, v = make_qkv("float16", "float16", heads=(2 * GQA, 2), lengths=(tokens, tokens), dims=(WIDTH, WIDTH))
    params = {"doc": doc} if mask_mod is documents else {"doc": doc, "offsets": offsets}
    with pytest.MonkeyPatch.context() as patch:  # As in a long call, no tile's keys are split.
        patch.setattr(SimulatedBackend, "processors", 8)
        read, mma, kernels = attention_counts(q, k, v, mask_mod=mask_mod, params=params)

    kept = np.tril(doc[:, None] == doc)
    touched = 2 * kept.reshape(-1, tile_queries, tokens // tile_keys, tile_keys).any(axis=(1, 3)).sum()
    assert kernels == ["map_tiles", "prefill"]
    assert 1 <= read / (q.nbytes + touched * tile_keys * 4 * WIDTH) <= 1.15
    assert 1 <= mma / (touched * mma_for(GQA * tile_queries, tile_keys)) <= 1.15


def test_a_wholly_kept_tile_is_not_tested():
    """The map reads such a mask once for all heads. Testing would read it again for each."""
    q, k, v = make_qkv(k="float16", heads=(4, 2), lengths=(1, 1024), dims=(16, 16))
    with counting() as launches:
        qgen.attention(q, k, v, mask=np.ones(1024, bool), backend="sim")
    assert [each.counters.memory[each.arrays.index("mask")].bytes_read for each in launches] == [1024, 0]


@pytest.mark.parametrize("queries", [1, pytest.param(64, marks=SLOW)])
def test_a_mask_passes_over_the_pages_of_a_cache_that_was_cropped_and_has_a_gap(queries):
    cache = qgen.KVCache(qgen.KVPolicy("float16", "float16", keep_first=3, keep_recent=20), 1, 1, 16, backend="sim")
    cache.append(*normal(0, (2, 1, 1, 700, 16), "float16"))
    cache.crop(95)
    cache.append(*normal(1, (2, 1, 1, 1443, 16), "float16"))
    cache.keep_last(1700, 90)
    q, positions = normal(2, (1, 2, queries, 16), "float16"), np.arange(2048)
    shown = (positions < 90) | (positions >= 2048 - 1700)
    for kept in ([1, 89, 100, 604, 605, 1500, 2047], [350], [200], range(590, 620)):
        mask = np.isin(positions, kept)
        out, _, mma, _ = counted(cache.attend, q, mask=mask)
        np.testing.assert_allclose(out, reference.attention(q, *cache.dequantize(), mask=mask & shown), atol=4e-3)
        assert mma < max(2 * queries, 8) * shown.sum() * 2 * 16 / MMA_PRODUCTS / 2


@SLOW
@pytest.mark.parametrize("option", ["mask", "key_blocks"])
def test_batch_invariant_holds_whatever_is_skipped(option):
    tokens = 20_000  # The longer request has coarser granules than the other.
    q, k, v = make_qkv(k="float16", batch=2, heads=(2, 1), lengths=(1, tokens), dims=(16, 16))
    options = {"batch_invariant": True, "out_dtype": "float32"}
    if option == "mask":
        both = np.arange(tokens) % 100 < 40
        alone = both[:6000]
    else:
        alone = both = chosen((1, 1, 1), 400, 200)
        options["block_size"] = 1, 16
    out = qgen.attention(q, k, v, seq_lens=[6000, tokens], backend="sim", **options, **{option: both})
    first = q[:1], k[:1, :, :6000], v[:1, :, :6000]
    np.testing.assert_array_equal(qgen.attention(*first, backend="sim", **options, **{option: alone}), out[:1])
    assert relative_error(out[:1], reference.attention(*first, **options, **{option: alone})) <= BOUNDS["float16"]


@SLOW
def test_batch_invariant_ignores_the_padding_at_the_end_of_a_list():
    q, k, v = make_qkv(k="float16", heads=(2, 1), lengths=(1, 20_000), dims=(16, 16))
    options = {"batch_invariant": True, "out_dtype": "float32", "block_size": (1, 16), "return_weights": "last"}
    for count, width, dtype in ((60, 65, "int32"), (200, 400, "int64"), (60, 16_400, "int32"), (0, 70, "int32")):
        padded = np.full((1, 1, 1, width), -1, dtype)
        padded[..., :count] = chosen((1, 1, 1), 1250, count)
        bare = padded[..., : max(count, 1)]
        results = [qgen.attention(q, k, v, key_blocks=each, backend="sim", **options) for each in (bare, padded)]
        for ours, theirs, true in zip(*results, reference.attention(q, k, v, key_blocks=bare, **options), strict=True):
            np.testing.assert_array_equal(ours, theirs)
            np.testing.assert_allclose(ours, true, atol=1e-3)


@SLOW
def test_the_weights_of_a_list_cost_in_proportion_to_it():
    instructions = []
    for tokens in (4096, 16384):
        q, k, v = make_qkv(k="float16", heads=(2, 1), lengths=(1, tokens), dims=(16, 16))
        listed = {"key_blocks": chosen((1, 1, 1), tokens, tokens // 16), "block_size": (1, 1)}
        with counting() as launches:
            qgen.attention(q, k, v, return_weights="last", backend="sim", **listed)
        instructions.append(sum(each.counters.instructions for each in launches if "weights" in each.launch.entry))
    assert instructions[1] <= 4.4 * instructions[0]


@SLOW
@pytest.mark.parametrize("weights", ["last", "sum", "all"])
@pytest.mark.parametrize("block_queries", [1, 3])
def test_blocks_divide_the_weights_of_long_lists(weights, block_queries):
    q, k, v = make_qkv(k="float16", heads=(2, 1), lengths=(3, 1000), dims=(16, 16))
    blocks = chosen((1, 1, 3 // block_queries), 1000, 600)
    options = {"key_blocks": blocks, "block_size": (block_queries, 1), "return_weights": weights}
    ours, true = qgen.attention(q, k, v, backend="sim", **options), reference.attention(q, k, v, **options)
    np.testing.assert_allclose(ours[1], true[1], rtol=1e-4)


@SLOW
@pytest.mark.parametrize(("block", "most_mma"), [(16, 336), (1, 3584)])
def test_top_k_over_the_4bit_cache_pays_for_each_block_of_tokens_that_it_touches(block, most_mma):
    """A per-token format takes 256 mma. Four tokens are kept first, so listed blocks straddle stored ones."""
    tokens, cache = 4096, qgen.KVCache("4bit", 1, 1, WIDTH, backend="sim")
    cache.append(*normal(0, (2, 1, 1, tokens, WIDTH), "float16"))
    q = normal(1, (1, GQA, 1, WIDTH), "float16")
    listed = {"key_blocks": chosen((1, 1, 1), tokens // block, 256 // block), "block_size": (1, block)}
    out, read, mma, kernels = counted(cache.attend, q, **listed)
    assert relative_error(out, reference.attention(q, *cache.dequantize(), **listed)) <= BOUNDS["float16"]
    assert kernels == ["decode"] and mma_for(8, 256) <= mma <= most_mma
    assert block < 16 or read < counted(cache.attend, q)[1] / 10


def test_a_workload_refuses_a_spec_with_lists():
    spec = AttentionSpec(head_dim=WIDTH, gqa=GQA, dtype="float16", key_blocks=True)
    with pytest.raises(qgen.QgenError, match="a spec with key_blocks"):
        Workload.typical(spec, backend_named("sim"), "decode", {})


@pytest.mark.parametrize(
    ("gqa", "block_queries", "kernel", "tiles"),
    [(16, 1, "decode", 2048), (128, 1, "prefill", 2048), (1, 128, "prefill", 16)],
)
def test_the_rows_that_share_a_list_pick_the_kernel(gqa, block_queries, kernel, tiles):
    variant = variant_of(AttentionSpec(head_dim=WIDTH, gqa=gqa, dtype="float16", key_blocks=True))
    (launch,) = plan_attention(
        variant, Problem(1, 1, 2048, 2048, 8, lists=BlockLists(block_queries, 1, 256)), H100
    ).launches
    assert (launch.entry, launch.grid) == (kernel, (tiles, 1, 1))
    assert launch.module.source in {module.source for module in every_module(variant, H100)}


def test_the_maps_of_a_million_tokens_take_8_mib():
    variant = variant_of(AttentionSpec(head_dim=WIDTH, gqa=GQA, dtype="float16", mask=True))
    plan = plan_attention(variant, Problem(1, 8, 2**20, 2**20, 132), H100)
    assert plan.main.entry == "prefill" and plan.workspace_bytes == (8 << 20) + 16


def recent(b, h, q_pos, kv_pos):
    return q_pos - kv_pos < 100 * h


@SLOW
@pytest.mark.parametrize("arch", CUDA_ARCHS)
@pytest.mark.parametrize("lists", [None, BlockLists(64, 16, 8)], ids=["masked", "listed"])
def test_sparse_kernels_build(arch, lists):
    fields = {"k_format": "affine4_t16", "paged": True, "mask_mod": recent, "key_blocks": bool(lists)}
    variant, target = variant_of(AttentionSpec(head_dim=32, gqa=2, dtype="float16", **fields)), Target(arch)
    problems = (Problem(1, 8, queries, 4096, 100, weights="last", lists=lists) for queries in (1, 64))
    for module in {each.module for problem in problems for each in plan_attention(variant, problem, target).launches}:
        assert nvrtc.compile_cubin(module.source, target, module.name).startswith(b"\x7fELF")
