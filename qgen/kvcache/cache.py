"""`qgen.KVCache`."""

import copy
from collections.abc import Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.errors import ArgumentError, ArgumentTypeError, CacheFullError
from qgen.ir import validate
from qgen.ir.cache_layout import PAGE_UNIT
from qgen.ir.dtypes import float_dtype
from qgen.ir.format import Format
from qgen.ir.options import MAX_LENGTH, MAX_POSITION
from qgen.ir.spec import MAX_HEAD_DIM
from qgen.kvcache import contents, io
from qgen.kvcache.allocator import Allocator
from qgen.kvcache.dense import dequantized
from qgen.kvcache.geometry import MAX_TOKENS, geometry_of
from qgen.kvcache.keeper import Keeper
from qgen.kvcache.place import Place
from qgen.kvcache.policy import KVPolicy, policy_for
from qgen.kvcache.prepared import PreparedStep
from qgen.kvcache.request import Request
from qgen.kvcache.state import Header, State
from qgen.kvcache.step import Step, check_step, per_request
from qgen.ops.attention import bind_attention

_MAX_PAGE_TOKENS = 4096  # Larger pages would gain nothing, and kernels count a page's bytes in 32 bits.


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
        max_bytes: int | None = None,
    ) -> None:
        batch = validate.integer("batch", batch, 0, MAX_LENGTH)
        self.kv_heads = validate.integer("kv_heads", kv_heads, 1, MAX_LENGTH)
        self.head_dim = validate.integer("head_dim", head_dim, 1, MAX_HEAD_DIM)
        self.v_head_dim = validate.integer(
            "v_head_dim", head_dim if v_head_dim is None else v_head_dim, 1, MAX_HEAD_DIM
        )
        self.dtype = float_dtype("dtype", dtype)
        self.policy = policy_for(policy, self.head_dim, self.v_head_dim)
        sizes = self.policy, self.kv_heads, (self.head_dim, self.v_head_dim), self.dtype
        block = geometry_of(*sizes, PAGE_UNIT).layout.block
        self.page_size = max(64, block) if page_size is None else validate.integer("page_size", page_size, 1, 2**20)
        if self.page_size % block:
            raise ArgumentError(f"page_size is {page_size}; it must be a multiple of the block of {block} tokens")
        geometry = geometry_of(*sizes, min(self.page_size + -self.page_size % PAGE_UNIT, _MAX_PAGE_TOKENS))

        place, requests = Place.named(device, backend, dtype), [Request(0, self.policy.keep_first)] * batch
        empty = State(geometry, place, Header.at(place))
        self._keeper = Keeper(Allocator(empty, requests, None).finish(), None)
        self.max_bytes = max_bytes

    if not TYPE_CHECKING:  # Type checkers and `inspect` go on seeing the signature of __init__.

        @wraps(__init__)
        def __new__(cls, *arguments: Any, **options: Any) -> Self:
            # A pickle from 0.1 begins with this call. It would go on to fail on fields whose classes are gone.
            if cls is KVCache and not arguments and not options:
                raise ArgumentTypeError("a KVCache needs arguments; if qgen 0.1 pickled it, run: qgen upgrade OLD NEW")
            return super().__new__(cls)

    def __repr__(self) -> str:
        return f"KVCache({self.policy}, seq_lens={self.seq_lens.tolist()}, nbytes={self.nbytes})"

    @property
    def batch(self) -> int:
        return len(self._keeper.state.requests)

    @property
    def seq_lens(self) -> np.ndarray[Any, Any]:
        """Each request's number of tokens, on the host. Once a step has been captured, this waits for the GPU."""
        state = self._keeper.exact(raises=False)
        return state.lengths + state.advanced

    @property
    def nbytes(self) -> int:
        """All that is allocated, free pages and page tables included."""
        return self._keeper.state.nbytes

    @property
    def max_bytes(self) -> int | None:
        """No call leaves `nbytes` above this. It can be set."""
        return self._keeper.max_bytes

    @max_bytes.setter
    def max_bytes(self, most: int | None) -> None:
        if most is not None and (most := validate.integer("max_bytes", most, 0, 2**63)) < self.nbytes:
            raise CacheFullError(f"the cache takes {self.nbytes:,} bytes; max_bytes is {most:,}")
        self._keeper.max_bytes = most

    def reserve(self, tokens: int) -> None:
        """Makes room for that many more tokens in each request. Steps within it neither allocate nor upload."""
        tokens, keeper = validate.integer("tokens", tokens, 0, MAX_TOKENS), self._keeper
        requests = keeper.requests()
        # All get the same room, so that a graph that runs out does so for all at once.
        room = max(tokens, min((each.limit - each.length for each in requests), default=0))
        if any(each.length + room > MAX_TOKENS for each in requests):
            raise ArgumentError("the reserve would make a request longer than 2**29 tokens")
        keeper.commit(keeper.allocator([each._replace(limit=each.length + room) for each in requests]).finish(tokens))

    def append(self, k: Any, v: Any, lengths: Any = None) -> None:
        """Adds k and v [B, Hkv, n, D], or with `lengths` the first `lengths[b]` rows of each request."""
        keys = self._keeper.state.place.check("k", view_of("k", k))
        no_queries = keys.empty((self.batch, self.kv_heads, 0, self.head_dim), self.dtype)
        self._run(check_step(self._keeper.state, no_queries, keys.array, v, lengths, {}))

    def attend(self, q: Any, k_new: Any = None, v_new: Any = None, *, lengths: Any = None, **options: Any) -> Any:
        """`qgen.attention` over the stored tokens, and over new ones, which are seen unquantized and then appended.

        The keys of `mask`, `bias` and the weights are positions up to the longest request's length. With `lengths`,
        only that many of a request's rows are real, and the others' outputs are zero. With `cu_seqlens_q`, k_new and
        v_new are packed as q is.
        """
        return self._run(check_step(self._keeper.state, view_of("q", q), k_new, v_new, lengths, options))

    def prepare(
        self, q: Any, k_new: Any = None, v_new: Any = None, *, lengths: Any = None, **options: Any
    ) -> PreparedStep:
        """`attend`, as a call of the kind that `qgen.prepare` returns. It takes no memory, so `reserve` first."""
        step = check_step(self._keeper.state, view_of("q", q), k_new, v_new, lengths, options)
        self._keeper.note_caller(step)
        return PreparedStep(self._keeper, step)

    def _run(self, step: Step) -> Any:
        keeper, counts = self._keeper, None
        keeper.note_caller(step)
        state = keeper.state
        # Bad `lengths` raise even from a GPU, unless a capture forbids reading them.
        is_read = "seq_lens" in step.counted_by and not state.place.is_capturing()
        if step.counted_by and (is_read or step.is_counted_on_host):
            counts = step.counts(self.batch, {})
        kv_len = state.longest_limit
        if step.goes_by_position or not state.has_room(step.most, counts is None and bool(step.counted_by)):
            state, ends = keeper.with_room(step)
            kv_len = int(ends.max(initial=0)) if ends is not None and step.goes_by_position else state.longest_limit
        executable, results = bind_attention(*step.split(state, kv_len), state.place.backend, step.out)
        if state is not keeper.state:  # The cache grows only for a call that has passed every check.
            executable.check_indices()
            keeper.commit(state)
        keeper.advance(step, counts, executable.run)
        return results

    def crop(self, n_removed: Any) -> None:
        """Drops each request's newest tokens: that many, or all that it has. `n_removed` is a number or [B]."""
        counts, geometry = per_request("n_removed", n_removed, self.batch, 0, MAX_LENGTH), self._keeper.state.geometry
        pairs = zip(self._keeper.requests(), counts, strict=True)
        self._keeper.commit_shorter([each.cropped(max(each.length - count, 0), geometry) for each, count in pairs])

    def release(self, b: int) -> None:
        """Empties request `b`, whose slot can then take another."""
        b = validate.integer("b", b, 0, self.batch - 1)
        self.crop([MAX_LENGTH * (index == b) for index in range(self.batch)])

    def reorder(self, indices: Any) -> None:
        """Makes request `i` what request `indices[i]` was. They may repeat, and their number is the new batch."""
        order, keeper = per_request("indices", indices, None, 0, self.batch - 1), self._keeper
        requests = keeper.requests()
        first_uses = {index: b for b, index in reversed(list(enumerate(order)))}
        repeats = [b for b, index in enumerate(order) if first_uses[index] != b]
        for index in {order[b] for b in repeats}:
            requests[index] = requests[index].shared()
        allocator = keeper.allocator([requests[index] for index in order])
        allocator.separate(repeats)
        keeper.commit(allocator.finish())
        keeper.shrink()

    def keep_last(self, n_kept: int, keep_first: int = 0) -> None:
        """Hides and frees all but each request's newest tokens, and its first `keep_first`. Positions do not change."""
        n_kept = validate.integer("n_kept", n_kept, 0, MAX_POSITION)
        keep_first = validate.integer("keep_first", keep_first, 0, MAX_POSITION)
        self._keeper.commit_shorter([each.hiding(keep_first, each.length - n_kept) for each in self._keeper.requests()])

    def dequantize(self) -> tuple[Any, Any]:
        """What `attend` sees: k and v [B, Hkv, max(seq_lens), D] in float32, with zeros where there is no token."""
        requests = self._keeper.requests()
        return dequantized(self._keeper.state, requests, self._keeper.like)

    def copy(self) -> "KVCache":
        """An independent cache with the same tokens and the same reserve."""
        state, twin = self._keeper.synchronize(), super().__new__(type(self))
        place = Place(state.place.owner, state.place.backend)
        place.caller = state.place.caller
        vars(twin).update(vars(self), _keeper=Keeper(contents.copied(state, place, self.max_bytes), self.max_bytes))
        twin._keeper.like = self._keeper.like
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        twin = memo[id(self)] = self.copy()
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def _attributes(self) -> dict[str, Any]:
        """They include any that a user or a subclass has added."""
        return {name: value for name, value in vars(self).items() if name != "_keeper"}

    def save(self, path: Any) -> None:
        """Writes one safetensors file, whole or not at all. Nothing is dequantized."""
        io.write(path, *self._stored())

    @classmethod
    def load(cls, path: Any, device: Any = None, backend: str | None = None) -> "KVCache":
        """A cache that goes on as the saved one would have, on any device."""
        Place.named(device, backend)
        try:
            return cls._restored(*io.read(path), device, backend)
        except (ArgumentError, ArgumentTypeError) as error:
            raise ArgumentError(f"{path} is not a cache that qgen can load: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        place = self._keeper.state.place
        device = "cpu" if place.device is None else place.device
        return _unpickle, (type(self), *self._stored(), device, place.backend.name), self._attributes()

    def _stored(self) -> tuple[dict[str, str], dict[str, contents.Array]]:
        state = self._keeper.synchronize()
        return io.metadata_of(vars(self) | {"max_bytes": self.max_bytes}), io.tensors_of(state)

    @classmethod
    def _restored(
        cls, metadata: Mapping[str, str], tensors: Mapping[str, contents.Array], device: Any, backend: str | None
    ) -> "KVCache":
        cache = super().__new__(cls)  # A subclass's constructor may take other arguments.
        KVCache.__init__(cache, **io.settings_of(metadata), batch=0, device=device, backend=backend)
        empty = cache._keeper.state
        found = io.check_contents(tensors, empty.geometry)
        cache._keeper.commit(contents.state_of(found, empty.geometry, empty.place, cache.max_bytes))
        return cache


def _unpickle(cls: type[KVCache], *stored: Any) -> KVCache:
    """Pickles name this function, so it must stay."""
    return cls._restored(*stored)
