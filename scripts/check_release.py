"""Runs the tests and the docs' examples of release 0.1, unchanged, against this checkout.

They come from git, so the clone needs its history. Other arguments go to pytest.
"""

import argparse
import importlib.util
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Generator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "fe069c6"
QUICK_CASES = 6

# These files and tests are about what was never public.
PRIVATE_FILES = {
    "tests/codegen": "plans and sources",
    "tests/test_interface.py": "it forbids additions; today's has its signatures",
    "tests/standin": "it is today's, and only lends its GPU",
}
PRIVATE_TESTS = {
    "test_a_big_grid_is_legal": "reads a plan",
    "test_emit": "reads the generated source's own names",
    "test_a_repeated_step_is_the_step": "patches Step",
    "test_releasing_returns_the_memory": "reads KVCache._sealed",
    "test_running_out_of_memory_leaves_the_cache_as_it_was": "patches Pool",
    # tests/runtime/test_faults.py
    "test_racing_processes_and_then_a_cut_entry": "counts and cuts the store's entries",
    "test_a_compile_that_is_stopped_leaves_nothing_broken": "reads the store's entries",
    "test_a_hung_compiler_times_out": "calls cxx",
    "test_a_failed_compile_keeps_its_source": "calls cxx",
    "test_a_full_or_read_only_folder_costs_a_warning": "calls store",
    "test_what_other_users_could_have_written_is_not_loaded": "calls store",
    "test_the_store_keeps_to_its_limit_and_drops_the_oldest": "calls store",
    # tests/runtime/test_cuda.py
    "test_launches_follow_the_callers_stream_and_never_wait": "patches CUPY_LIBRARY, and names the launches",
    "test_the_simulator_compiles_with_cupys_options": "reads nvrtc.CUPY_OPTIONS",
    # tests/tuning/test_search.py
    "test_the_winner_serves_later_calls_whatever_their_options": "drives Search",
    "test_an_interrupted_search_keeps_what_it_found": "drives Search",
    "test_the_budget_ends_a_search": "drives Search",
    "test_a_wrong_schedule_cannot_win": "drives Search",
    "test_a_damaged_or_foreign_file_is_passed_over_and_kept": "drives Search",
    "test_autotune_reads_a_list": "runs that release's script, which drives Search",
}
# The cases whose names begin like this hold what was changed on purpose.
CORRECTED = (
    # The guess that read UTF-16 with no byte order mark garbled other files in silence.
    "test_a_text_file_however_it_was_saved[utf-16-",
    # The simulator now knows wgmma, so it refuses this PTX for its target instead.
    "test_ptx_that_cannot_run_is_refused[text4-",
    # Each of those models is now served, by qgen's kernels or, after a warning, by its own attention.
    "test_a_model_that_cannot_be_served_is_refused_and_left_alone",
)


class Selection:
    """A pytest plugin that leaves out the private tests, and replaces what the public ones need of private code."""

    def __init__(self, is_quick: bool) -> None:
        self.is_quick = is_quick

    def pytest_sessionstart(self) -> None:
        import qgen

        assert Path(qgen.__file__).resolve().is_relative_to(ROOT), f"{qgen.__file__} is not this checkout's"
        # Pool is gone. Only a private test uses it, but the public ones in its file need the import to pass.
        sys.modules["qgen.kvcache.pool"] = pool = ModuleType("pool")
        pool.Pool = None
        if importlib.util.find_spec("cupy"):
            replace_fake_gpu()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        from qgen import formats

        with pytest.MonkeyPatch.context() as patch:
            if item.path.parent.name == "ops":
                # Drawn tests keep to the release's formats. They would take a rotated format's means for biases.
                released = [name for name in formats.names() if not formats.get(name).rotate]
                patch.setattr(formats, "names", lambda: released)
            if item.path.match("kvcache/test_machine.py"):
                patch.setattr(item.module.CacheMachine, "teardown", crop_everything)
            yield

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Function]) -> None:
        left_out = {item for item in items if item.originalname in PRIVATE_TESTS or item.name.startswith(CORRECTED)}
        if self.is_quick:
            left_out |= costly_cases(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def replace_fake_gpu() -> None:
    """The release's mock of CuPy patches the runtime, so the tests that ask for it get today's stand-in for CUDA."""
    from cupy_backends.cuda.api import runtime  # CuPy itself must come after the stand-in.

    from tests import standin

    sys.modules["tests.fake_cupy"] = fake = ModuleType("fake_cupy")
    try:
        has_gpu = runtime.getDeviceCount() > 0
    except RuntimeError:
        has_gpu = False
    if has_gpu:
        fake.fake_gpu = partial(pytest.skip, "a process cannot have both a real GPU and the stand-in")
    else:
        standin.install()
        fake.fake_gpu = partial(standin.gpu, sms=4)


def crop_everything(machine: Any) -> None:
    """Ends a run of the state machine. The release's own ending also read the pools' free lists, which are gone."""
    if hasattr(machine, "cache"):
        machine.crop(10**6)
        machine.holds_the_models_tokens()


def costly_cases(items: list[pytest.Function]) -> set[pytest.Function]:
    """Most cases compile a kernel. These are the simulator's, and all but a spread of each test's on the CPU."""
    costly, on_cpu = set(), defaultdict(list)
    for item in items:
        words = item.name.partition("[")[2].rstrip("]").split("-")
        if "sim" in words:
            costly.add(item)
        elif "cpu" in words:
            on_cpu[item.function].append(item)
    for cases in on_cpu.values():
        costly |= set(cases) - {cases[at * len(cases) // QUICK_CASES] for at in range(QUICK_CASES)}
    return costly


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--quick", action="store_true", help=f"run no case on the sim back end, and {QUICK_CASES} of a test's on cpu"
    )
    options, for_pytest = parser.parse_known_args()
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], stdout=subprocess.PIPE)
    if archive.returncode:
        parser.error(f"git cannot give commit {RELEASE}; in a shallow clone, run: git fetch --unshallow")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, [each for each in files if each.name.split("/")[0] != "qgen"], filter="data")
        for name in ("qgen", "tests/standin"):
            Path(folder, name).symlink_to(ROOT / name)
        os.environ["PYTHONPATH"] = folder
        os.environ.setdefault("QGEN_CACHE_DIR", str(ROOT / ".kernel_cache"))
        os.chdir(folder)
        ignored = [f"--ignore={path}" for path in PRIVATE_FILES]
        return pytest.main(["--quiet", *ignored, *for_pytest], plugins=[Selection(options.quick)])


if __name__ == "__main__":
    sys.exit(main())
