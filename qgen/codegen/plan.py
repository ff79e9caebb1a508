"""What code generation hands to a back end."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from qgen.codegen.signature import Signature, Value


@dataclass(frozen=True, eq=False)
class Module:
    """One source file. Generators cache theirs, and back ends key what they have loaded on its identity."""

    name: str
    source: str
    signature: Signature
    exact: bool = False  # On the CPU, this forbids fusing a multiply and an add.
    has_wgmma: bool = False  # It is written for sm_90a, and must be compiled for that.
    units: tuple[str, ...] = ()  # On the CPU, it may be compiled once with each of these macros, and then linked.

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. A CPU kernel divides its own work, and has no grid."""

    module: Module
    entry: str
    grid: tuple[int, int, int] = (1, 1, 1)
    block: int = 1
    shared_bytes: int = 0
    scalars: Mapping[str, Value] = field(default_factory=dict)  # The planner chooses these fields of Args.
    prepares: bool = False  # It only fills the workspace for a later launch.


@dataclass(frozen=True)
class Plan:
    """Launches that run in order. They share `workspace_bytes` of uninitialised memory, as `args.workspace`."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0

    @property
    def main(self) -> Launch:
        """The launch that does the call's work; for a batch that mixes decode and prefill, the decoding one."""
        return next(launch for launch in self.launches if not launch.prepares)
