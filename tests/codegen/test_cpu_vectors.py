"""Users' functions and ALiBi over the CPU's vectors, whose lanes are tokens in decode and rows in prefill."""

import itertools
import math

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.reference.accuracy import BOUNDS, relative_error
from tests.ir import expressions
from tests.ir.expressions import KV_OFFSET, SAMPLES, Term
from tests.support import make_qkv, normal

KERNELS = pytest.mark.parametrize("queries", [2, 18], ids=["decode", "prefill"])


@pytest.mark.filterwarnings("ignore:.*negative")
@KERNELS
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_drawn_expressions_of_both_positions_agree_with_numpy(seed, queries):
    params, terms, _ = expressions.draw(100 * queries + seed, 100 if seed else 25)
    assert not expressions.disagreements("cpu", params, terms, in_pairs=True, queries=queries)


@np.errstate(all="ignore")
def test_int64_carries_between_its_halves_and_leaves_its_fast_paths():
    large = [2**31, 2**32 - 1, 2**32, 2**53 + 1, 2**63 - 1, -(2**31) - 1, -(2**32), -(2**63)]
    small = [0, 1, -1, -7, 2**15, 46341, 2**31 - 1, -(2**31)]
    xs, ys = np.array([*itertools.product(small, repeat=2), *zip(np.repeat(large, 8), large[:6] * 11, strict=False)]).T
    ys[1::8] = 3
    ys[:16] = np.arange(-8, 8)
    sources = ["x + y", "x - y", "x * y", "abs(x)", "x // 7", "x % 7", "x // 2**31", "x < y", "x == y", "x >= y"]
    sources += ["np.minimum(x, y)", "x.astype('float32')", "x.astype('int32') // 5", "x.astype('int32') % 2**30"]
    reads = f"xs[kv_pos - {KV_OFFSET}], ys[kv_pos - {KV_OFFSET}]"
    terms = [Term(f"(lambda x, y: {text})({reads})", eval(text, {"np": np, "x": xs, "y": ys})) for text in sources]
    assert len(xs) == SAMPLES
    assert not expressions.disagreements("cpu", {"xs": xs, "ys": ys}, terms, in_pairs=True)


def erf(x):
    """NumPy has none, so only the PyTorch front end traces it."""
    return np.vectorize(math.erf)(x) if isinstance(x, np.ndarray) else x.graph.add("erf", "float32", [x])


@np.errstate(all="ignore")
def test_elementary_functions_are_within_a_few_ulp_over_the_whole_range():
    functions = [np.exp, np.exp2, np.log, np.tanh, erf]
    bits = np.arange(0x00800000, 0x7F800000, 20011, dtype=np.uint32)
    sizes = np.concatenate([bits.view(np.float32), np.linspace(0, 160, 50001), [np.inf, np.nan]], dtype=np.float32)
    x = np.concatenate([sizes, -sizes])
    expected = np.array([function(x.astype(np.float64)) for function in functions]).astype(np.float32)

    def is_wrong(b, h, q_pos, kv_pos, x, expected, ulps):
        found, wanted = np.float32(0), expected[h, kv_pos]
        for head, function in enumerate(functions):
            found = np.where(h == head, function(x[kv_pos + q_pos]), found)
        is_close = abs(found - wanted) / abs(wanted) <= ulps * 2.0**-23
        is_tiny = (abs(wanted) < 2.0**-100) & (abs(found) < 2.0**-99)  # Their difference would be flushed.
        return ~(is_close | is_tiny | (found == wanted) | (np.isnan(found) & np.isnan(wanted)))

    def wrong_counts(ulps):
        k = np.broadcast_to(np.zeros(8, np.float32), (1, len(functions), len(x), 8))
        params = {"x": x, "expected": expected, "ulps": ulps}
        options = {"mask_mod": is_wrong, "params": params, "q_offset": 0, "return_lse": True, "backend": "cpu"}
        return np.exp(qgen.attention(k[:, :, :1], k, k, **options)[1]).ravel()

    assert wrong_counts(0.0).all()
    assert not wrong_counts(3.0).any()


@KERNELS
def test_alibi_and_bias_of_every_layout_at_any_distance(queries):
    q, k, v = make_qkv("float32", "float32", heads=(2, 1), lengths=(queries, 150), dims=(8, 8))
    wide = normal(1, (2, queries, 300))
    biases = [wide[..., ::2], wide[0, :, :1], *(normal(2, (queries, 150), dtype) for dtype in ("float16", "bfloat16"))]
    for bias, q_offset in zip(biases, [70, 2**31 + 70, -(2**40), 2**60], strict=True):
        slopes = np.float32([4, 1]) / np.float32(abs(q_offset))
        options = {"bias": bias, "alibi_slopes": slopes, "q_offset": q_offset, "return_lse": True}
        found, expected = qgen.attention(q, k, v, backend="cpu", **options), reference.attention(q, k, v, **options)
        assert max(map(relative_error, found, expected)) <= BOUNDS["float32"]


def test_a_score_does_not_depend_on_the_lanes_beside_it():
    """Lanes past the last key hold the biases of an earlier request."""
    q, k, v = make_qkv("float32", "float32", batch=2, heads=(1, 1), lengths=(1, 64), dims=(16, 16))
    options = {"score_mod": lambda score, *_: 30 * np.tanh(score / 30), "batch_invariant": True}
    for length in range(1, 33):
        outs = [
            qgen.attention(q, k, v, bias=np.reshape([first, 0.0], (2, 1, 1, 1)), seq_lens=[64, length], **options)[1]
            for first in (0, 100)
        ]
        np.testing.assert_array_equal(*outs)
