"""Holds a back end to the reference on drawn cases for a given time. A failure is shrunk and printed as a program."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from qgen import QgenError
from qgen.ir.target import CUDA_ARCHS
from qgen.runtime.select import backend_named
from tests import emulated, sequences, strategies, support
from tests.guard_page import before_a_guard_page

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def sanitizer_environment() -> dict[str, str]:
    libraries = (
        subprocess.run(["g++", f"-print-file-name=lib{name}.so"], capture_output=True, text=True).stdout.strip()
        for name in ("asan", "ubsan")
    )
    return {"CXX": f"g++ {SANITIZERS}", "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


def cases(most_keys: int) -> st.SearchStrategy:
    """A few calls of one spec, since a compile takes longer than a call."""
    calls = strategies.specs().flatmap(
        lambda spec: st.lists(strategies.attention_cases(spec, max_keys=most_keys), min_size=4, max_size=4)
    )
    return st.one_of(calls, calls, (strategies.quantize_cases() | sequences.sequences()).map(lambda case: [case]))


def wgmma_cases() -> st.SearchStrategy:
    """Most reach a wgmma kernel, with keys enough to reuse its stages. The rest hold the others to the same target."""
    calls = strategies.wgmma_specs().flatmap(
        lambda spec: st.lists(strategies.wgmma_cases(spec, 700), min_size=4, max_size=4)
    )
    return st.sampled_from([calls] * 7 + [cases(400)]).flatmap(lambda chosen: chosen)


def fuzz(backend: str, number: int, deadline: float, move, counts: Counter) -> str | None:
    """A reproducer, if one of this seed's cases fails."""
    failed, target = [], backend_named(backend).target
    drawing = wgmma_cases() if target.has_wgmma else cases(400 if target.is_cuda else 1300)
    # The wgmma kernels have one or two schedules, which come first.
    schedules = st.sampled_from([0, 0, 0, 0, 1]) if target.has_wgmma else st.integers(0, 99) | st.just(0)

    @seed(number)
    @settings(max_examples=12, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(drawing, schedules)
    def holds(drawn, schedule):
        for case in drawn if failed or time.monotonic() < deadline else ():
            failed.append((case, schedule))
            try:
                with strategies.schedule_number(schedule), support.wgmma_used() as wgmma:
                    case.check(backend, move)
            except Exception as error:
                if len(failed) == 1:  # Shrinking can take many minutes.
                    print(f"seed {number} fails with {type(error).__name__}: {error!s:.300}")
                    print(f"shrinking this:\n{strategies.reproducer(case, schedule, backend)}")
                    sys.stdout.flush()
                raise
            failed.pop()
            counts.update([type(case).__name__, *(f"of which {kernel}" for kernel in wgmma)])

    try:
        holds()
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return strategies.reproducer(*failed[-1], backend)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "backend", help="cpu, cpu:avx2, cuda, sim:sm_90a and so on; sim takes each architecture in turn"
    )
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=random.randrange(2**31))
    parser.add_argument("--sanitize", action="store_true", help="g++'s ASan and UBSan, and a guard page after inputs")
    parser.add_argument("--emulate", choices=list(emulated.EMULATORS), help="run the cpu back end in an emulator")
    arguments = parser.parse_args()
    if arguments.sanitize and SANITIZERS not in os.environ.get("CXX", ""):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | sanitizer_environment())
    if arguments.emulate:
        emulated.emulate(arguments.emulate)
    try:
        backend_named(arguments.backend)
    except QgenError as error:
        parser.error(str(error))

    move = before_a_guard_page if arguments.sanitize else lambda array: array
    deadline, counts, number = time.monotonic() + 60 * arguments.minutes, Counter(), arguments.seed
    with tempfile.TemporaryDirectory() as os.environ["QGEN_CACHE_DIR"]:  # these kernels are not worth keeping
        while time.monotonic() < deadline:
            backend = f"sim:{CUDA_ARCHS[number % len(CUDA_ARCHS)]}" if arguments.backend == "sim" else arguments.backend
            if reproducer := fuzz(backend, number, deadline, move, counts):
                print(reproducer)
                return 1
            print(f"seed {number} on {backend} passed; in all {dict(counts)}", flush=True)
            number += 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
