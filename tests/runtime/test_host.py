"""What the machine must not change: a compiler's flags, a thread's floating-point mode, a container's quota."""

import contextlib
import ctypes
import platform
import shutil
import sys

import numpy as np
import pytest

import qgen
from qgen import reference, store
from qgen.arrays.tensor_scale import check_tensor_scale
from qgen.formats import catalogue
from qgen.runtime import cgroups, select

pytestmark = pytest.mark.native
on_x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets MXCSR")

MODES = {"flush": 0x8040, "down": 0x2000, "up": 0x4000, "toward zero": 0x6000}
FLAGS = (
    "-ffast-math", "-Ofast", "-ffp-contract=fast -march=native", "-funsafe-math-optimizations",
    "-freciprocal-math -ffinite-math-only -fassociative-math -fno-signed-zeros -fno-trapping-math",
)  # fmt: skip


def environment():
    """glibc's fenv_t, whose last word is MXCSR."""
    ctypes.CDLL(None).fegetenv(words := (ctypes.c_uint32 * 8)())
    return words


@contextlib.contextmanager
def float_mode(bits):
    before, changed = environment(), environment()
    changed[7] |= bits
    ctypes.CDLL(None).fesetenv(changed)
    try:
        yield
    finally:
        ctypes.CDLL(None).fesetenv(before)


@pytest.fixture(scope="module")
def values():
    """Enough rows for several threads, from subnormal to large."""
    random = np.random.default_rng(0)
    return (random.standard_normal((4096, 128)) * 2.0 ** random.integers(-145, 12, (4096, 1))).astype("f4")


def bytes_of(tensor):
    return [part.tobytes() for part in (tensor.codes, tensor.scales, tensor.biases) if part is not None]


@on_x86_linux
@pytest.mark.parametrize(
    "command",
    [
        f"g++ {' '.join(FLAGS)}",
        "gcc -x c++",
        pytest.param("clang++ -Werror -Wl,-O1", marks=pytest.mark.slow),
        *(pytest.param(f"{name} {flags}", marks=pytest.mark.slow) for name in ("g++", "clang++") for flags in FLAGS),
    ],
)
def test_a_compilers_flags_change_no_byte(command, values, tmp_path, monkeypatch, request):
    if not shutil.which(command.split()[0]):
        pytest.skip("needs that compiler")
    expected = bytes_of(reference.quantize(values, "affine4_g64"))
    qgen.quantize(values, "affine4_g64")
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", command)
    select.forget()
    request.addfinalizer(select.forget)
    assert bytes_of(qgen.quantize(values, "affine4_g64")) == expected
    assert len(store.entries()) == 1 and environment()[7] & MODES["flush"] == 0


@on_x86_linux
@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("mode", MODES)
def test_the_callers_float_mode_changes_no_byte(mode, threads, values, monkeypatch):
    monkeypatch.setenv("QGEN_NUM_THREADS", threads)
    expected = bytes_of(reference.quantize(values, "affine4_g64"))
    with float_mode(MODES[mode]):
        packed = qgen.quantize(values, "affine4_g64")
        assert environment()[7] & 0xE040 == MODES[mode]
    assert bytes_of(packed) == expected


@on_x86_linux
@pytest.mark.parametrize("mode", MODES)
def test_the_callers_float_mode_changes_no_constant(mode):
    def constants():
        formats = [catalogue._build.__wrapped__(name) for name in ("affine4_g64", "kvfp4", "mxfp4", "int8")]
        return formats, check_tensor_scale(0.1), check_tensor_scale(0.7)

    with float_mode(MODES[mode]):
        found = constants()
    assert found == constants()


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "root", "files", "expected"),
    [
        ("0::/", "/", {"v2/cpu.max": "150000 100000"}, 2),
        ("0::/a/b", "/", {"v2/a/cpu.max": "300000 100000", "v2/a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", "/", {"v2/a/cpu.max": "300000 100000", "v2/a/b/cpu.max": "5000 10000"}, 1),
        ("0::/a", "/", {"v2/a/cpu.max": "max 100000", "v2/b/cpu.max": "1 1"}, None),
        ("3:cpu,cpuacct:/a/b\n2:cpuset:/c\n0::/", "/", v1("v1/a", 400000) | v1("v1/a/b", -1) | v1("v1/c", 1), 4),
        ("3:cpu:/docker/1f/job", "/docker/1f", v1("v1", 500000) | v1("v1/job", 200000), 2),
        ("3:cpu:/", "/", v1("v1", -1), None),
        ("0::/", "/", {"v2/cpu.max": "1 0"}, None),
        ("nonsense", "/", {}, None),
    ],
)
def test_the_least_quota_on_the_way_to_the_root_binds(tmp_path, groups, root, files, expected):
    mounts = (
        f"37 36 0:33 {root} {tmp_path}/v1 rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
        f"46 36 0:42 {root} {tmp_path}/v2 rw - cgroup2 cgroup2 rw\n"
    )
    for name, text in (files | {"cgroup": groups, "mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.cpu_quota(tmp_path) == expected
