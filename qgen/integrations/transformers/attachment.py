"""Switches a model to our attention for as long as a call is given our cache. All other calls find it as it was."""

import inspect
import threading
import uuid
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from qgen.integrations.transformers.cache import ATTACHMENTS, ModelCache
from qgen.integrations.transformers.identity import check_same_model, identity_of
from qgen.integrations.transformers.interface import IMPLEMENTATIONS
from qgen.integrations.transformers.layers import DequantizingLayer, Layer
from qgen.kvcache.policy import LayerPolicy

_SWITCHING = threading.Lock()


def cache_keyword(model: Any) -> str:
    """transformers renamed this argument, and a model silently swallows the name that it does not know.

    A subclass or a wrapper whose `forward` takes only `**kwargs` goes by the model that it passes them to.
    """
    kinds = (kind for each in model.modules() if isinstance(each, PreTrainedModel) for kind in type(each).__mro__)
    forwards = (vars(kind)["forward"] for kind in kinds if "forward" in vars(kind))
    names = (name for forward in forwards for name in inspect.signature(forward).parameters)
    return next((name for name in names if name in ("cache", "past_key_values")), "past_key_values")


def attachment_of(model: Any) -> "Attachment | None":
    return getattr(model, "_qgen_attachment", None)


class Attachment:
    """It wraps methods, since a hook would miss a direct call of `forward`, and would not run after an interrupt."""

    def __init__(self, model: Any) -> None:
        self.model, self.identity = model, identity_of(model)
        # With `default=True`, these are the arguments of `ModelCache.replacing`.
        self.default: tuple[type[Layer], list[LayerPolicy], str | None] | None = None
        self.is_on, self._passes, self._stays = True, 0, False
        ATTACHMENTS[key := uuid.uuid4().hex] = self
        self.key = key
        self._before: list[str] = []
        self._wrapped: list[tuple[Any, str, Any, Any]] = []

        text = model.config.get_text_config(decoder=True)
        configs = [model.config, text, *(getattr(module, "config", None) for module in model.modules())]
        # A vision or audio tower has a config of another type, and keeps its attention.
        kinds = type(model.config), type(text)
        self._configs: list[Any] = list({id(each): each for each in configs if type(each) in kinds}.values())
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and type(module.config) in kinds:
                self._wrap(module, "forward", _forward)
                if hasattr(module, "generate"):
                    # In `model.generate(cache=attach(model, ...))`, Python has looked up `generate` before this runs.
                    self._wrap(module, "_prepare_generation_config", _prepare_config)
                    self._wrap(module, "_prepare_cache_for_generation", _prepare_cache)
                module._qgen_attachment = self

    def _wrap(self, module: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """A partial, unlike a closure, follows the model through a deep copy or a pickle."""
        method = getattr(module, name)
        wrapped = update_wrapper(partial(wrapper, self, cache_keyword(module), method), method, ("__doc__",), ())
        self._wrapped.append((module, name, vars(module).get(name), wrapped))
        setattr(module, name, wrapped)

    def remove(self) -> None:
        """A wrapper that has since been wrapped, as by torch.compile, stays and passes every call on."""
        self.is_on, self.default = False, None
        self.switch_back()
        for module, name, before, wrapped in self._wrapped:
            vars(module).pop("_qgen_attachment", None)
            if vars(module).get(name) is wrapped:
                delattr(module, name)
                if before is not None:
                    setattr(module, name, before)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, cache: ModelCache) -> None:
        cache.check_whole()
        if cache.is_loaded:
            check_same_model("the cache", cache.identity, self.identity)
        with _SWITCHING:
            self._enter(switches=not isinstance(cache.attention_layers[0], DequantizingLayer))
            cache.passes, cache.identity = cache.passes + 1, self.identity

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, cache: ModelCache) -> None:
        with _SWITCHING:
            cache.passes -= 1
            self._leave()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def stay_switched(self) -> None:
        """For a call that no wrapper saw begin, and so none will see end. It lasts until `switch_back`."""
        with _SWITCHING:
            if self.is_on and not self._stays:
                self._stays = True
                self._enter(switches=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def switch_back(self) -> None:
        with _SWITCHING:
            if self._stays:
                self._stays = False
                self._leave()

    def _enter(self, switches: bool) -> None:
        if not self._passes:
            self._before = [config._attn_implementation for config in self._configs]
            if switches:
                self._switch([self._ours(before) for before in self._before])
        self._passes += 1

    def _leave(self) -> None:
        self._passes -= 1
        if not self._passes:
            self._switch(self._before)

    def _ours(self, before: str) -> str:
        if before in IMPLEMENTATIONS:
            return before
        return "qgen_sdpa" if before != "eager" and self.model._supports_sdpa else "qgen"

    def _switch(self, names: list[str]) -> None:
        for config, name in zip(self._configs, names, strict=True):
            config._attn_implementation = {"": name}  # As a dict, it leaves the sub-configs alone.


def _renamed(keyword: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`cache=` takes our cache in every version of transformers."""
    if isinstance(kwargs.get("cache"), ModelCache):
        kwargs[keyword] = kwargs.pop("cache")
    return kwargs


def _forward(attachment: Attachment, keyword: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    caches = [each for each in (*args, *kwargs.values()) if isinstance(each, ModelCache)]
    if not caches or not attachment.is_on:
        return forward(*args, **kwargs)
    attachment.enter(caches[0])
    try:
        return forward(*args, **_renamed(keyword, kwargs))
    except BaseException:
        caches[0].note_failure()
        raise
    finally:
        attachment.leave(caches[0])


def _prepare_config(attachment: Attachment, keyword: str, prepare: Any, /, *args: Any, **kwargs: Any) -> Any:
    return prepare(*args, **_renamed(keyword, kwargs))


def _prepare_cache(
    attachment: Attachment, keyword: str, prepare: Any, /, generation_config: Any, model_kwargs: Any, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    """Ours replaces only the default cache, so `use_cache=False` and `cache_implementation` keep their meaning."""
    given, result = model_kwargs.get(keyword), prepare(generation_config, model_kwargs, *args, **kwargs)
    made = model_kwargs.get(keyword)
    if attachment.default and given is None and type(made) is DynamicCache and not made.offloading:
        model_kwargs[keyword] = ModelCache.replacing(made, *attachment.default)
    return result
