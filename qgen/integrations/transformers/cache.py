"""A transformers Cache whose layers are KVCaches."""

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from qgen.errors import ArgumentError, UnsupportedModelError
from qgen.integrations.transformers.masking import Masking, OwnOffset
from qgen.kvcache.cache import KVCache
from qgen.kvcache.policy import LayerPolicy, ModelPolicy, layer_policies


class Pending:
    """What `update` returns in place of all keys or all values. Attention stores the new ones once it has seen them."""

    def __init__(self, layer: "Layer", new: Any) -> None:
        self.layer, self.new = layer, new

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__torch_function__()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise UnsupportedModelError("it computes on the cached keys or values outside its attention function")

    __getitem__ = __torch_function__


class Layer(CacheLayerMixin):  # type: ignore[misc]
    """A layer that `is_dry` only checks that it is used as it must be: its attention gives zeros."""

    is_croppable, is_sliding, supports_early_init = True, False, False

    def __init__(self, policy: LayerPolicy, backend: str | None, is_dry: bool) -> None:
        super().__init__()
        self.policy, self._backend, self._is_dry = policy, backend, is_dry
        self.reset()

    def reset(self) -> None:
        self.cache: KVCache | None = None
        self.is_initialized = self.record_past = self.is_waiting = False
        self._length, self._croppable = 0, 0  # padding included
        self._real: Any = None
        self._window: int | None = None

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        batch, heads, _, width = key_states.shape
        self.cache = KVCache(
            self.policy, batch, heads, width, key_states.dtype, v_head_dim=value_states.shape[3],
            device=key_states.device, backend=self._backend,
        )  # fmt: skip
        self.is_initialized = True

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Pending, Pending]:
        self.is_waiting = True
        return Pending(self, key_states), Pending(self, value_states)

    def attend(self, q: Any, k: Any, v: Any, masking: Masking, options: dict[str, Any]) -> Any:
        if not self.is_waiting:
            raise UnsupportedModelError("several of its layers share one layer's keys and values")
        self.is_waiting = False
        if self.cache is None:
            self.lazy_initialization(k, v)
        assert self.cache is not None
        if self._is_dry:
            return q.new_zeros((*q.shape[:3], v.shape[3]))
        if (masking.past_lengths or [self._length] * len(q)) != self.cache.seq_lens.tolist():
            raise ArgumentError("attention_mask does not hide the same cached tokens as when they were stored")
        self._window = masking.window
        if not self.record_past:
            self._slide()
        q, k, v = map(masking.real_first, (q, k, v))
        out = self.cache.attend(q, k, v, lengths=masking.lengths, causal=True, window=masking.window, **options)
        self._real, self._length, self._croppable = (
            masking.real,
            self._length + q.shape[2],
            self._croppable + q.shape[2],
        )
        return masking.put_back(out)

    def _slide(self) -> None:
        if self.cache is not None and self._window is not None and self._length >= self._window:
            self.cache.keep_last(self._window - 1)
            self._croppable = 0

    def activate_past_recording(self, **_: Any) -> None:
        """From now on a sliding window frees its old tokens only at a crop, so that several steps can be undone."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers: `-n` removes n tokens, and a positive number is a length to keep."""
        count = int(tokens_to_remove)
        count = min(-count, self._length) if count <= 0 else max(self._length - count, 0)
        if count > self._croppable:
            raise ArgumentError(
                f"cannot crop {count} tokens: the sliding window has freed those before them; call "
                "activate_past_recording() first"
            )
        if self.cache is not None and count:
            self.cache.crop(count if self._real is None else self._real[:, -count:].sum(dim=1))
            self._length, self._croppable = self._length - count, self._croppable - count
            self._real = None if self._real is None else self._real[:, :-count]
        self._slide()

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.cache is not None:
            order = torch.arange(self.cache.batch)[torch.as_tensor(beam_idx).cpu()]
            self.cache.reorder(order)
            self._real = None if self._real is None else self._real[order]

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.cache is not None:
            self.reorder_cache(torch.arange(self.cache.batch).repeat_interleave(repeats))

    @property
    def value_count(self) -> int:
        """How many numbers of K and V the cache stands for. Those that have left a sliding window do not count."""
        if self.cache is None:
            return 0
        tokens = int(self.cache.seq_lens.clip(max=self._window or self._length).sum())
        return tokens * self.cache.kv_heads * (self.cache.head_dim + self.cache.v_head_dim)

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, OwnOffset(0)


class ModelCache(Cache):  # type: ignore[misc]
    """What `attach` returns. `layers[i].cache` is layer i's KVCache, once the layer has seen a token."""

    def __init__(self, layers: int, policy: ModelPolicy, backend: str | None, is_dry: bool = False) -> None:
        super().__init__(layers=[Layer(each, backend, is_dry) for each in layer_policies(policy, layers)])

    @property
    def nbytes(self) -> int:
        return sum(layer.cache.nbytes for layer in self.layers if layer.cache is not None)
