"""The `sim` back end: the CUDA launch plan, with each kernel's PTX run by the simulator on host arrays."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from qgen import sim
from qgen.arrays.view import Indirect, View
from qgen.codegen.plan import Launch, Module, Plan
from qgen.ir.cards import CARDS
from qgen.ir.target import Target
from qgen.runtime import nvrtc
from qgen.runtime.backend import DONE, Backend, Launcher, Outcome


class Counted(NamedTuple):
    launch: Launch
    arrays: list[str]  # These fields of Args are in the order in which `counters` lists arrays.
    counters: "sim.Counters"


_counted: ContextVar[list[Counted] | None] = ContextVar("counted", default=None)


@contextlib.contextmanager
def counting() -> Iterator[list[Counted]]:
    """Collects the counters of every simulated launch within the block."""
    launches: list[Counted] = []
    token = _counted.set(launches)
    try:
        yield launches
    finally:
        _counted.reset(token)


class SimulatedBackend(Backend):
    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self._ptx: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()

    @property
    def processors(self) -> int:
        return CARDS[self.target.arch].sms

    @property
    def device_name(self) -> str:
        return f"simulated {self.target}"

    def load(self, module: Module) -> str:
        if module not in self._ptx:
            self._ptx[module] = nvrtc.compile_ptx(module.source, self.target, module.name)
        return self._ptx[module]

    def store(self, module: Module) -> None:
        nvrtc.compile_ptx(module.source, self.target, module.name)

    def launcher(self, plan: Plan, fields: Sequence[str], processors: int) -> Launcher:
        loaded = [(each, self.load(each.module), each.module.signature) for each in plan.launches]

        def launch(args: bytes, views: Sequence[View], like: View) -> Outcome:
            counted = _counted.get()
            if plan.workspace_bytes:  # As floats these bytes are NaN, so reading what no launch has written shows.
                views[-1].numpy().fill(0xFF)
            for each, ptx, signature in loaded:
                memory = [_reachable(view, name in signature.written) for name, view in zip(fields, views, strict=True)]
                memory += [each.numpy() for view in views if isinstance(view, Indirect) for each in view.targets]
                counters = sim.launch(
                    ptx, each.entry, each.grid, each.block, [args + signature.pack_launch(each.scalars)],
                    each.shared_bytes, memory=memory, count=counted is not None,
                )  # fmt: skip
                if counted is not None and counters is not None:
                    counted.append(Counted(each, list(fields), counters))
            return DONE

        return launch


def _reachable(view: View, written: bool) -> np.ndarray[Any, Any]:
    array = view.numpy().view()
    if not written:
        array.flags.writeable = False
    return array
