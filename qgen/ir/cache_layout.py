"""Where the bytes of a KVCache's tokens lie. templates/common/cache.h reads them by this."""

from dataclasses import dataclass
from functools import cached_property

from qgen.ir.layout import RowLayout

PAGE_UNIT = 64  # A page holds a multiple of this many tokens, so that no warp's tile of keys lies in two.


def _aligned(size: int) -> int:
    return size + -size % 16


@dataclass(frozen=True)
class CacheLayout:
    """A page is [KV head, K's buffer then V's], each as `QTensor.from_buffer` reads `page_tokens` rows.

    A request's unquantized tokens, its residual, are [KV head, slot, K's row then V's].
    """

    k: RowLayout
    v: RowLayout
    residual_k: RowLayout  # These two are the unquantized tokens'.
    residual_v: RowLayout
    page_tokens: int

    @cached_property
    def block(self) -> int:
        """Tokens that are quantized together."""
        return max(self.k.token_unit, self.v.token_unit)

    @cached_property
    def page_v_offset(self) -> int:
        return _aligned(self.k.buffer_bytes((self.page_tokens,)))

    @cached_property
    def head_bytes(self) -> int:
        """One KV head's share of a page."""
        return self.page_v_offset + _aligned(self.v.buffer_bytes((self.page_tokens,)))

    @cached_property
    def slot_v_offset(self) -> int:
        return _aligned(self.residual_k.row_bytes)

    @cached_property
    def slot_bytes(self) -> int:
        return self.slot_v_offset + _aligned(self.residual_v.row_bytes)
