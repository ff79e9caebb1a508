"""Where the bits of one row lie, once a format meets a row length and an input dtype."""

import math
from dataclasses import dataclass
from functools import cached_property

from qgen.ir.dtypes import FLOAT8, ITEMSIZE
from qgen.ir.format import Format

MAX_ROTATED_WIDTH = 1024


def misfit(format: Format, width: int) -> str | None:
    """Why rows of `width` values cannot be stored in `format`, or None if they can."""
    block, bits, word_bits = format.block, format.element.bits, 8 * ITEMSIZE[format.storage]
    if isinstance(block, int) and format.axis == "channel" and not format.ragged and width % block:
        return f"is not a multiple of the block of {block}"
    if format.rotate and (width % 16 or width > MAX_ROTATED_WIDTH):
        return f"is not a multiple of 16 up to {MAX_ROTATED_WIDTH}, as a rotation needs"
    if format.center and not width:
        return "leaves nothing to take a mean of"
    if width * bits % word_bits:
        return f"at {bits} bits does not fill whole {word_bits}-bit words"
    return None


@dataclass(frozen=True)
class RowLayout:
    """Made by `qgen.formats.catalogue.row_layout`, which checks that the row fits."""

    format: Format
    width: int  # A row has this many values.
    scale_type: str | None  # Scales and biases have it. "input" is resolved, and relative scales are "int8".

    @cached_property
    def bits(self) -> int:
        return self.format.element.bits

    @cached_property
    def token_block(self) -> int:
        """Tokens that share a row of scales."""
        block = self.format.block
        return block if self.format.axis == "token" and isinstance(block, int) else 1

    @property
    def is_rotated_table(self) -> bool:
        """Such a V is turned back before it is rounded to 16 bits, since its levels would err alike in every token."""
        return self.format.rotate and bool(self.format.element.levels)

    @cached_property
    def mean_block(self) -> int:
        """Tokens that share a mean; 0 if there is none."""
        return self.format.center or 0

    @cached_property
    def token_unit(self) -> int:
        """Tokens that are encoded together, and share a row of biases. Pages and slices begin at multiples of it."""
        return max(self.token_block, self.mean_block)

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
        return codes, self.scale_bytes, 4 if self.mean_block else self.scale_bytes

    @cached_property
    def scale_row_bytes(self) -> int:
        """The length of a row of the scales array; 0 if there is none."""
        return self.scales_per_row * self.scale_bytes if self.scale_dtype else 0

    @cached_property
    def bias_row_bytes(self) -> int:
        """The length of a row of the biases array. A block's mean is an int8 for each channel, and two float32."""
        if self.mean_block:
            return self.width + 8
        return self.scale_row_bytes if self.format.bias else 0

    @cached_property
    def bytes_per_token(self) -> float:
        """Codes, scales and biases together."""
        return self.row_bytes + self.scale_row_bytes / self.token_block + self.bias_row_bytes / self.token_unit

    def begins_with(self, other: "RowLayout") -> bool:
        """Whether the first bytes of a row's parts, read in the `other` layout, give the row's first values."""
        is_alike = (self.format, self.scale_type) == (other.format, other.scale_type)
        return is_alike and other.width <= self.width and not self.format.rotate

    def part_tokens(self, part: str) -> int:
        """The tokens that share a row of the array of that name."""
        return {"codes": 1, "scales": self.token_block, "biases": self.token_unit}[part]

    @cached_property
    def _rows(self) -> dict[str, tuple[int, str]]:
        """The bytes of a row of each array, and its dtype."""
        rows = {"codes": (self.row_bytes, self.code_dtype)}
        if self.scale_dtype:
            rows["scales"] = self.scale_row_bytes, self.scale_dtype
            if self.format.bias or self.mean_block:
                rows["biases"] = self.bias_row_bytes, "int32" if self.mean_block else self.scale_dtype
        return rows

    def parts(self, leading: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and the dtype of each array that stores values of shape `(*leading, width)`."""
        parts = {}
        for name, (size, dtype) in self._rows.items():
            rows = (*leading[:-1], -(-leading[-1] // self.part_tokens(name))) if leading else ()
            parts[name] = (*rows, size // ITEMSIZE[dtype]), dtype
        return parts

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
