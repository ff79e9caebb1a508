"""Times contenders against each other: each is checked first, and then they take turns."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.cli.output import show_seconds

Call = Callable[[], Any]
Role = Literal["qgen", "peer", "limit"]

TURN_S = 0.04  # how long a contender runs before the next one's turn
SAMPLE_S = 0.001  # quicker calls are timed several at once
ONE_TURN_ONLY_S = 2.0  # a call this slow is timed once
QUIET_WITHIN_S = 0.5  # Intel's OpenMP spins for 0.2 s


@dataclass
class Timing:
    name: str
    role: Role
    error: float | None  # relative L2, against the expected output
    nbytes: int
    flops: float
    samples: list[float] = field(default_factory=list)  # seconds a call

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass
class Outcome:
    title: str
    timings: list[Timing]
    notes: list[str]

    def __getitem__(self, name: str) -> Timing:
        return {timing.name: timing for timing in self.timings}[name]

    @property
    def fastest_peer(self) -> Timing | None:
        return min((t for t in self.timings if t.role == "peer"), key=lambda t: t.median, default=None)


@dataclass
class _Contender:
    timing: Timing
    calls: Iterator[Call]
    repeats: float
    seconds: float  # of the last call


def to_numpy(array: Any) -> np.ndarray[Any, Any]:
    """A NumPy, CuPy, PyTorch or other DLPack array, on the host."""
    view = view_of("the output", array)
    if view.device is None:
        return view.numpy()
    return to_numpy(view.array.cpu() if hasattr(view.array, "cpu") else view.array.get())


def _relative_error(actual: np.ndarray[Any, Any], expected: np.ndarray[Any, Any]) -> float:
    if actual.shape != expected.shape:
        raise AssertionError(f"the output has shape {actual.shape}, not {expected.shape}")
    squares = np.zeros(2)
    step = max(len(actual) * 2**20 // max(actual.size, 1), 1)  # outputs can be gigabytes
    for start in range(0, len(actual), step):
        ours, theirs = (array[start : start + step].astype(np.float64) for array in (actual, expected))
        squares += np.square(ours - theirs).sum(), np.square(theirs).sum()
    return float(np.sqrt(squares[0] / squares[1]))


def _wait_for_idle_threads() -> bool:
    """Thread pools spin for a while after their work. That helps their owner, and would rob the next contender."""
    deadline = time.perf_counter() + QUIET_WITHIN_S
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.005)  # longer than a scheduler tick, at which other threads' time is booked
        if time.process_time() - before < 0.001:
            return True
    return False


class Race:
    """One workload. On a GPU, `synchronize` waits for the device.

    With `log`, each contender takes a turn as it enters and its time is logged, so a run that is cut short has figures.
    """

    def __init__(self, title: str, synchronize: Call = lambda: None, log: Callable[[str], None] | None = None) -> None:
        self.title, self._synchronize, self._log = title, synchronize, log
        self.notes: list[str] = []
        self._contenders: list[_Contender] = []

    def add(
        self,
        name: str,
        calls: Call | Sequence[Call],
        expected: Any,
        tolerance: float,
        *,
        role: Role = "qgen",
        output: Callable[[Any], Any] = lambda result: result,
        nbytes: int = 0,
        flops: float = 0,
        repeats: float = 1,
    ) -> None:
        """Checks a contender and enters it.

        calls     one call, or one for each `rotated` copy of the same data
        expected  what `output(call())` must be, within the relative L2 error `tolerance`; `output` is not timed
        repeats   how many times a call does the work that `nbytes` and `flops` describe
        """
        calls = [calls] if callable(calls) else calls
        error = _relative_error(to_numpy(output(calls[0]())), to_numpy(expected))
        if not error <= tolerance:
            raise AssertionError(f"{self.title}: {name} has error {error:.2g}, more than its bound of {tolerance:g}")
        for call in calls[1:]:  # a copy's first call may plan, or touch fresh pages
            call()
        timing = Timing(name, role, None if role == "limit" else error, nbytes, flops)
        contender = _Contender(timing, itertools.cycle(calls), repeats, 0)
        if self._log:
            self._take_turn(contender)
            self._log(f"{self.title}: {name}: {show_seconds(timing.median)} in a first turn, error {error:.0e}")
            timing.samples.clear()  # the table compares only turns that were interleaved
        self._contenders.append(contender)

    @contextlib.contextmanager
    def optional(self, peer: str) -> Iterator[None]:
        """Turns a missing import within the block into a note."""
        try:
            yield
        except ModuleNotFoundError as error:
            self.notes.append(f"{peer} is skipped: {error.name} is not installed")

    def run(self, rounds: int) -> Outcome:
        contenders = self._contenders
        for round in range(rounds):
            for contender in reversed(contenders) if round % 2 else contenders:
                if round and contender.seconds > ONE_TURN_ONLY_S:
                    continue
                if not _wait_for_idle_threads():
                    self.notes.append(f"other threads were still running when {contender.timing.name} began")
                self._take_turn(contender)
        return Outcome(self.title, [contender.timing for contender in contenders], list(dict.fromkeys(self.notes)))

    def _take_turn(self, contender: _Contender) -> None:
        if contender.seconds < TURN_S:  # wakes its own threads; a long call would not notice
            self._time(contender, 1)
        end = time.perf_counter() + TURN_S
        while True:
            self._time(contender, max(round(SAMPLE_S / contender.seconds), 1))
            contender.timing.samples.append(contender.seconds / contender.repeats)
            if time.perf_counter() >= end:
                return

    def _time(self, contender: _Contender, count: int) -> None:
        calls = list(itertools.islice(contender.calls, count))
        self._synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        self._synchronize()
        contender.seconds = (time.perf_counter() - start) / count
