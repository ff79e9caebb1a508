"""A copied cache folder serves a machine that has no compiler."""

import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import qgen
from qgen import store
from qgen.codegen.attention import every_module, plan_attention, typical_problem
from qgen.codegen.variant import variant_of
from qgen.errors import BackendUnavailableError
from qgen.ir.target import Target
from qgen.runtime import cxx, host, nvrtc
from tests.support import needs_nvrtc

pytestmark = pytest.mark.native

START = """
import hashlib, sys, numpy as np, qgen
x = np.random.default_rng(0).standard_normal((2, 2, 300, 64)).astype("f2")
def show(*arrays): print(hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest())
"""
ATTENTION = """
for queries in (1, 2, 16, 17, 300):
    show(qgen.attention(x[:, :, :queries], x, x))
    show(*qgen.attention(x[:1, :, :queries], x[:1], x[:1], return_weights="sum"))
"""
# What the process has loaded must be stored again.
BUILD = """
kernel = qgen.compile(qgen.AttentionSpec(head_dim=64))
for path, _ in qgen.store.entries():
    if b"ELF" in path.read_bytes()[:60]: path.unlink()
print(kernel.build_all())
"""
OTHERS = """
show(qgen.dequantize(pool := qgen.quantize(x, "q8_0")))
qgen.write_kv(x[0, :, :3].swapaxes(0, 1), x[1, :, :3].swapaxes(0, 1), pool, qgen.quantize(x, "q8_0"), [5, 6, 7])
out, lse = qgen.attention(x[:, :, :1], x, x, return_lse=True)
show(pool.codes, *qgen.merge([out, out], [lse, lse]))
cache = qgen.KVCache("4bit", 2, 2, 64)
cache.append(x, x)
show(cache.attend(x[:, :, :1], x[:, :, :1], x[:, :, :1]))
"""


def output_of(code, **environment):
    command = [sys.executable, "-W", "error", "-c", START + code]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, cwd="/")
    assert result.returncode == 0, result.stderr
    return result.stdout


def deployed(folder, code):
    """With the cache and qgen itself in other places, and nothing to compile with."""
    cache, package = folder / "copy", folder / "site"
    shutil.copytree(store.cache_dir(), cache)
    shutil.copytree(Path(qgen.__file__).parent, package / "qgen")
    for path in (*cache.rglob("*"), cache):
        path.chmod(0o555)
    before = set(cache.rglob("*"))
    code = "sys.modules['ziglang'] = None\n" + code
    output = output_of(code, QGEN_CACHE_DIR=str(cache), PYTHONPATH=str(package), PATH="", CXX="")
    assert set(cache.rglob("*")) == before
    return output


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(qgen.__file__).parents[1]))
    monkeypatch.delenv("CXX", raising=False)
    return tmp_path


def test_a_spec_that_was_built_ahead_serves_any_call(folder):
    assert output_of(BUILD) == "4\n"
    assert deployed(folder, ATTENTION) == output_of(ATTENTION)


@pytest.mark.slow
def test_calls_that_ran_elsewhere_are_served(folder):
    expected = output_of(OTHERS)
    assert deployed(folder, OTHERS) == expected


def test_the_flags_of_cxx_are_part_of_the_key_and_a_miss_is_explained(folder, monkeypatch):
    def build(command):
        monkeypatch.setenv("CXX", command)
        return cxx.build_library("tiny", "int answer = ANSWER;", host.host_target())

    compiler = " ".join(cxx.find_compiler().command)
    one, two = build(f"{compiler} -DANSWER=1"), build(f"{compiler} -DANSWER=2")
    assert one != two and (build("absent -DANSWER=1"), build("absent -DANSWER=2")) == (one, two)
    with pytest.raises(BackendUnavailableError, match=r"lacks this call's tiny kernel for .*`qgen compile`"):
        build("absent -DANSWER=3")


@needs_nvrtc
def test_stored_cuda_needs_no_nvrtc(folder, monkeypatch):
    source, target = 'extern "C" __global__ void empty() {}', Target("sm_90")
    built = nvrtc.compile_ptx(source, target), nvrtc.compile_cubin(source, target)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert (nvrtc.compile_ptx(source, target), nvrtc.compile_cubin(source, target)) == built
    with pytest.raises(BackendUnavailableError, match="lacks this call's empty kernel for sm_80"):
        nvrtc.compile_ptx(source, Target("sm_80"), "empty")


@pytest.mark.parametrize("arch", ["avx2", pytest.param("sm_75", marks=pytest.mark.slow), "sm_90"])
@pytest.mark.parametrize(
    "fields", [{}, {"gqa": 3, "k_format": "affine4_g64", "paged": True}, {"batch_invariant": True, "gqa": 32}]
)
def test_no_problem_takes_a_kernel_that_is_not_listed(arch, fields):
    variant, target, draw = variant_of(qgen.AttentionSpec(head_dim=64, **fields)), Target(arch), random.Random(0)
    listed, taken = {module.source for module in every_module(variant, target)}, set()
    for _ in range(1000):
        names = "batch", "kv_heads", "q_len", "kv_len", "processors", "max_query_len"
        sizes = {name: int(2 ** draw.uniform(0, draw.choice((5, 14)))) for name in names}
        problem = replace(typical_problem(variant, "decode"), **sizes, ragged=draw.random() < 0.5)
        if not problem.ragged:
            problem.weights = draw.choice((None, "all", "last", "sum"))
        if not problem.ragged or draw.random() < 0.5:
            problem.max_query_len = None
        taken |= {launch.module.source for launch in plan_attention(variant, problem, target).launches}
    assert taken == listed
