"""The Hypothesis strategies of the tests and of scripts/fuzz.py.

A drawn case is plain data whose repr is Python, so `reproducer` can print a failure as a program.
"""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import qgen
from qgen import reference
from qgen.formats import amax, round_to
from qgen.ir.dtypes import FLOATS, NUMPY
from qgen.ir.element import Element
from qgen.ir.format import BLOCKS, MEAN_BLOCKS
from qgen.ir.layout import misfit
from qgen.reference.elements import values_by_code
from qgen.runtime import tunings
from tests.golden_cases import assert_same_bytes
from tests.support import assert_matches_reference, map_parts, normal, run_on, to_pages

dtypes = st.sampled_from(FLOATS)
seeds = st.integers(0, 2**16)


def sometimes(strategy, one_in=3, otherwise=None):
    return st.sampled_from(range(one_in)).flatmap(lambda n: strategy if n == one_in - 1 else st.just(otherwise))


# ---- Formats


def formats():
    """Built-in formats. Each family is as likely as any other, however many group sizes it has."""
    families = {}
    for name in qgen.formats.names():
        families.setdefault(re.sub(r"(?<=rot)\d|(?<=_[gt])\d+", "", name), []).append(name)
    return st.sampled_from(list(families.values())).flatmap(st.sampled_from).map(qgen.formats.get)


def new_format(**arguments):
    """A Format with a sensible encoder for `arguments`. Its name is the call that makes it."""
    values = values_by_code(Element.parse(arguments["element"])) - arguments.get("zero", 0)
    values = values[np.abs(values) <= 448]  # e5m2's whole range would push small scales out of theirs
    least, most = float(values.min()), float(values.max())
    scale, gain, zero = arguments.get("scale"), arguments.get("gain", 1.0), arguments.get("zero", 0)

    def encode(x, dtype):
        stored = {"input": dtype, "relative": "float32"}.get(scale, scale)
        if not arguments.get("bias"):
            step = round_to(amax(x) / (max(most, -least) * gain), stored)
            return np.where(step == 0, 0, x / (step * gain)) + zero, step
        low, high = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
        step = round_to((high - low) / ((most - least) * gain), stored)
        bias = round_to(low - least * gain * step, stored)
        return np.where(step == 0, 0, (x - bias) / (step * gain)) + zero, step, bias

    name = f"new_format({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
    return qgen.Format(name=name, encode=encode if scale else None, **arguments)


def _tables(size):
    return st.lists(st.integers(-100, 100).map(lambda n: n / 100), min_size=size, max_size=size, unique=True)


@st.composite
def new_formats(draw):
    """Formats that a user might write, over everything that the constructor accepts."""
    element = draw(
        st.integers(1, 8).map("uint{}".format)
        | st.integers(2, 8).map("int{}".format)
        | st.sampled_from(["e2m1", "e4m3", "e5m2"])
        | st.sampled_from([2, 4, 8, 16]).flatmap(_tables)
    )
    parsed, arguments = Element.parse(element), {"element": element}
    if parsed.bits in (4, 8) and draw(sometimes(st.just(True), 4)):
        arguments |= {"block": 32, "scale": "float16", "layout": "records"}
    else:
        arguments["storage"] = draw(st.sampled_from(["uint8", "uint32", "int8"]))
        if block := draw(st.sampled_from([*BLOCKS, "row", None])):
            arguments |= {"block": block, "scale": draw(st.sampled_from([*FLOATS, "input", "e4m3", "e8m0"]))}
        if block in BLOCKS:
            arguments |= draw(st.sampled_from([{}, {"axis": "token"}, {"ragged": parsed.bits == 8}]))
    if arguments.get("scale") in (*FLOATS, "input"):
        arguments["bias"] = draw(st.booleans())
    if "scale" in arguments:
        arguments["gain"] = draw(st.sampled_from([1.0, 1.0, 0.25, 1 / 3]))
    if parsed.kind == "unsigned" and "scale" in arguments:
        arguments["zero"] = draw(st.sampled_from([0, 2 ** (parsed.bits - 1)]) | st.integers(0, 2**parsed.bits - 1))
        if parsed.bits < 8 and not arguments.get("bias") and "storage" in arguments and draw(sometimes(st.just(True))):
            arguments["zero"] = (2**parsed.bits - 1) / 2
    can_rotate = {"block", "storage"} <= arguments.keys() and not arguments.get("ragged") and "axis" not in arguments
    if can_rotate and draw(st.booleans()):
        arguments["rotate"] = True
        if center := draw(sometimes(st.sampled_from(MEAN_BLOCKS))):
            arguments |= {"center": center, "block": "row", "scale": "relative", "bias": False}
    if parsed.is_integer or element == "e2m1":
        arguments["rounding"] = draw(st.sampled_from(["even", "away"]))
    return new_format(**arguments)


