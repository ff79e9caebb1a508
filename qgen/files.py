"""Writing a file so that no reader sees half of it."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_NAME = re.compile(r"qgen-[a-z0-9_]{8}\.tmp")  # A process that is killed leaves such a file.


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file, which takes `path`'s place if the block ends well."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix="qgen-", suffix=".tmp")
    try:
        os.close(descriptor)
        yield Path(name)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)
