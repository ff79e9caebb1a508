"""The back end "cuda:sm_90a", and when "cuda" takes its kernels. Tests marked wgmma run only with --wgmma."""

import json
import sys
from dataclasses import replace

import pytest

import qgen
from qgen.cli import main
from qgen.cli.tune import has_succeeded
from qgen.codegen.attention import plan_attention
from qgen.codegen.variant import variant_of
from qgen.errors import BackendUnavailableError, CompileError, TrialError
from qgen.ir.options import FLAGS
from qgen.ir.target import WGMMA
from qgen.reference.accuracy import BOUNDS, relative_error
from qgen.runtime import cuda, nvrtc, select, tunings
from qgen.runtime.select import backend_named
from qgen.tuning import isolated, static
from qgen.tuning.search import Search
from qgen.tuning.workload import Workload
from tests.support import assert_matches_reference, download, make_qkv, map_parts, normal, to_pages, upload, wgmma_used

cupy = pytest.importorskip("cupy")
HOPPER = "cuda:sm_90a"
SPEC = qgen.AttentionSpec(head_dim=64, gqa=4, causal=True)


def wgmma_in(backend, **options):
    """The wgmma kernels that a prefill of SPEC takes."""
    with wgmma_used() as used:
        qgen.prepare(
            *map_parts(make_qkv(k="float16", lengths=(64, 64)), upload), causal=True, backend=backend, **options
        )
    return used


# ---- Asking for it


@pytest.mark.parametrize("product", ["ptx", "cubin"])
def test_it_compiles_though_cupy_adds_an_arch_of_its_own(standin, monkeypatch, product):
    monkeypatch.setattr(cupy.cuda.compiler, "_use_ptx", product == "ptx")
    cupy.clear_memo()
    source = 'extern "C" __global__ void f() { asm volatile("wgmma.fence.sync.aligned;"); }'
    built, _ = cupy.cuda.compiler.compile_using_nvrtc(source, (f"-arch={WGMMA}",))
    assert b".target sm_90a" in built if product == "ptx" else built.startswith(b"\x7fELF")


def test_only_asking_for_it_gives_a_wgmma_kernel(standin):
    assert not wgmma_in("cuda") and not wgmma_in(None)
    with wgmma_used() as used:
        assert_matches_reference(HOPPER, *make_qkv(k="float16", lengths=(64, 64)), causal=True)
    assert used


def test_one_constant_makes_it_the_default(standin, monkeypatch):
    monkeypatch.setattr(cuda, "WGMMA_IS_DEFAULT", True)
    select.forget()
    assert wgmma_in("cuda") and wgmma_in(None)


def test_kernels_caches_and_commands_take_its_name(standin, capsys):
    standin.simulates = False
    arrays = map_parts(make_qkv(k="float16", lengths=(64, 64)), upload)
    for target in (HOPPER, "sm_90a"):
        with wgmma_used() as used:
            qgen.compile(SPEC, target)(*arrays)
        assert used
    cache = qgen.KVCache("float16", 1, 1, 64, backend=HOPPER)
    assert cache._keeper.state.place.backend is backend_named(HOPPER)
    for target, has_wgmma in ((HOPPER, True), ("cuda", False), ("sm_90", False)):
        assert main(["emit", "--phase", "prefill", "--target", target]) == 0
        assert ("wgmma.mma_async" in capsys.readouterr().out) == has_wgmma


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_another_gpu_refuses_it(standin_gpu, arch):
    with standin_gpu(arch), pytest.raises(BackendUnavailableError, match=f"needs a Hopper GPU .* is {arch}"):
        backend_named(HOPPER)


def test_an_old_nvrtc_refuses_it_and_leaves_cuda_working(standin, monkeypatch):
    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", lambda: (12, 8))
    with pytest.raises(BackendUnavailableError, match=r"NVRTC 12\.9 or newer, but CuPy loads 12\.8"):
        backend_named(HOPPER)
    assert not any(each.is_wgmma for each in Search(Workload(SPEC, backend_named("cuda"), 64, 64)).legal)


def test_a_kernel_with_too_few_registers_is_not_launched(standin, monkeypatch):
    monkeypatch.setattr("tests.standin.kernels.Kernel.registers", 160)
    with pytest.raises(BackendUnavailableError, match="160 registers, and with fewer than 168 it would hang"):
        wgmma_in(HOPPER)


def test_what_ptxas_objects_to_does_not_build():
    source = 'extern "C" __global__ void f() { asm volatile("setmaxnreg.inc.sync.aligned.u32 200;"); }'
    for _ in range(2):  # The second comes from the kernel cache.
        with pytest.raises(CompileError, match="C750"):
            nvrtc.compile_cubin(source, WGMMA)


# ---- The tuner


