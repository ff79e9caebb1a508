"""Drives KVCache beside a plain model of it, which keeps one list of tokens for each request."""

import pickle
import tempfile
from copy import copy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import qgen
from qgen import KVPolicy, reference
from qgen.kvcache.allocator import addresses_in
from qgen.reference.accuracy import BOUNDS, relative_error
from tests.strategies import token_block
from tests.support import BACKENDS, download, map_parts, normal, upload

HEADS, GQA, DIM, DTYPE = 2, 2, 32, "float16"
AFFINE = [("affine4_t16", "affine4_g32"), ("affine8_g32", "affine4_g32")]
ROTATED = [("rot3_m64", "rot4"), ("rot4", "rot2_m64")]


class Model:
    """One request. `kv` is what attention must see, and the tokens before `sealed_end` never change again."""

    def __init__(self, policy):
        self.policy, self.kv, self.sealed_end = policy, np.zeros((2, HEADS, 0, DIM), "f4"), 0
        self.is_seen = np.zeros(0, bool)

    def __len__(self):
        return self.kv.shape[2]

    def copy(self):
        twin = Model(self.policy)
        twin.kv, twin.sealed_end, twin.is_seen = self.kv.copy(), self.sealed_end, self.is_seen.copy()
        return twin

    def extend(self, kv):
        self.kv = np.concatenate([self.kv, kv], axis=2)
        self.is_seen = np.append(self.is_seen, np.ones(kv.shape[2], bool))

    def seal(self):
        block = token_block(*map(qgen.formats.get, (self.policy.k, self.policy.v)))
        while (begin := max(self.sealed_end, self.policy.keep_first)) + block <= len(self) - self.policy.keep_recent:
            self.sealed_end = begin + block
            for tokens, format in zip(
                self.kv[:, :, begin : begin + block], (self.policy.k, self.policy.v), strict=True
            ):
                tokens[...] = reference.dequantize(reference.quantize(tokens.astype(DTYPE), format), "float32")

    def crop(self, count):
        self.kv = self.kv[:, :, : max(len(self) - count, 0)]
        self.sealed_end, self.is_seen = min(self.sealed_end, len(self)), self.is_seen[: len(self)]


