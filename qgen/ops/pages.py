"""Quantizing straight into a pool of pages."""

from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import QTensor
from qgen.arrays.shapes import by_shape
from qgen.arrays.view import View
from qgen.codegen.quantize import plan_conversion
from qgen.codegen.signature import Axis
from qgen.runtime.backend import Backend
from qgen.runtime.executable import Program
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
        views = [
            view_of("x", x),
            *(view_of("an index", each) for each in (page_table, starts, counts)),
            *self._pool.views,
        ]
        backend, processors = self._backend, self._backend.processors
        shape = self._pool.whole_form, backend, processors, *map(View.whole_form, views[:4])
        program = _program(shape, self._pool, views, backend, processors)
        program.bind(views, (self._pool.factor,), views[0]).run()


@by_shape
def _program(pool: Packed, views: list[View], backend: Backend, processors: int) -> Program:
    operands, rows, (x, table, starts, counts) = Operands(backend, processors), tuple(map(Axis, range(3))), views[:4]
    operands.rows("values", x, rows)
    for field, view in (("page_table", table), ("starts", starts), ("counts", counts)):
        operands.elements(field, view, rows[: len(view.shape)], "int32")
    for field, view in pool.parts.items():
        operands.output(field, view, rows)
    sizes = {"pages": pool.shape[0], "page_size": pool.shape[2], "max_pages": table.shape[1]}
    return Program(
        plan_conversion(pool.layout, x.dtype, backend.target, True, x.shape), operands, ("tensor_scale",), sizes
    )
