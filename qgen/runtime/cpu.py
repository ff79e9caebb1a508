"""The `cpu` back end: generated C++, called through ctypes."""

import contextlib
import ctypes
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from qgen import store
from qgen.arrays.view import View
from qgen.codegen.plan import Module, Plan
from qgen.codegen.render import render
from qgen.codegen.signature import Value
from qgen.errors import ArgumentError, BackendUnavailableError
from qgen.ir.target import Target
from qgen.runtime import cxx, host
from qgen.runtime.backend import Backend

Entry = Callable[[bytes, ctypes.c_void_p, int], int]  # (Args, the pool, threads) -> the Status of cpu/pool.h
_OUT_OF_MEMORY = 1

_pools: dict[str, ctypes.c_void_p] = {}


class Run(NamedTuple):
    backend: "CpuBackend"
    plan: Plan
    values: Mapping[str, Value]


recorded_runs: ContextVar[list[Run] | None] = ContextVar("recorded_runs", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Run]]:
    """Collects what the CPU runs within the block."""
    runs: list[Run] = []
    token = recorded_runs.set(runs)
    try:
        yield runs
    finally:
        recorded_runs.reset(token)


def open_library(binary: bytes) -> ctypes.CDLL:
    """Loads a private copy, so that what was checked is what runs, whatever then happens to the store."""
    failures = []
    for folder in (None, store.cache_dir()):  # the temporary folder may be mounted noexec
        try:
            with tempfile.NamedTemporaryFile(prefix="qgen-", suffix=".so", dir=folder) as file:
                file.write(binary)
                file.flush()
                return ctypes.CDLL(file.name)
        except OSError as error:
            failures.append(str(error))
    raise BackendUnavailableError(f"cannot load a compiled kernel; point TMPDIR at a folder that allows it: {failures}")


def thread_pool() -> ctypes.c_void_p:
    """The process's one pool. Threads that race here may each load a copy, but only the first is ever started."""
    if not _pools:
        target = host.host_target()
        library = open_library(cxx.build_library("pool", render("cpu/pool.cpp", target=target), target))
        _pools.setdefault("pool", ctypes.c_void_p(ctypes.addressof(ctypes.c_char.in_dll(library, "qgen_pool"))))
    return _pools["pool"]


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
            binary = cxx.build_library(module.name, module.source, self.target, module.exact)
            library = self._libraries[module] = open_library(binary)
        return library

    def entry(self, module: Module, name: str) -> Entry:
        function: Entry = getattr(self.load(module), name)
        return function

    def run(self, plan: Plan, values: Mapping[str, Value], like: View) -> None:
        threads = self.processors
        if (runs := recorded_runs.get()) is not None:
            runs.append(Run(self, plan, values))
        for launch in plan.launches:
            args = launch.module.signature.pack(values, launch.scalars)
            status = self.entry(launch.module, launch.entry)(args, thread_pool(), threads)
            if status == _OUT_OF_MEMORY:
                raise MemoryError(f"the {launch.module.name} kernel could not allocate its scratch memory")
            if status:
                raise ArgumentError("lengths, offsets or the page table changed while the call was reading them")
