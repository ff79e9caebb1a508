"""The `cpu` back end: generated C++, called through ctypes."""

import ctypes
import tempfile
import weakref
from collections.abc import Sequence

from qgen import store
from qgen.arrays.view import View
from qgen.codegen.plan import Module, Plan
from qgen.codegen.render import render
from qgen.errors import ArgumentError, BackendUnavailableError
from qgen.ir import rounding
from qgen.ir.target import Target
from qgen.runtime import cxx, host
from qgen.runtime.backend import DONE, REFUSED, Backend, Launcher, Outcome

_OUT_OF_MEMORY = 1  # This is a Status of cpu/pool.h.

_pools: dict[str, ctypes.CDLL] = {}


class _Launch(ctypes.Structure):
    """`Launch` of cpu/pool.cpp."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("scalars", ctypes.c_char_p),
        ("scalar_bytes", ctypes.c_int),
        ("threads", ctypes.c_int),
    )


def open_library(binary: bytes) -> ctypes.CDLL:
    """Loads a private copy, so that what was checked is what runs, whatever then happens to the store."""
    failures = []
    for folder in (tempfile.gettempdir, store.cache_dir):  # The temporary folder may be mounted noexec.
        try:
            with tempfile.NamedTemporaryFile(prefix="qgen-", suffix=".so", dir=str(folder())) as file:
                file.write(binary)
                file.flush()
                with rounding.to_nearest():  # Under fast math, compilers link in code that turns on flush-to-zero.
                    return ctypes.CDLL(file.name)
        except OSError as error:
            failures.append(str(error))
    raise BackendUnavailableError(f"cannot load a compiled kernel; point TMPDIR at a folder that allows it: {failures}")


def thread_pool() -> ctypes.CDLL:
    """The process's one pool. Threads that race here may each load a copy, but only the first is ever started."""
    if not _pools:
        _pools.setdefault("pool", open_library(_build_pool()))
    return _pools["pool"]


def _build_pool() -> bytes:
    target = Target("neon" if host.host_target().arch == "neon" else "avx2")  # One build serves every x86 CPU.
    return cxx.build_library("pool", render("cpu/pool.cpp", target=target), target)


class CpuBackend(Backend):
    def __init__(self, name: str, target: Target | None) -> None:
        self.name, self.target = name, target or host.host_target()
        if not host.can_run(self.target):
            raise ArgumentError(f"backend is {name!r}, but this CPU runs {host.host_target()}")
        self._libraries: weakref.WeakKeyDictionary[Module, ctypes.CDLL] = weakref.WeakKeyDictionary()

    @property
    def processors(self) -> int:
        return host.thread_count()

    @property
    def device_name(self) -> str:
        return f"{host.cpu_name()}, {self.target}"

    def load(self, module: Module) -> ctypes.CDLL:
        library = self._libraries.get(module)
        if library is None:
            thread_pool()  # No kernel runs without it, so a cache that has one must have both.
            binary = cxx.build_library(module.name, module.source, self.target, module.exact)
            library = self._libraries[module] = open_library(binary)
        return library

    def store(self, module: Module) -> None:
        _build_pool()
        cxx.build_library(module.name, module.source, self.target, module.exact)

    def launcher(self, plan: Plan, fields: Sequence[str], processors: int) -> Launcher:
        launches = (_Launch * (len(plan.launches) + 1))()  # One with no kernel ends the list.
        for at, each in enumerate(plan.launches):
            kernel = ctypes.cast(getattr(self.load(each.module), each.entry), ctypes.c_void_p)
            scalars = each.module.signature.pack_launch(each.scalars)
            launches[at] = _Launch(kernel, scalars, len(scalars), processors)
        run = thread_pool().qgen_run

        def launch(args: bytes, views: Sequence[View], like: View) -> Outcome:
            status: int = run(launches, args, len(args))
            if status == _OUT_OF_MEMORY:
                raise MemoryError(f"the {plan.main.module.name} kernel could not allocate its scratch memory")
            return REFUSED if status else DONE

        return launch
