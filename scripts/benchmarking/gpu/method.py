"""What races on a GPU share: waiting, graphs, rotation past the L2 cache, and the record of failures."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from qgen.ir.dtypes import NUMPY

from ..race import Call, Race

_MOST_COPIES = 8


def finished(out: Any = None) -> Any:
    cupy.cuda.Device().synchronize()
    return out


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class GpuRace(Race):
    """A call that is captured runs `calls_in_a_graph` times in each replay, so that the replay's own cost is spread."""

    def __init__(self, title: str, calls_in_a_graph: int = 1) -> None:
        super().__init__(title, finished, _log)
        self.calls_in_a_graph = calls_in_a_graph
        self.failures: list[str] = []

    @contextlib.contextmanager
    def attempt(self, name: str, *, is_peer: bool = False) -> Iterator[None]:
        """An error in the block becomes a note, and unless it is a peer's, a failure of the benchmark."""
        try:
            yield
        except Exception as error:
            self.notes.append(
                f"{name} {'did not run' if is_peer else 'FAILED'}: {type(error).__name__}: {error!s:.300}"
            )
            _log(f"{self.title}: {self.notes[-1]}")
            if not is_peer:
                self.failures.append(name)

    def add_captured(self, name: str, calls: Sequence[Call], *check: Any, **options: Any) -> None:
        """As `add`, for calls on CuPy's arrays, which are made in turn within one graph."""
        calls = [*calls] * -(-self.calls_in_a_graph // len(calls))
        self.add(name, replayed(calls), *check, repeats=len(calls), **options)

    def add_copy(self, source: Any) -> None:
        """Half the bytes are read and half are written."""
        with self.attempt("plain copy"):
            to, last = cupy.empty(source.shape, source.dtype), source.reshape(-1)[-64:].get()
            self.add_captured(
                "plain copy", [lambda: (to.__setitem__(..., source), to)[1]], last, 0, role="limit",
                output=lambda out: finished(out).reshape(-1)[-64:], nbytes=2 * source.nbytes,
            )  # fmt: skip


def replayed(calls: Sequence[Call]) -> Call:
    """One graph of the calls, whose replay returns the last one's result."""
    stream = finished(cupy.cuda.Stream(non_blocking=True))
    with stream:
        for call in dict.fromkeys(calls):
            call()
        stream.begin_capture()
        try:
            results = [call() for call in calls]
        finally:
            graph = stream.end_capture()
        # The warm-up may have left the right answer in this memory, and an empty graph must not pass on that.
        results[-1].data.memset_async(0xFF, results[-1].nbytes, stream)
    return finished(lambda: (graph.launch(stream), results[-1], calls)[1])


def rotated(make: Callable[[], Any], nbytes: int) -> list[Any]:
    """Enough fresh copies of `nbytes` of data that each has left the L2 cache when its turn comes again."""
    wanted = -(-3 * cupy.cuda.Device().attributes["L2CacheSize"] // nbytes)
    return [make() for _ in range(min(wanted, _MOST_COPIES))]


def on_gpu(values: np.ndarray, dtype: str = "float16", times: int = 1) -> Any:
    """16-bit `values`, repeated along the first axis."""
    bits = cupy.asarray(np.ascontiguousarray(values, NUMPY[dtype]).view("u2"))
    return (bits if times == 1 else cupy.concatenate([bits] * times)).view(NUMPY[dtype])
