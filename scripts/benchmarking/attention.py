"""One attention workload, and how qgen and its peers enter a race on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

import qgen
from qgen.ir.dtypes import NUMPY
from qgen.reference.accuracy import BOUNDS

from .limits import rotated
from .race import Race, to_numpy

_CHECKED_QUERIES = 64


@dataclass
class Attention:
    """Unit-normal q [1, heads, queries, dim], k and v, in float32 but exact in both 16-bit types.

    A prompt is `causal`. So is a draft for qgen, but peers that would need a mask for it are spared that.
    """

    heads: int
    kv_heads: int
    dim: int
    queries: int
    tokens: int
    dtypes: tuple[str, ...]  # what peers may compute in
    latent_dim: int | None = None  # V is this many of K's first channels

    def __post_init__(self) -> None:
        random = np.random.default_rng(0)
        shapes = [(self.heads, self.queries), *[(self.kv_heads, self.tokens)] * 2]
        self.q, self.k, self.v = (
            random.standard_normal((1, *shape, self.dim), np.float32)
            .astype(NUMPY["bfloat16"])
            .astype("f2")
            .astype("f4")
            for shape in shapes
        )
        if self.latent_dim:
            self.v = self.k[..., : self.latent_dim]
        self.causal = 1 < self.queries == self.tokens
        self.scale, self.gqa = self.dim**-0.5, self.heads // self.kv_heads

    @property
    def flops(self) -> float:
        return 2 * self.heads * (self.dim + self.v.shape[-1]) * self.queries * (self.tokens - (self.queries - 1) / 2)

    def sample(self, out: Any) -> np.ndarray:
        """The part of an output that is checked: the last KV head's newest queries."""
        return self._newest(to_numpy(out).reshape(*self.q.shape[:3], -1))[..., : self.latent_dim]

    def _newest(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, -self.gqa :, -_CHECKED_QUERIES:]

    def true(self, k: Any, v: Any, causal: bool = True, **options: Any) -> np.ndarray:
        return qgen.reference.attention(self._newest(self.q), k[:, -1:], v[:, -1:], causal=causal, **options)

    @cached_property
    def expected(self) -> np.ndarray:
        return self.true(self.k, self.v, self.causal)

    def copies(self, make: Callable[[], Any], nbytes: int) -> list[Any]:
        """Decoding must find its cache in memory, as it would after the model's other layers."""
        return [make()] if self.causal else rotated(make, nbytes)

    def enter_peer(
        self, race: Race, name: str, make: Callable[[], Any], bits: float, tolerance: float = 2e-2, output: Any = None,
        always_masks: bool = False,
    ) -> None:  # fmt: skip
        """`make` gives a call on fresh copies of k and v, of which a value takes `bits`."""
        nbytes = int((self.k.size + (0 if self.latent_dim else self.v.size)) * bits / 8)
        expected = self.true(self.k, self.v) if always_masks else self.expected
        race.add(
            name, self.copies(make, nbytes), expected, tolerance, role="peer", **self.size(nbytes),
            output=lambda result: self.sample(output(result) if output else result),
        )  # fmt: skip

    def size(self, nbytes: int) -> dict[str, Any]:
        return {"nbytes": nbytes} if self.queries == 1 and not self.latent_dim else {"flops": self.flops}

    def copy_of(self, k: Any, v: Any, copy: Callable[[Any], Any]) -> tuple[Any, Any]:
        """A latent V stays a view of K."""
        k = copy(k)
        return k, k[..., : self.latent_dim] if self.latent_dim else copy(v)

    def packed(self, format: str, dtype: str) -> tuple[qgen.QTensor, qgen.QTensor]:
        return self.copy_of(self.k, self.v, lambda values: qgen.quantize(values.astype(NUMPY[dtype]), format))

    def enter_qgen(self, race: Race, format: str, dtype: str, name: str = "", **options: Any) -> int:
        """Returns the cache's bytes."""
        q, (k, v) = self.q.astype(NUMPY[dtype]), self.packed(format, dtype)
        nbytes = k.nbytes + (0 if self.latent_dim else v.nbytes)
        attend = partial(qgen.attention, q, causal=self.queries > 1, **options)
        calls = self.copies(lambda: partial(attend, *self.copy_of(k, v, copied)), nbytes)
        expected = self.true(k, v, **{key: value for key, value in options.items() if key != "return_weights"})
        race.add(
            name or f"qgen {format}", calls, expected, BOUNDS[dtype], **self.size(0 if "window" in options else nbytes),
            output=lambda result: self.sample(result[0] if isinstance(result, tuple) else result),
        )  # fmt: skip
        return nbytes


def copied(tensor: qgen.QTensor, change: Callable[[np.ndarray], np.ndarray] = np.copy) -> Any:
    parts = [None if part is None else change(part) for part in (tensor.codes, tensor.scales, tensor.biases)]
    return parts[0] if tensor.format.is_plain else qgen.QTensor(tensor.format, *parts)
