"""The stopwatch is replaced by a rule, so that no test depends on how fast this machine is."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import qgen
from qgen.cli import main
from qgen.ir.schedule import Schedule
from qgen.runtime import tunings
from qgen.runtime.select import backend_named
from qgen.tuning import static
from qgen.tuning.search import Search
from qgen.tuning.workload import Workload
from scripts import autotune
from tests.support import needs_nvrtc

SPEC = qgen.AttentionSpec(head_dim=32, k_format="affine4_g32", v_format="affine4_g32")
FLAGS = ["--head-dim", "32", "--gqa", "1", "--kv", "affine4_g32", "--tokens", "300"]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """Tunings go to a folder of their own, and the search sees only three schedules."""
    legal_schedules = static.legal_schedules
    monkeypatch.setattr(static, "legal_schedules", lambda workload: legal_schedules(workload)[:3])
    folder = tmp_path / "tunings"
    monkeypatch.setattr(tunings, "path_for", lambda device: folder / f"device{'-wgmma' * device.endswith('90a')}.json")
    tunings.forget()
    yield tunings.path_for("")
    tunings.forget()


@pytest.fixture
def search(monkeypatch):
    """Later schedules are faster."""
    search = Search(Workload(SPEC, backend_named("cpu"), 1, 300))
    monkeypatch.setattr(Search, "_seconds", lambda self, schedule: 1 / (1 + self.legal.index(schedule)))
    return search


def is_used(schedule):
    return f"constexpr int KEYS = {schedule.keys};" in qgen.compile(replace(SPEC, causal=True)).source


def test_the_winner_serves_later_calls_whatever_their_options(search):
    assert is_used(search.legal[0])
    search.run(budget_s=60)
    assert search.winner.schedule == search.legal[2] and is_used(search.legal[2])
    assert len(tunings.load(search.workload.backend.device_name)) == 1


def test_an_interrupted_search_keeps_what_it_found(search):
    def interrupt():
        if len(search.trials) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search.run(60, interrupt)
    assert is_used(search.legal[1])


@pytest.mark.parametrize("trials", [1, 2, 3])
def test_an_interrupted_search_keeps_an_earlier_winner(search, trials):
    def interrupt():
        if len(again.trials) == trials:
            raise KeyboardInterrupt

    search.run(budget_s=60)
    again = Search(search.workload)
    with pytest.raises(KeyboardInterrupt):
        again.run(60, interrupt)
    assert is_used(search.legal[2])


def test_an_interrupted_write_leaves_the_file_whole(search, file, monkeypatch):
    def write_half(path, content):
        path.write_text(content[: len(content) // 2].decode())
        raise KeyboardInterrupt

    search.run(budget_s=60)
    before = file.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(KeyboardInterrupt):
        Search(search.workload).run(budget_s=60)
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_the_budget_ends_a_search(search):
    search.run(budget_s=0)
    assert [trial.schedule for trial in search.trials] == [search.legal[0]]


def test_a_wrong_schedule_cannot_win(search, monkeypatch):
    monkeypatch.setattr(Workload, "error", lambda self, schedule: float("nan") if schedule == search.legal[2] else 0)
    search.run(budget_s=60)
    assert search.winner.schedule == search.legal[1] and "error bound" in search.ranking[-1].dropped


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:40], "not valid JSON"),
        (lambda text: text.replace('"device": "', '"device": "another '), "is for 'another"),
        (lambda text: text.replace('"version": 1', '"version": 2', 1), "version 1"),
        (lambda text: text.replace('"keys"', '"kees"'), "kees"),
        (lambda text: text.replace('"keys"', '"digest": null, "keys"'), "SHA-256"),
    ],
)
def test_a_damaged_or_foreign_file_is_passed_over_and_kept(search, file, damage, message):
    search.run(budget_s=60)
    file.write_text(damaged := damage(file.read_text()))
    tunings.forget()
    with pytest.warns(RuntimeWarning, match=message):
        assert is_used(search.legal[0])
        Search(search.workload).run(budget_s=0)
    assert file.with_suffix(".unusable-1").read_text() == damaged


def test_version_1_opens(file):
    file.parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "stored/tunings_v1.json", file)
    (tuning,) = tunings.load("NVIDIA H100, sm_90")
    assert (tuning.spec.k_format.name, tuning.seconds) == ("affine4_g64", 1.0)
    assert tuning.schedule == Schedule(kernel="decode", rows=8, keys=128, warps=4, stages=4)


@needs_nvrtc
def test_with_no_gpu_it_ranks_by_estimate_and_says_so(file, capsys, monkeypatch):
    monkeypatch.setattr("qgen.cli.variant.why_no_gpu", lambda: "none")
    legal_schedules = static.legal_schedules
    monkeypatch.setattr(static, "legal_schedules", lambda workload: legal_schedules(workload)[:2])  # Each is simulated.
    assert main(["tune", *FLAGS, "--target", "sm_90"]) == 0
    assert "nothing was timed, and nothing is stored" in capsys.readouterr().out and not file.exists()


@pytest.mark.slow
def test_the_cuda_search_runs_end_to_end(standin, file, capsys, monkeypatch):
    monkeypatch.setattr("qgen.runtime.stopwatch._CALLS_IN_A_GRAPH", 1)
    monkeypatch.setattr("qgen.tuning.workload._MAX_COPIES", 1)
    assert main(["tune", *FLAGS, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [trial["error"] < 2e-3 and trial["seconds"] > 0 for trial in summary["trials"]] == [True] * 3
    assert json.loads(file.read_text())["tunings"][0]["schedule"] == summary["winner"]


def test_autotune_reads_a_list(search, tmp_path, monkeypatch, capsys):
    variants = tmp_path / "variants.json"
    monkeypatch.setattr(sys, "argv", ["autotune.py", str(variants), "--target", "cpu"])
    entry = {"head_dim": 32, "k_format": "affine4_g32", "v_format": "affine4_g32", "tokens": 300}
    variants.write_bytes(json.dumps([entry], indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert autotune.main() == 0 and is_used(search.legal[2])
    variants.write_text(json.dumps([entry, {"head_dim": 32, "gpa": 2}]))
    with pytest.raises(SystemExit):
        autotune.main()
    assert "variant 2" in (error := capsys.readouterr().err) and "'gpa'" in error
