"""Everything that needs a GPU, in under 8 minutes: tests, compute-sanitizer, the tuner and the benchmarks.

Each step is a process with its own time limit, so a failure or a hang costs only that step. The report is rewritten
after each. It needs qgen's core dependencies, CuPy, PyTorch and pytest; qgen need not be installed.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PLAIN_TESTS = ["tests/runtime/test_cuda.py", "tests/ops/test_hard_cases.py", "tests/test_golden.py"]
DRAWN_TESTS = ["tests/ops", "tests/kvcache"]  # these need Hypothesis
SANITIZED = "test_attention or bad_indices or junk or odd_head"


class Step(NamedTuple):
    name: str
    seconds: int
    arguments: list[str]  # Python's
    tool: str | None = None  # compute-sanitizer's


def steps(rehearses: bool) -> list[Step]:
    """Their limits add up to 470 seconds. The most telling go first."""
    python = ["-m", "tests.standin"] if rehearses else []
    pytest = ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider", *["--standin"] * rehearses]
    tests = PLAIN_TESTS + DRAWN_TESTS * bool(importlib.util.find_spec("hypothesis"))
    shards = ["-n", "auto"] if importlib.util.find_spec("xdist") else []
    tiny = ["--tokens", "128"] * rehearses
    return [
        Step("doctor", 15, [*python, "-m", "qgen", "doctor"]),
        Step("run", 25, [*python, "-m", "qgen", "run", "--target", "cuda", *tiny]),
        Step("tests", 140, [*pytest, *shards, *tests]),
        Step("benchmarks", 130, [*python, "scripts/bench_gpu.py", *["--rehearse"] * rehearses]),
        *(Step(tool, 40, [*pytest, "-k", SANITIZED, *PLAIN_TESTS[:2]], tool) for tool in ("memcheck", "racecheck")),
        *(
            Step(
                f"tune {phase}",
                40,
                [*python, "-m", "qgen", "tune", "--target", "cuda", "--budget", "20", *flags, *tiny],
            )
            for phase, flags in (("decode", []), ("prefill", ["--phase", "prefill", "--kv", "float16"]))
        ),
    ]


def run(step: Step, limit: float, environment: dict[str, str]) -> tuple[str, str]:
    """How it ended, and what it printed."""
    command = [sys.executable, *step.arguments]
    if step.tool:
        search = os.pathsep.join(
            [environment.get("PATH", ""), f"{environment.get('CUDA_PATH', '/usr/local/cuda')}/bin"]
        )
        sanitizer = shutil.which("compute-sanitizer", path=search)
        if sanitizer is None or "--standin" in command:
            return "skipped", "it needs a real GPU, and compute-sanitizer from the CUDA toolkit"
        command = [sanitizer, "--tool", step.tool, "--error-exitcode", "1", *command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            outcome = "passed" if process.wait(limit) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return outcome, f"$ {shlex.join(command)}\n{log.read()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--steps", nargs="+", choices=[step.name for step in steps(False)], help="by default, all")
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit")
    parser.add_argument("--rehearse", action="store_true", help="on the simulator, over the stand-in for CUDA")
    arguments = parser.parse_args()
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "COLUMNS": "120"}
    title = "# GPU check" + (": a rehearsal with no GPU, so its times mean nothing" if arguments.rehearse else "")
    summary, details = [], []
    for step in steps(arguments.rehearse):
        if arguments.steps is None or step.name in arguments.steps:
            start = time.monotonic()
            outcome, output = run(step, step.seconds * arguments.patience, environment)
            summary.append(f"- {step.name}: {outcome} ({time.monotonic() - start:.0f} s)")
            details.append(f"## {step.name}\n\n```\n{output.strip()}\n```")
            print(summary[-1], flush=True)
            arguments.report.write_text("\n\n".join([title, "\n".join(summary), *details]) + "\n")
    print(f"The report is in {arguments.report}")
    return any("FAILED" in line or "OUT OF TIME" in line for line in summary)


if __name__ == "__main__":
    sys.exit(main())
