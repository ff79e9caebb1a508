"""Finds the fastest schedule for a workload, and stores it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from qgen.ir.schedule import Schedule
from qgen.reference.accuracy import BOUNDS
from qgen.runtime import tunings
from qgen.runtime.simulated import SimulatedBackend
from qgen.tuning import static
from qgen.tuning.workload import Workload

_FINALISTS, _FINAL_ROUNDS = 3, 3


@dataclass
class Trial:
    schedule: Schedule
    seconds: float | None = None
    error: float | None = None
    dropped: str | None = None  # why it cannot win


class Search:
    """With no device to time on, the static report's estimates stand in for times, and nothing is stored."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.legal = workload, static.legal_schedules(workload)
        self.is_estimate = isinstance(workload.backend, SimulatedBackend)
        self.trials: list[Trial] = []
        self.stored_in: Path | None = None

    @property
    def ranking(self) -> list[Trial]:
        return sorted(self.trials, key=lambda trial: (trial.dropped is not None, trial.seconds or 0))

    @property
    def winner(self) -> Trial | None:
        return next((trial for trial in self.ranking if not trial.dropped), None)

    def run(self, budget_s: float, advance: Callable[[], None] = lambda: None) -> None:
        """The default is always tried. Each new leader is stored at once, so an interruption loses nothing."""
        deadline = time.monotonic() + budget_s
        for schedule in _nearest_first(self.legal):
            if self.trials and time.monotonic() > deadline:
                break
            self.trials.append(trial := self._try(schedule))
            if trial is self.winner:
                self._store()
            advance()
        if not self.is_estimate:
            self._retime([trial for trial in self.trials if trial in (self.trials[0], *self.ranking[:_FINALISTS])])
            self._store()

    def _try(self, schedule: Schedule) -> Trial:
        workload, target = self.workload, self.workload.backend.target
        if target.is_cuda and (spilt := static.resources(static.launch_of(workload, schedule), target).spill_bytes):
            return Trial(schedule, dropped=f"spills {spilt} bytes")
        if self.is_estimate:
            # Limits overlap imperfectly, so the lesser ones break ties.
            limits = static.read_machine_code(workload, schedule).estimated_seconds.values()
            return Trial(schedule, max(limits) + (sum(limits) - max(limits)) / 10)
        error = workload.error(schedule)
        if not error <= BOUNDS[workload.spec.dtype]:
            return Trial(schedule, error=error, dropped="is beyond the error bound")
        return Trial(schedule, self._seconds(schedule), error)

    def _seconds(self, schedule: Schedule) -> float:
        return self.workload.seconds(schedule)

    def _retime(self, finalists: list[Trial]) -> None:
        """In turns: the first pass favours whichever met a quiet moment."""
        finalists = [trial for trial in finalists if not trial.dropped]
        rounds = [[self._seconds(trial.schedule) for trial in finalists] for _ in range(_FINAL_ROUNDS)]
        for trial, samples in zip(finalists, zip(*rounds, strict=True), strict=True):
            trial.seconds = statistics.median(samples)

    def _store(self) -> None:
        if not self.is_estimate and (winner := self.winner) and winner.seconds:
            tuning = tunings.Tuning(self.workload.spec, winner.schedule, winner.seconds)
            self.stored_in = tunings.save(self.workload.backend.device_name, tuning, self.legal)


def _nearest_first(legal: Sequence[Schedule]) -> list[Schedule]:
    """By how many knobs differ from the default's, so that a short budget is spent on the likeliest."""
    default = vars(legal[0]).values()
    return sorted(legal, key=lambda other: sum(a != b for a, b in zip(vars(other).values(), default, strict=True)))
