"""Finds the fastest schedule for a workload, and stores it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qgen.errors import CompileError, TrialError
from qgen.ir.schedule import Schedule
from qgen.reference.accuracy import BOUNDS
from qgen.runtime import tunings
from qgen.runtime.cuda import WGMMA_BACKEND, CudaBackend, cuda_backend
from qgen.runtime.simulated import SimulatedBackend
from qgen.tuning import isolated, static
from qgen.tuning.estimate import estimate
from qgen.tuning.workload import Workload

_FINALISTS, _FINAL_ROUNDS = 3, 3


@dataclass
class Trial:
    schedule: Schedule
    seconds: float | None = None
    error: float | None = None
    dropped: str | None = None  # why it cannot win
    failed: bool = False  # It hung or crashed.


class Search:
    """With no device to time on, the static report's estimates stand in for times, and nothing is stored.

    On Hopper, the portable schedules and the wgmma ones compete, whichever back end the workload names.
    """

    def __init__(self, workload: Workload) -> None:
        self.workload = self._with_wgmma = workload
        if isinstance(gpu := workload.backend, CudaBackend) and not gpu.why_no_wgmma():
            self.workload = replace(workload, backend=cuda_backend(gpu.device))
            self._with_wgmma = replace(workload, backend=cuda_backend(gpu.device, WGMMA_BACKEND))
        wgmma = [each for each in static.legal_schedules(self._with_wgmma) if each.is_wgmma]
        self.legal = tuple(dict.fromkeys((*static.legal_schedules(self.workload), *wgmma)))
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
        workload = self._with_wgmma if schedule.is_wgmma else self.workload
        if (target := workload.backend.target).is_cuda:
            try:
                spilt = static.resources(static.launch_of(workload, schedule), target).spill_bytes
            except CompileError as objection:
                if not schedule.is_wgmma:
                    raise
                return Trial(schedule, dropped=str(objection).partition("\n")[0])
            if spilt:
                return Trial(schedule, dropped=f"spills {spilt} bytes")
        if self.is_estimate:
            # Limits overlap imperfectly, so the lesser ones break ties.
            limits = estimate(workload, schedule).seconds.values()
            return Trial(schedule, max(limits) + (sum(limits) - max(limits)) / 10)
        if schedule.is_wgmma:
            try:
                error, seconds = isolated.error_and_seconds(workload, schedule)
            except TrialError as fault:
                return Trial(schedule, dropped=str(fault), failed=True)
        else:
            error, seconds = workload.error(schedule), None
        if not error <= BOUNDS[workload.spec.dtype]:
            return Trial(schedule, error=error, dropped="is beyond the error bound")
        return Trial(schedule, seconds or self._seconds(schedule), error)

    def _seconds(self, schedule: Schedule) -> float:
        return self.workload.seconds(schedule)

    def _retime(self, finalists: list[Trial]) -> None:
        """In turns: the first pass favours whichever met a quiet moment. No wgmma kernel runs in this process."""
        finalists = [trial for trial in finalists if not trial.dropped and not trial.schedule.is_wgmma]
        rounds = [[self._seconds(trial.schedule) for trial in finalists] for _ in range(_FINAL_ROUNDS)]
        for trial, samples in zip(finalists, zip(*rounds, strict=True), strict=True):
            trial.seconds = statistics.median(samples)

    def _store(self) -> None:
        """The best portable schedule is stored even if a wgmma one wins, for the calls that cannot take that."""
        if self.is_estimate or not (winner := self.winner):
            return
        device, *wgmma_devices = self.workload.backend.tuned_as
        if best := next((each for each in self.ranking if not each.dropped and not each.schedule.is_wgmma), None):
            self._save(device, best)
        for device in wgmma_devices:
            if winner.schedule.is_wgmma:
                self._save(device, winner)
            else:
                tunings.remove(device, self.workload.spec, self.legal)

    def _save(self, device: str, trial: Trial) -> None:
        assert trial.seconds is not None
        tuning = tunings.Tuning(self.workload.spec, trial.schedule, trial.seconds)
        self.stored_in = tunings.save(device, tuning, self.legal)


def _nearest_first(legal: Sequence[Schedule]) -> list[Schedule]:
    """By how many knobs differ from their kernel's default, so that a short budget is spent on the likeliest."""

    def distance(schedule: Schedule) -> int:
        default = next(each for each in legal if each.kernel == schedule.kernel)
        return sum(a != b for a, b in zip(vars(schedule).values(), vars(default).values(), strict=True))

    return sorted(legal, key=distance)