def any_formats():
    return st.sampled_from(range(3)).flatmap(lambda n: new_formats() if n == 2 else formats())


def widths(format):
    """Head sizes that `format` can store: mostly the usual ones, sometimes any."""
    fitting = [width for width in range(8, 257) if not misfit(format, width)]
    usual = [width for width in (64, 128, 32, 96, 80, 192, 256) if width in fitting]
    return st.sampled_from([usual, usual, fitting]).flatmap(st.sampled_from)


def token_block(*formats):
    """What page sizes and slice starts must be multiples of."""
    return max(format.block if format.axis == "token" else format.center or 1 for format in formats)


# ---- The user's functions, as source text over PARAMS
#
# Only integers are compared, and floats stay small and smooth, so float32 and float64 evaluations must agree.

PARAMS = "shift, rate, ids, table, keep"


def _combined(*patterns, **parts):
    return st.builds(str.format, st.sampled_from(patterns), **parts)


_INTEGERS = st.recursive(
    st.sampled_from(["kv_pos", "q_pos", "(q_pos - kv_pos)", "(kv_pos - q_pos)", "h", "b", "shift"]),
    lambda inner: _combined(
        "({x} + {y})", "({x} - {n})", "({x} * {n})", "({x} // {n})", "({x} % {n})", "({x} ^ {y})", "({x} & {n})",
        "({x} >> 2)", "(-{x})", "abs({x})", "np.minimum({x}, {y})", "np.maximum({x}, {n})", "np.clip({x}, -9, 40)",
        "np.where({x} < {y}, {x}, {n})", "ids[{x}]",
        x=inner, y=inner, n=st.sampled_from([3, 2, 7, 16, -3, -5]),
    ),
    max_leaves=3,
)  # fmt: skip
_CONDITIONS = st.recursive(
    _combined(
        "({x} % 3 != 0)", "({x} <= {y})", "({x} != {y})", "({x} // 8 == {y} // 8)", "({x} > 5)", "keep[{x} % 29]",
        x=_INTEGERS, y=_INTEGERS,
    ),
    lambda inner: _combined("({x} | {y})", "({x} & {y})", "({x} ^ {y})", "(~{x})", x=inner, y=inner),
    max_leaves=2,
)  # fmt: skip
_FLOATS = st.recursive(
    _combined("({i} % 5 / 4)", "table[h, {i}]", "table[{i}][kv_pos % 9]", "rate", "np.tanh(score)", i=_INTEGERS),
    lambda inner: _combined(
        "({x} - {y})", "({x} * np.tanh({y}))", "np.where({c}, {x}, -0.5)", "np.sin({x})", "np.exp(-abs({x}))",
        "np.sqrt(1 + {x} ** 2)", "np.log1p(abs({x}))", "np.maximum({x}, {y})", "np.clip({x}, -1, 0.5)",
        x=inner, y=inner, c=_CONDITIONS,
    ),
    max_leaves=3,
)  # fmt: skip


def score_mods():
    body = _combined(
        "score + {x}", "score * 0.5 - {x}", "np.where({c}, score, {x})", "np.where({c}, score + {x}, -np.inf)",
        x=_FLOATS, c=_CONDITIONS,
    )  # fmt: skip
    return body.map(f"lambda score, b, h, q_pos, kv_pos, {PARAMS}: {{}}".format)


def mask_mods():
    return _CONDITIONS.map(f"lambda b, h, q_pos, kv_pos, {PARAMS}: {{}}".format)


