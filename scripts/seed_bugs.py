"""Plants bugs in a copy of the templates, one at a time, and checks that the default tests catch each."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

# The template, its right text and the wrong one, and which tests to run; the whole suite would take ten times as long.
BUGS = {
    "a window one too long": ("common/attention.h", "own_key + 1 - args.window", "own_key - args.window", "hard_cases"),
    "a short causal mask": ("common/attention.h", "(own_key + 1, seen.begin", "(own_key, seen.begin", "hard_cases"),
    "a dropped barrier": ("cuda/prefill.h", "v);\n    __syncthreads();", "v);", "odd_head"),
    "a stage used too early": ("cuda/decode.h", "wait<C::STAGES - 1>", "wait<C::STAGES>", "odd_head"),
    "swapped nibbles read": ("common/layout.h", "+ index % 2 * 16", "+ (1 - index % 2) * 16", "every_family and sim"),
    "swapped nibbles written": ("common/layout.h", "channel % 32 / 16", "~channel % 32 / 16", "bytes_match and cpu"),
    "junk read past the length": ("common/keys.h", "i < tile.keys.end;", "i <= tile.keys.end;", "junk"),
    "a 32-bit offset": ("common/prelude.h", "    int64 offset = 0;", "    uint32 offset = 0;", "past_32_bits"),
    "half a page number": ("common/keys.h", "entry.high == 0 && ", "", "bad_page_in_one and sim"),
    "an unfenced arrival": ("cuda/arrivals.h", "TAG);\n      __threadfence();", "TAG);", "empty_splits and sim"),
    "an unclaimed counter": ("cuda/arrivals.h", "found != 0 &&", "false &&", "empty_splits and sim"),
    "partials that overlap": ("cuda/balanced_scheduler.h", "(2 * first_block", "(first_block", "one_long and sim"),
    "splits merged unscaled": ("cpu/partial.h", " * rescale_factor(from->row_max, row_max)", "", "every_family"),
    "no headroom": ("cpu/softmax.h", "return 32 - __builtin_clz(", "return 0 * __builtin_clz(", "ends_of_the_range"),
}  # fmt: skip


def is_caught(template: str, right: str, wrong: str, tests: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("qgen", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        file = Path(folder, "qgen/templates", template)
        assert file.read_text().count(right) == 1, f"{template} no longer has {right!r}"
        file.write_text(file.read_text().replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-x", "-q", "-k", tests, "tests/ops", "tests/test_golden.py"]
        environment = os.environ | {"QGEN_CACHE_DIR": str(ROOT / ".kernel_cache")}
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        return result.returncode == 1 and "CompileError" not in result.stdout


if __name__ == "__main__":
    missed = 0
    for name, bug in BUGS.items():
        caught = is_caught(*bug)
        missed += not caught
        print("caught" if caught else "MISSED", name, flush=True)
    sys.exit(missed > 0)
