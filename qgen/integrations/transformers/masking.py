"""What a model's mask says, in the terms of a cache that stores no padding."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from qgen.errors import UnsupportedModelError


class OwnOffset(int):
    """The key offset that our layers report. A mask builder never sees the cache, and knows it by this."""


def _window_of(function: Callable[..., Any]) -> tuple[bool, int | None]:
    """Whether a mask function is causal, and its window. It must be built of those two alone."""
    if function is masking_utils.causal_mask_function:
        return True, None
    name = getattr(function, "__qualname__", repr(function)).partition(".")[0]
    if getattr(function, "__module__", None) == masking_utils.__name__:
        closed_over = inspect.getclosurevars(function).nonlocals
        if name == "sliding_window_overlay":
            return False, int(closed_over["sliding_window"])
        if name == "and_masks":
            causal, windows = zip(*map(_window_of, closed_over["mask_functions"]), strict=True)
            return any(causal), min((window for window in windows if window is not None), default=None)
    raise UnsupportedModelError(f"its mask uses {name}, and only causal and sliding-window masks are served")


class Masking:
    """Made once for a forward pass, in place of a mask."""

    def __init__(self, function: Callable[..., Any], real: Any, past: int, queries: int) -> None:
        is_causal, self.window = _window_of(function)
        if not is_causal:
            raise UnsupportedModelError("its attention is not causal")
        if real is not None and real.shape[1] != past + queries:
            raise UnsupportedModelError(
                f"attention_mask has {real.shape[1]} columns for {past} cached and {queries} new tokens"
            )
        self.real = None if real is None or real.all() else real.cpu()  # [B, past + queries], false for padding
        self.past_lengths: list[int] | None = None
        self.lengths: list[int] | None = None  # of the new tokens, if some are padding
        if self.real is None:
            return
        starts = self.real[:, 0].int() + (self.real[:, 1:] & ~self.real[:, :-1]).sum(dim=1)
        if self.window is not None and starts.max() > 1:
            raise UnsupportedModelError("a sliding window would count the padding that lies between real tokens")
        self.past_lengths = self.real[:, :past].sum(dim=1).tolist()
        if not self.real[:, past:].all():
            self.lengths = self.real[:, past:].sum(dim=1).tolist()
            self._order = torch.argsort(~self.real[:, past:], dim=1, stable=True)[:, None, :, None]

    def real_first(self, tensor: Any) -> Any:
        """[B, H, n, D] with each request's real rows moved to the front."""
        return tensor if self.lengths is None else tensor.gather(2, self._index(tensor))

    def put_back(self, tensor: Any) -> Any:
        return tensor if self.lengths is None else torch.empty_like(tensor).scatter_(2, self._index(tensor), tensor)

    def _index(self, tensor: Any) -> Any:
        return self._order.to(tensor.device).expand_as(tensor)
