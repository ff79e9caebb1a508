"""The GPU check, and what it runs, fail when anything is wrong or nothing ran."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import qgen
from qgen.cli import main
from qgen.runtime import tunings
from qgen.tuning import static
from qgen.tuning.workload import Workload
from scripts import autotune, gpu_check
from scripts.gpu_check import Step
from tests.support import has_gpu

needs_no_gpu = pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")

# ---- The steps' own exit status


@pytest.mark.parametrize("output", [[], ["--json"]])
def test_doctor_fails_on_a_wrong_result(monkeypatch, capsys, output):
    monkeypatch.setattr(qgen, "attention", lambda q, k, v, backend: q)
    assert main(["doctor", *output]) == 1
    printed = capsys.readouterr()
    assert "gives a wrong result" in printed.out and "do not work: cpu" in printed.err


def test_doctor_fails_on_a_gpu_that_raises(standin, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("cudaErrorIllegalAddress")

    monkeypatch.setattr("cupy.asarray", fail)
    assert main(["doctor"]) == 1 and "do not work: cuda" in capsys.readouterr().err


@needs_no_gpu
def test_doctor_fails_on_an_absent_back_end_only_if_it_is_required():
    requirements = [], ["--require", "cpu"], ["--require", "cuda"], ["--require", "tpu"]
    assert [main(["doctor", *flags]) for flags in requirements] == [0, 0, 1, 2]


@pytest.fixture
def with_errors(monkeypatch, tmp_path):
    """Gives a search one schedule for each error, all of which take a second."""
    legal_schedules = static.legal_schedules
    monkeypatch.setattr(tunings, "path_for", lambda device: tmp_path / "tunings" / "device.json")
    monkeypatch.setattr(Workload, "seconds", lambda self, choose: 1.0)

    def set_up(*errors):
        left = iter(errors)
        monkeypatch.setattr(static, "legal_schedules", lambda workload: legal_schedules(workload)[: len(errors)])
        monkeypatch.setattr(Workload, "error", lambda self, choose: next(left))

    yield set_up
    tunings.forget()


@pytest.mark.parametrize(
    ("errors", "flags", "status"),
    [((1, np.nan), [], 1), ((1, 0), [], 0), ((1, 0), ["--strict"], 1), ((0, 0), ["--strict"], 0)],
)
def test_tune_fails_on_wrong_schedules(with_errors, errors, flags, status):
    with_errors(*errors)
    assert main(["tune", "--target", "cpu", *flags]) == status


def test_tune_logs_each_figure_before_its_table(with_errors, capsys):
    with_errors(0, 1, 0)
    main(["tune", "--target", "cpu"])
    figures = [line.rpartition(": ")[2] for line in capsys.readouterr().err.splitlines()]
    assert figures[:3] == ["1 s", "is beyond the error bound", "1 s"]


def test_autotune_fails_if_any_variant_has_no_right_schedule(with_errors, monkeypatch, tmp_path):
    (tmp_path / "variants.json").write_text(json.dumps([{"head_dim": 32}, {"head_dim": 64}]))
    monkeypatch.setattr(sys, "argv", ["autotune.py", str(tmp_path / "variants.json"), "--target", "cpu"])
    with_errors(0, 0)
    monkeypatch.setattr(Workload, "error", lambda self, choose: float(self.spec.head_dim == 32))
    assert autotune.main() == 1


# ---- The check


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs it, with other steps if any are given. Returns its exit status and its report."""

    def run(*arguments, steps=None):
        if steps:
            monkeypatch.setattr(gpu_check, "steps", lambda rehearses: steps)
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--report", str(tmp_path / "report.md"), *arguments])
        return gpu_check.main(), (tmp_path / "report.md").read_text()

    return run


def test_the_limits_add_up_to_less_than_eight_minutes_or_ten_on_hopper():
    assert sum(step.seconds + gpu_check.GRACE_S for step in gpu_check.steps(False) if not step.needs) < 480
    assert sum(step.seconds + gpu_check.GRACE_S for step in gpu_check.steps(False)) < 600


def test_wgmma_kernels_run_only_in_the_last_steps():
    steps = gpu_check.steps(False)
    assert [step.name.split()[0] for step in steps[-5:]] == ["wgmma"] * 4 + ["tune"]
    assert not any("wgmma" in " ".join(step.arguments) for step in steps[:-5])


def test_gpu_tests_of_wgmma_kernels_run_only_when_asked_for(standin_gpu):
    command = [sys.executable, "-m", "pytest", "tests/runtime/test_wgmma.py", "-m", "gpu", "--standin", "-rs"]
    printed = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True).stdout
    assert "it needs --wgmma" in printed and "passed" not in printed


@needs_no_gpu
def test_with_no_hopper_its_steps_say_that_they_are_skipped(check):
    _, report = check("--steps", "wgmma mla tests")
    assert "- wgmma mla tests: skipped" in report and "needs" in report and "pytest" not in report


@needs_no_gpu
def test_doctors_step_fails_with_no_gpu(check):
    status, report = check("--steps", "doctor", "--patience", "20")
    assert status == 1 and "- doctor: FAILED" in report and "do not work: cuda" in report


