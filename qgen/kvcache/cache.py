"""`qgen.KVCache`."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import row_layout
from qgen.ir import validate
from qgen.ir.dtypes import float_dtype
from qgen.ir.format import Format
from qgen.ir.options import MAX_LENGTH, MAX_POSITION
from qgen.ir.spec import MAX_HEAD_DIM
from qgen.kvcache.attend import attend
from qgen.kvcache.parts import Part
from qgen.kvcache.place import Place, per_request
from qgen.kvcache.policy import KVPolicy, policy_for
from qgen.kvcache.pool import Pool
from qgen.kvcache.request import Growth, Request, Run
from qgen.ops.attention import attention
from qgen.ops.quantize import dequantize

_MOST_TOKENS = MAX_LENGTH // 2  # page tables have room to spare
_PLAIN_PAGE_SIZE = 16  # few tokens stay unquantized, and large pages would waste more than they hold
_OPTIONS = inspect.signature(attention).parameters.keys() - {
    "q", "k", "v", "seq_lens", "page_table", "cu_seqlens_q", "max_query_len", "backend",
}  # fmt: skip


class KVCache:
    """One layer's keys and values for a batch of requests, in pages that are quantized as `policy` says.

    `policy` is a KVPolicy, a preset's name or a format. `device` is "cpu", "cuda" or "cuda:N". A call that fails leaves
    the cache as it was. A cache must not be used by two threads at once. docs/models.md has the details.
    """

    def __init__(
        self,
        policy: KVPolicy | Format | str,
        batch: int,
        kv_heads: int,
        head_dim: int,
        dtype: Any = "float16",
        *,
        v_head_dim: int | None = None,
        page_size: int | None = None,
        device: Any = None,
        backend: str | None = None,
    ) -> None:
        batch = validate.integer("batch", batch, 0, MAX_LENGTH)
        self.kv_heads = validate.integer("kv_heads", kv_heads, 1, MAX_LENGTH)
        self.head_dim = validate.integer("head_dim", head_dim, 1, MAX_HEAD_DIM)
        self.v_head_dim = validate.integer(
            "v_head_dim", head_dim if v_head_dim is None else v_head_dim, 1, MAX_HEAD_DIM
        )
        self.dtype = float_dtype("dtype", dtype)
        self.policy = policy_for(policy, self.head_dim, self.v_head_dim)
        widths = self.head_dim, self.v_head_dim
        layouts = [row_layout(*each, self.dtype) for each in zip((self.policy.k, self.policy.v), widths, strict=True)]
        self._block = max(layout.token_block for layout in layouts)
        self.page_size = (
            max(64, self._block) if page_size is None else validate.integer("page_size", page_size, 1, 2**20)
        )
        if self.page_size % self._block:
            raise ArgumentError(f"page_size is {page_size}; it must be a multiple of the block of {self._block} tokens")

        self._place = place = Place(device, backend)
        self._caller = place.like  # whose kind of array `dequantize` returns
        self._requests = [Request()] * batch
        plain = [row_layout(self.dtype, width, self.dtype) for width in widths]
        with place.on_stream(None):
            self._sealed = Pool(layouts, batch, self.kv_heads, self.page_size, place)
            self._plain = Pool(plain, batch, self.kv_heads, _PLAIN_PAGE_SIZE, place)

    def __repr__(self) -> str:
        return f"KVCache({self.policy}, seq_lens={self.seq_lens.tolist()}, nbytes={self.nbytes})"

    @property
    def batch(self) -> int:
        return len(self._requests)

    @property
    def seq_lens(self) -> np.ndarray[Any, Any]:
        """Each request's number of tokens, on the host."""
        return np.array([request.length for request in self._requests], np.int64)

    @property
    def nbytes(self) -> int:
        """All that is allocated, free pages and page tables included."""
        return self._sealed.nbytes + self._plain.nbytes

    def append(self, k: Any, v: Any, lengths: Any = None) -> None:
        """Adds k and v [B, Hkv, n, D], or with `lengths` the first `lengths[b]` rows of each request."""
        views, counts = self._check_new(k, v, lengths)
        with self._place.on_stream(views[0]), self._appending(views, counts):
            pass

    def attend(self, q: Any, k_new: Any = None, v_new: Any = None, *, lengths: Any = None, **options: Any) -> Any:
        """`qgen.attention` over the stored tokens, and over new ones, which are seen unquantized and then appended.

        The keys of `mask`, `bias` and the weights are positions up to the longest request's length. With `lengths`,
        only that many of a request's rows are real, and the others' outputs are zero.
        """
        if unknown := options.keys() - _OPTIONS:
            raise ArgumentTypeError(
                f"attend takes no argument {min(unknown)!r}; it takes {', '.join(sorted(_OPTIONS))}"
            )
        query = self._place.check("q", view_of("q", q))
        if len(query.shape) != 4 or query.shape[0] != self.batch:
            raise ArgumentError(f"q has shape {query.shape}; it must be [{self.batch}, heads, queries, head_dim]")
        options = {name: value for name, value in options.items() if value is not None}
        if k_new is None and v_new is None:
            if lengths is not None:
                raise ArgumentError("lengths counts the rows of k_new and v_new, which are not given")
            with self._place.on_stream(query):
                return self._attend(query, self._requests, None, None, options)

        views, counts = self._check_new(k_new, v_new, lengths)
        if lengths is not None and query.shape[2] != views[0].shape[2]:
            raise ArgumentError(f"q has {query.shape[2]} rows and k_new {views[0].shape[2]}; lengths needs them equal")
        with self._place.on_stream(query), self._appending(views, counts) as (seen, new):
            return self._attend(query, seen, new, None if lengths is None else counts, options)

    def _check_new(self, k: Any, v: Any, lengths: Any) -> tuple[list[View], list[int]]:
        views = [self._place.check(name, view_of(name, given)) for name, given in (("k", k), ("v", v))]
        tokens = views[0].shape[2] if len(views[0].shape) == 4 else "n"
        for name, view, width in zip("kv", views, (self.head_dim, self.v_head_dim), strict=True):
            if view.shape != (self.batch, self.kv_heads, tokens, width):
                wanted = f"[{self.batch}, {self.kv_heads}, {tokens}, {width}]"
                raise ArgumentError(f"{name} has shape {view.shape}; this cache takes {wanted}")
            if view.dtype != self.dtype:
                raise ArgumentTypeError(f"{name} has dtype {view.dtype}; this cache takes {self.dtype}")
        most = views[0].shape[2]
        counts = [most] * self.batch if lengths is None else per_request("lengths", lengths, self.batch, 0, most)
        if any(request.length + most > _MOST_TOKENS for request in self._requests):
            raise ArgumentError("the append would make a request longer than 2**29 tokens")
        return views, counts

    def _plans(self, counts: list[int]) -> list[Growth]:
        return [old.grown(count, self.policy, self._block) for old, count in zip(self._requests, counts, strict=True)]

    @contextlib.contextmanager
    def _appending(self, views: list[View], counts: list[int]) -> Iterator[tuple[list[Request], Part | None]]:
        """Writes only to slots that no token has, and takes effect if the block ends well."""
        kv, plans = [self._place.adopt(view) for view in views], self._plans(counts)
        try:
            self._write(kv, plans)
            yield self._meanwhile(plans, kv, views[0].shape[2])
        except BaseException:
            self._free_beyond_the_ends()
            raise
        self._commit(plans)
        if views[0].library is not self._caller.library:
            self._caller = views[0].empty((1,), "uint8")

    def _meanwhile(self, plans: list[Growth], kv: Sequence[Any], rows: int) -> tuple[list[Request], Part | None]:
        """The requests as attention sees them during an append, and the new tokens unless the plain pool has them."""
        lengths = [(old, plan.after.length) for old, plan in zip(self._requests, plans, strict=True)]
        if all(plan.direct == plan.end for plan in plans):
            return [Request(length, old.sealed, old.dropped) for old, length in lengths], None
        return self._requests, Part(kv, None, rows, [Run(old.length, length, -old.length) for old, length in lengths])

    def _commit(self, plans: list[Growth]) -> None:
        self._requests = [plan.after for plan in plans]
        for b, plan in enumerate(plans):
            if plan.end > plan.begin:
                self._plain.free(b, self.policy.keep_first, plan.end, after=plan.begin)

    def _write(self, kv: list[Any], plans: list[Growth]) -> None:
        lengths = [request.length for request in self._requests]

        def write(pool: Pool, runs: list[Run]) -> None:
            rows = [run.begin - length for run, length in zip(runs, lengths, strict=True)]
            pool.write(kv, rows, [run.begin + run.shift for run in runs], [run.end - run.begin for run in runs])

        # New tokens go to the plain pool, but for whole blocks of them that are sealed at once.
        ends = [plan.direct if plan.direct < plan.end else plan.after.length for plan in plans]
        write(self._plain, [Run(*span) for span in zip(lengths, ends, strict=True)])
        if any(plan.direct < plan.end for plan in plans):
            write(self._sealed, [Run(plan.direct, plan.end, plan.shift) for plan in plans])
            write(self._plain, [Run(max(p.end, end), p.after.length) for p, end in zip(plans, ends, strict=True)])
        if any(counts := [plan.direct - plan.begin for plan in plans]):
            waiting = self._plain.read([plan.begin for plan in plans], counts)
            self._sealed.write(waiting, [0] * self.batch, [plan.begin + plan.shift for plan in plans], counts)

    def _parts(self, requests: Sequence[Request], new: Part | None, starts: Sequence[int]) -> list[Part]:
        """Those that have tokens from `starts` on; at least one."""
        parts = [
            Part(pool.tensors, pool.table, pool.slots, runs)
            for pool, each in (
                (self._plain, [request.plain_runs(self.policy) for request in requests]),
                (self._sealed, [request.sealed for request in requests]),
            )
            for runs in zip_longest(*each, fillvalue=Run(0, 0))
        ] + ([new] if new else [])
        starts = [max(start, request.dropped) for start, request in zip(starts, requests, strict=True)]
        for part in parts if any(starts) else ():
            part.runs = [Run(max(run.begin, start), *run[1:]) for run, start in zip(part.runs, starts, strict=True)]
        nothing = Part(self._plain.tensors, self._plain.table, self._plain.slots, [Run(0, 0)] * len(requests))
        return [part for part in parts if any(run.begin < run.end for run in part.runs)] or [nothing]

    def _attend(
        self, q: View, requests: list[Request], new: Part | None, real_rows: list[int] | None, options: dict[str, Any]
    ) -> Any:
        ends = [run.end for run in new.runs] if new else [request.length for request in requests]
        parts = self._parts(
            requests, new, per_request("kv_start", options.pop("kv_start", 0), self.batch, 0, MAX_LENGTH)
        )
        return attend(q, parts, ends, real_rows, self.v_head_dim, self._place, options)

    def crop(self, n_removed: Any) -> None:
        """Drops each request's newest tokens: that many, or all that it has. `n_removed` is a number or [B]."""
        counts = per_request("n_removed", n_removed, self.batch, 0, MAX_LENGTH)
        self._requests = [old.cropped(max(old.length - n, 0)) for old, n in zip(self._requests, counts, strict=True)]
        self._free_beyond_the_ends()
        self._shrink()

    def release(self, b: int) -> None:
        """Empties request `b`, whose slot can then take another."""
        b = validate.integer("b", b, 0, self.batch - 1)
        self.crop([request.length * (index == b) for index, request in enumerate(self._requests)])

    def reorder(self, indices: Any) -> None:
        """Makes request `i` what request `indices[i]` was. They may repeat, and their number is the new batch."""
        order = per_request("indices", indices, None, 0, self.batch - 1)
        self._plain.reorder(order)
        self._sealed.reorder(order)
        self._requests = [self._requests[index] for index in order]

    def keep_last(self, n_kept: int) -> None:
        """Hides and frees all but each request's newest tokens, as a sliding window may. Positions do not change."""
        n_kept = validate.integer("n_kept", n_kept, 0, MAX_POSITION)
        for b, request in enumerate(self._requests):
            if (start := request.length - n_kept) > request.dropped:
                self._requests[b] = request._replace(dropped=start)
                self._sealed.free(b, 0, request.slot_of(start))
        self._shrink()

    def _free_beyond_the_ends(self) -> None:
        for b, request in enumerate(self._requests):
            self._sealed.free(b, request.slot_of(request.length))
            has_tail = request.length > request.tail_start(self.policy)
            self._plain.free(b, request.length if has_tail else min(request.length, self.policy.keep_first))

    def _shrink(self) -> None:
        with self._place.on_stream(self._caller), contextlib.suppress(MemoryError):  # it can wait
            self._sealed.shrink()
            self._plain.shrink()

    def dequantize(self) -> tuple[Any, Any]:
        """What `attend` sees: k and v [B, Hkv, max(seq_lens), D] in float32, with zeros where there is no token."""
        place, shape = self._place, (self.batch, self.kv_heads, int(self.seq_lens.max(initial=0)))
        with place.on_stream(self._caller):
            k, v = (place.module.zeros((*shape, width), np.float32) for width in (self.head_dim, self.v_head_dim))
            for b, request in enumerate(self._requests):
                for pool, runs in ((self._plain, request.plain_runs(self.policy)), (self._sealed, request.sealed)):
                    for begin, end, shift in runs:
                        if (begin := max(begin, request.dropped)) < end:
                            skipped = (begin + shift) % pool.page_size
                            for dense, pages in zip((k, v), pool.pages_of(b, begin + shift, end + shift), strict=True):
                                values = place.empty((self.kv_heads, len(pages), *pages.shape[2:]), "float32")
                                dequantize(pages, "float32", values.transpose(1, 0, 2, 3), place.backend)
                                tokens = values.reshape(self.kv_heads, -1, pages.shape[3])
                                dense[b, :, begin:end] = tokens[:, skipped : skipped + end - begin]
            return place.hand_over(k, self._caller), place.hand_over(v, self._caller)
