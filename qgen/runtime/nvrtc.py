"""NVRTC, for the PTX that the simulator runs and the cubins that show a kernel builds. It needs no GPU."""

import re
from functools import cache
from typing import Any

from qgen import store
from qgen.arrays import gpu
from qgen.errors import BackendUnavailableError
from qgen.ir.target import Target
from qgen.runtime.diagnostics import compile_failure, explained_miss, logged_compile

# What CuPy adds to every compile, so that the simulator sees the code that a GPU would run.
CUPY_OPTIONS = ("-ftz=true", "--std=c++17", "--device-as-default-execution-space")
INSTALL = f"{gpu.INSTALL}; it needs Linux but no GPU"


def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # This loads the library itself.
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendUnavailableError(f"compiling CUDA needs NVRTC, which cannot be loaded; run: {INSTALL}") from error
    return nvrtc


def version() -> tuple[int, int]:
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


@cache
def _supported() -> frozenset[int]:
    return frozenset(_bindings().nvrtcGetSupportedArchs()[1])


def compile_ptx(source: str, target: Target, name: str = "kernel") -> str:
    return _compile(name, source, target, "PTX").rstrip(b"\0").decode()


def compile_cubin(source: str, target: Target, name: str = "kernel") -> bytes:
    return _compile(name, source, target, "CUBIN")


def ptxas_report(source: str, target: Target, name: str = "kernel") -> str:
    """What ptxas says of each kernel: its registers, spills and static shared memory."""
    return _compile(name, source, target, "ProgramLog").rstrip(b"\0").decode()


def _compile(name: str, source: str, target: Target, wanted: str) -> bytes:
    if wanted == "PTX":
        options, products = [f"-arch={target.arch.replace('sm_', 'compute_')}"], ["PTX"]
    else:
        options, products = [f"-arch={target.arch}", "--ptxas-options=-v"], ["CUBIN", "ProgramLog"]
    options += CUPY_OPTIONS

    @cache
    def build() -> dict[str, bytes]:
        nvrtc = _bindings()
        if target.capability not in _supported():
            raise BackendUnavailableError(f"NVRTC {version()} is too old for {target}; run: {INSTALL}")
        with logged_compile(name, target):
            _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], [])
            try:
                (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
                if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                    log = _product(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                    raise compile_failure(f"NVRTC failed on the {name} kernel for {target}", source, ".cu", log)
                return {product: _product(nvrtc, program, product) for product in products}
            finally:
                nvrtc.nvrtcDestroyProgram(program)

    def stored(product: str) -> bytes:
        return store.fetch((source, *options, product), lambda: build()[product], lambda: f"nvrtc {version()}")

    with explained_miss(name, target):
        built = {product: stored(product) for product in products}
    # Where ptxas serialises wgmma or ignores setmaxnreg, it says so only in an `info` line.
    if objections := re.findall(r".*\(C75\d\d\).*", built.get("ProgramLog", b"").decode(errors="replace")):
        raise compile_failure(f"ptxas objects to the {name} kernel for {target}", source, ".cu", "\n".join(objections))
    return built[wanted]


def _product(nvrtc: Any, program: Any, product: str) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{product}Size")(program)
    buffer = bytearray(size)
    getattr(nvrtc, f"nvrtcGet{product}")(program, buffer)
    return bytes(buffer)
