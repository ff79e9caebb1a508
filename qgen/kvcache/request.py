"""Which of a request's tokens lie where. This is arithmetic alone, and touches no array.

A token's position counts the real tokens before it. The first and the newest lie unquantized in the plain pool, at the
slot of their position. Those between are sealed, in runs. There is one run, unless a crop has cut into a block of
tokens: its survivors keep their bytes and its scales, so later tokens need a new block.
"""

from typing import NamedTuple

from qgen.kvcache.policy import KVPolicy


class Run(NamedTuple):
    """The positions from `begin` up to `end` lie in the slots from `begin + shift` on."""

    begin: int
    end: int
    shift: int = 0


class Growth(NamedTuple):
    """An append seals the positions from `begin` up to `end`. From `direct` on they are all new."""

    begin: int
    direct: int
    end: int
    shift: int
    after: "Request"


class Request(NamedTuple):
    length: int = 0
    sealed: tuple[Run, ...] = ()
    dropped: int = 0  # tokens before this are gone

    def tail_start(self, policy: KVPolicy) -> int:
        return self.sealed[-1].end if self.sealed else policy.keep_first

    def grown(self, count: int, policy: KVPolicy, block: int) -> Growth:
        length, begin = self.length + count, self.tail_start(policy)
        end = begin + max(length - policy.keep_recent - begin, 0) // block * block
        if end == begin:
            return Growth(begin, begin, begin, 0, Request(length, self.sealed, self.dropped))
        *runs, last = self.sealed or (Run(begin, begin, -begin),)
        if gap := -(last.end + last.shift) % block:
            runs, last = [*runs, last], Run(begin, begin, last.shift + gap)
        direct = min(begin + -(-max(self.length - begin, 0) // block) * block, end)
        return Growth(begin, direct, end, last.shift, Request(length, (*runs, last._replace(end=end)), self.dropped))

    def cropped(self, length: int) -> "Request":
        sealed = tuple(run._replace(end=min(run.end, length)) for run in self.sealed if run.begin < length)
        return Request(length, sealed, min(self.dropped, length))

    def slot_of(self, position: int) -> int:
        """How many slots of the sealed pool the tokens before `position` take."""
        return next((min(position, run.end) + run.shift for run in reversed(self.sealed) if run.begin < position), 0)

    def plain_runs(self, policy: KVPolicy) -> tuple[Run, ...]:
        if not self.sealed:
            return (Run(0, self.length),)
        return Run(self.sealed[-1].end, self.length), Run(0, policy.keep_first)
