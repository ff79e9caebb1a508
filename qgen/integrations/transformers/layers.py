"""The layers of a model's cache that hold a KVCache."""

from dataclasses import replace
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from qgen.errors import ArgumentError, UnsupportedModelError
from qgen.integrations.transformers.masking import Masking
from qgen.kvcache.cache import KVCache
from qgen.kvcache.policy import LayerPolicy, policy_for

# Earlier versions of transformers keep an indexer's keys in another way, and there such models are refused.
Compressed: Any = getattr(cache_utils, "DynamicCompressedLayer", cache_utils.DynamicLayer)
# Where transformers has no DummyLayer yet, it gives a layer with no state a recurrent one that stays empty.
Stateless: Any = getattr(cache_utils, "DummyLayer", LinearAttentionLayer)


class Pending:
    """What `update` returns in place of all keys or all values. Attention stores the new ones once it has seen them."""

    def __init__(self, layer: "Layer", new: Any) -> None:
        self.layer, self.new = layer, new

    def to(self, device: Any, non_blocking: bool = False) -> "Pending":
        """A layer that shares another's keys asks for them on its own device."""
        if not isinstance(device, torch.device) or device != self.new.device:
            raise UnsupportedModelError(f"it converts the cached keys or values to {device}")
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__torch_function__()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise UnsupportedModelError("it computes on the cached keys or values outside its attention function")

    __getitem__ = __torch_function__


class OwnOffset(int):
    """The key offset that our layers report. A mask builder never sees the cache, and knows it by this."""

    layer: "Layer"


