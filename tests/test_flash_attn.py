"""flash-attn's calls against a dense reference of what its documentation promises."""

from functools import partial

import numpy as np
import pytest

import qgen
from qgen.compat import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.support import captured

torch = pytest.importorskip("torch")

B, HQ, HKV, D = 3, 4, 2, 32
SEEDS = range(12)


def dense(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, b=0):
    """One request's output [Lq, Hq, D] and LSE [Hq, Lq]."""
    q, (k, v) = q.double(), (x.double().repeat_interleave(HQ // HKV, 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or D**-0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    if alibi_slopes is not None:
        scores -= alibi_slopes.expand(B, HQ)[b, :, None, None] * ahead.abs()
    left, right = (side if side >= 0 else np.inf for side in window_size)
    scores[:, (ahead < -left) | (ahead > (0 if causal else right))] = -np.inf
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(), v)
    return out, scores.logsumexp(-1).nan_to_num(neginf=np.inf)


def assert_close(results, expected, tolerance=1e-4):
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(torch.as_tensor(result).cpu().double(), wanted, atol=tolerance, rtol=tolerance)


def draw(seed, variants):
    """The generator and the options. Each variant is one kernel, over which the values vary."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    left, right = random.integers(0, 9, 2).tolist()
    options = {
        "full": {},
        "causal": {"causal": True, "window_size": (-1, right - 1), "alibi_slopes": torch.rand(HQ)},
        "right": {"window_size": (-1, right)},
        "left": {"window_size": (left, -1), "softcap": 2.0},
        "both": {"window_size": (left, right + 1), "alibi_slopes": torch.rand(*[(HQ,), (B, HQ)][seed // 5 % 2])},
    }[variants[seed % len(variants)]]
    return random, options | {"softmax_scale": [None, 0.3][random.integers(2)]}


def as_numpy(arguments):
    return {name: value.numpy() if torch.is_tensor(value) else value for name, value in arguments.items()}


@pytest.mark.parametrize("seed", range(20))
def test_func(seed):
    random, options = draw(seed, ["full", "causal", "right", "left", "both"])
    q, (k, v) = torch.randn(B, random.integers(1, 5), HQ, D), torch.randn(2, B, [2, 37][seed % 2], HKV, D)
    arguments = {"q": q, "k": k, "v": v, **options}
    out, lse, probs = flash_attn_func(**arguments, return_attn_probs=True)
    assert out.is_contiguous() and probs.shape == (0,)
    for b in range(B):
        assert_close((out[b], lse[b]), dense(q[b], k[b], v[b], **options, b=b))
    np.testing.assert_array_equal(flash_attn_func(**as_numpy(arguments)), out.numpy(), strict=True)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_varlen(seed, paged):
    random, options = draw(seed, ["full", "both", "causal", "left"])
    lengths = random.integers(0, 5, B), random.integers(0, 25, B) * (seed != 0)
    cu_q, cu_k = (torch.tensor([0, *np.cumsum(each)], dtype=torch.int32) for each in lengths)
    q, (k, v) = torch.randn(cu_q[-1], HQ, D), torch.randn(2, *((3 * B, 8) if paged else (cu_k[-1],)), HKV, D)
    table = torch.randperm(3 * B).reshape(B, 3).int() if paged else None
    out, lse, _ = flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, 4, 24, **options, return_attn_probs=True, block_table=table
    )
    assert lse.shape == (HQ, len(q)) and lse.is_contiguous()
    for b in range(B):
        rows = slice(cu_q[b], cu_q[b + 1])
        own = [x[table[b]].flatten(0, 1)[: lengths[1][b]] if paged else x[cu_k[b] : cu_k[b + 1]] for x in (k, v)]
        assert_close((out[rows], lse[:, rows]), dense(q[rows], *own, **options, b=b))


def turned(x, angles, interleaved):
    """x [L, H, D] with its pairs of channels, as complex numbers, turned by angles [L or 1, pairs]."""
    x, pairs = x.clone(), torch.arange(angles.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    z = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles)[:, None]
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


@pytest.mark.parametrize("layout", ["rows", "cache_batch_idx", "block_table"])
@pytest.mark.parametrize("seed", SEEDS)
def test_with_kvcache(seed, layout):
    random, options = draw(seed, ["full", "both", "causal", "left"])
    queries, new, interleaved = int(random.integers(1, 5)), int(random.integers(0, 4)), bool(random.integers(2))
    q, (k, v) = torch.randn(B, queries, HQ, D), torch.randn(2, B, new, HKV, D)
    caches = torch.randn(2, *((10, 8) if layout == "block_table" else (5, 24)), HKV, D)
    table = torch.randperm(10)[:9].reshape(B, 3) if layout == "block_table" else torch.randperm(5)[:B, None]
    table = torch.arange(B)[:, None] if layout == "rows" else table
    given = [torch.randint(0, 25 - new, (B,)).int(), 24 - new, 7 if new else None][random.choice([0, 0, 1, 2])]
    lengths = torch.as_tensor(24 if given is None else given).expand(B)
    pads = (torch.rand(B) * lengths).int() * (seed % 3 == 0)
    angles = torch.rand(30, [0, 8, 16][random.integers(3) if new else 0]) * 6
    arguments = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "cache_seqlens": given, **options}
    arguments |= {"cache_leftpad": pads if seed % 3 == 0 else None} | ({"k": k, "v": v} if new else {})
    if layout != "rows":
        arguments[layout] = table.int().squeeze(1)
    if angles.numel():
        arguments |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}

    expected = caches.clone().flatten(1, 2)
    arguments = as_numpy(arguments) if random.integers(2) else arguments
    out, lse = flash_attn_with_kvcache(**arguments, num_splits=seed, return_softmax_lse=True)
    assert type(out) is type(lse) is type(arguments["q"])
    for b, at in enumerate(lengths.tolist()):
        slots = (table[b, :, None] * caches.shape[2] + torch.arange(caches.shape[2])).flatten()
        expected[:, slots[at : at + new]] = torch.stack([turned(k[b], angles[at : at + new], interleaved), v[b]])
        query = turned(
            q[b], angles[at : at + (queries if "window_size" in options or options.get("causal") else 1)], interleaved
        )
        assert_close((out[b], lse[b]), dense(query, *expected[:, slots[pads[b] : at + new]], **options, b=b))
    torch.testing.assert_close(caches.flatten(1, 2), expected)


def test_pages_of_left_padding_may_be_absent():
    q, (k, v) = torch.randn(1, 1, HQ, D), torch.randn(2, 1, 8, HKV, D)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=13, cache_leftpad=[8], block_table=[[-1, 0]])
    assert_close((out[0],), dense(q[0], k[0, :5], v[0, :5])[:1])


def test_packed_k_and_v():
    torch.manual_seed(0)
    q, history = torch.randn(B, 1, HQ, D), torch.randn(2, B, 9, HKV, D)
    caches, rows = [qgen.QTensor.zeros("q8_0", (B, 16, HKV, D), like=q) for _ in "kv"], torch.arange(B)
    for at, new in ((0, history[:, :, :8]), (8, history[:, :, 8:])):
        out = flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=at, cache_batch_idx=rows)
    packed = [qgen.quantize(x.flatten(0, 1), "q8_0") for x in history]
    varlen = flash_attn_varlen_func(q[:, 0], *packed, torch.arange(B + 1), torch.arange(B + 1) * 9, 1, 9)
    k, v = (qgen.dequantize(x, "float32").unflatten(0, (B, 9)) for x in packed)
    for b in range(B):
        assert_close((out[b], varlen[b, None]), [dense(q[b], k[b], v[b])[0]] * 2, 1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": [0, 7, 0]}, r"cache_seqlens\[1\] is 7; it must be from 0 to 6"),
        ({"cache_seqlens": [0, 0, -1]}, r"cache_seqlens\[2\] is -1"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_batch_idx": [0, 1, 3]}, r"cache_batch_idx\[2\] is 3"),
        ({"cache_batch_idx": [0, 1, 1]}, "two new tokens to one place"),
        ({"cache_leftpad": [0, 4, 0]}, r"cache_leftpad\[1\] is 4; it must be from 0 to 3"),
        ({"block_table": [[0, -1], [1, -1], [-1, 2]]}, r"block_table\[2, 0\] is -1"),
        ({"block_table": [[0], [1], [2]], "cache_batch_idx": [0, 1, 2]}, "does not go with block_table"),
        ({"rotary_cos": torch.ones(4, 8), "rotary_sin": torch.ones(4, 8)}, "rotary_cos has no row"),
        ({"rotary_cos": torch.ones(8, 8)}, "come together"),
        ({"v": None}, "come together"),
        ({"v": torch.ones(B, 1, HKV, D)}, "v has shape"),
        ({"q": torch.ones(B, 1, 3, D)}, "q has 3 heads"),
        ({"q": torch.ones(B, 1, HQ, D, requires_grad=True)}, "q requires grad"),
        ({"alibi_slopes": torch.ones(2, HQ)}, "alibi_slopes has shape"),
        ({"window_size": 4}, "must be a pair"),
        ({"k_cache": qgen.QTensor.zeros("rot4_m64", (1, 1, 64, 64))}, "blocks span tokens"),
    ],
)
def test_a_refused_append_writes_nothing(change, message):
    caches, (k, v) = torch.zeros(2, B, 8, HKV, D), torch.ones(2, B, 2, HKV, D)
    arguments = {"q": torch.ones(B, 1, HQ, D), "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v}
    with pytest.raises(qgen.QgenError, match=message):
        flash_attn_with_kvcache(**arguments | {"cache_seqlens": 3} | change)
    assert not caches.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 2, 4], [0, 2, 4], 2, 2, 0.1), "dropout_p is 0.1"),
        (([0, 1, 4], [0, 2, 4], 2, 2), "max_seqlen_q is 2"),
        (([0, 2, 4], [0, 1, 4], 2, 2), "max_seqlen_k is 2"),
        (([0, 2, 4], [0, 3, 2], 2, 4), "must never fall"),
        (([0, 2, 4], [0, 2, 5], 2, 4), "as k has 4 tokens"),
    ],
)
def test_varlen_refusals(arguments, message):
    with pytest.raises(qgen.QgenError, match=message):
        flash_attn_varlen_func(*torch.ones(3, 4, HKV, D), *arguments)


def test_a_gpu_step_never_waits_and_keeps_a_bad_request_to_itself(standin, standin_torch):
    torch.manual_seed(0)
    q, (k, v), caches = torch.randn(B, 1, HQ, D), torch.randn(2, B, 1, HKV, D), torch.randn(2, B, 8, HKV, D)
    angles, lengths, rows = torch.rand(9, 8), torch.tensor([5, 8, -1]).int(), torch.tensor([2, 0, 1]).int()
    q, k, v, caches = (x.half() for x in (q, k, v, caches))
    given = [x.cuda() for x in (q, *caches, k, v, angles.cos(), angles.sin(), lengths, rows)]
    cu_q, cu_k = torch.arange(B + 1).cuda(), torch.tensor([0, 3, 11, 24]).cuda()
    standin.take()
    out, lse = flash_attn_with_kvcache(*given, return_softmax_lse=True)
    varlen = flash_attn_varlen_func(given[0][:, 0], *(x.flatten(0, 1) for x in given[1:3]), cu_q, cu_k, 1, 13)
    assert set(standin.take()) <= {"launches", "mallocs"}

    caches[:, 2, 5] = torch.cat([turned(k[0].float(), angles[5:6], True).half(), v[0]])
    torch.testing.assert_close(torch.stack([x.cpu() for x in given[1:3]]), caches)
    assert_close((out[0], lse[0]), dense(turned(q[0].float(), angles[5:6], True), *caches[:, 2, :6]), 5e-3)
    assert out.cpu()[1:].isnan().all()
    assert_close([varlen[1:2]], dense(q[1], *caches.flatten(1, 2)[:, 3:11])[:1], 5e-3)


@pytest.mark.slow
def test_a_captured_step_follows_the_lengths(any_gpu):
    cupy = pytest.importorskip("cupy")
    torch.manual_seed(0)
    q, (k, v), angles = torch.randn(B, 1, HQ, D).half(), torch.randn(2, B, 1, HKV, D).half(), torch.rand(8, 8)
    caches, table, lengths = torch.randn(2, 2 * B, 4, HKV, D).half(), torch.randperm(2 * B).reshape(B, 2), [0, 3, 5]
    given = [cupy.asarray(x.numpy()) for x in (q, *caches, k, v, angles.cos(), angles.sin(), torch.tensor(lengths))]
    step = partial(flash_attn_with_kvcache, *given, block_table=cupy.asarray(table.numpy()), causal=True)
    step()
    replay, out, _ = captured(step)
    expected = caches[:, table].flatten(2, 3)
    for done in range(2):
        replay()
        for b, at in enumerate(np.add(lengths, done)):
            query, key = (turned(x[b].float(), angles[at : at + 1], True) for x in (q, k))
            expected[:, b, at] = torch.cat([key.half(), v[b]])
            assert_close([out.get()[b]], dense(query, *expected[:, b, : at + 1])[:1], 5e-3)
        given[-1] += 1


@pytest.mark.slow
def test_cuda_kernels_read_long_requests_from_one_shared_page():
    _, options = draw(3, ["both"])
    cu_q, cu_k = [0, 1, 41, 44], [0, 19, 90, 91]
    q, (k, v) = torch.randn(44, HQ, D).half(), torch.randn(2, 91, HKV, D).half()
    out, lse, _ = flash_attn_varlen_func(q, k, v, cu_q, cu_k, 40, 71, **options, return_attn_probs=True, backend="sim")
    for b in range(B):
        rows, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        assert_close((out[rows], lse[:, rows]), dense(q[rows], k[keys], v[keys], **options, b=b), 5e-3)
