"""What compilers tell the user: a log line for each build, and an error that keeps the source."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Iterator

from qgen.errors import BackendUnavailableError, CompileError
from qgen.ir.target import Target

logger = logging.getLogger("qgen")


@contextlib.contextmanager
def logged_compile(name: str, target: Target) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.info("compiled %s for %s in %.2f s", name, target, time.perf_counter() - start)


@contextlib.contextmanager
def explained_miss(name: str, target: Target) -> Iterator[None]:
    try:
        yield
    except BackendUnavailableError as error:
        raise BackendUnavailableError(
            f"the kernel cache lacks this call's {name} kernel for {target}, and {error}. Or make the same call, or "
            "run `qgen compile`, on a machine that can compile, and copy its cache folder (QGEN_CACHE_DIR) here"
        ) from error


def compile_failure(what_happened: str, source: str, suffix: str, output: str = "") -> CompileError:
    try:
        with tempfile.NamedTemporaryFile("w", prefix="qgen-failed-", suffix=suffix, delete=False) as file:
            file.write(source)
        kept = f"the source is kept in {file.name}"
    except OSError as error:
        kept = f"the source could not be kept ({error.strerror})"
    return CompileError("\n".join([f"{what_happened}; {kept}", *output.splitlines()[:40]]))
