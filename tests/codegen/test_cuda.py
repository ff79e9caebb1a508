"""What the CUDA kernels build to, and what the simulator counts in them. None of this is a time."""

import itertools

import pytest

from qgen import AttentionSpec
from qgen.codegen.attention import plan_attention
from qgen.codegen.merge import plan_merge
from qgen.codegen.quantize import plan_conversion
from qgen.codegen.variant import Problem, variant_of
from qgen.formats import names
from qgen.formats.catalogue import row_layout
from qgen.ir.target import PORTABLE_ARCHS, Target
from qgen.runtime import nvrtc
from qgen.runtime.select import backend_named
from qgen.runtime.simulated import counting
from qgen.tuning import sass, static
from qgen.tuning.workload import Workload
from tests.support import needs_nvrtc

pytestmark = needs_nvrtc
SLOW = pytest.mark.slow

BUDGETS = dict.fromkeys(
    ["same as q", "fp8_e4m3", "fp8_e5m2", "int8", "affine8_g64", "affine4_g64", "affine4_t64"], 0.22
)
BUDGETS |= dict.fromkeys(["affine2_g64", "kvfp4", "nvfp4", "q8_0", "q4_0"], 0.31)
BUDGETS |= {"rot4": 0.15, "rot3": 0.22, "rot2": 0.28}
QUICK_BUDGETS = [("bfloat16", 4, True)]  # This is the tightest for most formats.
QUICK_FORMATS = ["same as q", "affine4_g64", "nvfp4", "rot4"]


def spec_of(format, dtype="float16", **fields):
    format = dtype if format == "same as q" else format
    return AttentionSpec(**{"head_dim": 128, "gqa": 4, "dtype": dtype, "k_format": format, "v_format": format} | fields)


def default_of(spec, arch, phase):
    workload = Workload.typical(spec, backend_named(f"sim:{arch}"), phase, {})
    return workload, static.legal_schedules(workload)[0]


def share_read(workload):
    """By all of a call's launches, over the cache's bytes."""
    with counting() as launches:
        workload.call()()
    return sum(each.counters.traffic.bytes_read for each in launches) / workload.cache_bytes


def machine_code(launch, target):
    return sass.disassemble(nvrtc.compile_cubin(launch.module.source, target, launch.module.name))[launch.entry]


@pytest.mark.parametrize("arch", PORTABLE_ARCHS)
def test_every_kernel_builds(arch):
    target, fields = Target(arch), {"head_dim": 64, "k_format": "mxfp8", "paged": True, "softcap": True}
    variant, layout = variant_of(spec_of("affine4_g64", "bfloat16", **fields)), row_layout("nvfp4", 64, "bfloat16")
    plans = [
        plan_attention(variant, Problem(1, 8, 1, 4096, 100, weights="last"), target),
        plan_attention(variant, Problem(1, 8, 16, 4096, 100), target),
        plan_attention(variant, Problem(1, 8, 64, 4096, 100), target),
        plan_attention(variant_of(spec_of("q4_0", "float32", head_dim=64)), Problem(1, 8, 1, 4096, 100), target),
        plan_merge("bfloat16", target, 8),
        *(plan_conversion(layout, "bfloat16", target, encodes, (1, 1, 8, 64)) for encodes in (True, False)),
    ]
    modules = {launch.module for plan in plans for launch in plan.launches}
    expected = {"general", "weights", "merge", "quantize", "dequantize"}
    assert {module.name for module in modules} == expected | (set() if arch == "sm_75" else {"decode", "prefill"})
    for module in modules:
        assert nvrtc.compile_cubin(module.source, target, module.name).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_quantized_format_takes_the_tensor_cores(dtype):
    for format in set(names()) - {"float32"}:
        for phase in ("decode", "prefill"):
            assert default_of(spec_of(format, dtype), "sm_80", phase)[1].kernel == phase, format


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90", marks=SLOW)])
@pytest.mark.parametrize("format", ["affine4_g64", pytest.param("affine8_g64", marks=SLOW), "float16"])
def test_decode_copies_asynchronously_and_reads_each_byte_once(format, arch):
    workload, schedule = default_of(spec_of(format), arch, "decode")
    launch, target = static.launch_of(workload, schedule), workload.backend.target
    assert static.resources(launch, target).spill_bytes == 0
    assert {"HMMA", "LDGSTS"} <= sass.count_mnemonics(sass.main_loop(machine_code(launch, target)).steady).keys()
    # Splits of 1,024 keys, a little shorter than the whole workload's.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(workload.backend), "processors", 1)
        assert 1 <= share_read(Workload(workload.spec, workload.backend, 1, 2048, kv_heads=1)) <= 1.05


