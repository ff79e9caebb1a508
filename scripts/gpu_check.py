"""Everything that needs a GPU, in under 8 minutes: tests, compute-sanitizer, the tuner and the benchmarks.

On Hopper the wgmma kernels take up to 2 more. They come last, since they are the likeliest to hang.

Each step is a process with its own time limit, so a failure or a hang costs only that step. The report is rewritten as
a step prints. The exit status is 0 only if some step passed and none failed or ran out of time. It needs qgen's core
dependencies, CuPy, PyTorch and pytest; qgen need not be installed.
"""

import argparse
import contextlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PLAIN_TESTS = [
    "tests/runtime/test_cuda.py",
    "tests/ops/test_hard_cases.py",
    "tests/runtime/test_launches.py",
    "tests/test_golden.py",
]
DRAWN_TESTS = ["tests/ops", "tests/kvcache"]  # these need Hypothesis
SANITIZED = "test_attention or bad_indices or junk or odd_head or from_the_pool"
# CuPy asks for attributes that a GPU may lack, and memcheck would count each refusal as an error.
SANITIZER_FLAGS = {"memcheck": ["--report-api-errors", "no", "--padding", "32"], "racecheck": []}
GRACE_S = 1.5  # between Ctrl-C, on which pytest and the tuner print what they have, and the kill
PASSED, SKIPPED, FAILED, OUT_OF_TIME = "passed", "skipped", "FAILED", "OUT OF TIME"
SKIP_STATUS = 77


class Step(NamedTuple):
    name: str
    seconds: float
    arguments: list[str]  # Python's
    tool: str | None = None  # compute-sanitizer's
    skipped_for: str | None = None
    note: str = ""
    needs: list[str] | None = None  # Python's arguments for a process that must pass first, or else skips the step


def steps(rehearses: bool) -> list[Step]:
    """What one leaves of its limit goes to the next. The most telling go first."""
    python = ["-m", "tests.standin"] if rehearses else []
    pytest = ["-m", "pytest", "-q", "-rfEs", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider", "--fail-if-all-skip"]
    pytest += ["--standin"] * rehearses
    draws = bool(importlib.util.find_spec("hypothesis"))
    shards = ["-n", "auto"] if importlib.util.find_spec("xdist") else []
    # A pool hands out parts of large allocations, within which an overrun goes unseen.
    sanitized = [*pytest, "--no-pool", "-k", SANITIZED, *PLAIN_TESTS[:2], "tests/test_gpu_check.py"]
    variant = ["--target", "cuda", *["--tokens", "128"] * rehearses]
    tune = [*python, "-m", "qgen", "tune", *variant, "--strict", "--budget", "12"]

    def benchmark(seconds: int, *races: str) -> Step:
        script = [*python, *["--torch"] * rehearses, "scripts/bench_gpu.py", *["--rehearse"] * rehearses]
        return Step(f"benchmarks {races[0]}", seconds, [*script, "--races", *races])

    def wgmma(kernel: str, test_seconds: int, race_seconds: int) -> list[Step]:
        tests = Step("", test_seconds, [*pytest, *shards, "--wgmma", "-k", kernel, "tests/runtime/test_wgmma.py"])
        needs = [*python, "scripts/needs_wgmma.py"]
        return [
            tests._replace(name=f"wgmma {kernel} tests", needs=needs),
            benchmark(race_seconds, f"wgmma-{kernel}")._replace(name=f"wgmma {kernel} benchmarks", needs=needs),
        ]

    return [
        Step("doctor", 20, [*python, "-m", "qgen", "doctor", "--require", "cuda"]),
        Step("run", 25, [*python, "-m", "qgen", "run", *variant]),
        Step(
            "tests",
            115,
            [*pytest, *shards, *PLAIN_TESTS, *DRAWN_TESTS * draws],
            note="" if draws else ", without the drawn tests, which need Hypothesis",
        ),
        benchmark(30, "calls"),
        benchmark(35, "ragged", "layouts"),
        benchmark(60, "decode"),
        benchmark(50, "prefill", "quantize"),
        # In a rehearsal the simulator checks bounds and races, both in the one run.
        Step("memcheck", 35, sanitized, None if rehearses else "memcheck"),
        Step("racecheck", 35, sanitized, "racecheck", "it needs a real GPU" if rehearses else None),
        Step("tune decode", 25, tune),
        *wgmma("prefill", 30, 30),
        *wgmma("mla", 20, 30),
        # On Hopper this tries the wgmma kernel too.
        Step("tune prefill", 30, [*tune, "--phase", "prefill", "--kv", "float16"]),
    ]


def environment_of(step: Step) -> dict[str, str]:
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "COLUMNS": "120"}
    environment.pop("PYTEST_ADDOPTS", None)  # it could deselect tests, or put them on the stand-in
    return environment | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if step.tool else {})