class Layer(CacheLayerMixin):  # type: ignore[misc]
    """A layer that `is_dry` only checks that it is used as it must be: its attention gives zeros."""

    has_own_mask = False  # The last mask for it was made by our function, so the model's attention is ours.
    is_compileable, is_croppable, is_sliding, supports_early_init = False, True, False, False
    sliding_window: int | None = None  # This is the window of the layer that transformers would have built.
    _freed = 0  # Older pickles lack it.

    def __init__(self, policy: LayerPolicy, backend: str | None, is_dry: bool = False) -> None:
        CacheLayerMixin.__init__(self)
        self.policy, self._backend, self._is_dry = policy, backend, is_dry
        Layer.reset(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_policy" in state:  # This was its name in qgen 0.1.
            self.policy = self.__dict__.pop("_policy")

    def reset(self) -> None:
        self.cache: KVCache | None = None
        self.is_initialized = self.record_past = self.is_waiting = False
        self._length, self._croppable = 0, 0  # Both count padding too.
        self._freed = 0  # The columns before this one may be gone.
        self._real: Any = None
        self._window: int | None = None

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        self._cache_for(key_states, value_states)

    def _cache_for(self, k: Any, v: Any) -> KVCache:
        """It takes V's dtype, since under autocast a rotary embedding or a norm widens Q and K."""
        if self.cache is None:
            batch, heads, _, width = k.shape
            self.cache = KVCache(
                self._policy_for(width, v.shape[3]), batch, heads, width, v.dtype, v_head_dim=v.shape[3],
                device=k.device, backend=self._backend,
            )  # fmt: skip
            self.is_initialized = True
        self.check_batch(len(k))
        return self.cache

    def _policy_for(self, head_dim: int, v_head_dim: int) -> LayerPolicy:
        return self.policy

    def check_batch(self, batch: int) -> None:
        if self.cache is not None and batch != self.cache.batch:
            raise ArgumentError(
                f"the cache holds a batch of {self.cache.batch}, and the model is given one of {batch}; reset() it, "
                "or match it with batch_repeat_interleave() or batch_select_indices()"
            )

    def check_padding(self, masking: Masking) -> None:
        if self.cache is not None and masking.past_lengths != self.cache.seq_lens.tolist():
            raise ArgumentError("attention_mask does not hide the same cached tokens as when they were stored")

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.is_waiting = True
        return Pending(self, key_states), Pending(self, value_states)

    def attend(self, q: Any, k: Any, v: Any, masking: Masking, options: dict[str, Any]) -> Any:
        """The first call after `update` appends k and v. Further ones come from the layers that share them."""
        appends, self.is_waiting = self.is_waiting, False
        cache, out_dtype = self._cache_for(k, v), v.dtype
        if self._is_dry:
            return v.new_zeros((*q.shape[:3], v.shape[3]))
        if masking.past != self._length - (0 if appends else q.shape[2]):
            raise ArgumentError(
                "the cache's layers hold different numbers of tokens, as after a forward pass that failed; reset() it"
            )
        dropped, window = self._dropped(masking.cached), masking.window
        if self._freed > dropped and masking.sees_before(self._freed):
            raise UnsupportedModelError("its mask keeps tokens that an earlier, narrower mask let the cache free")
        if self.sliding_window and (window is None or window > self.sliding_window):
            # Some models, such as Moshi, leave their window to the cache.
            window, options = self.sliding_window, options | {"kv_start": masking.lengths_before(dropped)}

        q, k, v = (each.to(getattr(torch, cache.dtype)) for each in (q, k, v))
        if appends:
            self._window = window
            if not self.record_past:
                self._slide()
            queries, keys, values = map(masking.real_first, (q, k, v))
            out = cache.attend(queries, keys, values, lengths=masking.lengths, **masking.options, **options)
            self._real = masking.real
            self._length, self._croppable = self._length + q.shape[2], self._croppable + q.shape[2]
        else:  # The window slides only at the next append, so all that the owner saw is still there.
            out = cache.attend(masking.real_first(q), q_offset=masking.past_lengths, **masking.options, **options)
        out = masking.put_back(out)
        if (late := masking.late_padding) is not None:  # `generate` reads the last column, even if it is padding.
            rows = slice(-late.shape[1], None)
            theirs = cache.attend(q[:, :, rows], **masking.late_options, **options)
            out[:, :, rows] = torch.where(late.to(q.device)[:, None, :, None], theirs, out[:, :, rows])
        return out.to(out_dtype)

    def _dropped(self, past: int) -> int:
        """How many of `past` columns transformers' own layer would no longer show."""
        return max(past - self.sliding_window + 1, 0) if self.sliding_window else 0

    def _slide(self) -> None:
        if self.cache is not None and self._window is not None and self._length >= self._window:
            self.cache.keep_last(self._window - 1)
            self._croppable, self._freed = 0, max(self._freed, self._length - self._window + 1)

    def activate_past_recording(self, **_: Any) -> None:
        """From now on a sliding window frees its old tokens only at a crop, so that several steps can be undone."""
        self.record_past = True

    def check_crop(self, tokens_to_remove: int) -> int:
        """How many tokens go. As in transformers, `-n` removes n tokens, and a positive number is a length to keep."""
        count = int(tokens_to_remove)
        count = min(-count, self._length) if count <= 0 else max(self._length - count, 0)
        if count > self._croppable:
            raise ArgumentError(
                f"cannot crop {count} tokens: the sliding window has freed those before them; call "
                "activate_past_recording() first"
            )
        return count

    def crop(self, tokens_to_remove: int) -> None:
        if (count := self.check_crop(tokens_to_remove)) and self.cache is not None:
            self.cache.crop(count if self._real is None else self._real[:, -count:].sum(dim=1))
            self._length, self._croppable = self._length - count, self._croppable - count
            self._real = None if self._real is None else self._real[:, :-count]
        self._slide()

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.cache is not None:
            order = torch.arange(self.cache.batch)[torch.as_tensor(beam_idx).cpu()]
            self.cache.reorder(order)
            self._real = None if self._real is None else self._real[order]

    def batch_select_indices(self, indices: Any) -> None:
        self.reorder_cache(indices)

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
        offset = OwnOffset(0)
        offset.layer = self
        return self._length + query_length, offset


class DequantizingLayer(Layer):
    """For a model that attends by itself. Each step hands it the dequantized tokens, padding included."""

    is_latent = False

    def _policy_for(self, head_dim: int, v_head_dim: int) -> LayerPolicy:
        """Keys are made of both a latent and its rotary part, so both take K's format."""
        if not self.is_latent:
            return self.policy
        latent, rotary = (policy_for(self.policy, width, width) for width in (head_dim, v_head_dim))
        return replace(latent, v=rotary.k)

    @property
    def is_sliding(self) -> bool:  # type: ignore[override]
        return self.sliding_window is not None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        cache, new = self._cache_for(key_states, value_states), (key_states, value_states)
        if self._is_dry:
            return new
        past = cache.dequantize() if self._length else [each[:, :, :0] for each in new]
        self._window, shown = self.sliding_window, slice(self._dropped(self._length), None)
        if not self.record_past:
            self._slide()
        cache.append(*(each.to(getattr(torch, cache.dtype)) for each in new))
        self._length, self._croppable = self._length + key_states.shape[2], self._croppable + key_states.shape[2]
        k, v = (torch.cat([torch.as_tensor(a)[:, :, shown].to(b), b], dim=2) for a, b in zip(past, new, strict=True))
        return k, v

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        dropped = self._dropped(self._length)
        return self._length - dropped + query_length, dropped


class LatentLayer(DequantizingLayer):
    """Multi-head latent attention caches a latent and a rotary key, from which the model makes K and V at each step."""

    is_latent = True


class IndexedLayer(DequantizingLayer, Compressed):  # type: ignore[misc]
    """Sparse attention, as in DeepSeek-V3.2. The keys of its indexer stay as transformers keeps them."""

    def __init__(self, policy: LayerPolicy, backend: str | None, is_dry: bool = False) -> None:
        Compressed.__init__(self)
        Layer.__init__(self, policy, backend, is_dry)

    @property
    def streams(self) -> dict[str, dict[str, Any]]:
        return {"compressed": self.compressed_states, "tail": self.compression_tails}

    def reset(self) -> None:
        Compressed.reset(self)
        Layer.reset(self)

    def check_crop(self, tokens_to_remove: int) -> int:
        if (count := Layer.check_crop(self, tokens_to_remove)) and self.compression_tails:
            raise ArgumentError(f"cannot crop {count} tokens: the model's indexer has merged them with earlier ones")
        return count

    def crop(self, tokens_to_remove: int) -> None:
        Layer.crop(self, tokens_to_remove)
        self.compression_history.clear()
        if not self.compression_tails:
            self.compressed_states.update(
                {name: keys[:, : self._length] for name, keys in self.compressed_states.items()}
            )

    def reorder_cache(self, beam_idx: Any) -> None:
        Layer.reorder_cache(self, beam_idx)
        for stream in self.streams.values():
            stream.update({name: state[torch.as_tensor(beam_idx).to(state.device)] for name, state in stream.items()})


class HybridLayer(LinearAttentionLayer, Layer):  # type: ignore[misc]
    """Attention beside a recurrent state, as in Falcon-H1."""

    is_compileable = False
    get_seq_length = Layer.get_seq_length

    def __init__(self, policy: LayerPolicy, backend: str | None, is_dry: bool = False, states: int = 1) -> None:
        Layer.__init__(self, policy, backend, is_dry)
        LinearAttentionLayer.__init__(self, number_of_states=states)

    def reset(self) -> None:
        Layer.reset(self)
        LinearAttentionLayer.__init__(self, number_of_states=self.number_of_states)

    def crop(self, tokens_to_remove: int) -> None:
        if (count := self.check_crop(tokens_to_remove)) or self.record_past:
            LinearAttentionLayer.crop(self, -count)
        Layer.crop(self, -count)

    def reorder_cache(self, beam_idx: Any) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        Layer.reorder_cache(self, beam_idx)


def states_of(layer: Any) -> dict[str, Any]:
    """The tensors that transformers keeps in a recurrent, hybrid or indexed layer, by their names in a file."""
    groups = layer.streams if isinstance(layer, IndexedLayer) else {}
    if isinstance(layer, LinearAttentionLayer):
        groups = {"conv": layer.conv_states, "recurrent": layer.recurrent_states}
    return {
        f"{kind}.{key}": state for kind, group in groups.items() for key, state in group.items() if state is not None
    }
