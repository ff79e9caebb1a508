"""How CUDA blocks divide a batch, and merge their splits in a workspace that nobody has cleared."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import qgen
from qgen import AttentionSpec, reference, sim
from qgen.cli.explain import parse_lengths
from qgen.codegen.attention import candidates, plan_attention
from qgen.codegen.features import Features
from qgen.codegen.variant import Problem, variant_of
from qgen.formats.catalogue import row_layout
from qgen.ir.target import Target
from qgen.reference.accuracy import relative_error
from qgen.runtime import nvrtc
from qgen.runtime.simulated import SimulatedBackend, counting
from qgen.tuning import balance
from tests.golden_cases import assert_same_bytes
from tests.support import assert_matches_reference, make_qkv, needs_nvrtc, to_pages

pytestmark = needs_nvrtc
H100 = Target("sm_90")
RAGGED = [131072] + [1024] * 63


def variant(format="affine4_g64", **fields):
    return variant_of(AttentionSpec(**{"head_dim": 128, "gqa": 4, "k_format": format, "v_format": format} | fields))


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 4, 8])
@pytest.mark.parametrize("format", ["affine4_g64", "float16"])
def test_a_ragged_batch_loads_the_sms_evenly(format, kv_heads, paged):
    own, problem = variant(format, paged=paged), Problem(64, kv_heads, 1, 131072, 132)
    (launch,) = plan_attention(own, problem, H100).launches
    keys = balance.keys_by_block(own, candidates(own, problem, H100)[0], launch, balance.Batch(RAGGED, 1, kv_heads))
    assert sum(keys) == kv_heads * sum(RAGGED)
    assert 1 <= balance.imbalance(keys, 132) <= 1.25


def test_imbalance_puts_the_busiest_blocks_together():
    assert balance.imbalance([3, 1, 3, 1], sms=2) == 1.5
    assert balance.imbalance([5], sms=4) == 4


@pytest.mark.parametrize(("kv_heads", "sms", "window"), [(1, 5, 0), (4, 3, 0), (2, 7, 512)])
def test_the_model_gives_each_block_what_the_simulator_counts(monkeypatch, kv_heads, sms, window):
    monkeypatch.setattr(SimulatedBackend, "processors", sms)
    lengths = [256, 4096, 0, 256, 256, 128, 256, 256]
    tensors = make_qkv(batch=len(lengths), heads=(4 * kv_heads, kv_heads), lengths=(1, 4096))
    with counting() as launches:
        qgen.attention(*tensors, seq_lens=lengths, window=window or None, causal=True, backend="sim")
    ((launch, _, counters),) = launches
    own = variant(head_dim=64, window=bool(window))
    schedule = candidates(own, Problem(len(lengths), kv_heads, 1, 4096, sms), H100)[0]
    keys = balance.keys_by_block(own, schedule, launch, balance.Batch(lengths, 1, kv_heads, window))
    mma_per_key = (64 + 64) / (16 * 16)
    assert counters.mma_by_block == [mma_per_key * count for count in keys]
    assert len(keys) == 2 * sms and sum(map(bool, keys)) > sms


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize("shape", [{}, {"head_dim": 576, "v_head_dim": 512, "gqa": 128}])
def test_decode_is_one_launch_with_a_workspace_that_the_batch_cannot_grow(dtype, arch, shape):
    own, target = variant(dtype=dtype, paged=True, **shape), Target(arch)
    plans = [
        plan_attention(own, problem, target)
        for batch in (64, 65536)
        for problem in (Problem(batch, 1, 1, 2**17, 132), Problem(batch, 1, batch, 2**17, 132, True, max_query_len=1))
    ]
    assert {len(plan.launches) for plan in plans} == {1}
    assert len({(plan.main.grid, plan.workspace_bytes) for plan in plans}) == 1
    assert len(plan_attention(own, Problem(64, 1, 500, 2**17, 132, True), target).launches) == 2


def test_the_merge_acquires_and_reads_past_l1():
    """The simulator has no caches, and takes any atomic for an acquire, so it cannot miss either."""
    source = plan_attention(variant(), Problem(1, 1, 1, 2**17, 132), H100).main.module.source
    ptx = nvrtc.compile_ptx(source, H100)
    steps = " ".join(re.findall(r"membar|fence|atom\S*\.add|ld\.global\.cg", ptx)).replace("fence", "membar")
    assert re.fullmatch(r"membar atom\S* membar( ld\.global\.cg)+", steps)


def test_a_small_call_is_not_shredded():
    plan = plan_attention(variant(), Problem(1, 1, 1, 256, 132), H100)
    assert plan.main.grid == (1, 1, 1) and plan.workspace_bytes == 0


def written(memory):
    """The workspace, and the other arrays that a launch may write."""
    (workspace,) = (array for array in memory if array.flags.writeable and array.dtype == np.uint8)
    return workspace, [array for array in memory if array.flags.writeable and array is not workspace]


@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "keys", "blocks"),
    [
        ("float16", 4, 1, 2000, 6),
        ("bfloat16", 40, 1, 3000, 9),
        ("float16", 4, 32, 2600, 9),
    ],
)
def test_a_workspace_may_hold_anything(monkeypatch, dtype, heads, queries, keys, blocks):
    """The last two cases have so many rows and splits that they merge in a tree."""
    launch, tag = sim.launch, np.uint64(0x7FA5_FFB3_FF9D_7000)

    def on_every_workspace(ptx, entry, grid, *rest, memory, **options):
        workspace, results = written(memory)
        noise = np.random.default_rng(0).integers(0, 256, workspace.size, np.uint8)
        found = []
        for contents in (0, 0xFF, noise, workspace):
            workspace[:] = contents
            for result in results:
                result[...] = np.nan
            counters = launch(ptx, entry, grid, *rest, memory=memory, **options)
            found.append([result.copy() for result in results])
            assert not (workspace.view(np.uint64) >> 12 == tag >> 12).any()
        for other in found[1:]:
            for ours, theirs in zip(found[0], other, strict=True):
                assert_same_bytes(ours, theirs)
        return counters

    monkeypatch.setattr(sim, "launch", on_every_workspace)
    with counting() as launches:
        assert_matches_reference("sim", *make_qkv(dtype, heads=(heads, 1), lengths=(queries, keys)))
    assert sum(map(bool, launches[0].counters.mma_by_block)) >= blocks


_TWO_CONFIGS = """
KERNEL(Config::THREADS) both(const Args first, const Args second, char* partials) {
  const auto split = [&](const Args& args, auto config) -> Split {
    const RowTile tile = row_tile<decltype(config)>(args, load_request(args, 0), 0, 0);
    return {tile, int(blockIdx.x), 2, reinterpret_cast<Partial*>(partials)};
  };
  if (blockIdx.x == 0) attend_decode<Config>(first, split(first, Config{}));
  else attend_decode<other::Config>(second, split(second, other::Config{}));
}
}  // namespace qgen
"""


def test_one_kernel_attends_over_two_configs(monkeypatch):
    # Each config needs what the other's module drops. No other test has these variants, so no cache holds them.
    monkeypatch.setattr("qgen.codegen.render.pruned", lambda source: source)
    both = Features(tuple(row_layout(format, 64, "float16") for format in ("affine4_g64", "float16")))
    monkeypatch.setattr("qgen.codegen.render.features_of", lambda context: both)
    q, k, v = make_qkv(heads=(13, 1), lengths=(1, 208))
    *pools, table = to_pages(k, v, 16)
    _, recent_k, recent_v = make_qkv(k="float16", heads=(13, 1), lengths=(1, 50), seed=1)
    out, launch, calls = np.empty_like(q), sim.launch, []

    def noting(*arguments, memory, **options):
        calls.append((arguments[4][0], memory))
        return launch(*arguments, memory=memory, **options)

    monkeypatch.setattr(sim, "launch", noting)
    lengths = np.array([200], "i4")
    with counting() as launches:
        qgen.attention(q, *pools, page_table=table, seq_lens=lengths, out=out, backend="sim")
        qgen.attention(q, recent_k, recent_v, out=out, backend="sim")

    # The second module's generated part joins the first module, which has all the templates.
    paged, plain = (each.launch for each in launches)
    generated = plain.module.source.partition("// ---- The call's own keys")[2].partition("KERNEL(")[0]
    source = paged.module.source.rpartition("}")[0] + f"namespace other {{  //{generated}}}" + _TWO_CONFIGS
    out[...] = np.nan
    launch(
        nvrtc.compile_ptx(source, H100), "both", 2, paged.block, [calls[0][0], calls[1][0], np.full(16384, 7, "u1")],
        max(paged.shared_bytes, plain.shared_bytes), memory=calls[0][1] + calls[1][1],
    )  # fmt: skip
    whole = (
        np.concatenate([reference.dequantize(old, "float32")[:, :, :200], new], axis=2)
        for old, new in ((k, recent_k), (v, recent_v))
    )
    assert relative_error(out, reference.attention(q, *whole)) < 2e-3


def test_explain_reports_a_ragged_batch():
    flags = ["--lengths", "131072,1024x63", "--kv-heads", "4", "--paged", "--json"]
    result = subprocess.run([sys.executable, "-m", "qgen", "explain", *flags], capture_output=True, check=True)
    report = json.loads(result.stdout)
    assert report["launches"] == 1 and 1 < report["imbalance"] <= 1.25


def test_lengths_are_parsed_or_refused():
    assert parse_lengths("131072, 1024x63") == RAGGED
    for text in ("", "12,", "x3", "5x0", "-1", "1.5", "0x4", "2000000000", "1x65537", "1x65536,1"):
        with pytest.raises(qgen.QgenError, match="--lengths"):
            parse_lengths(text)