@pytest.fixture
def search(standin, monkeypatch, tmp_path):
    """It has each kernel's default. The portable one is right and takes a second."""
    legal_schedules = static.legal_schedules
    monkeypatch.setattr(static, "legal_schedules", lambda workload: legal_schedules(workload)[:1])
    monkeypatch.setattr(static, "resources", lambda launch, target: static.Resources(1, 0))
    monkeypatch.setattr(tunings, "path_for", lambda device: tmp_path / "tunings" / f"{device.split()[-1]}.json")
    monkeypatch.setattr(Workload, "error", lambda self, schedule: pytest.fail("in process") if schedule.is_wgmma else 0)
    monkeypatch.setattr(Workload, "seconds", lambda self, schedule: 1.0)
    tunings.forget()
    yield Search(Workload(SPEC, backend_named("cuda"), 64, 64, 1, 1, {"causal": True}))
    tunings.forget()


def test_cuda_takes_a_wgmma_kernel_for_as_long_as_it_is_the_tuners_choice(search, monkeypatch):
    monkeypatch.setattr(isolated, "error_and_seconds", lambda workload, schedule: (0, 0.5))
    search.run(60)
    assert search.winner.schedule.is_wgmma and wgmma_in("cuda")
    assert not wgmma_in("cuda", batch_invariant=True) and not wgmma_in("cuda", alibi_slopes=[1.0] * 4)
    assert "wgmma" not in qgen.compile(replace(SPEC, head_dim=128, v_head_dim=128), "cuda").prefill_source
    portable = json.loads(tunings.path_for("sm_90").read_text())
    assert portable["version"] == 1 and [each["schedule"]["kernel"] for each in portable["tunings"]] == ["prefill"]

    monkeypatch.setattr(isolated, "error_and_seconds", lambda workload, schedule: (0, 2.0))
    Search(search.workload).run(60)
    assert not wgmma_in("cuda") and wgmma_in(HOPPER)


def tune(monkeypatch, workload, seconds=0.5):
    """A search in which wgmma kernels are right and take `seconds`."""
    monkeypatch.setattr(isolated, "error_and_seconds", lambda workload, schedule: (0, seconds))
    Search(workload).run(60)


def has_wgmma(workload, **changes):
    """Whether "cuda" plans a wgmma kernel for the workload, with these changes to its problem."""
    variant, backend = variant_of(workload.spec), workload.backend
    problem = replace(workload.problem, **changes)
    plan = plan_attention(variant, problem, backend.target, tunings.preferred(variant, backend))
    return any(launch.module.has_wgmma for launch in plan.launches)


def with_spec(workload, **changes):
    return replace(workload, spec=replace(workload.spec, **changes))


def test_a_winner_serves_only_the_kernel_that_was_checked(search, monkeypatch):
    tune(monkeypatch, tuned := search.workload)
    assert has_wgmma(tuned) and has_wgmma(tuned, batch=3, kv_heads=2, q_len=999, kv_len=5000)
    others = [{flag: not getattr(SPEC, flag)} for flag in FLAGS if flag != "key_blocks"]
    others += [{"out_dtype": "float32"}, {"score_mod": lambda score, b, h, q, k: score * 2}]
    assert [each for each in others if has_wgmma(with_spec(tuned, **each))] == []
    assert not has_wgmma(tuned, alignment={"k_codes": 2}) and not has_wgmma(tuned, alignment={"out": 2})
    assert not wgmma_in("cuda", window=16) and wgmma_in(HOPPER, window=16)


def test_each_form_is_tuned_on_its_own(search, monkeypatch):
    plain, paged = search.workload, with_spec(search.workload, paged=True)
    tune(monkeypatch, paged)
    assert has_wgmma(paged) and not has_wgmma(plain)
    tune(monkeypatch, plain)
    assert has_wgmma(paged) and has_wgmma(plain)
    tune(monkeypatch, paged, seconds=2.0)
    assert not has_wgmma(paged) and has_wgmma(plain)


def test_mlas_phases_share_a_spec_and_a_schedule_but_not_a_winner(search, monkeypatch):
    spec = qgen.AttentionSpec(head_dim=576, v_head_dim=512, gqa=16, v_in_k=True, causal=True)
    decode = replace(search.workload, spec=spec, queries=1)
    prefill = replace(decode, queries=64)
    tune(monkeypatch, decode)
    assert has_wgmma(decode) and not has_wgmma(prefill)
    tune(monkeypatch, prefill, seconds=2.0)
    assert has_wgmma(decode) and not has_wgmma(prefill)


def test_a_winner_of_other_templates_is_not_taken(search, monkeypatch):
    tune(monkeypatch, search.workload)
    digest = static.launch_of(replace(search.workload, backend=backend_named(HOPPER)), search.legal[1]).module.digest
    file = tunings.path_for("sm_90a")
    file.write_text(file.read_text().replace(digest, digest[::-1]))
    tunings.forget()
    assert not has_wgmma(search.workload)


def test_a_winner_with_no_digest_serves_only_those_who_ask_until_it_is_tuned_again(search, monkeypatch):
    hopper, schedule = backend_named(HOPPER), replace(search.legal[1], keys=64)
    tunings.save(hopper.device_name, tunings.Tuning(SPEC, schedule, 0.5), ())
    assert list(tunings.preferred(variant_of(SPEC), hopper)) == [schedule]
    with pytest.warns(RuntimeWarning, match="run `qgen tune` again"):
        assert not has_wgmma(search.workload)
    search.legal += (schedule,)
    monkeypatch.setattr(isolated, "error_and_seconds", lambda workload, schedule: (0, 0.5))
    search.run(0)
    assert [each.schedule.plain for each in tunings.load(hopper.device_name)] == [schedule]
    assert has_wgmma(search.workload)


