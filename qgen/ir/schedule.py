"""How a kernel is tiled. A schedule changes the speed of a result and its rounding, never its meaning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from qgen.errors import ArgumentError
from qgen.ir import validate

KERNELS = ("decode", "prefill", "general", "wgmma_prefill", "wgmma_mla")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The tuning knobs of one attention kernel. Each kernel lists its legal schedules, and leaves at their
    defaults the knobs that it does not have.

    kernel  which one
    rows    query rows (queries x heads of a group) in a tile
    keys    keys in a tile
    warps   warps in a CUDA block
    stages  tiles in flight: the depth of the cp.async pipeline, or how far ahead the CPU prefetches
    method  which of the kernel's ways of multiplying to use, where it has several
    """

    kernel: str
    rows: int
    keys: int
    warps: int = 0
    stages: int = 0
    method: str = ""

    def __post_init__(self) -> None:
        validate.one_of("kernel", self.kernel, KERNELS)
        for name in ("rows", "keys", "warps", "stages"):
            self.__dict__[name] = validate.integer(name, getattr(self, name), 0, 4096)

    @property
    def is_wgmma(self) -> bool:
        return self.kernel.startswith("wgmma")

    def checked_as(self, digest: str) -> "CheckedSchedule":
        return CheckedSchedule(**vars(self), digest=digest)


@dataclass(frozen=True, kw_only=True)
class CheckedSchedule(Schedule):
    """A schedule with the digest of the one module that the tuner ran under it. It equals no plain Schedule."""

    digest: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.digest, str) or not re.fullmatch("[0-9a-f]{64}", self.digest):
            raise ArgumentError(f"digest is {self.digest!r:.80}; it must be a SHA-256, as 64 hexadecimal digits")

    @property
    def plain(self) -> Schedule:
        return Schedule(**{name: value for name, value in vars(self).items() if name != "digest"})


def pick(legal: Sequence[Schedule], preferred: Sequence[Schedule]) -> Schedule:
    """The first preferred schedule that is legal, or else the first legal one, which is the default."""
    return next((schedule for schedule in preferred if schedule in legal), legal[0])