# Masks that hide and keep whole tiles, and so test the bounds that kernels judge them by. Some integers overflow.
_TERMS = st.recursive(
    st.sampled_from(["q_pos", "kv_pos", "(q_pos - kv_pos)", "(kv_pos - q_pos + shift)", "(q_pos + kv_pos)", "h"]),
    lambda inner: _combined(
        "({x} + {y})", "({x} - {y})", "({x} * {y})", "({x} * {n})", "({x} // {n})", "({x} % {n})", "({x} // {y})",
        "({x} % {y})", "({x} * {big})", "({x} + {big})", "({big} - {x})", "({x} >> 5)", "({x} >> {y})", "({x} & {n})",
        "({x} & {y})", "(-{x})", "(~{x})", "abs({x})", "abs({x} * {big})", "np.minimum({x}, {y})",
        "np.maximum({x}, {y})", "np.where({x} < {n}, {x}, {y})",
        "({x}.astype('{narrow}') + {x}.astype('{narrow}')).astype('int64')",
        "abs({x}.astype('{narrow}')).astype('int64')", "ids[{x} // 16].astype('int64')", "ids[{x}].astype('int64')",
        x=inner, y=inner, n=st.sampled_from([64, 100, 256, 3, -48, -300, 1, -1, 0]),
        big=st.sampled_from([2**55, 2**31, -(2**56), 2**62, 2**63 - 200, -(2**63)]),
        narrow=st.sampled_from(["int8", "uint8", "int16", "int32", "uint32", "uint64"]),
    ),
    max_leaves=3,
)  # fmt: skip
_COARSE_CONDITIONS = st.recursive(
    _combined(
        "({x} {op} {n})", "({x} {op} {y})", "({x} // 64 {op} {y} // 64)", "({x} {op} {n} + 0.5)", "keep[{x} // 32]",
        x=_TERMS, y=_TERMS, n=st.sampled_from([0, 1, 64, 127, -1, -90]),
        op=st.sampled_from(["<", "<=", ">", ">=", "==", "!="]),
    ),
    lambda inner: _combined("({x} | {y})", "({x} & {y})", "({x} ^ {y})", "(~{x})", x=inner, y=inner),
    max_leaves=2,
)  # fmt: skip


def masks_by_request(count):
    """One function that gives each of `count` requests a mask of its own, so that they cost one compile."""

    def joined(conditions):
        choices = " | ".join(f"((b == {b}) & {condition})" for b, condition in enumerate(conditions))
        return f"lambda b, h, q_pos, kv_pos, {PARAMS}: {choices}"

    return st.lists(_COARSE_CONDITIONS, min_size=count, max_size=count, unique=True).map(joined)


def function_of(source):
    return eval(source, {"np": np})


def make_params(seed):
    random = np.random.default_rng(seed)
    return {
        "shift": int(random.integers(-20, 20)),
        "rate": float(random.random()),
        "ids": random.integers(-4, 9, 50, np.int32),
        "table": normal(seed, (9, 6), "float16").T,
        "keep": random.random(29) < 0.7,
    }


# ---- Attention

LAYOUTS = ("dense", "transposed", "padded", "offset", "reversed", "strided")


def laid_out(array, layout):
    """An equal array under other strides, with 0xFF bytes in the gaps."""
    if layout == "dense":
        return array
    if layout == "transposed":
        return np.ascontiguousarray(array.swapaxes(-2, -3)).swapaxes(-2, -3)
    if layout == "reversed":
        return np.flip(np.flip(array, (0, -2)).copy(), (0, -2))
    width, spare = array.shape[-1], 16 // array.itemsize
    size, columns = {
        "padded": (width + spare, slice(width)),
        "offset": (width + 1, slice(1, None)),
        "strided": (2 * width, slice(None, None, 2)),
    }[layout]
    view = np.full((*array.shape[:-1], size * array.itemsize), 0xFF, np.uint8).view(array.dtype)[..., columns]
    view[...] = array
    return view


