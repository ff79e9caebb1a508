"""The CPU that this process runs on."""

import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

from qgen.errors import ArgumentError, BackendUnavailableError
from qgen.ir.target import Target
from qgen.runtime import cgroups

MAX_THREADS = 256


@cache
def _cpuinfo() -> dict[str, str]:
    if sys.platform == "darwin":
        keys = ("machdep.cpu.brand_string", "machdep.cpu.features", "machdep.cpu.leaf7_features")
        lines = subprocess.run(["sysctl", "-in", *keys], capture_output=True, text=True, check=False).stdout.split("\n")
        # macOS enables AVX-512 lazily, for each thread, so only AVX2 is taken from it.
        return {"model name": lines[0], "flags": " ".join(lines[1:]).lower().replace("avx512", "")}
    info = {}
    with Path("/proc/cpuinfo").open() as file:
        for line in iter(lambda: file.readline().strip(), ""):  # Only the first CPU's paragraph is read.
            key, _, value = line.partition(":")
            info[key.strip()] = value.strip()
    return info


def cpu_name() -> str:
    return _cpuinfo().get("model name") or platform.machine()


@cache
def host_target() -> Target:
    if sys.platform not in ("linux", "darwin"):
        raise BackendUnavailableError(
            f"the cpu back end runs on Linux and macOS, not {sys.platform}; on Windows use WSL"
        )
    if platform.machine() in ("aarch64", "arm64"):
        return Target("neon")
    flags = set(_cpuinfo().get("flags", "").split())
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags:
        optional = {"vnni": "avx512_vnni", "vbmi": "avx512vbmi", "bf16": "avx512_bf16"}
        return Target("avx512", tuple(feature for feature, flag in optional.items() if flag in flags))
    if {"avx2", "fma", "f16c"} <= flags:
        return Target("avx2")
    raise BackendUnavailableError(f"the cpu back end needs AVX2, AVX-512 or NEON, and this {cpu_name()} has none")


def can_run(target: Target) -> bool:
    host = host_target()
    narrower = target.arch == host.arch or (target.arch, host.arch) == ("avx2", "avx512")
    return narrower and set(target.features) <= set(host.features)


def thread_count() -> int:
    text = os.environ.get("QGEN_NUM_THREADS")
    if not text:
        return _usable_cpus()
    if not text.strip().isdecimal() or len(text) > 9 or not 1 <= int(text) <= MAX_THREADS:
        raise ArgumentError(f"QGEN_NUM_THREADS is {text!r}; it must be a whole number from 1 to {MAX_THREADS}")
    return int(text)


@cache
def _usable_cpus() -> int:
    """The affinity mask's CPUs, or fewer if a container's quota says so."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, cgroups.cpu_quota() or count, MAX_THREADS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_usable_cpus.cache_clear)
