"""How kernels convert between values and one format. common/conversion.h prints it as a config.

A kernel is made for one *span* of a row: a block, or a fixed number of channels where blocks do not run along the row.
How many spans a row has can then be a run-time argument. A rotated format's span is the whole row.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from qgen.codegen.encoder import Statement, print_encoder, table_steps
from qgen.ir.layout import RowLayout
from qgen.ir.target import Target

CUDA_THREADS = 128
_CPU_SPAN = 256
_CPU_TOKEN_TILE = 2048  # This many values are staged as float32, and must stay in the L1 cache.


@dataclass(frozen=True)
class Threads:
    """How CUDA threads share a span: each of `lanes` takes `vectors` runs of `vector` consecutive channels."""

    vector: int
    lanes: int = 1
    vectors: int = 1


@dataclass(frozen=True)
class Conversion:
    span: RowLayout
    dtype: str  # The values have this type.
    encodes: bool
    threads: Threads | None  # A CPU has none.
    is_staged: bool = False  # The values come as float32, already scaled, rotated and centred.

    @property
    def rotates(self) -> bool:
        return self.span.format.rotate and not self.is_staged

    @property
    def centres(self) -> bool:
        return self.rotates and self.span.mean_block > 0

    @property
    def staged(self) -> "Conversion":
        """What encodes each block of a rotated row."""
        block = replace(self.span, width=self.span.channel_block)
        return Conversion(block, self.dtype, self.encodes, self.threads and _cuda_threads(block, True), is_staged=True)

    @property
    def is_ragged(self) -> bool:
        return self.span.format.ragged or not has_channel_blocks(self.span)

    @property
    def row_tokens(self) -> int:
        return self.span.token_unit if self.encodes and not self.is_staged else 1

    @property
    def statements(self) -> list[Statement]:
        on_cpu = self.threads is None
        return print_encoder(self.span.format, self.dtype, on_cpu, may_overwrite=on_cpu and self.is_staged)

    @cached_property
    def table_steps(self) -> list[tuple[float, int]]:
        return table_steps(self.span.format.element)

    def cuda_blocks(self, rows: int, width: int) -> int:
        """Enough for each span to have its own threads. The tokens that share a mean take a whole block."""
        assert self.threads
        if self.encodes and self.centres:
            return rows
        return -(-rows * -(-width // self.span.width) * self.threads.lanes // CUDA_THREADS)


def has_channel_blocks(layout: RowLayout) -> bool:
    return layout.format.block is not None and layout.format.axis == "channel"


def conversion_of(layout: RowLayout, dtype: str, target: Target, encodes: bool) -> Conversion:
    threads = _cuda_threads(layout, encodes) if target.is_cuda else None
    if layout.format.rotate:
        span = layout.width
    elif has_channel_blocks(layout):
        span = layout.channel_block
    elif threads:
        span = threads.vector
    elif encodes and layout.token_block > 1:
        span = min(64, max(1, _CPU_TOKEN_TILE // layout.token_block // 16) * 16)
    else:
        span = _CPU_SPAN
    return Conversion(RowLayout(layout.format, span, layout.scale_type), dtype, encodes, threads)


def _cuda_threads(layout: RowLayout, encodes: bool) -> Threads:
    if layout.record_bytes:
        return Threads(layout.channel_block)
    if encodes and layout.token_block > 1:  # The vectors lie under each other, one for each token.
        vectors = min(8, layout.token_block // 4)
        return Threads(8, layout.token_block // vectors, vectors)
    if not has_channel_blocks(layout):
        return Threads(16)
    needed = -(-(layout.width if layout.format.rotate else layout.channel_block) // 16)
    options = [Threads(16, lanes, -(-needed // lanes)) for lanes in (32, 16, 8, 4, 2, 1)]
    in_registers = [option for option in options if option.vectors <= 4] or options[:1]
    return min(in_registers, key=lambda option: option.lanes * option.vectors)
