"""`qgen doctor`."""

import contextlib
import ctypes
import importlib.metadata
import platform
import shlex
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import qgen
from qgen import store
from qgen.arrays.gpu import import_cupy
from qgen.cli.output import AsJson, print_json, print_table
from qgen.errors import BackendUnavailableError, QgenError
from qgen.ir import validate
from qgen.reference.accuracy import BOUNDS, relative_error
from qgen.runtime import cuda, cxx, host, nvrtc
from qgen.runtime.select import backend_named

Version = tuple[int, int]
_CUPY_PACKAGES = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
_OTHER_PACKAGES = ("numpy", "torch", "transformers")
_BACKENDS = ("cpu", "sim", "cuda")


class _Failure(NamedTuple):
    reason: str
    is_absent: bool = False  # A tool or a device is missing, which is no fault.


def doctor(
    require: Annotated[
        list[str] | None, typer.Option(help="A back end that must work: cpu, sim or cuda. It may be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is installed, try each back end, and name any mismatch between CuPy, NVRTC and the driver.

    It exits with 1 if a back end is there but fails, or if a required one is absent.
    """
    required = require or []
    for name in required:
        validate.one_of("--require", name, _BACKENDS)
    cupy_packages, driver = _installed(_CUPY_PACKAGES), _driver_version()
    cupy_cuda, cupy_nvrtc = _cupy_versions()
    found = {
        "qgen": qgen.__version__,
        "python": platform.python_version(),
        **_installed(_OTHER_PACKAGES),
        "cpu": _if_found(lambda: f"{host.cpu_name()}, {host.host_target()}, {host.thread_count()} threads"),
        "compiler": _if_found(lambda: f"{shlex.join(cxx.find_compiler().command)}: {cxx.find_compiler().version}"),
        "nvrtc": _if_found(lambda: _dotted(nvrtc.version())),
        "cupy": ", ".join(f"{name} {version}" for name, version in cupy_packages.items()) or None,
        "driver": driver and f"CUDA {_dotted(driver)}",
        "gpu": _if_found(lambda: cuda.cuda_backend(None).device_name),
        "cache": _if_found(lambda: str(store.cache_dir())),
    }
    problems = mismatches(list(cupy_packages), cupy_cuda, cupy_nvrtc, driver)
    if not as_json:
        print_table(("part", "found"), ((name, text or "none") for name, text in found.items()), text_columns=2)
        print("", *(f"mismatch: {problem}" for problem in problems), sep="\n")
    backends, failed = {}, []
    for name in _BACKENDS:
        failure = _try(name)
        backends[name] = {"works": not failure, "reason": failure and failure.reason}
        if failure and (name in required or not failure.is_absent):
            failed.append(name)
        if not as_json:  # It is printed at once, since the next back end may hang.
            print(f"{name}: {failure.reason if failure else 'works'}", flush=True)
    if as_json:
        print_json({"found": found, "backends": backends, "mismatches": problems})
    if failed:
        typer.echo(f"qgen: these back ends do not work: {', '.join(failed)}", err=True)
        raise typer.Exit(1)


def mismatches(
    cupy_packages: list[str], cupy: Version | None, loaded_nvrtc: Version | None, driver: Version | None
) -> list[str]:
    """Versions are CUDA's: what CuPy was built for, the NVRTC that it loads, and the newest that the driver runs."""
    found = []
    if len(cupy_packages) > 1:
        found.append(f"{' and '.join(cupy_packages)} overwrite each other; pip uninstall all, then install one")
    if cupy and loaded_nvrtc and loaded_nvrtc[0] != cupy[0]:
        stray = "nvidia-cuda-nvrtc" + ("-cu12" if loaded_nvrtc[0] == 12 else "")
        found.append(
            f"CuPy is built for CUDA {cupy[0]} but loads NVRTC {_dotted(loaded_nvrtc)}; "
            f'pip uninstall {stray}, then pip install ".[cuda{cupy[0]}]"'
        )
    for part, version in (("CuPy", cupy), ("NVRTC", loaded_nvrtc)):
        if driver and version and version[0] > driver[0]:
            other = f', or uninstall {part} and pip install ".[cuda12]"' if driver[0] == 12 else ""
            found.append(f"{part} needs CUDA {version[0]} but the driver runs {_dotted(driver)}; update it{other}")
    return found


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _split(number: int) -> Version:
    return number // 1000, number % 1000 // 10


def _installed(packages: tuple[str, ...]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _if_found(describe: Callable[[], str]) -> str | None:
    try:
        return describe()
    except QgenError:
        return None


def _driver_version() -> Version | None:
    """From the driver itself, since CuPy may be what is missing."""
    number = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return _split(number.value) if number.value else None


def _cupy_versions() -> tuple[Version | None, Version | None]:
    built_for = loaded_nvrtc = None
    with contextlib.suppress(RuntimeError, OSError):
        cupy = import_cupy()
        built_for = _split(cupy.cuda.driver.get_build_version())
        loaded_nvrtc = cupy.cuda.nvrtc.getVersion()
    return built_for, loaded_nvrtc


def _try(name: str) -> _Failure | None:
    """Why a small attention call fails on that back end, if it does."""
    inputs: Any = np.random.default_rng(0).standard_normal((3, 1, 1, 3, 32)).astype(np.float16)
    expected = qgen.reference.attention(*inputs)
    try:
        backend_named(name)
        out = qgen.attention(*(import_cupy().asarray(inputs) if name == "cuda" else inputs), backend=name)
        error = relative_error(out.get() if name == "cuda" else out, expected)
    except (QgenError, RuntimeError) as failure:
        return _Failure(str(failure), is_absent=isinstance(failure, BackendUnavailableError))
    return None if error <= BOUNDS["float16"] else _Failure(f"gives a wrong result, with relative error {error:.2g}")
