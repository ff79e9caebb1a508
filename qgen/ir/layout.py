"""Where the bits of one row lie, once a format meets a row length and an input dtype."""

import math
from dataclasses import dataclass
from functools import cached_property

from qgen.ir.dtypes import FLOAT8, ITEMSIZE
from qgen.ir.format import Format


def misfit(format: Format, width: int) -> str | None:
    """Why rows of `width` values cannot be stored in `format`, or None if they can."""
    block, bits, word_bits = format.block, format.element.bits, 8 * ITEMSIZE[format.storage]
    if isinstance(block, int) and format.axis == "channel" and not format.ragged and width % block:
        return f"is not a multiple of the block of {block}"
    if width * bits % word_bits:
        return f"at {bits} bits does not fill whole {word_bits}-bit words"
    return None


@dataclass(frozen=True)
class RowLayout:
    """Made by `qgen.formats.catalogue.row_layout`, which checks that the row fits."""

    format: Format
    width: int  # values in a row
    scale_type: str | None  # of scales and biases, with "input" resolved

    @cached_property
    def bits(self) -> int:
        return self.format.element.bits

    @cached_property
    def token_block(self) -> int:
        """Tokens that share a row of scales."""
        block = self.format.block
        return block if self.format.axis == "token" and isinstance(block, int) else 1

    @cached_property
    def channel_block(self) -> int:
        """Channels that share a scale. A ragged row's last block has fewer."""
        if self.format.axis == "token":
            return 1
        return self.format.block if isinstance(self.format.block, int) else max(self.width, 1)

    @cached_property
    def scales_per_row(self) -> int:
        return -(-self.width // self.channel_block) if self.scale_type else 0

    @cached_property
    def scale_dtype(self) -> str | None:
        """The dtype of the scales array, or None if there is no such array."""
        if self.scale_type is None or self.format.layout == "records":
            return None
        return "uint8" if self.scale_type in FLOAT8 else self.scale_type

    @cached_property
    def scale_bytes(self) -> int:
        return 0 if self.scale_type is None else ITEMSIZE[FLOAT8.get(self.scale_type, self.scale_type)]

    @cached_property
    def header_bytes(self) -> int:
        """What precedes the codes in each record."""
        return self.scale_bytes * (1 + self.format.bias) if self.format.layout == "records" else 0

    @cached_property
    def record_bytes(self) -> int:
        """A record's size; 0 in a stream."""
        return self.header_bytes + self.channel_block * self.bits // 8 if self.header_bytes else 0

    @cached_property
    def row_bytes(self) -> int:
        """The length of a row of the codes array."""
        return self.width * self.bits // 8 + self.header_bytes * self.scales_per_row

    @cached_property
    def code_dtype(self) -> str:
        return self.format.element.name if self.format.is_plain else self.format.storage

    @cached_property
    def part_alignments(self) -> tuple[int, int, int]:
        """What a GPU needs of the rows of codes, scales and biases: whole words, and a record's scale."""
        codes = self.scale_bytes if self.record_bytes else ITEMSIZE[self.code_dtype]
        return codes, self.scale_bytes, self.scale_bytes

    @cached_property
    def bytes_per_token(self) -> float:
        """Codes, scales and biases together."""
        side = self.scales_per_row * self.scale_bytes * (1 + self.format.bias) if self.scale_dtype else 0
        return self.row_bytes + side / self.token_block

    def part_shapes(self, leading: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shape of each array that stores values of shape `(*leading, width)`."""
        shapes = {"codes": (*leading, self.row_bytes // ITEMSIZE[self.code_dtype])}
        if self.scale_dtype:
            rows = (*leading[:-1], -(-leading[-1] // self.token_block)) if leading else ()
            shapes["scales"] = (*rows, self.scales_per_row)
            if self.format.bias:
                shapes["biases"] = shapes["scales"]
        return shapes

    def parts(self, leading: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], str]]:
        """As `part_shapes`, with each array's dtype."""
        shapes = self.part_shapes(leading).items()
        return {name: (shape, self.code_dtype if name == "codes" else str(self.scale_dtype)) for name, shape in shapes}

    def buffer_offsets(self, leading: tuple[int, ...]) -> dict[str, int]:
        """Where each part begins in one buffer: codes, scales, then biases, each at a multiple of its element's size.

        "end" is the buffer's size, which is a multiple of all those sizes. Users store buffers, so this is fixed.
        """
        offsets, end, unit = {}, 0, self.part_alignments[0]
        for name, (shape, dtype) in self.parts(leading).items():
            offsets[name] = end + -end % ITEMSIZE[dtype]
            end, unit = offsets[name] + math.prod(shape) * ITEMSIZE[dtype], max(unit, ITEMSIZE[dtype])
        return offsets | {"end": end + -end % unit}

    def buffer_bytes(self, leading: tuple[int, ...]) -> int:
        return self.buffer_offsets(leading)["end"]
