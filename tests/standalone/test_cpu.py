"""The CPU's standalone files, built by their own commands and linked with the caller in docs/standalone.md."""

import ctypes
import platform
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import qgen
from qgen.ir.target import Target
from qgen.runtime import host
from tests.standalone.caller import Function, Rows, assert_right, build_command, emit, ints, members_of, run
from tests.support import make_qkv, normal, to_pages

pytestmark = [pytest.mark.native, pytest.mark.skipif(not shutil.which("c++"), reason="needs the system's compiler")]
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
PAGE = (Path(__file__).parents[2] / "docs/standalone.md").read_text()


def link(folder, *files):
    run(["cc", "-shared", *files, "-pthread", "-lm", "-o", "program.so"], folder)
    return ctypes.CDLL(str(folder / "program.so"))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """The library, and its two standalone functions."""
    folder = tmp_path_factory.mktemp("standalone")
    paths = [emit(folder, *found) for found in re.findall(r"^qgen emit --standalone --name (\w+) (.*) -o", PAGE, re.M)]
    for path in paths:
        run(build_command(path), folder)
        exported = run(["nm", "-g", "--defined-only", f"{path.stem}.o"], folder).splitlines()
        assert [line.split()[-1].lstrip("_") for line in exported] == [path.stem]
    (folder / "caller.c").write_text(re.search(r"```c\n(.*?)```", PAGE, re.DOTALL)[1])
    run(["cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fPIC", "-c", "caller.c"], folder)
    library = link(folder, "caller.o", *(f"{path.stem}.o" for path in paths))
    library.step.restype = library.prompt.restype = ctypes.c_char_p
    return library, *(Function(library, path) for path in paths)


def paged_call(queries=1):
    q, k, v = make_qkv(batch=3, heads=(8, 2), lengths=(queries, 1600))
    k, v, table = to_pages(k, v, 16)
    return q, k, v, {"page_table": table, "seq_lens": ints(1600, 37, 0), "causal": True}


def test_the_documented_caller(program):
    def address(array):
        return ctypes.c_void_p(array.ctypes.data)

    q, k, v, options = paged_call()
    out, table = np.full_like(q, np.nan), options["page_table"]
    parts = [(ctypes.c_void_p * 3)(*map(address, (x.codes, x.scales, x.biases))) for x in (k, v)]
    arrays = address(q), *parts, *map(address, (table, options["seq_lens"], out))
    assert program[0].step(3, k.shape[0], table.shape[1], *arrays) == b"QGEN_OK"
    assert_right(out, None, q, k, v, **options)
    assert program[0].step(3, 5, table.shape[1], *arrays) == b"QGEN_BAD_INDICES"

    q, k, v = make_qkv(k="q8_0", heads=(8, 2), lengths=(150, 150))
    out = np.full_like(q, np.nan)
    assert program[0].prompt(150, *map(address, (q, k.codes, v.codes, out))) == b"QGEN_OK"
    assert_right(out, None, q, k, v, causal=True)


def test_options_and_strides(program):
    _, step, prompt = program

    def check(function, q, k, v, dense=False, **options):
        members, out, lse = members_of(q, k, v, **options)
        if dense:
            members |= {name: Rows(members[name].ctypes.data) for name in ("q", "out", "lse")}
        assert function(members, 3) == "QGEN_OK"
        assert_right(out, lse, q, k, v, **options)

    q, k, v, options = paged_call(queries=4)
    check(step, q[:, ::-1], k, v, **options, kv_start=ints(700, 3, 0), sinks=normal(1, 8), scale=-0.2)
    check(step, q, k, v, **options, q_offset=np.array([900, 20, 0]), kv_offset=np.array([5, -3, 0]))
    packed = {"cu_seqlens_q": ints(0, 4, 5, 7), "max_query_len": 4}
    check(step, normal(2, (9, 8, 64), "float16"), k, v, dense=True, **options, **packed)

    q, k, v = make_qkv(k="q8_0", batch=2, heads=(8, 2), lengths=(21, 90))
    k = qgen.QTensor("q8_0", k.codes.swapaxes(1, 2).copy().swapaxes(1, 2), tensor_scale=0.5)
    v = qgen.QTensor("q8_0", v.codes, tensor_scale=np.float32([2, 3]))
    check(prompt, q, k, v, causal=True, q_offset=0, kv_offset=-7)
    check(prompt, q[:, :, :1], k, v, causal=True)
    check(prompt, normal(3, (40, 8, 64), "float16"), k, v, causal=True, cu_seqlens_q=ints(0, 1, 38))


