"""What `KVCache.prepare` returns."""

from typing import Any

from qgen.arrays.libraries import view_of_values
from qgen.errors import ArgumentError
from qgen.kvcache.keeper import Keeper
from qgen.kvcache.step import Step
from qgen.ops.prepared import PreparedCall

_NAMES = {"k_new": "k_new", "v_new": "v_new", "seq_lens": "lengths"}


class PreparedStep(PreparedCall):
    """Each call attends and appends, within the room that the cache had when the step was prepared."""

    def __init__(self, keeper: Keeper, step: Step) -> None:
        if "return_weights" in step.options:
            raise ArgumentError("a prepared step cannot return weights, whose number grows; call attend")
        keeper.refuse_capture()
        state, _ = keeper.with_room(step)
        self._keeper, self._step, self._batch = keeper, step, len(state.requests)
        self._is_counted_on_gpu = not step.is_counted_on_host
        # A mask or a bias may be wider than the cache is yet, and then bounds the steps.
        over_keys = [view_of_values(name, step.options[name]) for name in ("mask", "bias") if name in step.options]
        widest = max((view.shape[-1] for view in over_keys if view.shape), default=1)
        self._kv_len = widest if widest > 1 else state.longest_limit
        arguments, shape = step.split(state, self._kv_len)
        names = {field: name for field, name in _NAMES.items() if field in arguments.arrays}
        super().__init__(arguments, shape, state.place.backend, step.out, own_names=names)
        if state is not keeper.state:
            keeper.commit(state)
            state.place.backend.synchronize(step.q)

    def __call__(self, **replacements: Any) -> Any:
        keeper, step = self._keeper, self._step
        views = self._views_of(replacements) if replacements else {}
        state = keeper.state
        if len(state.requests) != self._batch:
            raise ArgumentError(f"the step was prepared for {self._batch} requests, not {len(state.requests)}")
        if (
            not state.has_room(step.most, self._is_counted_on_gpu)
            or state.longest + state.advanced + step.most > self._kv_len
        ):
            keeper.check_reserved(step, views, self._kv_len)
        counts = step.counts(self._batch, views) if step.counted_by and not self._is_counted_on_gpu else None
        keeper.advance(step, counts, self._call.run, views)
        return self._results_with(views)