def block_lists(random, shape, blocks):
    """`key_blocks` in no order, with some negative entries and some past the last of `blocks`."""
    choices = np.arange(-2 - blocks // 8, max(blocks + 1, shape[-1]), dtype=random.choice(["int32", "int64"]))
    return random.permuted(np.broadcast_to(choices, (*shape[:-1], len(choices))), axis=-1)[..., : shape[-1]]


class _PrintsAsPython:
    def __repr__(self):
        def source(value):
            if isinstance(value, qgen.Format):
                return value.name if value.name.startswith("new_format(") else repr(value.name)
            return repr(value)

        given = [(f.name, getattr(self, f.name), f.default) for f in fields(self)]
        return f"{type(self).__name__}({', '.join(f'{n}={source(v)}' for n, v, usual in given if v != usual)})"


@dataclass(repr=False)
class Spec(_PrintsAsPython):
    """What is fixed when a kernel is compiled. `present` names the options that calls give."""

    dtype: str
    k_format: object
    v_format: object
    dims: tuple[int, int]
    gqa: int = 1
    kv_dtype: str | None = None
    out_dtype: str | None = None
    present: tuple[str, ...] = ()
    score_mod: str | None = None
    mask_mod: str | None = None
    v_in_k: bool = False

    @property
    def formats(self):
        return qgen.formats.get(self.k_format), qgen.formats.get(self.v_format)


FLAGS = ("causal", "window", "softcap", "mask", "bias", "alibi_slopes", "page_table", "batch_invariant", "key_blocks")


@st.composite
def specs(draw, formats=None, flags=FLAGS, mods=True):
    """K's and V's formats are drawn independently from `formats`, by default built-in and new ones."""
    formats = any_formats() if formats is None else formats
    k_format, v_format = draw(formats), draw(formats)
    head_dim = draw(widths(k_format))
    v_head_dim = draw(widths(v_format)) if misfit(v_format, head_dim) or draw(st.booleans()) else head_dim
    return Spec(
        draw(dtypes), k_format, v_format, (head_dim, v_head_dim),
        gqa=draw(st.sampled_from([4, 1, 2, 3, 7, 8, 9, 16, 20])),
        kv_dtype=draw(sometimes(dtypes, 4)),
        out_dtype=draw(sometimes(dtypes, 4)),
        present=tuple(flag for flag in flags if draw(sometimes(st.just(True)))),
        score_mod=draw(sometimes(score_mods())) if mods else None,
        mask_mod=draw(sometimes(mask_mods())) if mods else None,
    )  # fmt: skip


@st.composite
def wgmma_specs(draw):
    """Those of Hopper's kernels: prefill at their head sizes, and now and then MLA."""
    spec, dtype = draw(specs()), draw(st.sampled_from(["float16", "bfloat16"]))

    def fits(formats, dims):
        return not any(map(misfit, formats, dims))

    if draw(sometimes(st.just(True), 4)):
        format = draw(any_formats().filter(lambda each: not each.rotate and fits((each, each), (576, 512))))
        gqa = draw(st.sampled_from([16, 64, 128, 32, 20]))
        return replace(spec, dtype=dtype, k_format=format, v_format=format, dims=(576, 512), gqa=gqa, v_in_k=True)
    fitting = [dims for dims in [(128, 128), (64, 64), (256, 256), (192, 128)] if fits(spec.formats, dims)]
    return replace(spec, dtype=dtype, dims=draw(st.sampled_from(fitting or [spec.dims])))


@dataclass(repr=False)
class AttentionCase(_PrintsAsPython):
    """One call. `options` go to it as they are; arrays too long to print come from `seed`."""

    spec: Spec
    batch: int
    kv_heads: int
    q_len: int  # with cu_seqlens_q, of all requests together
    kv_len: int
    seed: int = 0
    options: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=dict)  # of mask, bias, alibi_slopes, sinks and key_blocks
    page_size: int | None = None
    layouts: tuple[str, str, str] = ("dense",) * 3
    tensor_scales: tuple[float | None, float | None] = (None, None)

    def arguments(self):
        """(q, k, v) and the options. Tokens that are not in use hold 0xFF bytes."""
        spec, options, random = self.spec, dict(self.options), np.random.default_rng(self.seed)
        heads = self.kv_heads * spec.gqa
        leading = (self.q_len, heads) if "cu_seqlens_q" in options else (self.batch, heads, self.q_len)
        q = normal(self.seed, (*leading, spec.dims[0]), spec.dtype)
        k, v = self._stored(0), self._stored(1)
        if self.page_size:
            k, v, table = to_pages(k, v, self.page_size, self.seed)
            used = -(-np.array(options["seq_lens"], np.int64) // self.page_size)
            options["page_table"] = np.where(np.arange(table.shape[1]) < used[:, None], table, -1)

        for name in sorted({"seq_lens", "kv_start", "cu_seqlens_q", "page_table"} & options.keys()):
            options[name] = np.array(options[name], random.choice(["int32", "int64"]))
        for name, shape in self.shapes.items():
            values = random.random(shape) / 16 if name == "alibi_slopes" else random.standard_normal(shape)
            options[name] = values > -0.5 if name == "mask" else np.asarray(values, NUMPY[random.choice(FLOATS)])
        if "key_blocks" in self.shapes:
            blocks = -(-self.kv_len // options["block_size"][1])
            options["key_blocks"] = block_lists(random, self.shapes["key_blocks"], blocks)
        options |= {flag: True for flag in ("causal", "batch_invariant") if flag in spec.present}
        for role in ("score_mod", "mask_mod"):
            if source := getattr(spec, role):
                options |= {role: function_of(source), "params": make_params(self.seed)}
        if spec.out_dtype:
            options["out_dtype"] = spec.out_dtype
        tensors = zip((q, k, v), self.layouts, strict=True)
        return tuple(
            map_parts(tensor, lambda a, layout=layout: laid_out(a, layout)) for tensor, layout in tensors
        ), options

    def _stored(self, which):
        format, tensor_scale = self.spec.formats[which], self.tensor_scales[which]
        shape = (self.batch, self.kv_heads, self.kv_len, self.spec.dims[which])
        values = normal(self.seed + 1 + which, shape, self.spec.kv_dtype or self.spec.dtype)
        packed = reference.quantize(values, format, tensor_scale)
        blocks = 1, 1 if format.center else token_block(format), token_block(format)
        for b in range(self.batch):
            start = self.options.get("kv_start", [0] * self.batch)[b]
            stop = self.options.get("seq_lens", [self.kv_len] * self.batch)[b]
            for part, block in zip((packed.codes, packed.scales, packed.biases), blocks, strict=True):
                if part is not None:
                    part.view("u1")[b, :, : start // block] = part.view("u1")[b, :, -(-stop // block) :] = 0xFF
        return packed.codes if format.is_plain and tensor_scale is None else packed

    def check(self, backend, move=lambda array: array):
        tensors, options = map_parts(self.arguments(), move)
        q, k, v = tensors
        assert_matches_reference(backend, q, k, k[..., : self.spec.dims[1]] if self.spec.v_in_k else v, **options)


def _lengths(most):
    """Up to `most`, with a liking for long ones and for both sides of a tile's edge."""
    edges = [n for edge in (64, 128, 16, 256, 32, 512, 1) for n in (edge + 1, edge, edge - 1) if n <= most]
    return st.sampled_from([most, *edges]) | st.integers(0, most).map(lambda n: most - n)


@st.composite
def attention_cases(draw, spec=None, max_keys=300, max_rows=160, queries=None, list_queries=(16, 1, 3, 64, 200)):
    """Calls with any mix of options. Many calls of one `spec` cost only a few compiles."""
    spec = spec or draw(specs())
    batch, kv_heads = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([1, 2]))
    if queries is None:
        queries = st.just(1) | st.integers(2, 5) | _lengths(max(max_rows // spec.gqa, 1))
    q_len = draw(queries)
    kv_len, page_size = draw(_lengths(max_keys)), None
    if "page_table" in spec.present:
        block = token_block(*spec.formats)
        page_size = draw(st.sampled_from([n for n in (16, 64, 1, 5, 48, 128, 256, 512) if n % block == 0]))
        kv_len += -kv_len % page_size

    def each(strategy):
        return st.lists(strategy, min_size=batch, max_size=batch)

    offsets = st.integers(-40, 400)
    options = {
        "scale": draw(sometimes(st.sampled_from([0.5, 1.25, -1, 0]).map(lambda x: x / spec.dims[0] ** 0.5), 4)),
        "window": draw(_lengths(max_keys).map(lambda n: n or 1)) if "window" in spec.present else None,
        "softcap": draw(st.sampled_from([2.0, 0.5, 50])) if "softcap" in spec.present else None,
        "seq_lens": draw(sometimes(each(_lengths(kv_len)), 1 if page_size else 2)),
        "kv_start": draw(sometimes(each(st.integers(0, kv_len // 2) | _lengths(kv_len)), 4)),
        "q_offset": draw(sometimes(offsets | each(offsets), 4)),
        "kv_offset": draw(sometimes(offsets | each(offsets), 4)),
    }
    if not {"mask", "bias"} & set(spec.present) and draw(sometimes(st.just(True), 4)):
        ends = sorted(draw(each(st.integers(0, q_len))))
        options["cu_seqlens_q"] = starts = [0, *ends[:-1], draw(st.sampled_from([q_len, ends[-1]]))]
        options["max_query_len"] = draw(sometimes(st.just(int(np.diff(starts).max())), 2))
    else:
        options["return_weights"] = draw(sometimes(st.sampled_from(["last", "all", "sum"])))

    full = (batch, kv_heads * spec.gqa, q_len, kv_len)
    broadcasting = st.tuples(*(st.sampled_from([size, size, 1]) for size in full))
    shapes = {name: draw(broadcasting)[draw(st.integers(0, 3)) :] for name in ("mask", "bias") if name in spec.present}
    if "alibi_slopes" in spec.present:
        shapes["alibi_slopes"] = full[1:2]
    if draw(sometimes(st.just(True))):
        shapes["sinks"] = full[1:2]
    if "key_blocks" in spec.present:
        queries, keys = (draw(st.sampled_from(sizes)) for sizes in (list_queries, [16, 1, 64, 5, 8, 100, 128]))
        options["block_size"] = queries, keys
        leading = (draw(st.sampled_from([size, size, 1])) for size in (batch, kv_heads, -(-q_len // queries) or 1))
        shapes["key_blocks"] = (*leading, draw(_lengths(kv_len // keys + 1)))
    return AttentionCase(
        spec, batch, kv_heads, q_len, kv_len, draw(seeds),
        {name: value for name, value in options.items() if value is not None}, shapes, page_size,
        layouts=draw(st.tuples(*[sometimes(st.sampled_from(LAYOUTS), 2, "dense")] * 3)),
        tensor_scales=draw(st.tuples(*[sometimes(st.sampled_from([0.37, 3.0]), 5)] * 2)),
    )  # fmt: skip


def wgmma_cases(spec, max_keys):
    """MLA decodes, and a prefill has more than 16 queries and 64 rows."""
    least = max(16, 64 // spec.gqa) + 1
    queries = st.sampled_from([1, 1, 2, 3]) if spec.v_in_k else _lengths(200 // spec.gqa).map(lambda n: least + n)
    return attention_cases(spec, max_keys, queries=queries, list_queries=(200, 128, 72))


# ---- Quantizing


@dataclass(repr=False)
class QuantizeCase(_PrintsAsPython):
    format: object
    dtype: str
    shape: tuple[int, ...]
    seed: int = 0
    layout: str = "dense"
    tensor_scale: float | None = None
    decoded_dtype: str | None = None

    def check(self, backend, move=lambda array: array):
        """Rows differ in magnitude, and coarse values make ties."""
        random = np.random.default_rng(self.seed)
        x = normal(self.seed, self.shape) * 2.0 ** random.integers(-12, 10, (*self.shape[:-1], 1))
        x = np.where(random.random((*self.shape[:-1], 1)) < 0.3, np.rint(x * 4) / 4, x).astype(NUMPY[self.dtype])
        theirs = reference.quantize(x, self.format, self.tensor_scale)
        ours = run_on(backend, qgen.quantize, move(laid_out(x, self.layout)), self.format, self.tensor_scale)
        for part in ("codes", "scales", "biases"):
            if getattr(theirs, part) is not None:
                assert_same_bytes(getattr(ours, part), getattr(theirs, part))
        scattered = map_parts(theirs, lambda part: move(laid_out(part, self.layout)))
        decoded = run_on(backend, qgen.dequantize, scattered, self.decoded_dtype)
        assert_same_bytes(decoded, reference.dequantize(theirs, self.decoded_dtype))


@st.composite
def quantize_cases(draw):
    format = draw(any_formats())
    shape = (*draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)), draw(_lengths(140)), draw(widths(format)))
    return QuantizeCase(
        format, draw(dtypes), shape, draw(seeds), draw(st.sampled_from(LAYOUTS)),
        draw(sometimes(st.sampled_from([0.37, 3.0]), 4)), draw(sometimes(dtypes)),
    )  # fmt: skip


@contextmanager
def schedule_number(number):
    """Within the block, calls take that one of their legal schedules, as if it had been tuned. 0 is the default."""
    tunings.forget()
    with mock.patch("qgen.ir.schedule.pick", lambda legal, _: legal[number % len(legal)]):
        try:
            yield
        finally:
            tunings.forget()


def reproducer(case, schedule, backend):
    """A program that fails as the case did, when run from the repository's root."""
    imports = "from tests.sequences import *\nfrom tests.strategies import *"
    return f"{imports}\n\nwith schedule_number({schedule}):\n    {case!r}.check({backend!r})\n"
