"""Finds the fastest schedule for a workload, and stores it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qgen.errors import CompileError, TrialError
from qgen.ir.schedule import CheckedSchedule, Schedule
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
        """The default and earlier winners are always tried, and first.

        From then on the leaders are stored after each trial, so an interruption loses neither them nor a better one.
        """
        deadline = time.monotonic() + budget_s
        first = dict.fromkeys((self.legal[0], *self._earlier_winners()))
        for schedule in dict.fromkeys((*first, *_nearest_first(self.legal))):
            if schedule not in first and time.monotonic() > deadline:
                break
            self.trials.append(trial := self._try(schedule))
            if trial.dropped and schedule.is_wgmma:
                self._withdraw([trial])
            if len(self.trials) >= len(first):
                self._store()
            advance()
        if not self.is_estimate:
            self._retime([trial for trial in self.trials if trial in (self.trials[0], *self.ranking[:_FINALISTS])])
            self._store()

    def _earlier_winners(self) -> list[Schedule]:
        devices = () if self.is_estimate else self.workload.backend.tuned_as
        stored = [each for device in devices for each in tunings.stored_for(device, self.workload.spec)]
        return [each for each in self.legal if any(name in stored for name in self._stored_as(each))]

    def _checked(self, schedule: Schedule) -> CheckedSchedule:
        return schedule.checked_as(static.launch_of(self._with_wgmma, schedule).module.digest)

    def _stored_as(self, schedule: Schedule) -> tuple[Schedule, ...]:
        """Another digest is another kernel, of which this search says nothing. Older files have no digests."""
        return (self._checked(schedule), schedule) if schedule.is_wgmma else (schedule,)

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
                error, seconds = isolated.error_and_seconds(workload, self._checked(schedule))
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
        """Times them in turns, since one pass favours whichever met a quiet moment. wgmma ones never run here."""
        finalists = [trial for trial in finalists if not trial.dropped and not trial.schedule.is_wgmma]
        rounds = [[self._seconds(trial.schedule) for trial in finalists] for _ in range(_FINAL_ROUNDS)]
        for trial, samples in zip(finalists, zip(*rounds, strict=True), strict=True):
            trial.seconds = statistics.median(samples)

    def _store(self) -> None:
        """The best portable schedule is stored even if a wgmma one wins, for the calls that cannot take that."""
        if self.is_estimate or not (winner := self.winner):
            return
        devices = self.workload.backend.tuned_as
        if best := next((each for each in self.ranking if not each.dropped and not each.schedule.is_wgmma), None):
            self._save(devices[0], best)
        if winner.schedule.is_wgmma:
            self._save(devices[1], winner)
        else:
            self._withdraw(self.trials)

    def _rivals(self, trials: Sequence[Trial]) -> list[Schedule]:
        """What is stored gives way only to a search that has tried it."""
        return [each for trial in trials for each in self._stored_as(trial.schedule)]

    def _save(self, device: str, trial: Trial) -> None:
        assert trial.seconds is not None
        tuning = tunings.Tuning(self.workload.spec, self._stored_as(trial.schedule)[0], trial.seconds)
        self.stored_in = tunings.save(device, tuning, self._rivals(self.trials))

    def _withdraw(self, trials: Sequence[Trial]) -> None:
        """Takes their wgmma kernels away from "cuda"."""
        for device in self.workload.backend.tuned_as[1:]:
            tunings.remove(device, self.workload.spec, self._rivals(trials))


def _nearest_first(legal: Sequence[Schedule]) -> list[Schedule]:
    """By how many knobs differ from their kernel's default, so that a short budget is spent on the likeliest."""

    def distance(schedule: Schedule) -> int:
        default = next(each for each in legal if each.kernel == schedule.kernel)
        return sum(a != b for a, b in zip(vars(schedule).values(), vars(default).values(), strict=True))

    return sorted(legal, key=distance)