@needs_no_gpu
def test_gpu_tests_that_all_skip_fail_their_step_and_cannot_be_put_on_the_standin(check, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--standin")
    monkeypatch.setattr(gpu_check, "PLAIN_TESTS", ["tests/test_golden.py"])
    monkeypatch.setattr(gpu_check, "DRAWN_TESTS", [])
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    status, report = check("--steps", "tests", "--patience", "5")
    assert status == 1 and "- tests: FAILED" in report and "Every test was skipped" in report


@pytest.mark.parametrize(
    ("codes", "status"), [([None, None], 1), ([None, 0], 0), ([0, 0], 0), ([3, 0], 1), ([0, 3], 1)], ids=str
)
def test_some_step_must_pass_and_none_fail(check, codes, status):
    steps = [
        Step(f"step{number}", 600, ["-c", f"exit({code})"], skipped_for="it cannot run" if code is None else None)
        for number, code in enumerate(codes)
    ]
    got, report = check(steps=steps)
    assert got == status and ("The check FAILED" in report) == bool(status)


def test_a_figure_is_in_the_report_while_its_step_runs_and_after_it_hangs(check, monkeypatch, tmp_path):
    """The clock passes the limit only once the figure is on disk."""
    report, real_clock = tmp_path / "report.md", gpu_check.time.monotonic

    class Clock:
        def monotonic():
            text = report.read_text()
            return real_clock() + 1000 * ("42 us" in text and "did not finish" in text)

    monkeypatch.setattr(gpu_check, "time", Clock)
    status, text = check(steps=[Step("hang", 600, ["-c", "print(6 * 7, 'us'); import time; time.sleep(60)"])])
    assert status == 1 and "- hang: OUT OF TIME" in text and "42 us" in text and "KeyboardInterrupt" in text


def test_memcheck_runs_with_no_pools_and_ignores_refused_queries(check, monkeypatch, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "no caching: $PYTORCH_NO_CUDA_MEMORY_CACHING; given $*"\nexit 1\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    status, report = check("--steps", "memcheck")
    given = report.partition("no caching: 1; given")[2]
    assert status == 1 and all(flag in given for flag in ("--report-api-errors no", "--no-pool", "--fail-if-all-skip"))


@pytest.mark.gpu
def test_arrays_come_from_the_pool_unless_it_is_turned_off(request):
    import cupy

    assert isinstance(cupy.empty(3).data.mem, cupy.cuda.memory.PooledMemory) != request.config.getoption("--no-pool")


def test_no_pool_turns_cupys_pool_off(standin_gpu):
    test = f"{__file__}::test_arrays_come_from_the_pool_unless_it_is_turned_off"
    command = [sys.executable, "-m", "pytest", test, "-m", "gpu", "--standin", "--no-pool", "--fail-if-all-skip"]
    finished = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout


# ---- The benchmarks


@pytest.fixture
def benchmarks(standin, monkeypatch):
    """bench_gpu.py, with no wait between turns."""
    monkeypatch.syspath_prepend(gpu_check.ROOT / "scripts")
    monkeypatch.setattr("benchmarking.race.QUIET_WITHIN_S", 0)
    import bench_gpu

    def run(race):
        monkeypatch.setattr(sys, "argv", ["bench_gpu.py", "--rehearse", "--json", "--races", race])
        return bench_gpu.main()

    return run


@pytest.mark.parametrize(
    ("race", "wanted"),
    [
        pytest.param(
            "calls",
            ["eager, CuPy", "prepared, CuPy", "eager, captured", "prepared, captured", "KVCache step, 4bit"],
            marks=pytest.mark.slow,
        ),
        pytest.param("ragged", ["affine4_g64, ragged", "affine4_g64, equal lengths"], marks=pytest.mark.slow),
        pytest.param("wgmma-prefill", ["affine4_g64, cuda:sm_90a", "float16, cuda"], marks=pytest.mark.slow),
        pytest.param("wgmma-mla", ["fp8_e4m3, cuda:sm_90a", "bfloat16, cuda"], marks=pytest.mark.slow),
        pytest.param("layouts", ["bfloat16", "affine4_g64, pages of 16"], marks=pytest.mark.slow),
    ],
)
def test_every_way_of_calling_is_checked_and_timed(benchmarks, capsys, race, wanted):
    assert benchmarks(race) == 0
    (workload,) = json.loads(capsys.readouterr().out)["workloads"]
    errors = {each["name"]: each["error"] for each in workload["contenders"]}
    assert all(0 < errors[f"qgen {name}"] < 1e-2 for name in wanted)


def test_a_time_is_written_before_the_race_is_run(benchmarks, capsys, monkeypatch):
    monkeypatch.setattr("benchmarking.race.Race.run", lambda self, rounds: sys.exit("killed"))
    with pytest.raises(SystemExit):
        benchmarks("ragged")
    assert capsys.readouterr().err.count("in a first turn") == 4


def test_a_wrong_output_fails_the_benchmark_and_is_not_timed(benchmarks, capsys, monkeypatch):
    monkeypatch.setattr(qgen, "attention", partial(qgen.attention, scale=1.0))
    assert benchmarks("ragged") == 1
    printed = capsys.readouterr()
    assert printed.err.count("more than its bound") == 4 and "in a first turn" not in printed.err


def test_a_graph_that_does_nothing_cannot_pass_on_its_warm_up(benchmarks, standin, capsys, monkeypatch):
    monkeypatch.setattr(standin, "graphLaunch", lambda graph, stream: None)
    assert benchmarks("ragged") == 1 and capsys.readouterr().err.count("has error nan") == 4
