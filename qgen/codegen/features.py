"""What a source's formats have, so that templates can leave out the features that none of them takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qgen.ir.layout import RowLayout


@dataclass(frozen=True)
class Features:
    """Templates know this as `has`. Each property says whether any of the layouts has the feature."""

    layouts: tuple[RowLayout, ...]

    @property
    def scales(self) -> bool:
        return any(each.scale_type for each in self.layouts)

    @property
    def byte_scales(self) -> bool:
        return any(each.scale_bytes == 1 for each in self.layouts)

    @property
    def token_blocks(self) -> bool:
        return any(each.token_block > 1 for each in self.layouts)

    @property
    def means(self) -> bool:
        return any(each.mean_block for each in self.layouts)

    @property
    def rotation(self) -> bool:
        return any(each.format.rotate for each in self.layouts)

    @property
    def tables(self) -> bool:
        return any(each.format.element.kind == "table" for each in self.layouts)

    @property
    def floats(self) -> bool:
        """Whether codes are floats, of any size."""
        return any(each.format.element.kind == "float" for each in self.layouts)

    @property
    def narrow_codes(self) -> bool:
        return any(each.bits < 8 for each in self.layouts)

    @property
    def wide_codes(self) -> bool:
        return any(each.bits > 8 for each in self.layouts)

    @property
    def codes_in_order(self) -> bool:
        """A record of 4-bit codes has them in another order."""
        return any(not (each.record_bytes and each.bits == 4) for each in self.layouts)

    @property
    def sums(self) -> bool:
        """Whether an encoder adds up a block."""
        nodes = (node for each in self.layouts for node in each.format.encoder.nodes)
        return any(node.op in ("block_sum", "block_mean") for node in nodes)


def features_of(context: Mapping[str, Any]) -> Features:
    """`context` is what the template is rendered with."""
    if "spec" not in context:
        return Features(tuple(each.span for each in context.get("conversions", ())))
    cache = context.get("cache")
    return Features((context["k"], context["v"], *((cache.residual_k, cache.residual_v) if cache else ())))
