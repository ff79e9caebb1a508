"""Whose files the store deletes, whose it trusts, and how it does without a folder."""

import json
import os
import pwd
from pathlib import Path

import pytest

from qgen import store
from qgen.cli import main
from qgen.errors import BackendUnavailableError
from qgen.runtime import tunings

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path / "qgen"))
    store.fetch(("key",), lambda: b"stored")
    return tmp_path / "qgen"


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        os.chown(path, 54321, 54321)


@pytest.mark.parametrize("how", ["clear", "prune"])
def test_only_its_own_files_are_deleted(folder, monkeypatch, how):
    kernels, [(entry, _)] = folder / "kernels", store.entries()
    for name in ("model.bin", f"{'a' * 40}.bin", "notes.tmp", "tmpabcd1234.tmp"):
        (kernels / name).write_bytes(b"someone's")
    (kernels / "backup.bin").write_bytes(entry.read_bytes())
    (kernels / f"{'b' * 40}.bin").mkdir()
    (kernels / f"{'c' * 40}.bin").symlink_to("backup.bin")
    theirs = set(kernels.iterdir()) - {entry}
    if how == "clear":
        assert store.clear() == 1
    else:
        (kernels / "qgen-abcd1234.tmp").touch()
        for path in kernels.iterdir():
            os.utime(path, (0, 0))
        monkeypatch.setenv("QGEN_CACHE_MAX_MB", "0")
        store.fetch(("other",), lambda: b"built")
    assert set(kernels.iterdir()) == theirs


def test_no_home_costs_a_warning(monkeypatch, capsys):
    for name in ("QGEN_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.warns(RuntimeWarning, match="set HOME or QGEN_CACHE_DIR"):
        assert store.fetch(("key",), lambda: b"built") == b"built"
    assert tunings.load("any device") == []
    assert main(["cache"]) == 2 and "set HOME" in capsys.readouterr().err


def test_another_makers_entry_serves_only_where_none_can_be_built():
    def absent():
        raise BackendUnavailableError("no compiler")

    assert store.fetch(("kernel",), lambda: b"by g++", lambda: "g++") == b"by g++"
    assert store.fetch(("kernel",), absent) == store.fetch(("kernel",), absent, absent) == b"by g++"
    assert store.fetch(("kernel",), lambda: b"by clang", lambda: "clang") == b"by clang"
    with pytest.raises(BackendUnavailableError):
        store.fetch(("other",), absent)


@as_root
def test_another_users_folder_is_read_but_not_written(folder):
    give_away(folder)
    assert store.fetch(("key",), lambda: b"built") == b"stored"
    with pytest.warns(RuntimeWarning, match="nothing is added"):
        assert store.fetch(("other",), lambda: b"built") == b"built"
    assert len(store.entries()) == 1


@as_root
@pytest.mark.parametrize("doubt", ["anyone could have made it", "it was not named"])
def test_a_strangers_folder_is_not_read(folder, monkeypatch, doubt):
    give_away(folder)
    if doubt == "it was not named":
        monkeypatch.delenv("QGEN_CACHE_DIR")
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent))
    else:
        folder.parent.chmod(0o1777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert store.fetch(("key",), lambda: b"built") == b"built"


@as_root
def test_a_strangers_link_to_their_folder_is_not_followed(folder, monkeypatch, tmp_path_factory):
    give_away(folder)
    (public := tmp_path_factory.mktemp("public")).chmod(0o1777)
    (link := public / "qgen").symlink_to(folder)
    os.lchown(link, folder.stat().st_uid, -1)
    monkeypatch.setenv("QGEN_CACHE_DIR", str(link))
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert store.fetch(("key",), lambda: b"built") == b"built"


@pytest.mark.parametrize("seconds", [10**400, float("nan"), "1", None], ids=lambda value: str(value)[:6])
def test_a_tuning_with_odd_seconds_costs_a_warning(folder, seconds):
    data = json.loads((Path(__file__).parents[1] / "stored/tunings_v1.json").read_bytes())
    data["tunings"][0]["seconds"] = seconds
    (folder / "tunings").mkdir()
    tunings.path_for(data["device"]).write_text(json.dumps(data))
    with pytest.warns(RuntimeWarning, match="seconds is"):
        assert tunings.load(data["device"]) is None
