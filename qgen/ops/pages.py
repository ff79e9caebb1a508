"""Quantizing straight into a pool of pages."""

from functools import lru_cache
from typing import Any

from qgen.arrays.libraries import view_of_values
from qgen.arrays.qtensor import packed_of
from qgen.arrays.view import View
from qgen.codegen.plan import Plan
from qgen.codegen.quantize import plan_conversion
from qgen.codegen.signature import Value
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ops import operands
from qgen.ops.quantize import check_destination, check_source, float_view
from qgen.runtime.select import select_backend


class PageWriter:
    """Writes into `pool` [pages, H, page_size, D], a QTensor or a plain array, whose storage must then stay put."""

    def __init__(self, pool: Any, backend: str | None = None) -> None:
        packed = self._pool = packed_of("pool", pool)
        layout, machine = packed.layout, select_backend(backend, packed.codes)
        if len(packed.shape) != 4 or packed.shape[2] % layout.token_block:
            raise ArgumentError(
                f"pool has shape {packed.shape}; it must be [pages, H, page_size, D], "
                f"with page_size a multiple of {layout.token_block}"
            )
        check_destination("pool", packed)
        for name, part in packed.parts.items():
            if 0 not in part.shape and not operands.usable_rows(part, machine):
                raise ArgumentError(f"pool.{name} has strides {part.strides}; its rows must be dense and aligned")
        self._backend = machine
        self._arguments: dict[str, Value] = {
            **packed.parts,
            "pages": packed.shape[0],
            "page_size": packed.shape[2],
            "tensor_scale": packed.tensor_scale or 1.0,
        }

        @lru_cache(maxsize=16)
        def plan(shape: tuple[int, ...], dtype: str) -> Plan:
            if len(shape) != 4 or shape[1::2] != packed.shape[1::2]:
                raise ArgumentError(f"x has shape {shape}; a pool of shape {packed.shape} takes [B, H, n, D]")
            return plan_conversion(layout, dtype, machine.target, True, shape)

        self._plan = plan

    def __call__(self, x: Any, page_table: Any, starts: Any, counts: Any) -> None:
        """Stores token `t < counts[b]` of x [B, H, n, D] at position `starts[b] + t` of request b.

        Where blocks run along tokens, `starts` are multiples of the block. A token whose position is not in the table,
        or whose page is not in the pool, is skipped.
        """
        values, block = float_view(x), self._pool.layout.token_block
        check_source(values, "pool", self._pool)
        plan = self._plan(values.shape, values.dtype)
        table, first = self._index("page_table", page_table, 2, values), self._index("starts", starts, 1, values)
        if block > 1 and first.device is None and any(start % block for start in first.numpy().tolist()):
            raise ArgumentError(f"starts is {first.numpy()}; each must be a multiple of {block}")
        arguments: dict[str, Value] = {
            **self._arguments,
            "values": operands.dense_rows(values, self._backend),
            "page_table": table,
            "starts": first,
            "counts": self._index("counts", counts, 1, values),
            "max_pages": table.shape[1],
        }
        if 0 not in values.shape and 0 not in self._pool.shape and table.shape[1]:
            self._backend.run(plan, arguments, values)

    def _index(self, name: str, given: Any, rank: int, values: View) -> View:
        view = view_of_values(name, given)
        if len(view.shape) != rank or view.shape[0] != values.shape[0]:
            raise ArgumentError(f"{name} has shape {view.shape}; it needs a row for each of {values.shape[0]} requests")
        if view.dtype != "int32":
            raise ArgumentTypeError(f"{name} has dtype {view.dtype}; it must be int32")
        if view.device not in (None, values.device):
            raise ArgumentError(f"{name} is on {view.place} but x is on {values.place}")
        return operands.elementwise(view, self._backend, values)
