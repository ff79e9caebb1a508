"""Holds a cache's current State, and keeps the device in step with it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from qgen.arrays.view import Library, View
from qgen.errors import ArgumentError, CacheFullError
from qgen.kvcache import contents
from qgen.kvcache.allocator import Allocator
from qgen.kvcache.geometry import MAX_TOKENS
from qgen.kvcache.place import Place
from qgen.kvcache.request import Request
from qgen.kvcache.state import Lengths, State
from qgen.kvcache.step import Step
from qgen.runtime.backend import CAPTURED, Outcome


class Keeper:
    def __init__(self, state: State, max_bytes: int | None) -> None:
        self.state, self.max_bytes = state, max_bytes
        self.library: Library | None = None  # This is the library of the last call's q.
        self.like = state.place.owner  # `dequantize` returns the kind of array that was last appended.

    def exact(self, raises: bool = True) -> State:
        """The state, with the device's true lengths. It `raises` if the device has refused a step, but only once."""
        state = self.state
        if not state.is_sent:
            self.refuse_capture()
            state.send()
        if state.is_known:
            return state
        self.refuse_capture()
        lengths, has_failed = state.read_back()
        state = state.at(lengths)
        if has_failed:
            state.is_exact, state.room = False, -1
        self.state = state
        if has_failed and raises:
            state.clear_header()
            raise CacheFullError(
                "an earlier step went past the reserve, or had bad lengths on the GPU; it and all later ones gave NaN "
                "and appended nothing"
            )
        return state

    def refuse_capture(self) -> None:
        if self.state.place.is_capturing():
            raise ArgumentError(
                "the cache cannot grow, change or be read while a CUDA graph is captured; call reserve() beforehand, "
                "and capture only attend, append and prepared steps"
            )

    def synchronize(self) -> State:
        """The exact state, for a method that will change it or read its tokens. No capture allows either."""
        self.refuse_capture()
        return self.exact()

    def requests(self) -> list[Request]:
        return self.synchronize().current_requests()

    def allocator(self, requests: Sequence[Request]) -> Allocator:
        return Allocator(self.state, requests, self.max_bytes)

    def commit(self, state: State) -> None:
        before, self.state = self.state, state
        state.send(before)

    def commit_shorter(self, requests: Sequence[Request]) -> None:
        """Requests that have lost tokens keep their reserve, and let go of the rest. This never lacks room."""
        geometry, reserved = self.state.geometry, self.state.reserved
        limits = [min(each.limit, each.length + max(reserved, each.spare(geometry))) for each in requests]
        try:
            state = self.allocator(_limited(requests, limits)).finish()
        except CacheFullError:
            state = self.allocator(_limited(requests, [each.length for each in requests])).finish()
        self.commit(state)
        self.shrink()

    def shrink(self) -> None:
        with contextlib.suppress(CacheFullError):  # Moving pages needs room, and a later call may have it.
            if (allocator := self.allocator(self.state.requests)).shrink():
                self.commit(allocator.finish())

    def note_caller(self, step: Step) -> None:
        """The cache works on its last caller's stream, and dequantizes into the kind of array last appended."""
        if step.q.library is not self.library:
            self._switch_library(step.q)
        if step.new and step.new["k_new"].library is not self.like.library:
            self.like = step.new["k_new"].empty((1,), "uint8")

    def _switch_library(self, caller: View) -> None:
        """Takes a new library's stream. The first caller on a GPU also decides whose allocator the cache uses."""
        place, stand_in = self.state.place, caller.empty((1,), "uint8")
        if self.library is None and place.device is not None and caller.library is not place.owner.library:
            self.synchronize()
            place.wait_for_every_stream()
            place.caller = stand_in
            self.commit(contents.copied(self.state, Place(stand_in, place.backend), self.max_bytes))
        self.state.place.caller, self.library = stand_in, caller.library

    def _ends(self, step: Step, replacements: Mapping[str, View]) -> Lengths | None:
        """The lengths after `step`. It is None if a capture keeps the host from asking; the kernels then check."""
        state, batch = self.state, len(self.state.requests)
        if state.is_sent and state.place.is_capturing() and not (state.is_known and step.is_counted_on_host):
            return None
        state = self.exact()
        return state.lengths + state.advanced + step.counts(batch, replacements)

    def with_room(self, step: Step) -> tuple[State, Lengths | None]:
        """A state that `step` fits, which is not yet committed if it has grown, and the lengths after the step."""
        ends, state = self._ends(step, {}), self.state
        if ends is None and step.goes_by_position:
            self.refuse_capture()
        if ends is None or (ends <= state.limits).all():
            return state, ends
        if ends.max() > MAX_TOKENS:
            raise ArgumentError("the append would make a request longer than 2**29 tokens")

        # All requests get spare room at once, so that the next growth is far off.
        requests, geometry = self.requests(), state.geometry
        needed = [max(each.limit, end) for each, end in zip(requests, ends.tolist(), strict=True)]
        wanted = [
            max(limit, min(end + each._replace(length=end).spare(geometry), MAX_TOKENS))
            for each, end, limit in zip(requests, ends.tolist(), needed, strict=True)
        ]
        with contextlib.suppress(CacheFullError):
            return self.allocator(_limited(requests, wanted)).finish(), ends
        # Memory is short, so the other requests give up their spare room, unless the user has reserved it.
        return self.allocator(_limited(requests, needed if state.reserved else ends.tolist())).finish(), ends

    def advance(self, step: Step, counts: Lengths | None, run: Callable[..., Outcome], *arguments: object) -> None:
        """Runs a step that fits. `counts` matter only if they can differ, and are None if the host lacks them."""
        if not step.most:
            run(*arguments)
            return
        state = self.state
        was_exact, state.is_exact = state.is_exact, False  # After an interrupt, the device is asked.
        state.advanced += step.most
        if run(*arguments) is CAPTURED:
            state.header.is_captured = True
        elif not step.counted_by:
            state.is_exact = was_exact
        elif was_exact and counts is not None:
            self.state = state.at(state.lengths + (state.advanced - step.most) + counts)

    def check_reserved(self, step: Step, replacements: Mapping[str, View], kv_len: int) -> None:
        """Raises unless a prepared step fits. Unlike `State.has_room`, this may ask the device."""
        if (ends := self._ends(step, replacements)) is None:
            return
        if (ends > self.state.limits).any():
            raise CacheFullError("the step goes past the cache's reserve; call reserve(), and prepare it again")
        if ends.max(initial=0) > kv_len:
            raise CacheFullError(f"the step was prepared for requests of up to {kv_len} tokens; prepare it again")


def _limited(requests: Sequence[Request], limits: Sequence[int]) -> list[Request]:
    return [each._replace(limit=limit) for each, limit in zip(requests, limits, strict=True)]
