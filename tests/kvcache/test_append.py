"""The append kernel. No attention kernel runs in these steps."""

import numpy as np
import pytest

import qgen
from qgen import KVCache, KVPolicy, reference
from qgen.arrays.libraries import view_of
from qgen.arrays.shapes import forget_shapes
from qgen.codegen.append import plan_append
from qgen.codegen.plan import Plan
from qgen.codegen.variant import Problem, over_cache, variant_of
from qgen.ir.target import PORTABLE_ARCHS, Target
from qgen.kvcache.step import check_step
from qgen.ops.attention import bind_attention
from qgen.runtime import nvrtc
from qgen.runtime.backend import REFUSED
from qgen.runtime.simulated import SimulatedBackend
from tests.golden_cases import assert_same_bytes
from tests.support import HOST_BACKENDS, needs_nvrtc, normal

MIXED = KVPolicy("affine4_t16", "affine4_g32", 4, 9)
# Blocks lie in the ring, across its end and the new rows, and in later tiles of those. Some steps cross a page.
COUNTS = [(1, 2, 0), (42, 1, 3), (1, 150, 1), (1, 0, 64), (130, 20, 65), (1, 1, 1)]


def assert_holds(cache, tokens, lengths):
    policy = cache.policy
    formats = [qgen.formats.get(format) for format in (policy.k, policy.v)]
    block = max(format.block if format.axis == "token" else 1 for format in formats)
    assert cache.seq_lens.tolist() == cache._keeper.state.read_back()[0].tolist() == list(lengths)
    for ours, x, format in zip(cache.dequantize(), tokens, formats, strict=True):
        for b, length in enumerate(lengths):
            first, expected = policy.keep_first, x[b, :, :length].astype(np.float32)
            end = first + max(length - first - policy.keep_recent, 0) // block * block
            expected[:, first:end] = reference.dequantize(reference.quantize(x[b, :, first:end], format), "float32")
            assert_same_bytes(ours[b, :, :length], expected)


def tokens_for(cache, length=320):
    sizes = cache.batch, cache.kv_heads, length
    return [normal(seed, (*sizes, width), cache.dtype) for seed, width in enumerate((cache.head_dim, cache.v_head_dim))]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize(
    ("policy", "dtype", "widths"),
    [
        (MIXED, "float16", (32, 32)),
        slow(KVPolicy("int8", "fp8_e4m3"), "bfloat16", (21, 9)),
        slow(KVPolicy("q4_1", "affine2_t16", 0, 70), "float16", (64, 48)),
        slow(KVPolicy("affine8_t16", "affine3_t128", 70, 0), "float32", (20, 32)),
        slow(KVPolicy("float16", "nvfp4", 1, 1), "float32", (7, 48)),
        slow(KVPolicy("fp8_block128", qgen.formats.codebook([-1, -0.3, 0.2, 1], 16), 0, 3), "bfloat16", (200, 16)),
    ],
)
def test_appends_give_the_references_values(backend, policy, dtype, widths):
    heads = 8 if backend == "cpu" else 2  # The long steps then take several threads.
    cache = KVCache(policy, 3, heads, widths[0], dtype, v_head_dim=widths[1], backend=backend)
    tokens, lengths = tokens_for(cache, 400), np.zeros(3, int)
    for counts in COUNTS:
        new = [np.stack([x[b, :, at : at + max(counts)] for b, at in enumerate(lengths)]) for x in tokens]
        cache.append(*new, lengths=counts)
        lengths += counts
        assert_holds(cache, tokens, lengths)


def launcher(cache, k, v, **options):
    """Launches a step as a graph would: the host neither checks nor counts."""
    state = cache._keeper.state
    q = k if options else np.empty((cache.batch, cache.kv_heads, 0, cache.head_dim), cache.dtype)
    step = check_step(state, view_of("q", q), k, v, None, options)
    bound, _ = bind_attention(*step.split(state, state.longest_limit), state.place.backend, None)
    return lambda: bound.loaded.launch(bound.args, bound.views, bound.like)


@pytest.fixture
def without_attention(monkeypatch):
    """A packed step must have queries, but need not wait for their kernels to compile."""
    for planner in ("cpu", "cuda"):
        monkeypatch.setattr(f"qgen.codegen.{planner}.attention.plan", lambda *arguments: Plan(()))
    forget_shapes()
    yield
    forget_shapes()


def adopt_the_devices_lengths(cache):
    state = cache._keeper.state
    cache._keeper.state = state.at(state.read_back()[0])


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_packed_rows_with_fewer_blocks_than_tasks(backend, monkeypatch, without_attention):
    monkeypatch.setattr(SimulatedBackend, "processors", 1)
    cache = KVCache(MIXED, 3, 3, 32, backend=backend)
    cache.reserve(200)
    tokens, lengths = tokens_for(cache), np.zeros(3, int)
    for counts in COUNTS:
        spans = [slice(at, at + count) for at, count in zip(lengths, counts, strict=True)]
        new = [np.concatenate([x[b, :, span].swapaxes(0, 1) for b, span in enumerate(spans)]) for x in tokens]
        launcher(cache, *new, cu_seqlens_q=np.cumsum([0, *counts]))()
        adopt_the_devices_lengths(cache)
        lengths += counts
    assert_holds(cache, tokens, lengths)


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_one_launch_replays_until_a_request_is_full_and_then_writes_nothing(backend):
    cache = KVCache(MIXED, 2, 1, 32, backend=backend)
    tokens, starts, rows = tokens_for(cache), np.array([0, 30]), 25
    cache.append(*(x[:, :, :30] for x in tokens), lengths=starts)
    cache.reserve(100)
    state, new = cache._keeper.state, [x[:, :, :rows].copy() for x in tokens]
    launch, lengths = launcher(cache, *new), starts.copy()
    while (lengths + rows <= state.limits).all():
        for given, x in zip(new, tokens, strict=True):
            given[:] = [x[b, :, at : at + rows] for b, at in enumerate(lengths)]
        launch()
        lengths += rows
    adopt_the_devices_lengths(cache)
    assert_holds(cache, tokens, lengths)

    state.control.numpy().view(np.int32)[4] += rows  # The first request's limit now lets it fit.
    before = [view.numpy().tobytes() for view in state.arrays]
    outcome = launch()
    assert outcome is REFUSED if backend == "cpu" else state.read_back()[1]
    assert [view.numpy().tobytes() for view in state.arrays] == before


@needs_nvrtc
@pytest.mark.parametrize("arch", PORTABLE_ARCHS)
@pytest.mark.parametrize("policy", ["fp8_e5m2", slow("4bit")])
def test_it_builds(policy, arch):
    layout, target = KVCache(policy, 0, 1, 64)._keeper.state.geometry.layout, Target(arch)
    spec = qgen.AttentionSpec(head_dim=64, k_format=layout.k.format, v_format=layout.v.format)
    variant = over_cache(variant_of(spec), layout)
    module = plan_append(variant, Problem(1, 1, 1, 64, 100, new_len=1), target).module
    assert nvrtc.compile_cubin(module.source, target, module.name).startswith(b"\x7fELF")
