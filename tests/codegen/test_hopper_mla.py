"""Hopper's kernel for latent attention: its PTX in the simulator, and what it builds to. None of this is a time."""

import numpy as np
import pytest

from qgen import AttentionSpec, QTensor, reference
from qgen.codegen.attention import candidates, typical_problem
from qgen.codegen.variant import variant_of
from qgen.ir.dtypes import NUMPY
from qgen.ir.target import Target
from qgen.runtime.executable import Executable
from qgen.runtime.select import backend_named
from qgen.runtime.simulated import counting
from qgen.tuning import static
from qgen.tuning.estimate import estimate
from qgen.tuning.workload import Workload
from tests.ops.test_v_in_k import assert_latent_matches, attend_latent
from tests.realistic import RealisticCase, assert_each_head_keeps_the_promise
from tests.support import make_qkv, needs_nvrtc, normal, to_pages

pytestmark = needs_nvrtc
SLOW = pytest.mark.slow
BACKEND = "sim:sm_90a"
QUANTIZED = ("fp8_e4m3", "fp8_block128", "int8", "affine4_g64", "nvfp4", "q4_0")


@pytest.fixture
def launches():
    """The test must reach the wgmma kernel."""
    with counting() as counted:
        yield counted
    assert {each.launch.entry for each in counted} - {"map_tiles"} == {"wgmma_mla"}


@pytest.fixture
def two_processors(monkeypatch):
    """A block then takes several splits."""
    monkeypatch.setattr(type(backend_named(BACKEND)), "processors", 2)


def spec(format="bfloat16", **fields):
    usual = {"head_dim": 576, "v_head_dim": 512, "gqa": 64, "dtype": "bfloat16", "v_in_k": True, "paged": True}
    return AttentionSpec(k_format=format, **usual | fields)


def paged(lengths, dtype="bfloat16", format="bfloat16", heads=64, queries=1):
    tokens = -(-max(lengths) // 32) * 32
    q, k, _ = make_qkv(dtype, format, batch=len(lengths), heads=(heads, 1), dims=(576, 576), lengths=(queries, tokens))
    pool, _, table = to_pages(k, k, 32)
    return q, pool, {"page_table": table, "seq_lens": np.array(lengths)}


def test_it_takes_only_a_view_and_only_on_sm_90a():
    def kernels(arch, **fields):
        variant = variant_of(spec(**fields))
        return [each.kernel for each in candidates(variant, typical_problem(variant, "decode"), Target(arch))]

    assert all(kernels("sm_90a", gqa=heads)[:2] == ["wgmma_mla", "prefill"] for heads in (16, 128))
    for others in (kernels("sm_90"), kernels("sm_90a", v_in_k=False), kernels("sm_90a", dtype="float32")):
        assert "wgmma_mla" not in others


@pytest.mark.usefixtures("two_processors")
def test_blocks_take_several_splits_and_ask_for_each_row_once(launches):
    q, pool, options = paged((64, 0, 448, 0, 128))
    assert_latent_matches(BACKEND, q, pool, 512, **options)
    ((launch, arrays, counters),) = launches
    assert launch.grid[0] == 2 and counters.memory[arrays.index("workspace")].bytes_read > 0
    assert counters.memory[arrays.index("k_codes")].bytes_read == 640 * 576 * 2


@pytest.mark.usefixtures("two_processors", "launches")
def test_a_bad_page_or_length_spoils_only_its_request(monkeypatch):
    q, pool, options = paged((70, 33, 20, 65))
    true = reference.attention(q, pool, pool[..., :512], **options)
    options["page_table"][0, 2], options["seq_lens"][2] = len(pool), 97
    monkeypatch.setattr(Executable, "check_indices", lambda self: None)  # as for arrays on a GPU
    out = attend_latent(q, pool, 512, backend=BACKEND, **options).astype("f4")
    assert np.isnan(out[::2]).all()
    np.testing.assert_allclose(out[1::2], true[1::2], atol=2e-2)


def with_holes(b, h, q_pos, kv_pos):
    return ((kv_pos + h) % 5 > 0) & (kv_pos // 64 != 1)


OPTIONS = {
    "drafts": {"causal": True, "window": 100, "softcap": 5, "sinks": normal(1, (16,))},
    "masked": {"mask_mod": with_holes, "alibi_slopes": np.full(16, 0.01, "f4")},
    "listed": {"key_blocks": np.array([[[[9, -1, 2, 5, 0, 7]]]]), "block_size": (1, 16)},
    "invariant": {"batch_invariant": True, "out_dtype": "float32"},
    "long": {"causal": True},
}


@SLOW
@pytest.mark.usefixtures("two_processors", "launches")
@pytest.mark.parametrize(
    ("dtype", "format", "heads", "queries", "option"),
    [
        ("float16", "affine4_g64", 16, 5, "drafts"),
        ("bfloat16", "fp8_block128", 16, 1, "masked"),
        ("float16", "q4_0", 128, 1, "listed"),
        ("bfloat16", "int8", 40, 1, "invariant"),
        ("float16", "affine3_t32", 4, 20, "long"),
    ],
)
def test_formats_and_options_match_the_reference(dtype, format, heads, queries, option):
    q, pool, options = paged((190, 0, 41), dtype, format, heads, queries)
    assert_latent_matches(BACKEND, q, pool, 512, **options, **OPTIONS[option])


@SLOW
@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize(
    ("traits", "keys"),
    [
        (("dominant first key", "quiet first value"), 4300),  # One block takes them all, and so carries its sums.
        (("key biases", "massive q", "dead k channel"), 200),
        (("massive token", "massive k"), 200),
        (("tiny k",), 200),
    ],
)
def test_each_head_keeps_the_promise(traits, keys, monkeypatch):
    monkeypatch.setattr(type(backend_named(BACKEND)), "processors", 1)
    q, k, _ = (x.astype(NUMPY["float16"]) for x in RealisticCase(traits, keys=keys, dim=576, heads=(16, 1)).arrays())
    packed = reference.quantize(k, "affine4_g64")
    k = QTensor(packed.format, packed.codes, packed.scales, packed.biases, 0.5)
    assert_each_head_keeps_the_promise(BACKEND, q, k, k[..., :512])


@pytest.mark.parametrize(
    ("format", "tflops"),
    [("bfloat16", 580), *(pytest.param(name, 410, marks=SLOW) for name in QUANTIZED)],
)
def test_it_keeps_its_budgets(format, tflops):
    workload = Workload(spec(format), backend_named(BACKEND), queries=1, tokens=4096, batch=128, kv_heads=1)
    found = estimate(workload, static.legal_schedules(workload)[0])
    assert found.code.registers == 168  # With fewer, the consumers would wait forever for theirs.
    assert found.code.spill_bytes == 0 and found.counted.bank_conflict_share == 0
    assert found.counted.bytes_read_per_kv_byte <= 1.05 and found.tile.ceiling_tflops >= tflops
