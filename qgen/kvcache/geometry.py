"""The sizes that never change in a cache's life."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from qgen.formats.catalogue import row_layout
from qgen.ir.cache_layout import CacheLayout
from qgen.ir.options import MAX_LENGTH
from qgen.kvcache.policy import KVPolicy

MAX_TOKENS = MAX_LENGTH // 2  # Kernels may then look a page ahead in 32 bits.


@dataclass(frozen=True, eq=False)
class Geometry:
    """Made by `geometry_of`, so that a model's layers have the same one, and share their plans."""

    layout: CacheLayout
    heads: int
    keep_first: int
    keep_recent: int

    @cached_property
    def page_bytes(self) -> int:
        return self.heads * self.layout.head_bytes

    @cached_property
    def ring(self) -> int:
        """The most tokens that can be waiting to be quantized."""
        return self.keep_recent + self.layout.block - 1

    def slots(self, length: int) -> int:
        """The size of the residual of a request that is that long."""
        return min(length, self.keep_first + self.ring)

    def unquantized(self, quantized_end: int, length: int) -> list[tuple[int, int, int]]:
        """The first position, the first slot and the count of each stretch of a residual, by rising position."""
        waiting = max(length - quantized_end, 0)
        turn = (quantized_end - self.keep_first) % self.ring if waiting else 0
        straight = min(waiting, self.ring - turn)
        stretches = [
            (0, 0, min(length, self.keep_first)),
            (quantized_end, self.keep_first + turn, straight),
            (quantized_end + straight, self.keep_first, waiting - straight),
        ]
        return [stretch for stretch in stretches if stretch[2]]


@lru_cache(maxsize=256)
def geometry_of(policy: KVPolicy, heads: int, widths: tuple[int, int], dtype: str, page_tokens: int) -> Geometry:
    k, v = (row_layout(format, width, dtype) for format, width in zip((policy.k, policy.v), widths, strict=True))
    residual_k, residual_v = (row_layout(dtype, width, dtype) for width in widths)
    return Geometry(
        CacheLayout(k, v, residual_k, residual_v, page_tokens), heads, policy.keep_first, policy.keep_recent
    )
