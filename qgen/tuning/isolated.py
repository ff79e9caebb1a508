"""Checks and times one schedule in a process of its own. A kernel that hangs ends only with its process."""

import json
import os
import pickle
import subprocess
import sys

from qgen.errors import TrialError
from qgen.ir.schedule import CheckedSchedule
from qgen.reference.accuracy import BOUNDS
from qgen.runtime.cuda import WGMMA_BACKEND, cuda_backend
from qgen.tuning.workload import Workload

PYTHON: tuple[str, ...] = (sys.executable,)
LIMIT_SECONDS = 60


def error_and_seconds(workload: Workload, schedule: CheckedSchedule) -> tuple[float, float | None]:
    """On the workload's GPU, with wgmma. A schedule that is beyond the error bound is not timed."""
    sizes = workload.queries, workload.tokens, workload.batch, workload.kv_heads
    options = {name: value for name, value in workload.options.items() if name not in ("page_table", "seq_lens")}
    try:
        ended = subprocess.run(
            [*PYTHON, "-m", __name__],
            input=pickle.dumps((workload.spec, workload.backend.device, sizes, options, schedule)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TrialError(f"did not end in {LIMIT_SECONDS:g} s") from None
    if ended.returncode:
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TrialError(f"crashed with status {ended.returncode}: {last_words:.200}")
    error, seconds = json.loads(ended.stdout.splitlines()[-1])
    return error, seconds


def _main() -> None:
    spec, device, sizes, options, checked = pickle.load(sys.stdin.buffer)
    queries, tokens, batch, kv_heads = sizes
    backend = cuda_backend(device, WGMMA_BACKEND)
    with backend.on_stream(None):
        workload = Workload(spec, backend, queries, tokens, batch, kv_heads, options)
        if workload.module(schedule := checked.plain).digest != checked.digest:
            sys.exit("the workload's call takes another kernel than its spec describes")
        error = workload.error(schedule)
        print(json.dumps([error, workload.seconds(schedule) if error <= BOUNDS[spec.dtype] else None]))


if __name__ == "__main__":
    _main()
