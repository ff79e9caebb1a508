"""Drawn expressions over every dtype, with the values that plain NumPy gives them, and a kernel that checks many."""

import random
from dataclasses import dataclass

import numpy as np

import qgen
from qgen.errors import TraceError
from qgen.ir.dtypes import FLOATS, INTEGERS, NUMPY
from qgen.ir.mods import describe_params, trace_mod
from tests.support import run_on

SAMPLES = 128
KV_OFFSET = 2**24 - 64  # Half of the positions do not fit a float32.
_REALS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 0.1, 3.0, 7.3, 255.9, -129.0, 16777217.0, 2.0**31, 2.0**63, -(2.0**63), 1e19]
_REALS += [3e38, 1e300, np.inf, -np.inf, np.nan]
_WHOLES = [0, 1, -1, 2, 3, -3, 7, 8, 31, 32, 63, 64, 65, 200, -200, 2**24 + 1, 2**31, 2**53 + 1]
_WHOLES += [2**63 - 1, -(2**63), 2**63, 2**64 - 1]
_LITERALS = [
    *map(str, [*_WHOLES, *_WHOLES[:8], 2**64, -(2**70), True, False]),
    *(f"float('{x}')" for x in _REALS),
    "np.True_", "np.int8(-128)", "np.uint8(255)", "np.int32(-1)", "np.int64(-5)", "np.uint64(2**64 - 1)",
    "np.uint64(3)", "np.float16(0.1)", "np.float32(0.1)", "np.float64(0.1)", "np.array(3)",
]  # fmt: skip
COMPARISONS = [f"x {op} y" for op in ("<", "<=", ">", ">=", "==", "!=")]
# Libraries round these in their own ways, so nothing is built on them if they give floats.
INEXACT = ["x ** y", "pow(x, y)", "np.power(x, 2)", "x ** 3", "x ** 0.5"]
INEXACT += [f"np.{op}(x)" for op in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos")]
_OPERATIONS = [
    *COMPARISONS, *INEXACT, *(f"x {op} y" for op in ("+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>") * 2),
    "-x", "+x", "~x", "abs(x)", "x ** 2", "divmod(x, y)[0]", "divmod(x, y)[1]", "sum([x])", "np.clip(x, y, z)",
    "x.clip(y, z)", "np.clip(x, None, y)", "np.where(z, x, y)", "np.where(z, x, y)",
    *(f"np.{op}(x, y)" for op in ("minimum", "maximum", "fmod", "copysign")),
    *(f"np.logical_{op}(x, y)" for op in ("and", "or", "xor")),
    *(f"np.{op}(x)" for op in ("sqrt", "square", "sign", "floor", "ceil", "trunc", "rint", "round", "fabs")),
    *(f"np.{op}(x)" for op in ("reciprocal", "logical_not", "isnan", "isinf", "isfinite", "zeros_like", "ones_like")),
    *(f"x.astype('{dtype}')" for dtype in ("bool", *INTEGERS, "float32", "float64")),
]  # fmt: skip
_NAMESPACE = {"np": np}


@dataclass
class Term:
    source: str
    value: object
    defined: object = True  # for each sample, whether every machine gives NumPy this value
    is_exact: bool = True


def _is_float(value):
    return "float" in np.asarray(value).dtype.name


def _edges(dtype):
    if dtype == "bool":
        return [False, True]
    if dtype not in INTEGERS:
        return _REALS
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return [n for n in (*_WHOLES, low, low, low + 1, high, high - 1, -1, 0) if low <= n <= high]


def _apply(operation, terms):
    """NumPy's result under the documented rules: floats are float32, and a float wraps into an integer."""
    values = dict(zip("xyz", (term.value for term in terms), strict=True))
    used = {name: terms["xyz".index(name)] for name in compile(operation, "", "eval").co_names if name in values}
    x, y, _ = values.values()
    result = eval(operation, _NAMESPACE, values)
    if operation in COMPARISONS:
        is_exact = all(side.dtype.kind in "iu" for side in (x, y) if np.ndim(side))
        narrows = not is_exact and (_is_float(x) or _is_float(y))
    else:
        narrows = _is_float(result)
    if narrows:
        narrow = {name: np.asarray(value, np.float32) for name, value in values.items()}
        result = eval(operation, _NAMESPACE, narrow | ({"z": values["z"]} if "where" in operation else {}))
        result = result.astype(np.float32) if _is_float(result) else result
    if "astype" in operation and _is_float(x) and result.dtype.kind in "iu":
        result = np.array([int(n) % 2**64 if np.isfinite(n) else 0 for n in x], np.uint64).astype(result.dtype)

    defined = np.ones(SAMPLES, bool)
    for term in used.values():
        defined &= term.defined
    if _is_float(result):
        defined &= ~((result != 0) & (np.abs(result) < 2.0**-126))  # Kernels flush these.
        if "copysign" in operation:
            defined &= y == y
        if "imum" in operation or "clip" in operation:  # Either zero may win a tie.
            defined &= sum(np.asarray(term.value == 0, int) for term in used.values()) < 2
    source = f"(lambda {', '.join(used)}: {operation})({', '.join(term.source for term in used.values())})"
    return Term(source, result, defined, operation not in INEXACT or not _is_float(result))


def _function(source, params):
    return eval(f"lambda b, h, q_pos, kv_pos, {', '.join(params)}: {source}", _NAMESPACE)


@np.errstate(all="ignore")
def draw(seed, count):
    """Params, `count` terms over them that NumPy and the tracer both take, and the tracer's refusals of others."""
    chance, params, leaves = random.Random(seed), {}, [Term("kv_pos", KV_OFFSET + np.arange(SAMPLES))]
    for dtype in ("bool", *INTEGERS, *FLOATS, "float64"):
        table = np.array([chance.choices(_edges(dtype), k=SAMPLES) for _ in range(2)], NUMPY[dtype])
        params[f"{dtype}s"], params[f"one_{dtype}"] = table, table[0, 0]
        table = table.astype(np.float32) if _is_float(table) else table
        leaves += [Term(f"{dtype}s[{row}, kv_pos - {KV_OFFSET}]", table[row]) for row in range(2)]
        leaves.append(Term(f"one_{dtype}", np.full(SAMPLES, table[0, 0])))
    literals = [Term(source, eval(source, _NAMESPACE)) for source in _LITERALS]
    described, terms, refusals = describe_params(params), [], []
    while len(terms) < count:
        built = [term for term in terms if term.is_exact and len(term.source) < 400] or leaves
        operands = [chance.choice(chance.choice([leaves, leaves, built, literals])) for _ in range(3)]
        try:
            term = _apply(chance.choice(_OPERATIONS), operands)
        except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError):
            continue
        if np.shape(term.value) != (SAMPLES,) or term.value.dtype == object:
            continue
        try:
            trace_mod("mask_mod", _function(f"{term.source} != 0", params), described)
            terms.append(term)
        except TraceError as error:
            refusals.append(f"{term.source}: {error}")
    return params, terms, refusals


