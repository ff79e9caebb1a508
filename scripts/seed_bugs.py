"""Plants bugs in a copy of the tree, one at a time, and checks that the default tests catch each."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# It fails on any change to a template, so it shows nothing.
SNAPSHOT = "tests/codegen/test_sources.py::test_generated_is_up_to_date"


class Bug(NamedTuple):
    file: str
    right: str
    wrong: str
    test_file: str  # This one, under tests/, is tried first. The whole suite takes a hundred times as long.
    keywords: str = ""  # These pick among its tests, as pytest's -k does.


HARD_CASES, ATTENTION, RAGGED = "ops/test_hard_cases.py", "ops/test_attention.py", "ops/test_ragged.py"
BUGS = {
    "a window one too long": Bug(
        "templates/common/attention.h", "own_key + 1 - args.window", "own_key - args.window", HARD_CASES, "window"
    ),
    "a short causal mask": Bug(
        "templates/common/attention.h", "(own_key + 1, seen.begin", "(own_key, seen.begin", HARD_CASES, "causal"
    ),
    "a dropped barrier": Bug(
        "templates/cuda/prefill.h", "v);\n    __syncthreads();", "v);", HARD_CASES, "odd_head and sim"
    ),
    "a stage used too early": Bug(
        "templates/cuda/decode.h", "wait<C::STAGES - 1>", "wait<C::STAGES>", HARD_CASES, "odd_head and sim"
    ),
    "swapped nibbles read": Bug(
        "templates/common/layout.h", "+ index % 2 * 16", "+ (1 - index % 2) * 16", ATTENTION, "family and q4 and sim"
    ),
    "swapped nibbles written": Bug(
        "templates/common/layout.h", "channel % 32 / 16", "~channel % 32 / 16", "test_golden.py", "bytes and q4 and cpu"
    ),
    "junk read past the length": Bug(
        "templates/common/keys.h", "i < tile.keys.end;", "i <= tile.keys.end;", HARD_CASES, "junk"
    ),
    "a 32-bit offset": Bug(
        "templates/common/prelude.h", "    int64 offset = 0;", "    uint32 offset = 0;", HARD_CASES, "past_32_bits"
    ),
    "splits merged unscaled": Bug(
        "templates/cpu/partial.h", " * rescale_factor(from->row_max, row_max)", "", ATTENTION, "family and cpu"
    ),
    "no headroom": Bug(
        "templates/cpu/softmax.h", "return 32 - __builtin_clz(", "return 0 * __builtin_clz(", ATTENTION,
        "ends_of_the_range and cpu",
    ),
    "half a page number": Bug(
        "templates/common/keys.h", "entry.high == 0 && ", "", RAGGED, "bad_page_in_one and sim"
    ),
    "an unfenced arrival": Bug(
        "templates/cuda/arrivals.h", "TAG);\n      __threadfence();", "TAG);", HARD_CASES, "empty_splits and sim"
    ),
    "an unclaimed counter": Bug(
        "templates/cuda/arrivals.h", "found != 0 &&", "false &&", HARD_CASES, "empty_splits and sim"
    ),
    "partials that overlap": Bug(
        "templates/cuda/balanced_scheduler.h", "(2 * first_block", "(first_block", RAGGED, "one_long and sim"
    ),
    "a shape that forgets a dtype": Bug(
        "qgen/arrays/attention_arguments.py", "field, sizes, view.dtype, ", "field, sizes, ", "ops/test_sequences.py",
        "on_the_cpu",
    ),
    "beams that share an open page": Bug(
        "qgen/kvcache/allocator.py", "if request.table_end > request.quantized_end:", "if False:",
        "kvcache/test_cache.py", "beams_write",
    ),
    "a rotation undone with the wrong signs": Bug(
        "templates/cpu/rotation.h", "Uints(signed_factors<WIDTH>(v))",
        "Uints(signed_factors<WIDTH>(0))", "ops/test_rotated_attention.py", "inside_a_block and cpu",
    ),
    "an interval that is less where it touches": Bug(
        "templates/common/bounds.h", "{x.high < y.low,", "{x.high <= y.low,", "ops/test_skipping.py", "edge and cpu"
    ),
    "scores read before their wgmma ends": Bug(
        "templates/cuda/hopper/prefill_consumer.h", "wgmma_wait<1>(rows.scores)", "wgmma_wait<2>(rows.scores)",
        "codegen/test_hopper_prefill.py", "pages_splits",
    ),
}  # fmt: skip


def first_failure(tree: Path, *arguments: str) -> str | None:
    """The id of the first default test that fails in `tree`. A kernel that does not compile is not a fair bug."""
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-rf", "--tb=line", "--deselect", SNAPSHOT, *arguments]
    command.append("--hypothesis-profile=unshrunk")  # Shrinking a failure would take minutes.
    environment = {"QGEN_CACHE_DIR": str(ROOT / ".kernel_cache")} | os.environ | {"PYTHONPATH": str(tree)}
    result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    failed = re.search(r"^FAILED (.*?)(?: - .*)?$", result.stdout, re.MULTILINE)
    if result.returncode != 1 or not failed or "CompileError" in result.stdout:
        sys.exit(f"pytest {' '.join(arguments)} gave no verdict:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return failed[1]


def catcher_of(bug: Bug, tree: Path, tries_all: bool) -> str | None:
    """A test that fails with the bug, and passes without it."""
    file = tree / bug.file
    text = file.read_text()
    if text.count(bug.right) != 1:
        sys.exit(f"{bug.file} must have {bug.right!r} once")
    named = f"tests/{bug.test_file}", "-k", bug.keywords
    file.write_text(text.replace(bug.right, bug.wrong))
    test = first_failure(tree, *named) or (first_failure(tree) if tries_all else None)
    file.write_text(text)
    if test and first_failure(tree, test):
        sys.exit(f"{test} fails without the bug too")
    return test


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="plant only the bugs whose names have one of these")
    parser.add_argument("--named-only", action="store_true", help="if a bug's own tests miss it, try no others")
    options = parser.parse_args()
    names = [name for name in BUGS if not options.words or any(word in name for word in options.words)]
    if not names:
        parser.error(f"no bug has such a name; they are: {', '.join(BUGS)}")
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        skipped = shutil.ignore_patterns(".git", ".venv*", ".*_cache", ".hypothesis")
        tree = shutil.copytree(ROOT, Path(folder, "tree"), symlinks=True, ignore=skipped)
        for name in names:
            test = catcher_of(BUGS[name], tree, not options.named_only)
            missed += not test
            print(f"caught {name}: {test}" if test else f"MISSED {name}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
