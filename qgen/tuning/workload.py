"""An attention call on made-up data, to be checked and timed."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from qgen import reference
from qgen.arrays.attention_arguments import split_attention
from qgen.arrays.attention_shape import check_attention
from qgen.arrays.qtensor import QTensor
from qgen.codegen.attention import PHASES, typical_page_size
from qgen.codegen.plan import Module
from qgen.codegen.variant import Problem, variant_of
from qgen.errors import ArgumentError
from qgen.formats.catalogue import get
from qgen.ir import validate
from qgen.ir.dtypes import ITEMSIZE, NUMPY
from qgen.ir.schedule import Schedule
from qgen.ir.spec import AttentionSpec
from qgen.ops.attention import bind_attention
from qgen.ops.prepared import PreparedCall
from qgen.ops.quantize import quantize
from qgen.reference.accuracy import relative_error
from qgen.runtime.backend import Backend
from qgen.runtime.cuda import CudaBackend
from qgen.runtime.simulated import SimulatedBackend
from qgen.runtime.stopwatch import seconds_per_call

_CHECKED_QUERIES = 16
# A cache is timed over enough copies to outgrow the processor's own caches, unless it is tiny.
_ROTATED_BYTES, _MAX_COPIES = 128 << 20, 16


@lru_cache(maxsize=3)
def _normal(seed: int, shape: tuple[int, int, int, int], dtype: str) -> np.ndarray[Any, Any]:
    """Drawing every value would take longer than all else, so each head is the same stream from a later start."""
    heads, size = shape[0] * shape[1], shape[2] * shape[3]
    stream = np.random.default_rng(seed).standard_normal(size + heads, np.float32).astype(NUMPY[dtype])
    return np.lib.stride_tricks.sliding_window_view(stream, size)[:heads].copy().reshape(shape)


def _moved(tensor: QTensor, move: Callable[[Any], Any]) -> QTensor:
    parts = (None if part is None else move(part) for part in (tensor.codes, tensor.scales, tensor.biases))
    return QTensor(tensor.format, *parts)


def _on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


@dataclass(frozen=True, eq=False)
class Workload:
    """`options` are attention's, and must agree with the spec's flags. A paged spec adds its table and lengths."""

    spec: AttentionSpec
    backend: Backend
    queries: int
    tokens: int
    batch: int = 1
    kv_heads: int = 8
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.spec.key_blocks:
            raise ArgumentError("a workload has no lists, so it cannot explain, tune or run a spec with key_blocks")
        if self.spec.paged:
            pages = self.batch * math.ceil(self.tokens / self.page_size)
            table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(self.batch, -1)
            lengths = np.full(self.batch, self.tokens, np.int32)
            paging = {"page_table": self._placed(table), "seq_lens": self._placed(lengths)}
            self.__dict__["options"] = {**self.options, **paging}

    @classmethod
    def typical(
        cls, spec: AttentionSpec, backend: Backend, phase: str, options: Mapping[str, Any], tokens: int | None = None
    ) -> "Workload":
        """Prefill is always causal."""
        validate.one_of("phase", phase, PHASES)
        queries, usual = PHASES[phase]
        if phase == "prefill":
            spec, options = replace(spec, causal=True), {**options, "causal": True}
        if spec.out_dtype != spec.dtype:
            options = {**options, "out_dtype": spec.out_dtype}
        return cls(spec, backend, min(queries, tokens or usual), tokens or usual, options=options)

    @property
    def page_size(self) -> int:
        return typical_page_size(variant_of(self.spec))

    @property
    def problem(self) -> Problem:
        sizes = self.batch, self.kv_heads, self.queries, self.tokens, self.backend.processors
        return Problem(*sizes, page_size=self.page_size, window=self.options.get("window") or 0)

    @cached_property
    def arrays(self) -> tuple[Any, QTensor, QTensor]:
        spec = self.spec
        rows = self.batch * self.kv_heads * (self.tokens + spec.gqa * self.queries)
        needed = rows * (spec.head_dim + spec.v_head_dim) * ITEMSIZE[spec.dtype]
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise ArgumentError(f"these sizes need {needed / 1e9:,.0f} GB, more than this machine's memory")
        q = _normal(0, (self.batch, self.kv_heads * spec.gqa, self.queries, spec.head_dim), spec.dtype)
        k = self._stored(1, spec.k_format, spec.head_dim, spec.k_dtype)
        v = self._within(k) if spec.v_in_k else self._stored(2, spec.v_format, spec.v_head_dim, spec.v_dtype)
        return self._placed(q), k, v

    def _within(self, k: QTensor) -> QTensor:
        return k[..., : self.spec.v_head_dim]

    def _placed(self, array: Any) -> Any:
        return self.backend.cupy.asarray(array) if isinstance(self.backend, CudaBackend) else array

    def _stored(self, seed: int, format: Any, width: int, dtype: str) -> QTensor:
        if self.spec.paged:  # Drawn as one long head, so that no two pages are alike.
            pages = self.options["page_table"].size
            values = _normal(seed, (1, 1, pages * self.kv_heads * self.page_size, width), dtype)
            values = self._placed(values.reshape(pages, self.kv_heads, self.page_size, width))
        else:
            values = self._placed(_normal(seed, (self.batch, self.kv_heads, self.tokens, width), dtype))
        if get(format) == get(dtype):
            return QTensor(format, values)
        if isinstance(self.backend, SimulatedBackend):  # For so few tokens, the reference is quicker than a compile.
            return reference.quantize(values, format)
        return quantize(values, format, backend=self.backend.name)

    @property
    def cache_bytes(self) -> int:
        return self.arrays[1].nbytes + (0 if self.spec.v_in_k else self.arrays[2].nbytes)

    def call(self, schedule: Schedule | None = None, cache: tuple[QTensor, QTensor] | None = None) -> Callable[[], Any]:
        q, k, v = self.arrays[0], *(cache or self.arrays[1:])
        arguments = split_attention(q, k, v, self.options, self.spec.v_in_k)
        return PreparedCall(arguments, check_attention(arguments), self.backend, None, (schedule,) if schedule else ())

    def module(self, schedule: Schedule) -> Module:
        """What `call` would launch, on these very arrays."""
        arguments = split_attention(*self.arrays, self.options, self.spec.v_in_k)
        executable, _ = bind_attention(arguments, check_attention(arguments), self.backend, None, (schedule,))
        return executable.loaded.plan.main.module

    @cached_property
    def _expected(self) -> list[tuple[Any, Any]]:
        """The reference is slow, so it gets the newest queries of the first and the last KV head."""
        (q, k, v), gqa, expected = self.arrays, self.spec.gqa, []
        for b, head in {(0, 0), (self.batch - 1, self.kv_heads - 1)}:
            rows = np.s_[b : b + 1, head * gqa : (head + 1) * gqa, -_CHECKED_QUERIES:]
            options, outer = dict(self.options), slice(b, b + 1)
            if self.spec.paged:
                options |= {name: _on_host(options[name])[outer] for name in ("page_table", "seq_lens")}
                outer = slice(None)
            cache = (_moved(tensor[outer, head : head + 1], _on_host) for tensor in (k, v))
            expected.append((rows, reference.attention(_on_host(q)[rows], *cache, **options)))
        return expected

    def error(self, schedule: Schedule | None = None) -> float:
        out = _on_host(self.call(schedule)())
        return relative_error([out[rows] for rows, _ in self._expected], [true for _, true in self._expected])

    @cached_property
    def _caches(self) -> list[tuple[QTensor, QTensor]]:
        _, k, v = self.arrays
        is_bound_by_memory = self.queries * self.spec.gqa <= 128
        copies = min(math.ceil(_ROTATED_BYTES / self.cache_bytes), _MAX_COPIES) if is_bound_by_memory else 1
        keys = [_moved(k, _copy) for _ in range(copies - 1)]
        return [(k, v)] + [(each, self._within(each) if self.spec.v_in_k else _moved(v, _copy)) for each in keys]

    def seconds(self, schedule: Schedule | None = None) -> float:
        return seconds_per_call([self.call(schedule, cache) for cache in self._caches], self.backend)


def _copy(array: Any) -> Any:
    return array.copy()
