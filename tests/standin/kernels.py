"""Loaded modules and their kernels. CuPy keeps those of its own for good, so they outlive any one `Gpu`."""

import ctypes
import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qgen import sim
from qgen.sim import parser

_handles = itertools.count(0x1000, 16)
modules, functions = {}, {}


@dataclass
class Kernel:
    module: int
    ptx: str
    name: str
    device: int
    dynamic_shared_limit: int | None = None  # None until the caller opts in to more than 48 KB
    registers = 168  # PTX does not say. The simulator gives this many to each thread of three warpgroups.

    @cached_property
    def entry(self):
        return parser.parse(self.ptx, self.name)

    @cached_property
    def static_shared_bytes(self):
        return sum(variable.size for variable in self.entry.variables if variable.space == "shared")

    @property
    def most_dynamic_shared_bytes(self):
        limit = self.dynamic_shared_limit
        return 48 * 1024 - self.static_shared_bytes if limit is None else limit

    def read_parameters(self, address):
        """As the driver does, it trusts the kernel's own sizes."""
        declared = self.entry.params
        pointers = (ctypes.c_void_p * len(declared)).from_address(address) if declared else ()
        return [ctypes.string_at(pointer, each.size) for pointer, each in zip(pointers, declared, strict=True)]

    def run(self, grid, block, parameters, shared_bytes, memory):
        arguments = [
            raw if each.is_array else np.frombuffer(raw, f"{'f' if each.type[0] == 'f' else 'u'}{each.size}")[0]
            for raw, each in zip(parameters, self.entry.params, strict=True)
        ]
        sim.launch(self.ptx, self.name, grid, block, arguments, shared_bytes, memory=memory)


def load(image, device):
    modules[handle := next(_handles)] = image.rstrip(b"\0").decode(), device
    return handle


def find(module, name):
    """The kernel's handle, or None."""
    ptx, device = modules[module]
    if f".entry {name}(" not in ptx:
        return None
    functions[handle := next(_handles)] = Kernel(module, ptx, name, device)
    return handle


def unload(module):
    del modules[module]
    for handle, kernel in list(functions.items()):
        if kernel.module == module:
            del functions[handle]