@pytest.mark.parametrize("trials", [1, 2])
def test_an_interrupted_search_keeps_a_stored_winner(search, monkeypatch, trials):
    def interrupt():
        if len(search.trials) == trials:
            raise KeyboardInterrupt

    tune(monkeypatch, search.workload)
    with pytest.raises(KeyboardInterrupt):
        search.run(60, interrupt)
    assert has_wgmma(search.workload)


def test_a_short_budget_keeps_a_stored_winner(search, monkeypatch):
    tune(monkeypatch, search.workload)
    search.run(0)
    assert has_wgmma(search.workload)


def test_a_stored_winner_that_hangs_is_withdrawn_even_if_nothing_wins(search, monkeypatch):
    def hang(workload, schedule):
        raise TrialError("did not end")

    tune(monkeypatch, search.workload)
    monkeypatch.setattr(isolated, "error_and_seconds", hang)
    monkeypatch.setattr(Workload, "error", lambda self, schedule: 1.0)
    search.run(60)
    assert search.winner is None and not has_wgmma(search.workload)


@pytest.mark.slow
def test_a_trial_cannot_vouch_for_a_kernel_that_it_did_not_run(search, monkeypatch):
    monkeypatch.setattr(isolated, "LIMIT_SECONDS", 600)
    (search := Search(replace(search.workload, options={}))).run(60)
    assert "takes another kernel" in search.trials[1].dropped and not has_wgmma(search.workload)


@pytest.mark.parametrize(
    ("program", "limit", "message"),
    [
        ("import time; time.sleep(600)", 0.1, "did not end in 0.1 s"),
        ("raise RuntimeError('illegal instruction')", 60, "crashed with status 1: RuntimeError: illegal instruction"),
        ("print('[NaN, null]')", 60, "is beyond the error bound"),
    ],
)
def test_a_wgmma_kernel_that_fails_costs_only_its_trial(search, monkeypatch, program, limit, message):
    monkeypatch.setattr(isolated, "PYTHON", (sys.executable, "-c", program))
    monkeypatch.setattr(isolated, "LIMIT_SECONDS", limit)
    search.run(60)
    assert [trial.dropped for trial in search.ranking] == [None, message] and not wgmma_in("cuda")
    assert has_succeeded(search) and not has_succeeded(search, strict=True)


@pytest.mark.slow
def test_a_trial_runs_in_its_own_process(search, standin, monkeypatch):
    monkeypatch.setattr(isolated, "LIMIT_SECONDS", 600)
    search.run(60)
    _, trial = search.trials
    assert trial.schedule.is_wgmma and 0 < trial.error < 2e-3 and trial.seconds > 0 and not standin.launches


def test_a_tuning_for_mla_is_one_that_the_release_reads(search):
    spec = qgen.AttentionSpec(head_dim=576, v_head_dim=512, gqa=16, v_in_k=True)
    path = tunings.save("any", tunings.Tuning(spec, search.legal[0], 1.0), ())
    assert "v_in_k" not in path.read_text()


# ---- The kernels, on a GPU


@pytest.mark.gpu
@pytest.mark.wgmma
@pytest.mark.parametrize(
    ("dtype", "format", "dims", "page_size"),
    [
        ("float16", "float16", (128, 128), None),
        ("bfloat16", "affine4_g64", (128, 128), 16),
        ("bfloat16", "fp8_e4m3", (192, 128), None),
        ("float16", "rot4", (64, 64), None),
        ("float16", "q8_0", (256, 256), 64),
    ],
)
def test_prefill_on_a_gpu(dtype, format, dims, page_size):
    """It has enough keys for each stage to be reused, and the last tiles of rows and of keys are partial."""
    q, k, v = make_qkv(dtype, format, batch=2, lengths=(70, 704), dims=dims)
    options = {"causal": True, "seq_lens": [700, 90]}
    if page_size:
        k, v, options["page_table"] = to_pages(k, v, page_size)
    with wgmma_used() as used:
        assert_matches_reference(HOPPER, q, k, v, **options)
    assert used


@pytest.mark.gpu
@pytest.mark.wgmma
@pytest.mark.parametrize(("format", "heads"), [("bfloat16", 128), ("fp8_e4m3", 16), ("affine4_g64", 64)])
def test_mla_on_a_gpu(format, heads):
    q, k = (
        normal(0, (2, heads, 1, 576), "bfloat16"),
        qgen.reference.quantize(normal(1, (2, 1, 700, 576), "bfloat16"), format),
    )
    on_gpu = map_parts(k, upload)
    with wgmma_used() as used:
        out = qgen.attention(upload(q), on_gpu, on_gpu[..., :512], seq_lens=[700, 90], backend=HOPPER)
    expected = qgen.reference.attention(q, k, k[..., :512], seq_lens=[700, 90])
    assert used and relative_error(download(out), expected) <= BOUNDS["bfloat16"]
