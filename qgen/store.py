"""Compiled kernels and templates on disk, shared between processes without locks.

An entry is a header (magic, then the SHA-256 of its key and payload) and the payload. It lands by atomic rename, and
one that fails its checksum is built again. Trouble with the folder costs a warning, never the result.
"""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from qgen.errors import ArgumentError

_MAGIC = b"qgen-kernel-1\n"
_ABANDONED_AFTER_S = 3600


def cache_dir() -> Path:
    if chosen := os.environ.get("QGEN_CACHE_DIR"):
        return Path(chosen).expanduser()
    if sys.platform == "darwin":
        return Path("~/Library/Caches/qgen").expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "qgen"


def size_limit() -> int:
    """In bytes. The entries that were used longest ago go first."""
    text = os.environ.get("QGEN_CACHE_MAX_MB") or "1024"
    if not text.isdecimal():
        raise ArgumentError(f"QGEN_CACHE_MAX_MB is {text!r}; it must be a whole number of megabytes")
    return int(text) * 2**20


def fetch(key_parts: tuple[str, ...], build: Callable[[], bytes]) -> bytes:
    """The stored payload for `key_parts`, or else what `build` returns, which is then stored."""
    key = hashlib.sha256(repr(key_parts).encode()).hexdigest()[:40]
    folder = _private_folder()
    if folder is None:
        return build()
    path = folder / f"{key}.bin"
    payload = _read(path)
    if payload is None:
        limit, payload = size_limit(), build()
        try:
            write_atomically(path, _header(key, payload) + payload)
            _prune(limit)
        except OSError as error:
            _warn(f"cannot write to {folder} ({error.strerror})")
    return payload


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file, which takes `path`'s place if the block ends well."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        os.close(descriptor)
        yield Path(name)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Stored kernels, least recently used first."""
    return sorted(_files("*.bin"), key=lambda entry: entry[1].st_mtime)


def clear() -> int:
    """Deletes the stored kernels, and nothing else. Returns how many there were."""
    stored = entries()
    for path, _ in stored:
        path.unlink(missing_ok=True)
    return len(stored)


def _header(key: str, payload: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(key.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if _others_can_write(os.fstat(file.fileno())):
                return None
            header, payload = file.read(len(_MAGIC) + 32), file.read()
    except OSError:
        return None
    if header != _header(path.stem, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return payload


def _private_folder() -> Path | None:
    """The folder of entries, unless it cannot be made or someone else could plant code in it."""
    folder = cache_dir() / "kernels"
    try:
        for level in (folder.parent, folder):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _others_can_write(level.stat()):
                _warn(f"other users can write to {level}, so it is not used; run `chmod go-w` on it")
                return None
    except OSError as error:
        _warn(f"cannot create {folder} ({error.strerror})")
        return None
    return folder


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_own_group(status.st_gid)


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write."""
    import grp
    import pwd

    try:
        group = grp.getgrgid(gid)
        return group.gr_name == pwd.getpwuid(os.geteuid()).pw_name and set(group.gr_mem) <= {group.gr_name}
    except KeyError:
        return False


def _files(pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    for path in (cache_dir() / "kernels").glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # another process may be pruning too
            yield path, path.stat()


def _prune(limit: int) -> None:
    for path, status in _files("*.tmp"):
        if time.time() - status.st_mtime > _ABANDONED_AFTER_S:
            path.unlink(missing_ok=True)
    stored = entries()
    excess = sum(status.st_size for _, status in stored) - limit
    for path, status in stored:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size


def _warn(cause: str) -> None:
    warnings.warn(f"qgen's kernel cache: {cause}. Kernels are compiled anew in each process.", RuntimeWarning, 2)
