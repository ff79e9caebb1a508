"""What the names for `--kv-cache-dtype` mean, and how K and V lie in vLLM's pages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import qgen

# A group is the largest that divides the head size.
_PRESETS = {
    "qgen_8bit": ("affine8_g{group}", "affine8_g{group}"),
    "qgen_k8v4": ("affine8_g{group}", "affine4_g{group}"),
    "qgen_k6v4": ("rot6", "rot4"),
}
NAMES = (*_PRESETS, "qgen")

# A page of a multiple of this many tokens has no padding, and its arrays begin where a GPU reads them fastest.
PAGE_UNIT = 16


@dataclass(frozen=True)
class Packing:
    """The formats of K and V, for values of `dtype`. A page holds, for each head, K's buffer and then V's."""

    formats: tuple[str, str]
    dtype: Any

    @classmethod
    def named(cls, name: str, additional_config: Any, dtype: Any) -> "Packing":
        """`name` is one of NAMES. Under "qgen", the formats are in vLLM's `--additional-config`."""
        if name in _PRESETS:
            return cls(_PRESETS[name], dtype)
        pair = additional_config.get("qgen") if isinstance(additional_config, Mapping) else None
        if not isinstance(pair, str) or pair.count("/") != 1:
            raise qgen.QgenError(
                "--kv-cache-dtype qgen needs the formats of K and V, as in "
                f"""--additional-config '{{"qgen": "rot5/rot3"}}'; it has {pair!r}"""
            )
        k, v = pair.split("/")
        for format in map(qgen.formats.get, (k, v)):
            if format.spans_tokens:
                raise qgen.QgenError(
                    f"{format.name} has blocks that span tokens, and vLLM writes a token at a time; choose a format "
                    "such as rot4 or affine4_g64"
                )
        return cls((k, v), dtype)

    def formats_for(self, head_sizes: tuple[int, int]) -> list[str]:
        groups = [next((group for group in (64, 32) if size % group == 0), 16) for size in head_sizes]
        return [format.format(group=group) for format, group in zip(self.formats, groups, strict=True)]

    def token_bytes(self, head_sizes: tuple[int, int]) -> list[int]:
        """What a token takes for one head: in K, and in V."""
        sides = zip(self.formats_for(head_sizes), head_sizes, strict=True)
        return [qgen.formats.nbytes(format, (PAGE_UNIT, size), self.dtype) // PAGE_UNIT for format, size in sides]

    def pools(self, cache: Any, head_sizes: tuple[int, int]) -> list[qgen.QTensor]:
        """K and V as views of `cache`, which is bytes [pages, heads, page_size, a token's bytes]."""
        pages, heads, page_size, given = cache.shape
        if given != sum(sizes := self.token_bytes(head_sizes)):
            raise qgen.QgenError(
                f"vLLM's pages have {given} bytes for a token's head, and {'/'.join(self.formats_for(head_sizes))} "
                f"takes {sum(sizes)}; all layers that qgen packs, a draft model's too, must have the same formats"
            )
        buffers = cache.view(pages, heads, page_size * given).split([page_size * size for size in sizes], dim=-1)
        return [
            qgen.QTensor.from_buffer(format, buffer, (page_size, size), self.dtype)
            for format, buffer, size in zip(self.formats_for(head_sizes), buffers, head_sizes, strict=True)
        ]
