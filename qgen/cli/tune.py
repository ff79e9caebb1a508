"""`qgen tune`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from qgen.cli.output import AsJson, print_json, print_table, progress, show_schedule, show_seconds
from qgen.cli.variant import MAX_TOKENS, Phase, VariantFlags
from qgen.errors import ArgumentError
from qgen.ir.cards import CARDS
from qgen.runtime.select import backend_named
from qgen.tuning.search import Search, Trial
from qgen.tuning.workload import Workload

INTERRUPTED = 130


def tune(
    variant: VariantFlags,
    phase: Phase = "decode",
    tokens: Annotated[
        int | None, typer.Option(min=1, max=MAX_TOKENS, help="Cached tokens: 32768, or 2048 for prefill.")
    ] = None,
    budget: Annotated[float, typer.Option(min=0, help="Seconds after which no new schedule is tried.")] = 120,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if any schedule is wrong or hangs.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check and time a variant's schedules on this device, and store the winner for later calls.

    For a GPU that is not here, as with --target sm_90, it ranks them by the static report instead.
    It exits with 1 if no schedule is right.
    """
    backend = backend_named(variant.backend_name(prefers_gpu=True))
    search = Search(Workload.typical(variant.spec(), backend, phase, variant.options(), tokens))
    is_finished = run_search(search, budget)
    if as_json:
        print_json(summary(search))
    else:
        print_search(search)
    if not is_finished:
        raise typer.Exit(INTERRUPTED)
    if not has_succeeded(search, strict):
        raise typer.Exit(1)


def has_succeeded(search: Search, strict: bool = False) -> bool:
    """Says on stderr what went wrong. With `strict` one wrong schedule is a failure, though it cannot win."""
    wrong = sum(trial.dropped is not None and trial.error is not None for trial in search.trials)
    if wrong:
        typer.echo(f"qgen: {wrong} of {len(search.trials)} schedules are beyond the error bound", err=True)
    if failed := sum(trial.failed for trial in search.trials):
        typer.echo(f"qgen: {failed} of {len(search.trials)} schedules hung or crashed", err=True)
    if search.winner is None:
        typer.echo("qgen: no schedule that was tried can be used", err=True)
    return search.winner is not None and not (strict and (wrong or failed))


def run_search(search: Search, budget_s: float) -> bool:
    """Whether it ended without Ctrl-C."""
    if not budget_s >= 0:
        raise ArgumentError(f"--budget is {budget_s}; it must be a number of seconds, 0 or more")
    with progress() as bar:
        task = bar.add_task("Trying schedules", total=len(search.legal))

        def advance() -> None:
            bar.advance(task)
            if bar.disable:  # A log gets each figure at once, since the process may be killed before the table.
                typer.echo(_logged(search.trials[-1], search.is_estimate), err=True)

        try:
            search.run(budget_s, advance)
        except KeyboardInterrupt:
            return False
    return True


def _logged(trial: Trial, is_estimate: bool) -> str:
    figure = "an estimated " * is_estimate + show_seconds(trial.seconds or 0)
    return f"{show_schedule(trial.schedule)}: {trial.dropped or figure}"


def summary(search: Search) -> dict[str, Any]:
    return {
        "device": search.workload.backend.device_name,
        "estimated": search.is_estimate,
        "legal": len(search.legal),
        "default": asdict(search.legal[0]),
        "winner": search.winner and asdict(search.winner.schedule),
        "trials": [asdict(trial) for trial in search.ranking],
        "file": search.stored_in and str(search.stored_in),
    }


def print_search(search: Search) -> None:
    best = search.winner and search.winner.seconds
    rows = [
        (
            show_schedule(trial.schedule),
            trial.dropped or ("default" if trial.schedule == search.legal[0] else ""),
            "" if trial.error is None else f"{trial.error:.1e}",
            show_seconds(trial.seconds) if trial.seconds else "",
            f"{trial.seconds / best:.2f}x" if trial.seconds and best else "",
        )
        for trial in search.ranking
    ]
    backend = search.workload.backend
    print(f"{backend.device_name}: {len(rows)} of {len(search.legal)} legal schedules tried\n")
    print_table(("schedule", "", "error", "estimate" if search.is_estimate else "time", "vs best"), rows, 2)
    if search.is_estimate:
        card = CARDS[backend.target.arch].name
        print(f"\nRanked by the static report's estimate for the {card}: nothing was timed, and nothing is stored.")
    else:
        print(f"\nThe winner is stored in {search.stored_in}" if search.stored_in else "\nNothing new is stored.")
