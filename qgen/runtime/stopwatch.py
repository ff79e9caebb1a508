"""The time that a kernel takes."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from qgen.runtime.backend import Backend
from qgen.runtime.cuda import CudaBackend

_CALLS_IN_A_GRAPH = 16


def seconds_per_call(calls: Sequence[Callable[[], object]], backend: Backend, budget_s: float = 0.2) -> float:
    """The median over about `budget_s`. `calls` do the same work on different memory, and are made in turn.

    On a GPU they are replayed as a CUDA graph, since Python takes longer to launch a quick kernel than it takes to run.
    They must then use CuPy arrays, and be prepared, since a captured eager call never frees its memory.
    """

    def run_all() -> None:
        for call in calls:
            call()

    if not isinstance(backend, CudaBackend):
        run_all()
        return _median(run_all, budget_s) / len(calls)

    cuda, passes = backend.cupy.cuda, math.ceil(_CALLS_IN_A_GRAPH / len(calls))
    with backend.on_stream(None), cuda.Stream(non_blocking=True) as stream:
        cuda.Device().synchronize()  # The inputs were made on another stream.
        run_all()
        stream.begin_capture()
        try:
            for _ in range(passes):
                run_all()
        finally:
            graph = stream.end_capture()

        def replay() -> None:
            graph.launch(stream)
            stream.synchronize()

        return _median(replay, budget_s) / (passes * len(calls))


def _median(work: Callable[[], None], budget_s: float) -> float:
    samples: list[float] = []
    spent = 0.0
    while not samples or spent < budget_s:
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
        spent += samples[-1]
    return statistics.median(samples)
