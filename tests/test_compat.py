import numpy as np
import pytest
import torch

import qgen
from qgen import compat, reference
from qgen.ir.dtypes import NUMPY
from qgen.reference.accuracy import relative_error
from tests.support import make_qkv, normal


@pytest.mark.parametrize("kind", [None, "causal", "mask", "bias"])
def test_mlxs_call(kind):
    q, k, v = make_qkv(lengths=(3, 70))
    mask = {"mask": normal(5, (3, 70)) > 0, "bias": normal(5, (1, 4, 1, 70))}.get(kind, kind)
    parts = k.codes, k.scales, k.biases, v.codes, v.scales, v.biases
    out = compat.quantized_scaled_dot_product_attention(q, *parts, scale=0.2, mask=mask)
    options = {None: {}, "causal": {"causal": True}}.get(kind, {kind: mask})
    assert relative_error(out, reference.attention(q, k, v, scale=0.2, **options)) < 2e-3


@pytest.mark.parametrize("softcap", [None, 2.0, 0.0])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_the_rust_kernels_call(softcap, kind):
    q, k, v = normal(0, (7, 6 * 32)), normal(1, (7, 2 * 32)), normal(2, (7, 2 * 32))
    out, weights = compat.gqa_attention_with_weights(*map(kind, (q, k, v)), 6, 32, 3, 0.3, 7, True, softcap)
    for h in range(6):
        ours, theirs = slice(32 * h, 32 * h + 32), slice(h // 3 * 32, h // 3 * 32 + 32)
        scores = 0.3 * q[:, ours] @ k[:, theirs].T
        scores = scores if softcap is None else softcap * np.tanh(scores / (softcap or 1))
        p = np.tril(np.exp(scores))
        p /= p.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(out[:, ours], p @ v[:, theirs], atol=1e-5)
        np.testing.assert_allclose(weights[h], p[-1], atol=1e-6)
    if softcap is None:
        np.testing.assert_array_equal(compat.gqa_attention(*map(kind, (q, k, v)), 6, 32, 3, 0.3, 7), out)


def test_jaxs_call():
    q, k, v = make_qkv("float32", "int8", "float32", batch=2)
    out = compat.grouped_query_attention_reference(q[:, :, 0], (k.codes, k.scales), v, np.array([0, 50]), soft_cap=5.0)
    assert not out[0].any()
    assert relative_error(out, reference.attention(q, k, v, scale=1, seq_lens=[0, 50], softcap=5)[:, :, 0]) < 2e-5


@pytest.mark.parametrize("block", [16, 48, 512])
def test_fastdeploys_call_takes_any_multiple_of_16(block):
    x = normal(0, (5, 200), "bfloat16")
    codes, scales = compat.per_token_quant(x, block)
    for index, first in enumerate(range(0, 200, block)):
        values = x[:, first : first + block].astype("f4")
        step = np.abs(values).max(axis=1, keepdims=True) / np.float32(448)
        np.testing.assert_array_equal(scales[:, index, None], step)
        np.testing.assert_array_equal(codes[:, first : first + block], (values / step).astype(NUMPY["float8_e4m3fn"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: compat.per_token_quant(x, 24), "multiple of 16"),
        (lambda x: compat.KVFP4QuantizeUtil.batched_quantize(x), r"\[tokens, heads, head_dim\]"),
        (lambda x: compat.gqa_attention(x, x, x, 2, 32, 2, 1.0, 4), r"k has shape \(4, 64\); it must be \(4, 32\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(qgen.QgenError, match=message):
        call(normal(0, (4, 64)))
