"""Each traced operation against PyTorch's own. A kernel holds one to a head, whose LSE over one key is its value."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from qgen.integrations.torch import flex_attention

ROWS = 300
# x and y are floats, and w may also be NaN or infinite. i and j are int64, n is an int32 that is not 0, c is an int8
# and u a uint8. p and r are bools, and v and a are vectors of floats and of int8.
REALS = """
    x + i; 2 - x; x * n; i / n; 3 / n; x // y; x % y; 7.5 % y; torch.fmod(x, y); -x; +x; abs(x); x**2; x**3; 2**x
    abs(x) ** 0.5; abs(y) ** -0.5; torch.pow(abs(y), x); x.add(i, alpha=2); torch.sub(x, 1, alpha=3); torch.rsub(x, y)
    torch.div(x, y, rounding_mode="trunc"); x.div(y, rounding_mode="floor"); x.floor(); x.ceil(); x.trunc(); x.frac()
    x.round(); torch.round(y * 1.01, decimals=1); (x * 7).round(decimals=-1); w.sign(); x.copysign(y); x.square()
    n.reciprocal(); u.sqrt(); abs(y).rsqrt(); x.exp(); torch.exp2(x); x.expm1(); abs(y).log(); abs(n).log2(); x.sin()
    abs(y).log10(); u.log1p(); x.tanh(); i.cos(); (x / 8).tan(); torch.special.erf(x); i.sigmoid(); F.sigmoid(x)
    F.gelu(x); F.gelu(x, approximate="tanh"); F.silu(x); F.mish(x); F.relu(x); F.relu6(x); F.leaky_relu(x, 0.2)
    F.elu(x); F.hardtanh(x); F.softplus(x * 9); F.softplus(x, beta=2, threshold=3); F.logsigmoid(x); F.softsign(x)
    torch.logaddexp(x, y); torch.lerp(x, y, 0.25); torch.nan_to_num(w, 1, 2, -3); w.clamp(-1, 2).nan_to_num(5)
    i.clamp(min=0.5); x.clamp(2, 1); x.clamp_min(y); torch.clamp_max(x, 1); torch.minimum(x, i); torch.max(x, y)
    torch.where(p, x, 1); torch.where(p, 1, 0.5); x.where(p, i); torch.tensor(2.0).where(p, x); x.masked_fill(p, 3)
    torch.tensor(3) / n; torch.tensor(3) - x; x.new_full((), 2.5); torch.ones_like(x); x.new_tensor(2) * x; i.type_as(x)
    v.sum(); v.prod(); v.mean(-1); v.amax(); v.min(); v @ v; torch.stack([x, i]).amin(0); (v[:, None] * v).sum(0)[1]
    v.view(3, 1).squeeze(1)[2]; v.unsqueeze(0).sum(1, keepdim=True).flatten()[0]; sum(v); v[..., -1]
    v[a.long() % 3].sum(); torch.tensor([1.0, 2, 3]) @ v; torch.tensor(2.0) ** x; np.float64(2) * x; torch.nn.GELU()(x)
"""
WHOLE_NUMBERS = """
    i // n; i % n; -7 // n; 7 % n; torch.fmod(i, n); i.div(n, rounding_mode="trunc"); torch.floor_divide(i, 4); i**2
    n ** (u % 4); c * c; c + 100; u - 200; -u; u + c; u * n; c.abs(); ~u; i & j; 5 | i; i ^ n; u << 3; i >> (u % 5)
    1 << (u % 9); i.sign(); i.round(); i.floor(); x.int(); x.long(); i.to(torch.int8); c.byte(); x.bool(); i.bool()
    p + r; p * r; p + 1; p & r; p | r; p ^ r; ~p; p & i; p == r; p > r; torch.maximum(p, r); p.sum(); p.int() - r.int()
    i < j; i <= x; i > 0.5; 3 >= i; i != j; c == u; u < 300; w == w; w.isnan(); w.isinf(); w.isfinite(); w.isneginf()
    w.isposinf(); torch.logical_and(i, x); i.logical_or(p); torch.logical_xor(p, j); torch.logical_not(i); i.clamp(j, 9)
    i.masked_fill(p, 2.5); torch.where(p, c, u); i.new_zeros(()); i.new_ones((), dtype=torch.bool) & p; a.sum()
    (a * i).amax(); (a == c).any(); (a > 0).all(dim=-1); torch.dot(a, a); torch.ops.aten.index(a, [u.long() % 3])
    torch.tensor(7) // n; torch.tensor(7) % n; torch.tensor(1) << (u % 9); torch.tensor(True) & p; torch.tensor(2) < i
"""


def expressions(text):
    return [expression.strip() for expression in re.split("[;\n]", text.strip())]


@pytest.fixture(scope="module")
def operands():
    random = torch.manual_seed(0)

    def integers(low, high, dtype=torch.int64, *axes):
        return torch.randint(low, high, (ROWS, *axes), generator=random).to(dtype)

    def signs():
        return integers(0, 2, torch.int32) * 2 - 1

    return {
        "x": integers(-32, 33) / 4, "y": integers(1, 30) / 8 * signs(), "i": integers(-20, 21), "j": integers(-9, 10),
        "w": torch.tensor([0, -1.5, 2.5, math.inf, -math.inf, math.nan])[integers(0, 6)],
        "n": integers(1, 9, torch.int32) * signs(), "c": integers(-128, 128, torch.int8),
        "u": integers(0, 256, torch.uint8), "p": integers(0, 2, torch.bool), "r": integers(0, 2, torch.bool),
        "v": integers(-9, 9, torch.float32, 3) / 2, "a": integers(-128, 128, torch.int8, 3),
    }  # fmt: skip


@pytest.mark.parametrize(("text", "tolerance"), [(REALS, 1e-5), (WHOLE_NUMBERS, 3e-7)], ids=["reals", "whole numbers"])
def test_operations_match_pytorch(operands, text, tolerance):
    codes, dtypes = [compile(expression, "<test>", "eval") for expression in expressions(text)], []

    def evaluate(row):
        names = {"torch": torch, "F": F, "np": np} | {name: values[row] for name, values in operands.items()}
        return [eval(code, names) for code in codes]

    def score_mod(score, b, h, q_idx, kv_idx):
        for head, value in enumerate(evaluate(q_idx)):
            dtypes.append(value.dtype)
            score = torch.where(h == head, value, score)
        return score

    query = torch.zeros(1, len(codes), ROWS, 32)
    _, lse = flex_attention(query, query[:, :, :1], query[:, :, :1], score_mod, return_lse=True)
    expected = map(torch.stack, zip(*map(evaluate, range(ROWS)), strict=True))
    wrong = [
        expression
        for expression, ours, dtype, theirs in zip(expressions(text), lse[0], dtypes, expected, strict=True)
        if dtype != theirs.dtype or not torch.allclose(ours, theirs.float(), rtol=tolerance, atol=tolerance)
    ]
    assert not wrong