def find_sanitizer() -> str | None:
    search = os.pathsep.join([os.environ.get("PATH", ""), f"{os.environ.get('CUDA_PATH', '/usr/local/cuda')}/bin"])
    return shutil.which("compute-sanitizer", path=search)


def run(step: Step, deadline: float, show: Callable[[str], None]) -> str:
    """How it ended. `show` gets all that it has printed, each second and at the end."""
    if step.needs and (outcome := run(Step(step.name, step.seconds, step.needs), deadline, show)) != PASSED:
        return outcome
    command, skipped_for = [sys.executable, *step.arguments], step.skipped_for
    if step.tool and not skipped_for:
        if sanitizer := find_sanitizer():
            command = [sanitizer, "--tool", step.tool, "--error-exitcode", "1", *SANITIZER_FLAGS[step.tool], *command]
        else:
            skipped_for = "it needs compute-sanitizer, from the CUDA toolkit"
    if skipped_for:
        show(skipped_for)
        return SKIPPED
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment_of(step), stdout=log, stderr=log, start_new_session=True
        )

        def has_ended(seconds: float) -> bool:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(seconds, 0))
            show(f"$ {shlex.join(command)}\n{Path(log.name).read_text(errors='replace')}")
            return process.returncode is not None

        try:
            while not has_ended(min(deadline - time.monotonic(), 1)):
                if time.monotonic() >= deadline:
                    return OUT_OF_TIME
            return {0: PASSED, SKIP_STATUS: SKIPPED}.get(process.returncode, FAILED)
        finally:
            for stop in (signal.SIGINT, signal.SIGKILL) if process.returncode is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, stop)
                has_ended(GRACE_S)


class Report:
    """It is on disk at every moment, and says that the check has passed only once it has."""

    def __init__(self, path: Path, rehearses: bool) -> None:
        self.path, self.verdict = path, "The check did not finish."
        self.title = "# GPU check" + (": a rehearsal with no GPU, so its times mean nothing" if rehearses else "")
        self.lines: dict[str, str] = {}
        self.outputs: dict[str, str] = {}
        self.write()

    def write(self) -> None:
        details = (f"## {name}\n\n```\n{output.strip()}\n```" for name, output in self.outputs.items())
        self.path.write_text("\n\n".join([self.title, self.verdict, "\n".join(self.lines.values()), *details]) + "\n")

    def follow(self, step: Step, deadline: float) -> str:
        def show(output: str) -> None:
            self.outputs[step.name] = output
            self.write()

        start, self.lines[step.name] = time.monotonic(), f"- {step.name}: running"
        outcome = run(step, deadline, show)
        self.lines[step.name] = f"- {step.name}: {outcome}{step.note} ({time.monotonic() - start:.0f} s)"
        print(self.lines[step.name], flush=True)
        self.write()
        return outcome


def main() -> int:
    names = list(dict.fromkeys(name for step in steps(False) for name in (step.name.split()[0], step.name)))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--steps", nargs="+", choices=names, default=names, help="by default, all")
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit")
    parser.add_argument("--rehearse", action="store_true", help="on the simulator, over the stand-in for CUDA")
    arguments = parser.parse_args()
    report, outcomes, deadline = Report(arguments.report, arguments.rehearse), [], 0.0
    for step in steps(arguments.rehearse):
        if {step.name, step.name.split()[0]} & set(arguments.steps):
            deadline = max(deadline, time.monotonic()) + step.seconds * arguments.patience
            outcomes.append(report.follow(step, deadline))
    has_failed = FAILED in outcomes or OUT_OF_TIME in outcomes
    if has_failed or PASSED not in outcomes:
        report.verdict = "The check FAILED" + ("." if has_failed else ": every step was skipped.")
    else:
        report.verdict = f"Of {len(outcomes)} steps, {outcomes.count(PASSED)} passed and none failed."
        if skipped := [name for name, line in report.lines.items() if line.startswith(f"- {name}: {SKIPPED}")]:
            report.verdict += f" These were skipped: {', '.join(skipped)}."
    report.write()
    print(f"{report.verdict} The report is in {arguments.report}")
    return int(has_failed or PASSED not in outcomes)


if __name__ == "__main__":
    sys.exit(main())
