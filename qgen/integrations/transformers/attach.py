"""`attach` and `detach`."""

import warnings
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from qgen.errors import ArgumentTypeError, QgenError, UnsupportedModelError
from qgen.integrations.transformers.attachment import Attachment, attachment_of
from qgen.integrations.transformers.cache import ModelCache
from qgen.integrations.transformers.identity import identity_of
from qgen.integrations.transformers.layers import DequantizingLayer, LatentLayer, Layer
from qgen.kvcache.policy import LayerPolicy, ModelPolicy, layer_policies


def check_model(model: Any) -> None:
    if not hasattr(model, "set_attn_implementation"):
        raise ArgumentTypeError(f"model is a {type(model).__name__}; it must be a transformers model")


def attach(model: Any, policy: ModelPolicy, *, backend: str | None = None, default: bool = False) -> ModelCache:
    """A new, empty cache for `model`, to pass to it or to its `generate` as `cache=`.

    `policy` is a KVPolicy, a preset's name or a format; a list with one of those for each layer; or a function of
    `(layer, layers)` that returns one. With `default`, each `generate` that is given no cache makes such a one, until
    `detach`. A model whose attention qgen's kernels cannot take over gets a warning, and dequantized tokens at each
    step. One that cannot use the cache at all is refused with an UnsupportedModelError. Either way the model goes on
    working with its ordinary caches.
    """
    check_model(model)
    earlier = attachment_of(model)
    attachment = earlier or Attachment(model)
    try:
        ordinary = _ordinary_cache(model)
        layers = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 0)
        policies = layer_policies(policy, max(layers, len(ordinary.layers)))
        recipe = _layer_type(model, policies, backend), policies, backend
    except BaseException as error:
        if earlier is None:
            attachment.remove()
        if isinstance(error, UnsupportedModelError):
            raise UnsupportedModelError(f"qgen cannot serve {type(model).__name__}: {error}") from error.__cause__
        raise
    cache = ModelCache.replacing(_ordinary_cache(model), *recipe)
    cache.device, cache.attachment_key = model.device, attachment.key
    cache.identity = attachment.identity = identity_of(model)
    if default:
        attachment.default = recipe
    return cache


def detach(model: Any) -> None:
    """Undoes `attach`, if there was one. The model's caches keep their tokens, and work again after another."""
    check_model(model)
    if attachment := attachment_of(model):
        attachment.remove()


def _ordinary_cache(model: Any) -> Any:
    if model.config.is_encoder_decoder:
        raise UnsupportedModelError("it has an encoder")
    try:
        return DynamicCache(config=model.config)
    except (KeyError, AttributeError) as error:
        raise UnsupportedModelError(f"its layers need a cache of its own ({error})") from error


def _layer_type(model: Any, policies: list[LayerPolicy], backend: str | None) -> type[Layer]:
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "kv_lora_rank", None):
        return _rehearsed(model, LatentLayer, policies, backend)
    decoders = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each.config is config]
    try:
        if decoders and not any(decoder._can_set_attn_implementation() for decoder in decoders):
            raise UnsupportedModelError("it does not take its attention function from AttentionInterface")
        return _rehearsed(model, Layer, policies, backend)
    except UnsupportedModelError as error:
        try:
            attending = _rehearsed(model, DequantizingLayer, policies, backend)
        except UnsupportedModelError as second:
            raise UnsupportedModelError(", and ".join(dict.fromkeys([str(error), str(second)]))) from second.__cause__
        warnings.warn(
            f"qgen's kernels cannot attend for {type(model).__name__}, since {error}. Its cache is stored quantized, "
            "but is dequantized at every step, which is slower than an ordinary cache",
            stacklevel=3,
        )
        return attending


def _rehearsed(model: Any, attending: type[Layer], policies: list[LayerPolicy], backend: str | None) -> type[Layer]:
    """What a model does with its cache and its mask shows only when it runs."""
    cache = ModelCache.replacing(_ordinary_cache(model), attending, policies, backend, is_dry=True)
    try:
        with torch.no_grad():
            model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device), cache=cache, use_cache=True)
    except QgenError:
        raise
    except (TypeError, AttributeError, IndexError, ValueError, NotImplementedError) as error:
        raise UnsupportedModelError(f"it uses its cache or its mask in a way of its own ({error})") from error
    if not all(layer.is_initialized and not layer.is_waiting for layer in cache.attention_layers):
        raise UnsupportedModelError("some of its layers do not attend through the cache")
    return attending
