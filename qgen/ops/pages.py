"""Quantizing straight into a pool of pages."""

from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.qtensor import QTensor
from qgen.codegen.quantize import plan_conversion
from qgen.codegen.signature import Value
from qgen.ops import operands
from qgen.ops.replay import Replays
from qgen.runtime.select import select_backend


class PageWriter:
    """Writes into `pool` [pages, H, page_size, D], which must be dense. Its caller has checked shapes and dtypes."""

    def __init__(self, pool: QTensor, backend: str) -> None:
        self._tensor, self._pool, self._replays = pool, pool.packed("pool"), Replays()
        self._backend = select_backend(backend, self._pool.codes)

    def __reduce__(self) -> tuple[Any, ...]:
        return PageWriter, (self._tensor, self._backend.name)  # the addresses that it knows are not a copy's

    def __call__(self, x: Any, page_table: Any, starts: Any, counts: Any) -> None:
        """Stores token `t < counts[b]` of x [B, H, n, D] in slot `starts[b] + t` of request b. Indices are int32.

        Where blocks run along tokens, `starts` are multiples of the block.
        """
        arguments = {"values": x, "page_table": page_table, "starts": starts, "counts": counts}
        if self._replays.attempt(arguments) is not None:
            return
        pool, backend, like = self._pool, self._backend, view_of("x", x)
        values: dict[str, Value] = {
            **{name: operands.elementwise(view_of(name, arguments[name]), backend, like) for name in [*arguments][1:]},
            **pool.parts,
            "values": operands.dense_rows(like, backend),
            "pages": pool.shape[0],
            "page_size": pool.shape[2],
            "max_pages": page_table.shape[1],
            "tensor_scale": pool.tensor_scale or 1.0,
        }
        plan = plan_conversion(pool.layout, like.dtype, backend.target, True, like.shape)
        backend.run(plan, values, like)
        self._replays.record(arguments, backend, plan, values)
