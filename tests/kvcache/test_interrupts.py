"""Ctrl-C at any line of any method leaves the cache as it was before the call, or as it is after."""

import sys
from collections import defaultdict
from pathlib import Path

import pytest

import qgen
from tests.support import normal

PACKAGE = Path(qgen.__file__).parent
WATCHED = str(PACKAGE / "kvcache"), str(PACKAGE / "runtime/executable.py"), str(PACKAGE / "runtime/cpu.py")
NEW = normal(0, (3, 1, 330, 32), "float16")
ONE = NEW[:, :, -1:]

CALLS = {
    "append": lambda cache: cache.append(NEW, NEW, lengths=[330, 0, 7]),
    "attend": lambda cache: cache.attend(ONE, ONE, ONE),
    "packed": lambda cache: cache.attend(*[NEW[0].swapaxes(0, 1)] * 3, cu_seqlens_q=[0, 1, 329, 330]),
    "prepare": lambda cache: cache.prepare(ONE, ONE, ONE)(),
    "reserve": lambda cache: cache.reserve(500),
    "crop": lambda cache: cache.crop([30, 290, 1]),
    "release": lambda cache: cache.release(2),
    "reorder": lambda cache: cache.reorder([1, 1, 0]),
    "keep_last": lambda cache: cache.keep_last(20, 2),
    "copy": lambda cache: cache.copy(),
    "save": lambda cache: cache.save("saved"),
    "dequantize": lambda cache: cache.dequantize(),
}


def make():
    """Two of its requests share pages, and a release or a window frees enough to move the others' pages."""
    cache = qgen.KVCache(qgen.KVPolicy("affine4_t16", "affine4_g32", 3, 5), 3, 1, 32)
    cache.append(NEW, NEW[::-1], lengths=[80, 0, 330])
    cache.reorder([0, 0, 2])
    for _ in range(2):
        cache.append(NEW, NEW, lengths=[1, 20, 330])
    return cache


def observe(cache):
    """What the host says, and what kernels then see as every request grows into its pages."""
    lengths = cache.seq_lens.tobytes()
    before = cache.attend(ONE)
    cache.append(NEW[:, :, :70], NEW[:, :, 70:140])
    return lengths, before.tobytes(), cache.attend(ONE).tobytes()


def run(call, cache, interrupted_at=None):
    """Returns the lines that ran."""
    lines = []

    def trace(frame, event, _):
        if event == "line":
            if len(lines) == interrupted_at:
                raise KeyboardInterrupt
            lines.append((frame.f_code, frame.f_lineno))
        return trace if frame.f_code.co_filename.startswith(WATCHED) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call(cache)
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_any_line(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CALLS[name](finished := make())
    allowed, moments = (observe(make()), observe(finished)), defaultdict(list)
    for moment, line in enumerate(run(CALLS[name], make())):
        moments[line].append(moment)
    # A line in a loop is interrupted the first, the second and the last time that it runs.
    for line, times in moments.items():
        for moment in {*times[:2], times[-1]}:
            with pytest.raises(KeyboardInterrupt):
                run(CALLS[name], cache := make(), moment)
            assert observe(cache) in allowed, line
    assert [path.name for path in tmp_path.iterdir()] == ["saved"] * (name == "save")
