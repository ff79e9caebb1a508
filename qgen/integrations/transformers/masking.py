"""What a model's mask says, in the terms of a cache that stores no padding.

A mask counts columns, which include padding. The cache counts positions, which do not.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from transformers.masking_utils import sdpa_mask

from qgen.errors import TraceError, UnsupportedModelError
from qgen.integrations.torch.captures import Captures, CapturingGraph
from qgen.integrations.torch.flex import trace
from qgen.integrations.transformers.bounds import bounds_of


class Masking:
    """Made once for a forward pass, in place of a mask. `real` is [B, past + queries], and false for padding."""

    def __init__(
        self, function: Callable[..., Any], real: Any, past: int, queries: int, batch: int = 1, device: Any = "cpu"
    ) -> None:
        if real is not None and real.shape[1] != past + queries:
            raise UnsupportedModelError(
                f"attention_mask has {real.shape[1]} columns for {past} cached and {queries} new tokens"
            )
        self._function, self._device, self.past, self.queries = function, torch.device(device), past, queries
        self.real = None if real is None or real.all() else real.cpu()
        self._batch, self.cached = batch, past  # The cache had that many columns when the pass began.
        self.past_lengths = self.lengths_before(past)
        self.lengths: list[int] | None = None  # These count the real new tokens, if some are padding.
        self.late_padding: Any = None  # [B, n]: which of the last n queries are padding that follows a real token
        self._has_gaps = False
        if self.real is not None:
            self._find_padding(self.real)

        causal, self.window, is_exact = bounds_of(self._traced(function)["mask_mod"].program)
        # Leaving padding out keeps the tokens' order and only brings them closer, so both bounds hold for positions.
        self.options: dict[str, Any] = {"causal": causal, "window": self.window}
        if not is_exact or (self._has_gaps and self.window is not None):
            self.options |= self._traced(lambda b, h, q, kv: function(b, h, self._column(b, q), self._column(b, kv)))

    def __getitem__(self, key: Any) -> "Masking":
        """`mask[:, :, -n:, :]`. Gemma 4 drops the queries whose logits are not wanted before its sharing layers."""
        match key:
            case (b, h, slice(stop=None, step=None) as rows, kv) if b == h == kv == slice(None):
                first = rows.indices(self.queries)[0]
            case _:
                raise UnsupportedModelError("it indexes its mask")
        last = Masking(self._function, self.real, self.past + first, self.queries - first, self._batch, self._device)
        last.cached = self.cached
        return last

    def lengths_before(self, column: int) -> list[int]:
        return [column] * self._batch if self.real is None else list(self.real[:, :column].sum(dim=1).tolist())

    def _find_padding(self, real: Any) -> None:
        self._has_gaps = bool((real[:, 0].int() + (real[:, 1:] & ~real[:, :-1]).sum(dim=1)).max() > 1)
        if (new := real[:, self.past :]).all():
            return
        self.lengths = new.sum(dim=1).tolist()
        self._order = torch.argsort(~new, dim=1, stable=True)[:, None, :, None]
        if (late := ~new & (real.cumsum(dim=1)[:, self.past :] > 0)).any():
            self.late_padding = late[:, int(late.any(dim=0).int().argmax()) :]

    def _traced(self, function: Callable[..., Any]) -> dict[str, Any]:
        captures = Captures()
        try:
            mask_mod = trace("mask_mod", function, CapturingGraph(captures, self._device))
        except TraceError as error:
            raise UnsupportedModelError(f"its mask cannot be traced: {error}") from error
        return {"mask_mod": mask_mod, "params": captures.params or None}

    def _column(self, b: Any, position: Any) -> Any:
        return self._columns[b, position] if self._has_gaps else self._columns[b] + position

    @cached_property
    def _columns(self) -> Any:
        """The column of each request's first token, or where there are gaps, of each of its tokens."""
        if self.real is None:
            return torch.zeros(self._batch, dtype=torch.long, device=self._device)
        columns = torch.argsort(~self.real, dim=1, stable=True) if self._has_gaps else self.real.int().argmax(dim=1)
        return columns.to(self._device)

    @cached_property
    def late_options(self) -> dict[str, Any]:
        """For the queries of `late_padding`. They have no positions, so they go by their columns."""
        first = self.past + self.queries - self.late_padding.shape[1]
        return {"q_offset": first} | self._traced(lambda b, h, q, kv: self._function(b, h, q, self._column(b, kv)))

    def sees_before(self, column: int) -> bool:
        """Whether any query keeps a key before `column`."""
        if not column or (self.window is not None and self.past - self.window + 1 >= column):
            return False
        kept = sdpa_mask(
            batch_size=self._batch, q_length=self.queries, kv_length=column, q_offset=self.past,
            mask_function=self._function, attention_mask=None if self.real is None else self.real.to(self._device),
            allow_is_causal_skip=False, use_vmap=True, device=self._device,
        )  # fmt: skip
        return bool(kept.any())

    def real_first(self, tensor: Any) -> Any:
        """[B, H, n, D] with each request's real rows moved to the front."""
        return tensor if self.lengths is None else tensor.gather(2, self._index(tensor))

    def put_back(self, tensor: Any) -> Any:
        return tensor if self.lengths is None else torch.empty_like(tensor).scatter_(2, self._index(tensor), tensor)

    def _index(self, tensor: Any) -> Any:
        return self._order.to(tensor.device).expand_as(tensor)
