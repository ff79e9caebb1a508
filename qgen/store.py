"""Compiled kernels and templates on disk, shared between processes without locks.

An entry is a header (magic, then the SHA-256 of its name and payload) and the payload. Its name is the hash of its key,
which says what it is, and then that of its maker, the compiler. Neither holds a path, so the folder can be copied.
It lands by atomic rename, and one that fails its checksum is built again. Trouble with the folder costs a warning,
never the result.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from qgen.errors import ArgumentError, BackendUnavailableError, FileError
from qgen.files import TEMPORARY_NAME, write_atomically

Key = tuple[str, ...]

_MAGIC = b"qgen-kernel-1\n"
_KEY_DIGITS, _MAKER_DIGITS = 32, 8
_ENTRY = re.compile(r"[0-9a-f]{40}\.bin")
_ABANDONED_AFTER_S = 3600


def cache_dir() -> Path:
    usual = Path("~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(os.environ.get("QGEN_CACHE_DIR") or usual / "qgen")
    try:
        return folder.expanduser()
    except RuntimeError:
        raise FileError(f"there is no home folder for {folder}; set HOME or QGEN_CACHE_DIR") from None


def size_limit() -> int:
    """In bytes. The entries that were used longest ago go first."""
    text = os.environ.get("QGEN_CACHE_MAX_MB") or "1024"
    if not text.isdecimal():
        raise ArgumentError(f"QGEN_CACHE_MAX_MB is {text!r}; it must be a whole number of megabytes")
    return int(min(float(text), 2**40)) * 2**20


def fetch(key: Key, build: Callable[[], bytes], maker: Callable[[], str] = str) -> bytes:
    """The payload that `maker()` has stored for `key`, or else what `build` returns, which is then stored.

    If either of them finds that this machine has no compiler, any maker's payload serves.
    """

    def start() -> Callable[[], bytes]:
        payload = build()
        return lambda: payload

    return begin_fetch(key, start, maker)()


def begin_fetch(key: Key, start: Callable[[], Callable[[], bytes]], maker: Callable[[], str]) -> Callable[[], bytes]:
    """`fetch` in two steps, so that builds can overlap. Like `start`, it returns what waits for the payload."""

    def finish() -> bytes:
        write(key, built := wait(), made_by)
        return built

    try:
        payload = read(key, made_by := maker())
        if payload is None:
            wait = start()
            return finish
    except BackendUnavailableError:
        payload = read(key, None)
        if payload is None:
            raise
    return lambda: payload


def read(key: Key, maker: str | None = "") -> bytes | None:
    """A `maker` of None stands for any."""
    folder = _trusted_folder()
    if folder is None:
        return None
    name = _name(key, maker or "")
    paths = sorted(folder.glob(f"{name[:_KEY_DIGITS]}*.bin")) if maker is None else [folder / f"{name}.bin"]
    return next((payload for payload in map(_payload, paths) if payload is not None), None)


def write(key: Key, payload: bytes, maker: str = "") -> None:
    limit, folder, name = size_limit(), _trusted_folder(), _name(key, maker)
    if folder is None:
        return
    try:
        if _is_foreign(folder.stat()):
            _warn(f"{folder} is another user's, so nothing is added to it")
            return
        write_atomically(folder / f"{name}.bin", _header(name, payload) + payload)
        _prune(folder, limit)
    except OSError as error:
        _warn(f"cannot write to {folder} ({error.strerror})")


def check_writable() -> None:
    """For a caller whose whole purpose is to fill the folder."""
    folder = _trusted_folder()
    if folder is None or _is_foreign(folder.stat()) or not os.access(folder, os.W_OK):
        raise FileError(f"kernels cannot be stored in {cache_dir()}; set QGEN_CACHE_DIR to a folder of your own")


def entries() -> list[tuple[Path, os.stat_result]]:
    """Stored kernels, least recently used first. Other programs name files by hashes too, so the magic must agree."""
    folder = cache_dir() / "kernels"
    found = ((folder / name, status) for name, status in _files(folder, _ENTRY))
    return sorted((entry for entry in found if _has_magic(entry[0])), key=lambda entry: entry[1].st_mtime)


def clear() -> int:
    """Deletes the stored kernels, and nothing else. Returns how many there were."""
    stored = entries()
    for path, _ in stored:
        path.unlink(missing_ok=True)
    return len(stored)


def _name(key: Key, maker: str) -> str:
    what, who = (hashlib.sha256(repr(part).encode()).hexdigest() for part in (key, maker))
    return what[:_KEY_DIGITS] + who[:_MAKER_DIGITS]


def _header(name: str, payload: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(name.encode() + payload).digest()


def _has_magic(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def _payload(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if _is_shared(status) or (_is_foreign(status) and status.st_uid != path.parent.stat().st_uid):
                return None
            header, payload = file.read(len(_MAGIC) + 32), file.read()
    except PermissionError:
        _warn(f"cannot read the entries of {path.parent}; run `chmod -R a+rX` on it")
        return None
    except OSError:
        return None
    if header != _header(path.stem, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return payload


def _trusted_folder() -> Path | None:
    """The folder of entries, unless it cannot be made or a stranger could plant code in it."""
    try:
        folder = cache_dir() / "kernels"
    except FileError as error:
        _warn(str(error))
        return None
    try:
        for level in (folder.parent, folder):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = level.stat()
            if _is_shared(status) or (_is_foreign(status) and not _is_handed_over(level)):
                remedy = "chmod go-w" if _is_shared(status) else "chown -R"
                _warn(f"other users can write to {level}, so it is not used; run `{remedy}` on it")
                return None
    except OSError as error:
        _warn(f"cannot create {folder} ({error.strerror})")
        return None
    return folder


def _is_foreign(status: os.stat_result) -> bool:
    return status.st_uid not in (0, os.geteuid())


def _is_handed_over(folder: Path) -> bool:
    """Whether this user has named another's folder, in a place that its owner cannot have simply taken, as in /tmp."""
    levels = (level for path in (folder.absolute(), folder.resolve()) for level in (path, *path.parents))
    is_taken = any(_is_foreign(level.lstat()) and _is_shared(level.parent.stat()) for level in levels)  # Links count.
    return bool(os.environ.get("QGEN_CACHE_DIR")) and not is_taken


def _is_shared(status: os.stat_result) -> bool:
    """Whether anyone but its owner can write to it."""
    return bool(status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _has_own_group(status)))


def _has_own_group(status: os.stat_result) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write."""
    import grp
    import pwd

    try:
        group = grp.getgrgid(status.st_gid)
        return group.gr_name == pwd.getpwuid(status.st_uid).pw_name and set(group.gr_mem) <= {group.gr_name}
    except KeyError:
        return False


def _files(folder: Path, pattern: re.Pattern[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Every write lists the folder, so this gives names: a Path for each would take longer than its lstat."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as listing:
        for file in listing:
            if pattern.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):  # Another process may be pruning too.
                    yield file.name, file.stat(follow_symlinks=False)


def _prune(folder: Path, limit: int) -> None:
    for name, status in _files(folder, TEMPORARY_NAME):
        if time.time() - status.st_mtime > _ABANDONED_AFTER_S:
            (folder / name).unlink(missing_ok=True)
    if sum(status.st_size for _, status in _files(folder, _ENTRY)) <= limit:  # This spares opening each.
        return
    stored = entries()
    excess = sum(status.st_size for _, status in stored) - limit
    for path, status in stored:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size


def _warn(cause: str) -> None:
    warnings.warn(f"qgen's kernel cache: {cause}. Kernels are compiled anew in each process.", RuntimeWarning, 1)
