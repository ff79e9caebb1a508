"""The `cpu` back end: generated C++, called through ctypes."""

import contextlib
import ctypes
import tempfile
import weakref
from collections.abc import Iterable, Sequence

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

_pools: dict[str, ctypes.CDLL] = {}  # The process has one.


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


def _build(modules: Sequence[Module], target: Target, with_pool: bool) -> list[bytes]:
    """The libraries of `modules`, after the pool's if that is wanted. Their compilers all run at once."""
    with contextlib.ExitStack() as stack:
        waits = [
            stack.enter_context(cxx.building(each.name, each.source, target, each.exact, each.units))
            for each in modules
        ]
        if with_pool:
            common = Target("neon" if target.arch == "neon" else "avx2")  # One build serves every x86 CPU.
            waits.insert(0, stack.enter_context(cxx.building("pool", render("cpu/pool.cpp", target=common), common)))
        return [wait() for wait in waits]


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
        self._load_all([module])
        return self._libraries[module]

    def _load_all(self, modules: Iterable[Module]) -> None:
        """No kernel runs without the pool, so it comes with the first, and a cache that has one has both."""
        missing = [module for module in dict.fromkeys(modules) if module not in self._libraries]
        lacks_pool = not _pools
        libraries = map(open_library, _build(missing, self.target, lacks_pool))
        if lacks_pool:  # Threads that race here may each load a copy, but only the first is ever started.
            _pools.setdefault("pool", next(libraries))
        for module, library in zip(missing, libraries, strict=True):
            self._libraries.setdefault(module, library)

    def store(self, module: Module) -> None:
        _build([module], self.target, with_pool=True)

    def launcher(self, plan: Plan, fields: Sequence[str], processors: int) -> Launcher:
        self._load_all(each.module for each in plan.launches)
        launches = (_Launch * (len(plan.launches) + 1))()  # One with no kernel ends the list.
        for at, each in enumerate(plan.launches):
            kernel = ctypes.cast(getattr(self._libraries[each.module], each.entry), ctypes.c_void_p)
            scalars = each.module.signature.pack_launch(each.scalars)
            launches[at] = _Launch(kernel, scalars, len(scalars), processors)
        run = _pools["pool"].qgen_run

        def launch(args: bytes, views: Sequence[View], like: View) -> Outcome:
            status: int = run(launches, args, len(args))
            if status == _OUT_OF_MEMORY:
                raise MemoryError(f"the {plan.main.module.name} kernel could not allocate its scratch memory")
            return REFUSED if status else DONE

        return launch
