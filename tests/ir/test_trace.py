import itertools
import warnings

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.errors import TraceError
from qgen.formats import amax
from qgen.ir.ranges import ranges_of
from tests.golden_cases import assert_same_bytes
from tests.ir import expressions
from tests.ir.expressions import KV_OFFSET, SAMPLES, Term
from tests.support import BACKENDS, SIM, normal

may_be_negative = pytest.mark.filterwarnings("ignore:this integer's exponent may be negative")
PARAMS = {"t": True, "top": np.uint64(2**64 - 1), "small": np.int8(-128), "x": 0.1, "table": np.array([5, 6, 7])}
KNOWN = {
    "t**2 + t**2": np.int8(2),
    "np.square(t) + np.square(t)": np.int8(2),
    "top > kv_pos": True,
    "np.uint64(2**64 - 1) > kv_pos": True,
    "top == -b - 1": False,
    "top > -1": True,
    "kv_pos < 2**70": True,
    "np.clip(small, -200, 200)": np.int8(-128),
    "table[top]": 7,
    "table[2**70]": 7,
    "b + 2**24 + 1 > 16777216.0": True,
    "b + 2**24 < 16777216.5": True,
    "b + 2**24 + 1 <= (b + 2**24 + 1) + 0.5": True,
    "(x * 0 + 2.0**63).astype(np.uint64)": np.uint64(2**63),
    "np.round(x * 1e30).astype(np.int32)": np.int32(0),
    "x * 10 - 1": np.float32(0),
    "np.sign(x * -0.0)": np.float32(0),
    "(x * 0 + 4) % -2": np.float32(-0.0),
    "(x * -0.0) // 3": np.float32(-0.0),
    "(x - np.inf) ** 0.5": np.float32(np.nan),
    "2 ** (b + 5)": 32,
    "(-1) ** (b - 3)": -1,
    "(b + KV_OFFSET + 65) * 1.0": np.float32(2**24),
}


def trace(source, **names):
    function = eval(f"lambda score, b, h, q_pos, kv_pos, table: {source}", {"np": np, **names})
    return qgen.AttentionSpec(head_dim=8, score_mod=function, params={"table": [1, 2]}).score_program


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_edge_cases_have_numpys_values(backend):
    terms = [Term(text.replace("KV_OFFSET", str(KV_OFFSET)), np.full(SAMPLES, value)) for text, value in KNOWN.items()]
    assert not expressions.disagreements(backend, PARAMS, terms)


@may_be_negative
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_drawn_expressions_agree_with_numpy_or_are_refused_with_advice(backend, seed):
    params, terms, refusals = expressions.draw(seed, 100)
    assert len(refusals) < 10 and all("cannot be traced; write" in refusal for refusal in refusals)
    assert not expressions.disagreements(backend, params, terms)


@may_be_negative
@pytest.mark.slow
@pytest.mark.parametrize("backend", [SIM, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(2))
def test_drawn_expressions_agree_with_numpy_in_cuda(backend, seed):
    params, terms, _ = expressions.draw(seed, 40)
    assert not expressions.disagreements(backend, params, terms)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("score - 2 ** -(h + 1) * (q_pos - kv_pos)", r"2\.0"),
        ("2 ** -h", r"2\.0"),
        ("2 ** (-8 * (h + 1) // 4)", r"2\.0"),
        ("h ** -1", r"2\.0"),
        ("[1, 2][h]", "params"),
        ("{0: 1}.get(h, 2)", "params"),
        ("np.ones(4)[h]", "params"),
        ("score * (h in {1, 2})", "params"),
        ("score * (h in (1, 2))", "np.where"),
        ("np.where(h > 0, h.astype(np.int8), 300)", "astype"),
        ("score + next(counter)", "each time it is called.*params"),
    ],
)
def test_what_would_differ_is_refused_with_advice(source, advice):
    for _ in range(2):
        with pytest.raises(TraceError, match=advice):
            trace(source, counter=itertools.count())


@pytest.mark.parametrize("source", ["slopes[h]", "slopes[b, h]", "score * slopes", "slopes * score"])
def test_a_closed_over_tensor_belongs_in_params(source):
    with pytest.raises(TraceError, match="in `params`"):
        trace(source, slopes=pytest.importorskip("torch").ones(2, 2))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("table[-1]", "does not count from the end"),
        ("table[-h - 1]", "does not count from the end"),
        ("2 ** (h - 4)", r"2\.0"),
        ("2 ** table[h]", r"2\.0"),
        ("score + len(f'{h}')", "no number yet"),
    ],
)
def test_a_doubt_is_one_warning_at_the_users_line(source, message):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert trace(source) == trace(source)
    assert [(warning.filename, warning.lineno) for warning in caught] == [("<string>", 1)]


def test_sound_powers_and_indices_pass_in_silence():
    with warnings.catch_warnings(action="error"):
        program = trace("2**h + 2 ** (kv_pos % 4) + kv_pos**3 + 2 ** abs(q_pos - kv_pos) + table[h - 1] + 2.0**-h")
    assert sum(node.op == "power" for node in program.nodes) == 5


@pytest.mark.parametrize("op", ["+", "-", "*", "//", "%", "&", "|", "^", "<<", ">>"])
def test_ranges_hold_every_value(op):
    sides = ["np.clip({}, -5, 7)", "~np.clip({}, 2, 6)", "abs(np.clip({}, -9, 3))", "np.sign({})", "({} % 9 * 14)"]
    grid = {"np": np, "q_pos": np.arange(-9, 10)[:, None], "kv_pos": np.arange(-9, 10)}
    for x, y, dtype in itertools.product(sides, sides, ("int64", "int8")):
        source = f"({x.format('q_pos')}).astype('{dtype}') {op} ({y.format('kv_pos')}).astype('{dtype}')"
        low, high = ranges_of(trace(source).nodes)[-2]
        with np.errstate(all="ignore"):
            values = eval(source, grid)
        assert low <= values.min() and values.max() <= high, source


def test_the_reference_keeps_an_encoder_in_float32():
    def encode(x):
        step = amax(x) / np.sqrt(5000) * np.where(amax(x) > 2, 1.1, 0.9)
        return x / step, step

    format, x = qgen.Format(element="int8", block=32, scale="float32", encode=encode), normal(0, (50, 64))
    assert_same_bytes(qgen.quantize(x, format).scales, reference.quantize(x, format).scales)
