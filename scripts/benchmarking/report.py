"""Outcomes as tables, as JSON and as a plot."""

import argparse
import importlib.util
import json
import statistics
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.markup import escape
from rich.table import Table

import qgen
from qgen.cli.output import show_seconds
from qgen.runtime import host

from .race import Outcome, Timing

_COLOURS = {"qgen": "#1f77b4", "peer": "#999999", "limit": "#2ca02c"}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that every benchmark has. A script adds its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=_positive, default=5, help="turns that each contender gets (default: 5)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--plot", type=_plot_file, metavar="FILE", help="also draw the times, as .png or .svg")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _plot_file(text: str) -> Path:
    path = Path(text)
    if path.suffix not in (".png", ".svg") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must be a .png or .svg file in a folder that exists")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plots need matplotlib: pip install matplotlib")
    return path


class Report:
    """Prints each outcome as it is added. JSON and the plot are written when the `with` block ends."""

    def __init__(self, rounds: int = 5, as_json: bool = False, plot: Path | None = None, machine: str = "") -> None:
        self.rounds, self._as_json, self._plot = rounds, as_json, plot
        self.machine = machine or f"{host.cpu_name()}, {host.host_target()}, {host.thread_count()} threads"
        self.outcomes: list[Outcome] = []
        self._console = Console(quiet=as_json, highlight=False)

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace, machine: str = "") -> Self:
        return cls(arguments.rounds, arguments.json, arguments.plot, machine)

    def __enter__(self) -> Self:
        self._console.print(self.machine, markup=False)
        return self

    def add(self, outcome: Outcome) -> Outcome:
        self.outcomes.append(outcome)
        self._console.print(_table(outcome))
        for note in outcome.notes:
            self._console.print(note, style="dim", markup=False)
        return outcome

    def data(self) -> dict[str, Any]:
        workloads = [
            {"title": outcome.title, "notes": outcome.notes, "contenders": [_row(outcome, t) for t in outcome.timings]}
            for outcome in self.outcomes
        ]
        return {"qgen": qgen.__version__, "machine": self.machine, "workloads": workloads}

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and self._as_json:
            print(json.dumps(self.data(), indent=2))
        if failure is None and self._plot and self.outcomes:
            _draw(self.outcomes, self.machine, self._plot)


def _row(outcome: Outcome, timing: Timing) -> dict[str, Any]:
    peer = outcome.fastest_peer
    low, _, high = statistics.quantiles(timing.samples * 2)  # twice, since it needs two points
    return {
        "name": timing.name,
        "role": timing.role,
        "seconds": timing.median,
        "spread": (high - low) / timing.median,
        "speedup": peer and peer.median / timing.median,
        "gb_per_s": timing.nbytes / timing.median / 1e9 or None,
        "gflop_per_s": timing.flops / timing.median / 1e9 or None,
        "error": timing.error,
    }


def _table(outcome: Outcome) -> Table:
    columns: dict[str, Any] = {
        "seconds": ("median", show_seconds),
        "spread": ("IQR", "{:.0%}".format),
        "speedup": ("vs best peer", "{:.2f}x".format),
        "gb_per_s": ("GB/s", "{:.1f}".format),
        "gflop_per_s": ("GFLOP/s", "{:.0f}".format),
        "error": ("error", "{:.0e}".format),
    }
    rows = [_row(outcome, timing) for timing in outcome.timings]
    columns = {key: column for key, column in columns.items() if any(row[key] is not None for row in rows)}
    table = Table("", title=escape(outcome.title), title_justify="left")
    for heading, _ in columns.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        cells = ("" if row[key] is None else show(row[key]) for key, (_, show) in columns.items())
        table.add_row(escape(row["name"]), *cells, style={"qgen": "bold", "limit": "dim"}.get(row["role"]))
    return table


def _draw(outcomes: list[Outcome], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(outcome.timings) + 2 for outcome in outcomes]
    figure = Figure(figsize=(8, 0.28 * sum(heights) + 0.4), layout="constrained")
    figure.supxlabel(f"median time, shorter is better; {machine}", fontsize="small")
    panels = figure.subplots(len(outcomes), squeeze=False, height_ratios=heights)[:, 0]
    for axes, outcome in zip(panels, outcomes, strict=True):
        timings = sorted(outcome.timings, key=lambda timing: -timing.median)
        bars = axes.barh(
            [t.name for t in timings], [t.median for t in timings], color=[_COLOURS[t.role] for t in timings]
        )
        axes.bar_label(bars, [show_seconds(t.median) for t in timings], padding=3)
        axes.set(title=outcome.title, xticks=[], xlim=(0, 1.15 * timings[0].median))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=150)
