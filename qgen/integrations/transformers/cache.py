"""A transformers Cache whose attention layers are KVCaches."""

import copy
import weakref
from types import MethodType
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import Cache, LinearAttentionLayer

from qgen.errors import ArgumentError, UnsupportedModelError
from qgen.integrations.transformers import io
from qgen.integrations.transformers.identity import Identity, check_same_model
from qgen.integrations.transformers.layers import (
    Compressed,
    DequantizingLayer,
    HybridLayer,
    IndexedLayer,
    Layer,
    Stateless,
    states_of,
)
from qgen.kvcache.policy import LayerPolicy, ModelPolicy, layer_policies

_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID = (cache_utils.LinearAttentionAndFullAttentionLayer, cache_utils.LinearAttentionAndSlidingWindowAttentionLayer)
# A cache knows its attachment by a key, so that its copies and pickles hold no model.
ATTACHMENTS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class _OnClassOrInstance:
    """A method that is bound to whichever it is looked up on."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __get__(self, instance: Any, owner: type) -> Any:
        return MethodType(self._function, owner if instance is None else instance)


class ModelCache(Cache):  # type: ignore[misc]
    """What `attach` returns. If layer i attends, `layers[i].cache` is its KVCache, once it has seen a token."""

    identity: Identity | None = None  # This describes the model that filled it.
    is_loaded = False
    is_torn = False  # A pass failed after some layers had taken its tokens.
    passes = 0  # This many calls of an attached model are using it now.
    attachment_key = ""
    device: Any = None  # A file is loaded there.

    def __init__(self, layers: int, policy: ModelPolicy, backend: str | None, is_dry: bool = False) -> None:
        super().__init__(layers=[Layer(each, backend, is_dry) for each in layer_policies(policy, layers)])

    @classmethod
    def replacing(
        cls, ordinary: Any, attending: type[Layer], policies: list[LayerPolicy], backend: str | None,
        is_dry: bool = False,
    ) -> "ModelCache":  # fmt: skip
        """Makes the attention layers of `ordinary`, an empty DynamicCache, `attending` ones, and keeps the others."""
        cache = cls(0, [], backend)
        for index, (theirs, policy) in enumerate(zip(ordinary.layers, policies, strict=False)):
            if type(theirs) in _ATTENTION:
                layer = attending(policy, backend, is_dry)
            elif type(theirs) in _HYBRID and attending is Layer:
                layer = HybridLayer(policy, backend, is_dry, theirs.number_of_states)
            elif type(theirs) is Compressed and issubclass(attending, DequantizingLayer):
                layer = IndexedLayer(policy, backend, is_dry)
                layer.is_latent = attending.is_latent
            elif type(theirs) in (LinearAttentionLayer, Stateless):
                layer = theirs
            else:
                raise UnsupportedModelError(f"its layer {index} needs a {type(theirs).__name__} in its cache")
            if layer is not theirs:
                layer.sliding_window = getattr(theirs, "sliding_window", None)
                if getattr(theirs, "record_past", False):
                    layer.activate_past_recording()
            cache.layers.append(layer)
        if not cache.attention_layers:
            raise UnsupportedModelError("it has no layer that caches keys and values")
        return cache

    @property
    def attention_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    @property
    def nbytes(self) -> int:
        """A hybrid's recurrent states and an indexer's keys count too."""
        states = sum(state.nbytes for layer in self.layers for state in states_of(layer).values())
        return int(states) + sum(layer.cache.nbytes for layer in self.attention_layers if layer.cache is not None)

    def _check_attached(self) -> None:
        if not self.passes:
            raise ArgumentError(
                "this is qgen's cache, and the model is not attached; call attach(model, policy) first, and only then "
                "look up its forward"
            )

    def note_failure(self) -> None:
        """A recurrent state cannot show that it is ahead, so one that does not count its tokens is taken to be."""
        recurrent = [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer) and states_of(layer)]
        lengths = {int(getattr(layer, "cumulative_length_linear", -1)) for layer in recurrent}
        self.is_torn |= len(lengths | {layer.get_seq_length() for layer in self.attention_layers}) > 1

    def check_whole(self) -> None:
        if self.is_torn:
            raise ArgumentError(
                "a forward pass failed after some of the cache's layers had taken its tokens; reset() it"
            )

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> Any:
        """A `forward` that was looked up before `attach` passes no wrapper, so this is the first sign of its call.

        The cache cannot see which model calls, and switches its own. If the mask then comes from our function, that
        was the one. If not, `update` switches it back and refuses the call.
        """
        if self.passes or any(type(layer) is not Layer for layer in self.layers):
            self._check_attached()
        else:
            for layer in self.layers:
                layer.has_own_mask = False
            if attachment := ATTACHMENTS.get(self.attachment_key):
                attachment.stay_switched()
        return super().get_mask_sizes(*args, **kwargs)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if not self.passes and not any(getattr(layer, "has_own_mask", False) for layer in self.layers):
            if attachment := ATTACHMENTS.get(self.attachment_key):
                attachment.switch_back()
            self._check_attached()
        return super().update(*args, **kwargs)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(super().get_seq_length(layer_idx))

    def reset(self) -> None:
        self.is_torn = False
        for layer in self.layers:
            if type(layer) is LinearAttentionLayer:  # Its own `reset` would keep the batch size.
                LinearAttentionLayer.__init__(layer, number_of_states=layer.number_of_states)
            else:
                layer.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """`-n` removes n tokens, and a positive number is a length to keep. If it is refused, no layer changes."""
        count = max(layer.check_crop(tokens_to_remove) for layer in self.attention_layers)
        length = self.attention_layers[0].get_seq_length()
        recurrent = [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer) and states_of(layer)]
        if count and not all(_can_undo(layer, count, length) for layer in recurrent):
            raise ArgumentError(
                f"cannot crop {count} tokens: the model's recurrent layers have not recorded their states from before "
                "them; go on from a copy() instead"
            )
        for layer in self.layers:
            if isinstance(layer, Layer):
                layer.crop(tokens_to_remove)
            elif layer in recurrent and layer.record_past:
                layer.crop(-count)

    def batch_select_indices(self, indices: Any) -> None:
        if (first := self.attention_layers[0].cache) is not None:
            self.reorder_cache(torch.arange(first.batch)[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (first := self.attention_layers[0].cache) is not None:
            self.reorder_cache(torch.arange(first.batch).repeat_interleave(repeats))

    def copy(self) -> "ModelCache":
        """An independent cache with the same tokens."""
        return copy.deepcopy(self)

    __copy__ = copy

    def save(self, path: Any) -> None:
        """Writes one safetensors file, whole or not at all. Nothing is dequantized."""
        self.check_whole()
        io.write(path, self.layers, self.identity)

    @_OnClassOrInstance
    def load(self: Any, path: Any, device: Any = None, backend: str | None = None) -> "ModelCache":
        """A cache that goes on as the saved one would have, under the policies that it was saved with.

        `ModelCache.load(path)` makes a new one. `cache.load(path)` fills and returns `cache`, by default on its model's
        device, and so refuses another model's file at once.
        """
        cache: ModelCache = self(0, [], backend) if isinstance(self, type) else self
        backend = backend or next((layer._backend for layer in cache.attention_layers), None)
        device = cache.device if device is None else device
        layers, identity = io.read(path, device, backend)
        check_same_model(str(path), identity, cache.identity)
        cache.layers, cache.identity, cache.is_loaded, cache.device = layers, identity, True, device
        cache.is_torn = False
        return cache


def _can_undo(layer: Any, count: int, length: int) -> bool:
    """Whether a recurrent layer that has seen `length` tokens still has its states from `count` tokens ago."""
    history = getattr(layer, "recurrent_states_history", {})
    return (
        layer.record_past
        and all(state is None or len(history.get(i, ())) >= count for i, state in layer.recurrent_states.items())
        and all(
            state is None or state.shape[-1] >= min(layer.conv_kernel_size[i] - 1 + count, length)
            for i, state in layer.conv_states.items()
        )
    )