class CacheMachine(RuleBasedStateMachine):
    backend = formats = None

    @initialize(data=st.data(), batch=st.integers(1, 3), page_size=st.sampled_from([16, 128]))
    def start(self, data, batch, page_size):
        formats, *kept = (data.draw(st.sampled_from(each)) for each in (self.formats, [0, 3, 20], [0, 5, 18]))
        policy, page_size = KVPolicy(*formats, *kept), max(page_size, token_block(*map(qgen.formats.get, formats)))
        self.cache = qgen.KVCache(policy, batch, HEADS, DIM, DTYPE, page_size=page_size, backend=self.backend)
        self.models, self.seed, self.left_behind = [Model(policy) for _ in range(batch)], 0, None

    def draw(self, heads, rows):
        self.seed += 1
        return normal(self.seed, (len(self.models), heads, rows, DIM), DTYPE)

    def call(self, method, *arrays, **options):
        if self.backend != "cuda":
            return method(*arrays, **options)
        return map_parts(method(*map_parts(arrays, upload), **options), download)

    def new_tokens(self, data, rows):
        each = st.lists(st.integers(0, rows), min_size=len(self.models), max_size=len(self.models))
        k, v, lengths = self.draw(HEADS, rows), self.draw(HEADS, rows), data.draw(st.none() | each)
        for b, model in enumerate(self.models):
            count = rows if lengths is None else lengths[b]
            model.extend(np.stack([k[b], v[b]])[:, :, :count])
            k[b, :, count:] = v[b, :, count:] = np.nan
        return k, v, lengths

    def dense(self):
        kv = np.zeros((2, len(self.models), HEADS, max(map(len, self.models)), DIM), "f4")
        for b, model in enumerate(self.models):
            kv[:, b, :, : len(model)] = np.where(model.is_seen[:, None], model.kv, 0)
        return kv

    def expected(self, q, **options):
        ends = [len(model) for model in self.models]
        mask = np.array([np.pad(model.is_seen, (0, max(ends) - len(model))) for model in self.models])
        return reference.attention(q, *self.dense(), seq_lens=ends, mask=mask[:, None, None], **options)

    def seal(self):
        for model in self.models:
            model.seal()

    @rule(data=st.data(), rows=st.sampled_from([1, 40, 3, 17, 150, 0]))
    def append(self, data, rows):
        k, v, lengths = self.new_tokens(data, rows)
        self.call(self.cache.append, k, v, lengths=lengths)
        self.seal()

    @rule(data=st.data(), rows=st.sampled_from([1, 4, 36]), appends=st.booleans(), window=st.sampled_from([999, 7]))
    def attend(self, data, rows, appends, window):
        q = self.draw(HEADS * GQA, rows)
        *new, lengths = self.new_tokens(data, rows) if appends else [None]
        options = {"causal": True, "window": window, "sinks": normal(0, HEADS * GQA), "return_lse": True}
        out, lse = self.call(self.cache.attend, q, *new, lengths=lengths, **options)

        ends, real = np.array([len(model) for model in self.models]), np.array(lengths or [rows] * len(self.models))
        true, true_lse = self.expected(q, q_offset=ends - real, **options)
        for b, count in enumerate(real):
            true[b, :, count:], true_lse[b, :, count:] = 0, -np.inf
        assert relative_error(out, true) <= BOUNDS[DTYPE]
        np.testing.assert_allclose(lse, true_lse, atol=5e-3)
        self.seal()

    @rule(steps=st.sampled_from([4, 20]), rows=st.sampled_from([1, 1, 2]), is_prepared=st.booleans())
    def decode(self, steps, rows, is_prepared):
        options = {"causal": True, "window": 25, "sinks": normal(self.seed, HEADS * GQA), "return_lse": True}
        step = None
        for _ in range(steps if self.backend == "cpu" else 1 + is_prepared):
            q, k, v = self.draw(HEADS * GQA, rows), self.draw(HEADS, rows), self.draw(HEADS, rows)
            if is_prepared and not step:
                self.cache.reserve(steps * rows)
                step = self.cache.prepare(*map_parts((q, k, v), upload if self.backend == "cuda" else copy), **options)
            if step:
                out, _ = self.call(lambda q, k, v, step=step: step(q=q, k_new=k, v_new=v), q, k, v)
            else:
                out, _ = self.call(self.cache.attend, q, k, v, **options)
            for b, model in enumerate(self.models):
                model.extend(np.stack([k[b], v[b]]))
            assert relative_error(out, self.expected(q, **options)[0]) <= BOUNDS[DTYPE]
            self.seal()

    @rule(data=st.data(), spare=st.sampled_from([0, 2]))
    def packed_step(self, data, spare):
        counts = [data.draw(st.sampled_from([1, 0, 3, 36])) for _ in self.models]
        padded = [self.draw(heads, 36) for heads in (HEADS * GQA, HEADS, HEADS)]
        packed = [
            np.concatenate([*(x[b, :, :n] for b, n in enumerate(counts)), np.full_like(x[0, :, :spare], np.nan)], 1)
            for x in padded
        ]
        options, starts = {"causal": True, "window": 999, "return_lse": True}, np.cumsum([0, *counts])
        out, _ = self.call(self.cache.attend, *(x.swapaxes(0, 1) for x in packed), cu_seqlens_q=starts, **options)
        offsets = [len(model) for model in self.models]
        for b, model in enumerate(self.models):
            model.extend(np.stack([x[b, :, : counts[b]] for x in padded[1:]]))
        true, _ = self.expected(padded[0], q_offset=offsets, **options)
        true = np.concatenate([*(true[b, :, :n] for b, n in enumerate(counts)), 0 * true[0, :, :spare]], 1)
        assert relative_error(out, true.swapaxes(0, 1)) <= BOUNDS[DTYPE]
        self.seal()

    @rule(tokens=st.sampled_from([0, 5, 300]))
    def reserve(self, tokens):
        self.cache.reserve(tokens)

    @rule(way=st.sampled_from(["copy", "save", "pickle"]))
    def go_on_with_a_twin(self, way):
        self.left_behind = self.cache, self.dense()
        if way == "save":
            with tempfile.TemporaryDirectory() as folder:
                self.cache.save(path := Path(folder, "cache"))
                self.cache = qgen.KVCache.load(path, backend=self.backend)
        else:
            self.cache = self.cache.copy() if way == "copy" else pickle.loads(pickle.dumps(self.cache))

    @rule(count=st.sampled_from([1, 6, 25, 0, 500]))
    def crop(self, count):
        self.cache.crop(count)
        for model in self.models:
            model.crop(count)

    @rule(data=st.data())
    def reorder(self, data):
        order = data.draw(st.lists(st.integers(0, len(self.models) - 1), min_size=1, max_size=3))
        self.cache.reorder(order)
        self.models = [self.models[index].copy() for index in order]

    @rule(data=st.data())
    def release(self, data):
        b = data.draw(st.integers(0, len(self.models) - 1))
        self.cache.release(b)
        self.models[b] = Model(self.cache.policy)

    @rule(kept=st.sampled_from([30, 2]), first=st.sampled_from([0, 4, 25]))
    def keep_last(self, kept, first):
        after = [model.is_seen.copy() for model in self.models]
        for is_seen in after:
            is_seen[first : max(len(is_seen) - kept, 0)] = False
        if all((np.diff(np.flatnonzero(~is_seen)) == 1).all() for is_seen in after):
            self.cache.keep_last(kept, first)
            for model, is_seen in zip(self.models, after, strict=True):
                model.is_seen = is_seen
        else:
            with pytest.raises(qgen.QgenError, match="one stretch"):
                self.cache.keep_last(kept, first)

    @rule(rows=st.sampled_from([2, 50]))
    def fail(self, rows):
        with pytest.raises(qgen.QgenError, match="softcap"):
            self.call(
                self.cache.attend, self.draw(HEADS, rows), self.draw(HEADS, rows), self.draw(HEADS, rows), softcap=-1
            )

    @invariant()
    def holds_the_models_tokens(self):
        assert self.cache.seq_lens.tolist() == [len(model) for model in self.models]
        np.testing.assert_array_equal(self.call(self.cache.dequantize), self.dense())

    @invariant()
    def writes_only_to_pages_of_its_own(self):
        state = self.cache._keeper.state
        pages = [(page, each.quantized_end) for each in state.current_requests() for page in each.table.tolist()]
        addresses = [address for (address, _, _), _ in pages]
        assert set(addresses) <= set(addresses_in(state.chunks).tolist())
        assert all(addresses.count(address) == 1 for (address, first, count), end in pages if first + count > end)

    def teardown(self):
        if getattr(self, "left_behind", None):
            np.testing.assert_array_equal(self.call(self.left_behind[0].dequantize), self.left_behind[1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("formats", "is_long"),
    [(AFFINE, False), *(pytest.param(each, True, marks=pytest.mark.slow) for each in (AFFINE, ROTATED))],
)
def test_cache_follows_its_model(formats, is_long, backend):
    machine = type("Machine", (CacheMachine,), {"backend": backend, "formats": formats})
    examples, steps = (40 + 40 * is_long, 25) if backend == "cpu" else (5 + 5 * is_long, 14)
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=steps))
