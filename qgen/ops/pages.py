"""Quantizing straight into a pool of pages."""

from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.qtensor import QTensor
from qgen.codegen.quantize import plan_conversion
from qgen.ir.layout import RowLayout
from qgen.runtime.backend import Backend
from qgen.runtime.executable import Program, by_shape
from qgen.runtime.operands import Operands
from qgen.runtime.select import select_backend


class PageWriter:
    """Writes into `pool` [pages, H, page_size, D], which must be dense. Its caller has checked shapes and dtypes."""

    def __init__(self, pool: QTensor, backend: str) -> None:
        self._tensor, self._pool = pool, pool.packed("pool")
        self._backend = select_backend(backend, self._pool.codes)

    def __reduce__(self) -> tuple[Any, ...]:
        return PageWriter, (self._tensor, self._backend.name)  # the addresses that it knows are not a copy's

    def __call__(self, x: Any, page_table: Any, starts: Any, counts: Any) -> None:
        """Stores token `t < counts[b]` of x [B, H, n, D] in slot `starts[b] + t` of request b. Indices are int32.

        Where blocks run along tokens, `starts` are multiples of the block.
        """
        pool, backend, like = self._pool, self._backend, view_of("x", x)
        sizes = {"pages": pool.shape[0], "page_size": pool.shape[2], "max_pages": page_table.shape[1]}
        operands = Operands(backend, like, {**pool.parts, **sizes, "tensor_scale": pool.tensor_scale or 1.0})
        operands.rows("values", like)
        for field, given in (("page_table", page_table), ("starts", starts), ("counts", counts)):
            operands.elements(field, view_of(field, given), "int32")
        program = _program(pool.layout, like.dtype, backend, backend.processors, tuple(operands.values), like.shape)
        program.bind(operands).run_once()


@by_shape
def _program(
    layout: RowLayout, dtype: str, backend: Backend, processors: int, fields: tuple[str, ...], shape: tuple[int, ...]
) -> Program:
    return Program(plan_conversion(layout, dtype, backend.target, True, shape), backend, processors, fields)
