"""The CPU's own limits, as contenders, and the rotation that keeps a workload out of its caches."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from qgen.runtime import cpu, cxx, host

from .race import Race

T = TypeVar("T")


@cache
def cache_bytes() -> int:
    """The size of the last-level cache, or a generous guess."""
    sizes = (path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return max((int(size.removesuffix("K")) << 10 for size in sizes), default=64 << 20)


def _copies(nbytes: int) -> int:
    return -(-3 * cache_bytes() // nbytes)


def rotated(make: Callable[[], T], nbytes: int) -> list[T]:
    """Enough fresh copies of `nbytes` of data that each has left the cache when its turn comes again."""
    return [make() for _ in range(_copies(nbytes))]


@cache
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".cpp").read_text()
    library = cpu.open_library(cxx.build_library("limits", source, host.host_target()))
    library.sum_words.argtypes, library.sum_words.restype = (ctypes.c_void_p, ctypes.c_long), ctypes.c_uint64
    library.count_fmas.argtypes, library.count_fmas.restype = (ctypes.c_long, ctypes.c_float), ctypes.c_double
    return library


def _on_every_thread(work: Callable[[int], Any]) -> Callable[[], Any]:
    """The sum of `work(thread)`. Waking Python's threads takes 0.1 ms, so the work should take many."""
    threads = host.thread_count()
    pool = ThreadPoolExecutor(threads)
    return lambda: np.array([sum(pool.map(work, range(threads)))], np.float64)


def add_plain_read(race: Race, nbytes: int, name: str = "plain read") -> None:
    """Enters the time that all threads take to read `nbytes` from memory."""
    threads, copies, sum_words = host.thread_count(), _copies(nbytes), _library().sum_words
    words = np.ones((threads, copies * nbytes // threads // 4096 * 512), np.uint64)
    read = _on_every_thread(lambda thread: sum_words(words[thread].ctypes.data, words.shape[1]))
    race.add(name, read, np.array([words.size]), 0, role="limit", nbytes=nbytes, repeats=copies)


def add_peak_fma(race: Race, flops: float, name: str = "peak float32 FMA") -> None:
    """Enters the time that all threads take for `flops` in registers."""
    steps, count_fmas = 2**22, _library().count_fmas
    fmas = steps * 12 * host.host_target().lanes * host.thread_count()
    run = _on_every_thread(lambda thread: count_fmas(steps, 1))
    race.add(name, run, np.array([fmas]), 0, role="limit", flops=flops, repeats=2 * fmas / flops)
