"""Drives KVCache beside a plain model of it, which keeps one list of tokens for each request."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import qgen
from qgen import KVPolicy, reference
from qgen.reference.accuracy import BOUNDS, relative_error
from tests.support import BACKENDS, download, map_parts, normal, upload

HEADS, GQA, DIM, DTYPE, BLOCK = 2, 2, 32, "float16", 16
POLICIES = st.builds(
    KVPolicy, st.sampled_from(["affine4_t16", "affine8_g32"]), st.just("affine4_g32"),
    keep_first=st.sampled_from([0, 3, 20]), keep_recent=st.sampled_from([0, 5, 18]),
)  # fmt: skip


class Model:
    """One request. `kv` is what attention must see, and the tokens before `sealed_end` never change again."""

    def __init__(self, policy):
        self.policy, self.kv, self.sealed_end, self.dropped = policy, np.zeros((2, HEADS, 0, DIM), "f4"), 0, 0

    def __len__(self):
        return self.kv.shape[2]

    def copy(self):
        twin = Model(self.policy)
        twin.kv, twin.sealed_end, twin.dropped = self.kv.copy(), self.sealed_end, self.dropped
        return twin

    def extend(self, kv):
        self.kv = np.concatenate([self.kv, kv], axis=2)

    def seal(self):
        block = BLOCK if "_t" in self.policy.k else 1
        while (begin := max(self.sealed_end, self.policy.keep_first)) + block <= len(self) - self.policy.keep_recent:
            self.sealed_end = begin + block
            for tokens, format in zip(
                self.kv[:, :, begin : begin + block], (self.policy.k, self.policy.v), strict=True
            ):
                tokens[...] = reference.dequantize(reference.quantize(tokens.astype(DTYPE), format), "float32")

    def crop(self, count):
        self.kv = self.kv[:, :, : max(len(self) - count, 0)]
        self.sealed_end, self.dropped = min(self.sealed_end, len(self)), min(self.dropped, len(self))


class CacheMachine(RuleBasedStateMachine):
    backend = None

    @initialize(policy=POLICIES, batch=st.integers(1, 3), page_size=st.sampled_from([16, 48]))
    def start(self, policy, batch, page_size):
        self.cache = qgen.KVCache(policy, batch, HEADS, DIM, DTYPE, page_size=page_size, backend=self.backend)
        self.models, self.seed = [Model(policy) for _ in range(batch)], 0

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
            kv[:, b, :, model.dropped : len(model)] = model.kv[:, :, model.dropped :]
        return kv

    @rule(data=st.data(), rows=st.sampled_from([1, 40, 3, 17, 70, 0]))
    def append(self, data, rows):
        k, v, lengths = self.new_tokens(data, rows)
        self.call(self.cache.append, k, v, lengths=lengths)
        for model in self.models:
            model.seal()

    @rule(data=st.data(), rows=st.sampled_from([1, 4, 36]), appends=st.booleans(), window=st.sampled_from([999, 7]))
    def attend(self, data, rows, appends, window):
        q = self.draw(HEADS * GQA, rows)
        *new, lengths = self.new_tokens(data, rows) if appends else [None]
        options = {"causal": True, "window": window, "sinks": normal(0, HEADS * GQA), "return_lse": True}
        out, lse = self.call(self.cache.attend, q, *new, lengths=lengths, **options)

        ends, real = np.array([len(model) for model in self.models]), np.array(lengths or [rows] * len(self.models))
        starts = [model.dropped for model in self.models]
        true, true_lse = reference.attention(
            q, *self.dense(), seq_lens=ends, kv_start=starts, q_offset=ends - real, **options
        )
        for b, count in enumerate(real):
            true[b, :, count:], true_lse[b, :, count:] = 0, -np.inf
        assert relative_error(out, true) <= BOUNDS[DTYPE]
        np.testing.assert_allclose(lse, true_lse, atol=5e-3)
        for model in self.models if appends else ():
            model.seal()

    @rule(steps=st.sampled_from([4, 20]), rows=st.sampled_from([1, 1, 2]))
    def decode(self, steps, rows):
        for _ in range(steps if self.backend == "cpu" else 1):
            q, k, v = self.draw(HEADS * GQA, rows), self.draw(HEADS, rows), self.draw(HEADS, rows)
            options = {"causal": True, "window": 25, "sinks": normal(self.seed, HEADS * GQA)}
            out = self.call(self.cache.attend, q, k, v, **options)
            for b, model in enumerate(self.models):
                model.extend(np.stack([k[b], v[b]]))
            options |= {"seq_lens": list(map(len, self.models)), "kv_start": [model.dropped for model in self.models]}
            assert relative_error(out, reference.attention(q, *self.dense(), **options)) <= BOUNDS[DTYPE]
            for model in self.models:
                model.seal()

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

    @rule(kept=st.sampled_from([30, 2]))
    def keep_last(self, kept):
        self.cache.keep_last(kept)
        for model in self.models:
            model.dropped = max(model.dropped, len(model) - kept)

    @rule(rows=st.sampled_from([2, 50]))
    def fail_after_writing(self, rows):
        with pytest.raises(qgen.QgenError, match="softcap"):
            self.call(
                self.cache.attend, self.draw(HEADS, rows), self.draw(HEADS, rows), self.draw(HEADS, rows), softcap=-1
            )

    @invariant()
    def holds_the_models_tokens(self):
        assert self.cache.seq_lens.tolist() == [len(model) for model in self.models]
        np.testing.assert_array_equal(self.call(self.cache.dequantize), self.dense())

    def teardown(self):
        if hasattr(self, "cache"):
            self.cache.crop(10**6)
            for pool in (self.cache._plain, self.cache._sealed):
                assert sorted(pool._free) == list(range(len(pool._users))), "a page has leaked"


@pytest.mark.parametrize("backend", BACKENDS)
def test_cache_follows_its_model(backend):
    machine = type("Machine", (CacheMachine,), {"backend": backend})
    examples, steps = (80, 25) if backend == "cpu" else (8, 14)
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=steps))