def test_bad_arguments_are_named_and_nothing_is_written(program):
    q, k, v, options = paged_call()
    members, out, lse = members_of(q, k, v, **options)
    faults = {
        "NULL_POINTER": [{name: None} for name in ("q", "out", "k_biases", "v_codes", "page_table", "seq_lens")],
        "BAD_SIZE": [
            {"batch": -1}, {"batch": 2**32 + 3}, {"batch": 2**29}, {"kv_heads": 0}, {"page_size": 0},
            {"max_pages": 2**27}, {"q": Rows(q.ctypes.data, (-(2**63), 0, 0))},
        ],
        "TOO_MANY_QUERIES": [{"q_len": 5}, {"q_len": 5, "cu_seqlens_q": ints(0, 1, 2, 3)}],
        "BAD_OPTION": [
            {"scale": 0}, {"scale": np.nan}, {"scale": np.inf}, {"k_tensor_scale": -1}, {"kv_offset": 2**61},
            {"q_offset": 5}, {"max_query_len": -1}, {"q_len": 2, "max_query_len": 1},
            {"k_head_scales": np.float32([1, 0])}, {"v_head_scales": np.float32([-1, 1])},
            {"v_head_scales": np.float32([1, np.nan])},
        ],
        "OVERLAP": [{"q": out}, {"lse": out}, {"out": Rows(out.ctypes.data, (1024, 64, 0))}, {"sinks": lse}],
        "BAD_INDICES": [{"seq_lens": ints(1601, 1, 1)}, {"pages": 7}, {"kv_start": ints(0, -1, 0)}],
        "OK": [{"batch": 0}, {"q_len": 0, "q": None, "out": None}],
    }  # fmt: skip
    for status, changes in faults.items():
        assert [program[1](members | change, 2) for change in changes] == [f"QGEN_{status}"] * len(changes)
    assert program[1](members, 0) == "QGEN_BAD_SIZE"
    assert np.isnan(out).all() and np.isnan(lse).all()


@x86_only
def test_flags_that_would_break_it_stop_the_build(tmp_path):
    command = build_command(emit(tmp_path, "attend", "--target avx2"))
    for flag, message in [("-ffast-math", "IEEE"), ("-ffinite-math-only", "IEEE"), ("-mno-avx2", "with -mavx2")]:
        done = subprocess.run([*command, flag, "-E"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode and message in done.stderr


@pytest.mark.slow
@x86_only
def test_it_gives_gcc_the_flags_that_no_macro_shows(tmp_path):
    path = emit(tmp_path, "attend", "--target avx2")
    command = ["g++", *build_command(path)[1:], "-S", "-o-"]
    breaking = "-fstrict-aliasing", "-fdelete-null-pointer-checks"

    def instructions(*flags):
        return Counter(re.findall(r"^\t[a-z].*", re.sub(r"\.L\w+", "", run([*command, *flags], tmp_path)), re.M))

    documented = instructions()
    assert (instructions(*breaking) - documented).total() < 10  # The pragma does not reach a lambda's thunk.
    path.write_text(re.sub("#pragma GCC optimize.*", "", path.read_text()))
    assert (instructions(*breaking) - documented).total() > 100


@pytest.mark.slow
@x86_only
def test_a_window_and_a_softcap_where_the_cpu_has_the_instructions(tmp_path):
    target = "avx512+vnni+vbmi+bf16"
    path = emit(tmp_path, "attend", f"--target {target} --head-dim 64 --window 1 --softcap 1")
    run(build_command(path), tmp_path)
    q, k, v = make_qkv()
    members, out, lse = members_of(q, k, v, window=20, softcap=1.5)
    status = Function(link(tmp_path, "attend.o"), path)(members, 1)
    assert status == ("QGEN_OK" if host.can_run(Target.parse(target)) else "QGEN_CANNOT_RUN")
    if status == "QGEN_OK":
        assert_right(out, lse, q, k, v, window=20, softcap=1.5)