@pytest.mark.slow
def test_the_whole_decode_workload_reads_each_byte_once():
    assert 1 <= share_read(default_of(spec_of("affine4_g64"), "sm_90", "decode")[0]) <= 1.05


@pytest.mark.parametrize(
    ("dtype", "gqa", "paged"),
    [
        pytest.param(*case, marks=() if case in QUICK_BUDGETS else SLOW)
        for case in itertools.product(["float16", "bfloat16"], [4, 8], [False, True])
    ],
)
@pytest.mark.parametrize("format", [pytest.param(f, marks=() if f in QUICK_FORMATS else SLOW) for f in BUDGETS])
def test_decode_keeps_to_its_budget(format, dtype, gqa, paged):
    workload, schedule = default_of(spec_of(format, dtype, gqa=gqa, paged=paged), "sm_90", "decode")
    code, counted = static.read_machine_code(workload, schedule), static.simulate(workload, schedule)
    assert code.mma_per_trip == counted.simulated_mma_per_trip
    assert code.instructions_per_kv_byte <= BUDGETS[format]
    assert code.spill_bytes == 0 and counted.bank_conflict_share < 0.05
    assert code.bytes_in_flight >= 32 << 10 and code.blocks >= 132


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("head_dim", [pytest.param(64, marks=SLOW), 128])
@pytest.mark.parametrize("format", ["float16", "affine4_g64"])
def test_prefill_does_not_spill_and_loads_while_it_multiplies(format, head_dim, arch):
    workload, schedule = default_of(spec_of(format, head_dim=head_dim), arch, "prefill")
    code = static.read_machine_code(workload, schedule)
    assert code.spill_bytes == 0 and schedule.rows >= 128
    iteration = sass.main_loop(machine_code(static.launch_of(workload, schedule), workload.backend.target)).steady
    letters = {"LDGSTS": "L", "LDG": "L", "LD": "L", "HMMA": "M", "BAR": "B"}
    for phase in "".join(letters.get(each.mnemonic, "") for each in iteration).split("B"):
        assert not phase or ("L" in phase and phase.index("L") < phase.rindex("M"))
    if format == "float16":
        assert code.instructions_per_trip <= 8 * code.mma_per_trip


@pytest.mark.parametrize("tokens", [512, pytest.param(2048, marks=pytest.mark.slow)])
def test_prefill_skips_what_the_mask_hides(tokens):
    spec, backend = spec_of("float16", causal=True), backend_named("sim")
    workload = Workload(spec, backend, tokens, tokens, kv_heads=1, options={"causal": True})
    counted, schedule = static.count(workload), static.legal_schedules(workload)[0]
    needed = 4 * tokens * (tokens + 1) / 2 * 2 * 128 / (16 * 8 * 16)
    assert needed <= counted.mma <= 1.15 * needed
    assert static.simulate(workload, schedule).bank_conflict_share == 0


def test_a_window_reads_only_its_keys():
    workload = Workload(spec_of("affine4_g64", window=True), backend_named("sim"), 1, 32768, 1, 1, {"window": 1024})
    assert share_read(workload) < 1 / 20


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_block128", "kvfp4", "affine4_g64"])
@pytest.mark.parametrize("encodes", [True, False])
def test_conversions_move_sixteen_bytes_at_a_time(format, encodes):
    target = Target("sm_90")
    plan = plan_conversion(row_layout(format, 576, "bfloat16"), "bfloat16", target, encodes, (1, 1, 64, 576))
    (launch,) = plan.launches
    opcodes = {each.opcode.replace("G.E", ".E").removesuffix(".CONSTANT") for each in machine_code(launch, target)}
    assert {"LD.E.128", "ST.E.128"} <= opcodes