@np.errstate(all="ignore")
def disagreements(backend, params, terms, in_pairs=False, queries=2):
    """Runs term `h` in head `h` and a sample at each key, which is kept if the value is NumPy's.

    With `in_pairs` the samples seem to depend on the query too, so a kernel computes them for each pair.
    """
    functions = [_function(term.source, params) for term in terms]

    def agrees(b, h, q_pos, kv_pos, wholes, reals, slack, **given):
        kv_pos, q_pos = kv_pos + (q_pos >> 8) if in_pairs else kv_pos, q_pos & 1
        whole, real = np.uint64(0), np.float32(0)
        for head, (function, term) in enumerate(zip(functions, terms, strict=True)):
            value = function(b, h, q_pos, kv_pos, **{name: given[name] for name in params})
            assert value.dtype == term.value.dtype, term.source
            if _is_float(term.value):
                real = np.where(h == head, value, real)
            else:
                whole = np.where(h == head, value.astype(np.uint64), whole)
        at = (h, q_pos, kv_pos - KV_OFFSET)
        is_same = (real == reals[at]) & (np.copysign(1, real) == np.copysign(1, reals[at]))
        is_close = (abs(real - reals[at]) < slack[h] * abs(reals[at])) | (np.isnan(real) & np.isnan(reals[at]))
        return (whole == wholes[at]) & (is_same | is_close)

    wholes, reals = (np.zeros((len(terms), 2, SAMPLES), dtype) for dtype in (np.uint64, np.float32))
    for head, term in enumerate(terms):
        (reals if _is_float(term.value) else wholes)[head] = term.value
    wholes[:, 1] += np.uint64(1)  # The second query expects wrong values, so it must see nothing.
    slack = np.array([0 if term.is_exact else 1e-6 for term in terms])
    q, k = (np.zeros((1, len(terms), length, 8), np.float32) for length in (queries, SAMPLES))
    v = np.broadcast_to(np.eye(SAMPLES, dtype=np.float32), (*k.shape[:3], SAMPLES))  # The output is then the weights.
    weights = run_on(
        backend, qgen.attention, q, k, v, mask_mod=agrees, q_offset=0, kv_offset=KV_OFFSET,
        params=params | {"wholes": wholes, "reals": reals, "slack": slack},
    )[0]  # fmt: skip
    assert (weights[:, 2:] == weights[:, :-2]).all()
    assert not any((row * term.defined).any() for term, row in zip(terms, weights[:, 1], strict=True))
    wrong = ((term, np.flatnonzero((row == 0) & term.defined)) for term, row in zip(terms, weights[:, 0], strict=True))
    return [f"{term.source} should be {term.value[at[0]]!r} at sample {at[0]}" for term, at in wrong if at.size]
