"""Finding a C++ compiler, and building shared libraries with it."""

import contextlib
import importlib.util
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from qgen import store
from qgen.errors import BackendUnavailableError
from qgen.ir.target import Target
from qgen.runtime.diagnostics import compile_failure, explained_miss, logged_compile

TIMEOUT_S = 120.0
_GRACE_S = 0.5

_INSTALL = 'install g++ (apt install g++) or clang (xcode-select --install), or run: pip install "ziglang>=0.14"'
_COMMON_FLAGS = (
    "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti", "-fno-fast-math",
    "-fno-math-errno", "-fno-strict-aliasing", "-fno-stack-protector", "-Wno-psabi",
    # g++ 12 may give a loop's addresses a null base. Its pure-const pass then misses the stores, and drops the call.
    "-fno-delete-null-pointer-checks",
    "-Wno-unused-command-line-argument",  # The flags in CXX go to both the compiles and the link.
)  # fmt: skip
# The instruction set and the arithmetic are qgen's to choose. Its flags come after those of CXX and overrule them, but
# for these, which have no opposite that every compiler takes.
_DROPPED_FLAGS = (
    "-Ofast", "-march=", "-mtune=", "-mcpu=", "-mfpmath=", "-fsingle-precision-constant", "-ffp-model=",
    "-ffp-eval-method=", "-fdenormal-fp-math",
)  # fmt: skip
_ARCH_FLAGS = {
    "avx512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-mprefer-vector-width=512"),
    "avx2": ("-mavx2", "-mfma", "-mf16c"),
    "neon": (),
}


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


def find_compiler() -> Compiler:
    """`$CXX`, else the system's compiler, else the one in the `ziglang` package."""
    return _find_compiler(_chosen_command(), os.environ.get("PATH", ""))


def _chosen_command() -> tuple[str, ...]:
    chosen = os.environ.get("CXX", "").strip()
    try:
        return (chosen,) if shutil.which(chosen) else tuple(shlex.split(chosen))
    except ValueError:
        return (chosen,)


@cache
def _find_compiler(chosen: tuple[str, ...], path: str) -> Compiler:
    if chosen:
        if compiler := _probe(chosen):
            return compiler
        raise BackendUnavailableError(
            f"CXX is {' '.join(chosen)!r}, which is not a compiler that runs; unset it, or {_INSTALL}"
        )
    candidates: list[tuple[str, ...]] = [(name,) for name in ("c++", "g++", "clang++")]
    if zig := importlib.util.find_spec("ziglang"):
        # `zig c++` would first build its own libc++, which takes a minute and which no kernel uses.
        candidates.append((str(Path(zig.origin or "").with_name("zig")), "cc"))
    for command in candidates:
        if compiler := _probe(command):
            return compiler
    raise BackendUnavailableError(f"the cpu back end needs a C++ compiler and found none; {_INSTALL}")


def _probe(command: tuple[str, ...]) -> Compiler | None:
    try:
        with _started([*command, "--version"]) as process:
            status, output = _outcome(process)
    except OSError:
        return None
    if status is None:
        raise BackendUnavailableError(f"`{shlex.join(command)} --version` timed out after {TIMEOUT_S:g} s")
    return Compiler(command, output.partition("\n")[0]) if status == 0 else None


@contextlib.contextmanager
def _started(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    """No process outlives the block."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        errors="replace", start_new_session=True,
    ) as process:  # fmt: skip
        try:
            yield process
        finally:
            if process.poll() is None:
                _stop(process)


def _stop(process: subprocess.Popen[str]) -> None:
    """A compiler deletes its temporary files on SIGTERM, which SIGKILL would leave behind."""
    try:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_S)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of only zombies.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()  # After an interrupt, Popen would not.


def _outcome(process: subprocess.Popen[str]) -> tuple[int | None, str]:
    """The exit status, or None after a time-out, and the output."""
    try:
        output, _ = process.communicate(timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return None, ""
    return process.returncode, output


def compile_flags(target: Target, exact: bool) -> tuple[str, ...]:
    features = (f"-mavx512{feature}" for feature in target.features)
    return (*_COMMON_FLAGS, *_ARCH_FLAGS[target.arch], *features, f"-ffp-contract={'off' if exact else 'fast'}")


def build_library(name: str, source: str, target: Target, exact: bool = False) -> bytes:
    """The shared library of `source`, from the store or else from the compiler."""
    with building(name, source, target, exact) as wait:
        return wait()


@contextlib.contextmanager
def building(
    name: str, source: str, target: Target, exact: bool = False, units: Sequence[str] = ()
) -> Iterator[Callable[[], bytes]]:
    """Gives what waits for the library. Compilers run beside the block, and no longer than it.

    With `units`, one compiles the source under each of those macros, and their objects are linked.
    """
    # Kernels call only a few libc and libm functions, which the Python process has loaded already.
    link = ("-shared",) if sys.platform == "darwin" else ("-shared", "-nodefaultlibs", "-lc", "-lm")
    chosen, flags = _chosen_command(), compile_flags(target, exact)

    def start() -> Callable[[], bytes]:
        compiler = find_compiler()
        command = [word for word in compiler.command if not word.startswith(_DROPPED_FLAGS)]
        timer = stack.enter_context(contextlib.ExitStack())
        timer.enter_context(logged_compile(name, target))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="qgen-"))
        source_file, library = Path(folder, f"{name}.cpp"), Path(folder, f"{name}.so")
        source_file.write_bytes(source.encode())
        command += flags
        compiles = {}
        for index, macro in enumerate([[f"-D{unit}"] for unit in units] or [[]]):
            path = Path(folder, f"{index}.o")
            arguments = [*macro, "-pipe", "-x", "c++", "-c", str(source_file), "-o", str(path)]
            compiles[path] = stack.enter_context(_started([*command, *arguments]))

        def finish(process: subprocess.Popen[str], result: Path) -> None:
            status, output = _outcome(process)
            if status != 0 or not result.exists():
                outcome = f"timed out after {TIMEOUT_S:g} s" if status is None else "failed"
                raise compile_failure(f"{compiler.command[0]} {outcome} on the {name} kernel", source, ".cpp", output)

        def wait() -> bytes:
            for path, process in compiles.items():
                finish(process, path)
            arguments = ["-x", "none", *map(str, compiles), *link, "-o", str(library)]  # CXX may name a language.
            finish(stack.enter_context(_started([*command, *arguments])), library)
            timer.close()
            return library.read_bytes()

        return wait

    # Unless CXX names a compiler, any will do, and a stored kernel is loaded without looking for one.
    chosen_flags = itertools.dropwhile(lambda word: not word.startswith("-"), chosen)
    key = source, *chosen_flags, *flags, *link, str(target), sys.platform
    with contextlib.ExitStack() as stack:
        with explained_miss(name, target):
            wait = store.begin_fetch(key, start, lambda: repr(find_compiler()) if chosen else "")
        yield wait
