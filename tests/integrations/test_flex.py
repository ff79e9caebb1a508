import math
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, noop_mask, or_masks

import qgen
from qgen.codegen.variant import variant_of
from qgen.errors import ArgumentError, ArgumentTypeError, TraceError
from qgen.integrations.torch import flex_attention
from tests.integrations.flex_cases import eager
from tests.support import HOST_BACKENDS


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.manual_seed(seed))


def inputs(queries=21, keys=45, batch=2, heads=4, kv_heads=2, kv_batch=2):
    return normal(batch, heads, queries, 32), *normal(2, kv_batch, kv_heads, keys, 32, seed=1)


def flex(*args, **options):
    return flex_attention(*args, enable_gqa=True, return_lse=True, **options)


def assert_close(results, expected):
    torch.testing.assert_close(results, expected, atol=2e-5, rtol=2e-5)


def closures(seed, keys=45):
    """Both functions read tensors of every kind. The mask hides all keys from the last document's queries."""
    random = torch.manual_seed(seed)
    model = SimpleNamespace(tables=[normal(2 * keys, seed=seed), normal(4, keys, 3, seed=seed).bfloat16()])
    document = torch.randint(3, (keys,), generator=random, dtype=torch.int32)
    spans = torch.tensor([[0, keys // 2], [seed, keys], [0, 0]])
    gain, reach, rope = torch.tensor(0.5 + seed), torch.tensor(30 + seed), normal(2, keys, 4, seed=seed)

    def score_mod(score, b, h, q_idx, kv_idx):
        relative, learned = model.tables
        bias = relative[q_idx - kv_idx] + learned[:, :, 1][h, -1 - kv_idx] + learned[h][q_idx, 1:].float().amax()
        return gain * torch.nn.functional.gelu(score) + bias + torch.dot(rope[b, q_idx], rope[b, kv_idx])

    def in_span(b, h, q_idx, kv_idx):
        span = spans[document[q_idx] - 3]
        return (kv_idx >= span[0]) & (kv_idx < span[-1])

    near = or_masks(lambda b, h, q, kv: (q - kv).abs() < reach, lambda b, h, q, kv: (document[:2] == kv % 5).any())
    return score_mod, and_masks(in_span, near, noop_mask)


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_functions_match_eager(backend):
    tensors, functions = inputs(), closures(0)
    expected = eager(*tensors, *functions, scale=0.3)
    assert expected[1].isinf().any() and expected[1].isfinite().any()
    assert_close(flex(*tensors, *functions, scale=0.3, backend=backend), expected)


def test_new_values_and_sizes_compile_nothing(monkeypatch):
    specs = []
    monkeypatch.setattr(import_module("qgen.ops.attention"), "variant_of", lambda s: specs.append(s) or variant_of(s))
    for seed, keys in ((1, 50), (2, 55), (3, 60)):
        tensors, functions = inputs(keys=keys), closures(seed, keys)
        assert_close(flex(*tensors, *functions), eager(*tensors, *functions))
    assert len(specs) == 3 and len(set(specs)) == 1
    assert len(specs[0].params) == 9  # A tensor that is read twice is passed once.


def test_one_quantized_request_serves_a_batch():
    query, key, value = inputs(kv_batch=1)
    key = qgen.quantize(key, "q8_0")
    causal = lambda b, h, q_idx, kv_idx: q_idx >= kv_idx  # noqa: E731
    out = flex_attention(query, key, value, block_mask=causal, enable_gqa=True)
    assert_close(out, eager(query, qgen.dequantize(key), value, mask_mod=causal)[0])


def stripes(b, h, q_idx, kv_idx):
    return (q_idx + kv_idx) % 3 > 0


def listed(kinds, size, lengths):
    """A BlockMask whose lists disagree with its function, and have junk past their ends."""
    lists = []
    for kind in (1, 2):
        counts = (kinds == kind).sum(-1).int()
        lists += counts, (kinds != kind).int().argsort(stable=True).int()
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=size, mask_mod=stripes, seq_lengths=lengths)


def spelt_out(kinds, size):
    kinds = kinds.expand(2, 4, -1, -1).repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)
    return lambda b, h, q, kv: (kinds[b, h, q, kv] == 2) | ((kinds[b, h, q, kv] == 1) & stripes(b, h, q, kv))


@pytest.mark.parametrize("leading", [(2, 4), (1, 1)])
def test_a_block_mask_hides_unlisted_blocks_and_keeps_full_ones(leading):
    kinds = torch.randint(3, (*leading, 5, 4), generator=torch.manual_seed(0))
    block_mask, tensors = listed(kinds, (8, 12), (37, 45)), inputs(queries=37)
    assert_close(flex(*tensors, block_mask=block_mask), eager(*tensors, mask_mod=spelt_out(kinds, (8, 12))))

    rows, tensors = block_mask[:, :, 2:], inputs()
    rows.seq_lengths = 21, 45
    with pytest.raises(TraceError, match="sliced BlockMask"):
        flex(*tensors, block_mask=rows)
    rows.mask_mod = stripes
    assert_close(flex(*tensors, block_mask=rows), eager(*tensors, mask_mod=spelt_out(kinds[:, :, 2:], (8, 12))))


def test_a_gpu_is_never_waited_for(standin, standin_torch):
    kinds, tensors = torch.randint(3, (1, 1, 3, 4), generator=torch.manual_seed(0)), inputs()
    block_mask, gain = listed(kinds, (8, 12), (21, 45)).to("cuda"), torch.tensor(0.5).cuda()
    on_gpu = [tensor.cuda() for tensor in tensors]
    standin.take()
    results = flex(*on_gpu, lambda score, *_: score * gain + torch.tensor(1.0), block_mask)
    assert not standin.take().keys() & {"syncs", "downloads"}
    expected = eager(*tensors, lambda score, *_: score * 0.5 + 1, spelt_out(kinds, (8, 12)))
    assert_close([result.cpu() for result in results], list(expected))


TABLE = torch.arange(1000.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, q: torch.lgamma(s), "operation lgamma cannot"),
        (lambda s, q: s.cumsum(0), "Tensor.cumsum cannot"),
        (lambda s, q: s.item(), "Tensor.item cannot"),
        (lambda s, q: s.add_(1), "Tensor.add_ cannot"),
        (lambda s, q: torch.nn.functional.dropout(s), "dropout would give all scores the same"),
        (lambda s, q: s * torch.rand(()), "rand would give all scores the same"),
        (lambda s, q: s.type("torch.IntTensor"), "the type 'torch.IntTensor' cannot"),
        (lambda s, q: s + q.byte().clamp(max=300), "300 does not fit uint8"),
        (lambda s, q: torch.exp(s, out=TABLE[0]), "exp cannot be traced with these arguments.*out"),
        (lambda s, q: s if q > 0 else -s, "Python `if`.*torch.where"),
        (lambda s, q: math.exp(s), "`math` function"),
        (lambda s, q: [1.0, 2.0][q], "index into a list"),
        (lambda s, q: s * (q in {1, 2}), "key of a dict or a set"),
        (lambda s, q: s + np.ones(3), "a NumPy array"),
        (lambda s, q: (s * TABLE).sum(), r"all of a \(1000,\) tensor"),
        (lambda s, q: s * TABLE[:2], r"returns a tensor of shape \(2,\)"),
        (lambda s, q: TABLE[s], "an index that is a bool, a float"),
        (lambda s, q: TABLE[q, q], "1 axes is given 2 indices"),
        (lambda s, q: (s * TABLE[:4])[q], "index into a computed tensor"),
        (lambda s, q: (s * TABLE[:4]).max(0), "max along an axis"),
        (lambda s, q: (s > 0) - (q > 0), "no subtract of bool"),
        (lambda s, q: s.to(torch.complex64), "complex64 cannot"),
        (lambda s, q: sum(s * TABLE[at] for at in range(40)), "at most 32 tensors"),
        (lambda s, q: s > 0, "returns bool"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(TraceError, match=f"^score_mod.*{message}"):
        flex(*inputs(), lambda score, b, h, q_idx, kv_idx: function(score, q_idx))


def test_in_place_operators_reach_other_names_and_views():
    def mask_mod(b, h, q_idx, kv_idx):
        causal = q_idx >= kv_idx
        local, spare, view = causal, causal.clone(), causal.unsqueeze(0)
        local &= q_idx - kv_idx < 8
        spare &= kv_idx < 0
        return causal & view[0]

    assert_close(flex(*inputs(), block_mask=mask_mod), eager(*inputs(), None, mask_mod))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tensor_that_changes_once_read_is_refused(mode):
    def score_mod(score, b, h, q_idx, kv_idx):
        weight = torch.tensor(1.0)
        score = score + weight * q_idx
        weight *= 0.5
        return score + weight * kv_idx

    with mode(), pytest.raises(ArgumentError, match="changes a tensor that the kernel reads later"):
        flex(*inputs(), score_mod)


def test_a_float64_tensor_warns_at_the_line_that_reads_it():
    times = torch.arange(45, dtype=torch.float64)
    with pytest.warns(RuntimeWarning, match="rounds this float64 tensor") as caught:
        flex(*inputs(), lambda score, b, h, q_idx, kv_idx: score - times[kv_idx])
    assert caught[0].filename == __file__


def test_bad_calls_are_refused():
    query, key, value = inputs()
    with pytest.raises(ArgumentError, match="4 heads and key has 2; pass enable_gqa"):
        flex_attention(query, key, value)
    with pytest.raises(ArgumentTypeError, match="score_mod takes 4 arguments"):
        flex(query, key, value, lambda b, h, q_idx, kv_idx: q_idx)
    with pytest.raises(ArgumentError, match="query has shape"):
        flex(query[0], key, value)
    with pytest.raises(ArgumentTypeError, match="key is a ndarray"):
        flex(query, key.numpy(), value)
    with pytest.raises(ArgumentTypeError, match="block_mask is a Tensor"):
        flex(query, key, value, block_mask=torch.ones(21, 45, dtype=torch.bool))
    with pytest.raises(ArgumentError, match=r"lengths \(21, 50\), but query and key have \(21, 45\)"):
        flex(query, key, value, block_mask=create_block_mask(stripes, None, None, 21, 50, "cpu"))
    with pytest.raises(ArgumentError, match="lists for batch 1, 3 heads"):
        flex(query, key, value, block_mask=create_block_mask(stripes, None, 3, 21, 45, "cpu"))


def test_gradients_are_refused():
    query, key, value = inputs()
    slopes = torch.nn.Parameter(normal(4))
    for read in (lambda h: slopes[h], lambda h: (2 * slopes)[h], lambda h: slopes[0]):
        with pytest.raises(ArgumentError, match="closes over a tensor that requires grad"):
            flex(query, key, value, lambda score, b, h, *_, read=read: score + read(h))
    with pytest.raises(ArgumentError, match="requires grad"):
        flex(query.clone().requires_grad_(), key, value)
    with torch.no_grad():
        function = lambda score, b, h, *_: score * slopes[h]  # noqa: E731
        assert_close(flex(query, key, value, function), eager(query, key, value, function))
