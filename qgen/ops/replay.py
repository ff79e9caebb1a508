"""Repeats a CPU call on other arrays of the same kind, skipping the checks and planning that it has already passed.

That work takes many times as long as a small kernel. What the arrays hold is not part of a call's fingerprint: the
kernel checks lengths and page numbers itself, before it writes anything.
"""

import sys
from array import array
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from qgen.arrays.libraries import numpy_address
from qgen.arrays.qtensor import QTensor
from qgen.arrays.view import View
from qgen.codegen.plan import Plan
from qgen.codegen.signature import Value
from qgen.runtime import host, tunings
from qgen.runtime.backend import Backend
from qgen.runtime.cpu import CpuBackend, Entry, Run, recorded_runs, thread_pool

Record = Callable[[Backend, Plan, Mapping[str, Value]], None]

_MOST_REMEMBERED = 256
_SCALARS = frozenset({bool, int, float, str})
_RESULTS = ("out", "lse", "weights")
_FIELD_OF = {"k": "k_codes", "v": "v_codes", "q_offset": "q_offsets", "kv_offset": "kv_offsets"}


def _describe(value: Any, arrays: list[Any], addresses: list[int]) -> Hashable:
    """All that checks and plans can see of an argument, or None if that cannot be told cheaply."""
    kind = type(value)
    if kind is np.ndarray:
        arrays.append(value)
        addresses.append(numpy_address(value))
        return (value.shape, value.strides, value.dtype) if value.ndim else None
    if kind in _SCALARS:
        return kind.__name__, value
    if kind is QTensor:
        parts = [_describe(part, arrays, addresses) for part in value._arrays.values()]
        return None if None in parts else (value._format, value._tensor_scale, *parts)
    torch = sys.modules.get("torch")
    if torch is None or kind is not torch.Tensor or not value.is_cpu or value.requires_grad or value.is_neg():
        return None
    if value.layout is not torch.strided or value.is_nested or not value.ndim:
        return None
    arrays.append(value)
    addresses.append(value.data_ptr())
    return value.shape, value.stride(), value.dtype


class Launches:
    """Packed arguments in which only some arrays' addresses are still open."""

    def __init__(self) -> None:
        self._pool = thread_pool()
        self._launches: list[tuple[Entry, array[int], list[tuple[int, int]]]] = []

    def add(self, run: Run, open_fields: Mapping[str, int]) -> None:
        """`open_fields` says which of the addresses each takes."""
        for launch in run.plan.launches:
            signature = launch.module.signature
            slots = [(signature.offsets[field] // 8, index) for field, index in open_fields.items()]
            words = array("Q", signature.pack(run.values, launch.scalars))
            self._launches.append((run.backend.entry(launch.module, launch.entry), words, slots))

    def run(self, addresses: list[int]) -> bool:
        threads = host.thread_count()
        for entry, template, slots in self._launches:
            words = template[:]
            for slot, index in slots:
                words[slot] = addresses[index]
            if entry(words.tobytes(), self._pool, threads):
                return False
        return True


class Replay:
    """`fields` name the call's arrays in Args, and `new` those that it allocates."""

    def __init__(self, run: Run, fields: list[str], new: dict[str, View]) -> None:
        self._makers = [maker(view) for view in new.values()]
        self._launches = Launches()
        self._launches.add(run, {field: index for index, field in enumerate((*fields, *new))})
        self._out = fields.index("out") if "out" in fields else None
        views = [view for field in fields if isinstance(view := run.values[field], View)]
        self._reaches = [[end - view.address for end in view.extent] for view in views]

    def __call__(self, arrays: list[Any], addresses: list[int]) -> Any:
        """The call's result, or None if it must go the long way after all."""
        if self._out is None:
            results = []
        elif self._is_writable(self._out, arrays, addresses):
            results = [arrays[self._out]]
        else:
            return None
        for make, address_of in self._makers:
            results.append(result := make())
            addresses.append(address_of(result))
        if not self._launches.run(addresses):
            return None
        return results[0] if len(results) == 1 else tuple(results)

    def _is_writable(self, out: int, arrays: list[Any], addresses: list[int]) -> bool:
        if type(arrays[out]) is np.ndarray and not arrays[out].flags.writeable:
            return False
        extents = [(at + low, at + high) for at, (low, high) in zip(addresses, self._reaches, strict=True)]
        begin, end = extents.pop(out)
        return not any(low < end and begin < high for low, high in extents)


def maker(view: View) -> tuple[Callable[[], Any], Callable[[Any], int]]:
    """How to allocate another such array, and to find its address."""
    model = view.array
    if isinstance(model, np.ndarray):
        return partial(np.empty, model.shape, model.dtype), numpy_address
    return partial(sys.modules["torch"].empty, model.shape, dtype=model.dtype, device="cpu"), type(model).data_ptr


class Replays:
    """Calls by their fingerprints. Arguments go by name."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Replay] = {}

    def attempt(self, arguments: Mapping[str, Any]) -> Any:
        """The call's result, or None if no call like it has been recorded."""
        arrays: list[Any] = []
        addresses: list[int] = []
        replay = self._known.get(fingerprint_of(arguments, arrays, addresses))
        return replay(arrays, addresses) if replay and recorded_runs.get() is None else None

    def record(self, arguments: Mapping[str, Any], backend: Backend, plan: Plan, values: Mapping[str, Value]) -> None:
        """Takes note of a call that has run on the CPU, unless it needed a copy of some array."""
        arrays: list[Any] = []
        fingerprint = fingerprint_of(arguments, arrays, [])
        if fingerprint is None or not isinstance(backend, CpuBackend):
            return
        fields: list[str] = []
        for name, value in arguments.items():
            if isinstance(value, QTensor):
                fields += [f"{name}_{part}" for part in value._arrays]
            elif value is not None and type(value) not in _SCALARS:
                fields.append(_FIELD_OF.get(name, name))
        views = {name: view for name, view in values.items() if isinstance(view, View)}
        if all(views[field].array is given for field, given in zip(fields, arrays, strict=True)):
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            new = {name: views[name] for name in _RESULTS if name in views and name not in fields}
            self._known[fingerprint] = Replay(Run(backend, plan, values), fields, new)


def fingerprint_of(arguments: Mapping[str, Any], arrays: list[Any], addresses: list[int]) -> Hashable:
    parts: list[Hashable] = [tunings.Generation.number]
    for name, value in arguments.items():
        if value is not None:
            description = _describe(value, arrays, addresses)
            if description is None:
                return None
            parts += name, description
    parts.append(len(arguments))  # None is not the default of every argument
    return tuple(parts)
