"""Trouble around the kernels: the store, the compiler, threads, forks and signals. Most run in a new process."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import qgen
from qgen import store
from qgen.ir.target import Target
from qgen.runtime import cxx, host
from tests.support import make_qkv

CALL = """
import numpy as np, qgen
ones = np.ones((1, 2, 3000, 16), "f4")
def call(): assert abs(qgen.attention(ones[:, :, :1], ones, ones * 3) - 3).max() < 1e-5
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(code):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    return output


def is_library(entry):
    """The store also has compiled templates."""
    return b"\x7fELF" in entry or b"__TEXT" in entry


def slow_compiler(tmp_path):
    """It adds its process's number to a file, and hangs."""
    script = tmp_path / "slow"
    script.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo slow\necho $$ >> {tmp_path}/pid\nexec sleep 60\n')
    script.chmod(0o700)
    return str(script)


def test_racing_processes_and_then_a_cut_entry(folder):
    for process in [start(CALL + "call()") for _ in range(8)]:
        assert output_of(process) == ""
    entries = {path: path.read_bytes() for path in (folder / "kernels").iterdir()}
    assert sum(map(is_library, entries.values())) == 2  # the kernel and the thread pool
    logged = "import logging; logging.basicConfig(level=logging.INFO)\n" + CALL + "call()"
    assert output_of(start(logged)) == ""
    for path, content in entries.items():
        path.write_bytes(content[: len(content) // 2])
    assert output_of(start(logged)).count("compiled") == 2
    assert {path: len(path.read_bytes()) for path in entries} == {
        path: len(content) for path, content in entries.items()
    }


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_compile_that_is_stopped_leaves_nothing_broken(folder, tmp_path, monkeypatch, how):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", slow_compiler(tmp_path))
        patch.setenv("TMPDIR", str(tmp_path))
        process = start("import signal; signal.signal(2, signal.default_int_handler)\n" + CALL + "call()")
    (started := tmp_path / "pid").touch()
    while len(compilers := [int(word) for word in started.read_text().split()]) < 2:  # The pool's runs at once too.
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(how)
    process.wait(timeout=30)
    if how == signal.SIGKILL:
        for compiler in compilers:
            os.kill(compiler, signal.SIGKILL)
    else:
        assert "KeyboardInterrupt" in process.stdout.read() and not list(tmp_path.glob("qgen-*"))
        for compiler in compilers:
            with pytest.raises(ProcessLookupError):
                os.kill(compiler, 0)
    assert not [
        path for path in (folder / "kernels").iterdir() if path.suffix != ".bin" or is_library(path.read_bytes())
    ]
    assert output_of(start(CALL + "call()")) == ""


def test_a_hung_compiler_times_out(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", slow_compiler(tmp_path))
    cxx.find_compiler()
    monkeypatch.setattr(cxx, "TIMEOUT_S", 0.2)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(qgen.QgenError, match=r"timed out after 0\.2 s"):
        cxx.build_library("empty", "", Target("avx2"))


@pytest.mark.parametrize("on_sigterm", ["'rm scratch; exit'", "''"])
def test_a_stopped_compiler_may_clean_up_but_not_stay(folder, tmp_path, monkeypatch, on_sigterm):
    script, scratch = tmp_path / "tidy", tmp_path / "scratch"
    script.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec echo tidy\ncd {tmp_path}\ntrap {on_sigterm} TERM\n'
        "echo $$ > pid\n: > scratch\nsleep 60 &\nwait\n"
    )
    script.chmod(0o700)
    monkeypatch.setenv("CXX", str(script))
    with cxx.building("empty", "", Target("avx2")):
        deadline = time.monotonic() + 30
        while not scratch.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert scratch.exists() == (on_sigterm == "''")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_failed_compile_keeps_its_source(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(qgen.QgenError, match="the source is kept in") as caught:
        cxx.build_library("broken", "not C++", host.host_target())
    assert Path(str(caught.value).splitlines()[0].split()[-1]).read_text() == "not C++"


@pytest.mark.parametrize(
    ("hidden", "backend", "advice"),
    [("ziglang", "cpu", "apt install g++"), ("cuda", "sim", 'pip install ".[cuda13]"'), ("cupy", "cuda", ".[cuda13]")],
)
def test_a_missing_tool_names_its_install_command(folder, monkeypatch, hidden, backend, advice):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    attempt = (
        f"try: qgen.attention(ones, ones, ones, backend={backend!r})\nexcept qgen.QgenError as error: print(error)"
    )
    assert advice in output_of(start(f"import sys; sys.modules[{hidden!r}] = None\n{CALL}{attempt}"))


def test_importing_loads_nothing_heavy():
    code = "import sys, qgen; print(*{'torch', 'cupy', 'cuda', 'qgen.sim', 'typer'} & sys.modules.keys())"
    assert output_of(start(code)) == "\n"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_costs_a_warning(folder, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)):
        assert store.fetch(("key",), lambda: b"built") == b"built"
    assert not list((folder / "kernels").iterdir())


def test_a_folder_that_cannot_be_made_costs_a_warning(folder):
    folder.write_text("a file")
    assert "cannot create" in output_of(start(CALL + "call()"))


@pytest.mark.parametrize("level", [".", "kernels"])
def test_what_other_users_could_have_written_is_not_loaded(folder, level):
    store.fetch(("key",), lambda: b"planted")
    assert store.fetch(("key",), lambda: b"built") == b"planted"
    (folder / level).chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert store.fetch(("key",), lambda: b"built") == b"built"


def test_the_store_keeps_to_its_limit_and_drops_the_oldest(folder, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_MAX_MB", "1")
    for age, key in enumerate("abc"):
        store.fetch((key,), lambda: bytes(400_000))
        os.utime(store.entries()[-1][0], (age, age))
    assert len(store.entries()) == 2
    assert [len(store.fetch((key,), lambda: b"")) for key in "cba"] == [400_000, 400_000, 0]


def test_calls_from_many_threads():
    cases = [make_qkv(lengths=(1 + 20 * (seed % 2), 2000), seed=seed) for seed in range(8)]
    expected, together = [qgen.attention(*case) for case in cases], threading.Barrier(8)

    def work(index):
        together.wait()
        return all(np.array_equal(qgen.attention(*cases[index]), expected[index]) for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_forked_child_of_a_busy_parent(monkeypatch):
    monkeypatch.setenv("QGEN_NUM_THREADS", "3")
    code = """
import os, threading
ones = np.ones((1, 2, 30000, 16), "f4")
call()
threading.Thread(target=lambda: [call() for _ in range(10**6)], daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        call(), os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
os._exit(0)
"""
    output_of(start(CALL + code))


def test_a_hundred_thousand_calls_leak_nothing():
    code = """
import resource, sys, threading
small = ones[:, :, :2]
def calls(count):
    for i in range(count):
        qgen.attention(small[:, :, :1], small, small, scale=1.0 if i % 10 else np.random.random())
    for _ in range(count // 500):
        (thread := threading.Thread(target=call)).start(), thread.join()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
before = calls(10_000)
print(calls(100_000) - before)
"""
    assert int(output_of(start(CALL + code))) < 1 << 20


def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.setenv("QGEN_NUM_THREADS", "many")
    with pytest.raises(qgen.QgenError, match="QGEN_NUM_THREADS is 'many'"):
        qgen.attention(*make_qkv())
