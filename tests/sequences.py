"""Drawn sequences of calls that differ little, with their arguments freed and the allocators churned between them."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import qgen
from qgen import reference
from qgen.ir.dtypes import NUMPY
from qgen.reference.accuracy import relative_error
from tests.golden_cases import assert_same_bytes
from tests.strategies import laid_out
from tests.support import download, make_qkv, map_parts, normal, to_pages, upload

BATCH, HEADS = 2, 4
# Each maps a call's number of keys to a value. Values that compare equal, such as 1, 1.0 and True, stand side by side.
CHOICES = {
    "scale": {
        "1": lambda keys: 1, "1.0": lambda keys: 1.0, "eighth": lambda keys: np.float32(0.125),
        "0-d": lambda keys: np.array(0.25), "True": lambda keys: True,
    },
    "causal": {"True": lambda keys: True, "1": lambda keys: 1},
    "window": {"1": lambda keys: 1, "all but one": lambda keys: keys - 1, "1.0": lambda keys: 1.0},
    "seq_lens": {
        "list": lambda keys: [keys, 1], "tuple": lambda keys: (0, keys),
        "int32": lambda keys: np.array([3, keys], "i4"),
        "uint8": lambda keys: np.array([keys, 2], "u1"), "reversed": lambda keys: np.array([keys, 5])[::-1],
        "too long": lambda keys: [1, keys + 1], "floats": lambda keys: [1.0, 2.0], "short": lambda keys: [keys],
    },
    "q_offset": {
        "0": lambda keys: 0, "0-d": lambda keys: np.array(4), "list": lambda keys: [keys, 2],
        "False": lambda keys: False,
    },
    "mask": {
        "True": lambda keys: True, "False": lambda keys: False, "list": lambda keys: [i % 3 > 0 for i in range(keys)],
        "array": lambda keys: np.arange(keys) % 2 == 0,
        "broadcast": lambda keys: np.broadcast_to(True, (HEADS, 1, keys)),
        "of 33": lambda keys: np.ones(33, bool), "1": lambda keys: 1,
    },
    "bias": {
        "0.5": lambda keys: 0.5, "half": lambda keys: np.float16(-1), "list": lambda keys: [i / 9 for i in range(keys)],
        "float32": lambda keys: normal(0, (BATCH, 1, 1, keys)),
    },
    "sinks": {"ints": lambda keys: [0, 1, 2, 3], "floats": lambda keys: [3.0, 2.0, 1.0, 0.0]},
}  # fmt: skip
# Each has a format, the dtypes of its parts, and a tensor_scale.
STORAGE = {
    "affine4_g64": ("affine4_g64", ("uint32", "float16", "float16"), None),
    "as bytes": ("affine4_g64", ("uint8", "float16", "float16"), None),
    "halved": ("affine4_g64", ("int32", "float16", "float16"), 0.5),
    "mxfp4": ("mxfp4", ("uint32", "uint8"), None),
    "float8 scales": ("mxfp4", ("uint32", "float8_e8m0fnu"), None),
}
# Few sets of options that pick a kernel, so that calls cost few compiles.
VARIANTS = [(), ("causal", "window"), ("mask", "bias")]
FREE = ("scale", "seq_lens", "q_offset", "sinks")


@dataclass
class Call:
    seed: int
    keys: int
    choices: dict
    layout: str = "dense"
    storage: str = "affine4_g64"
    page_size: int | None = None
    way: str = "attention"  # or "out", "prepare", "quantize" or "merge"

    def check(self, backend, move):
        def place(value):
            return map_parts(value, upload if backend == "cuda" else move)

        def fetch(value):
            return map_parts(value, download) if backend == "cuda" else value

        if self.way == "quantize":
            x = laid_out(normal(self.seed, (BATCH, self.keys, 64), "float16"), self.layout)
            packed = qgen.quantize(place(x), "affine4_g64", backend=backend)
            expected = reference.dequantize(reference.quantize(x, "affine4_g64"))
            assert_same_bytes(fetch(qgen.dequantize(packed, backend=backend)), expected)
            return
        if self.way == "merge":
            outs = [laid_out(normal(self.seed + i, (BATCH, self.keys, 8)), self.layout) for i in range(2)]
            lses = [normal(self.seed + i, (BATCH, self.keys)) for i in range(2)]
            merged = qgen.merge(place(outs), place(lses), backend=backend)
            assert relative_error(fetch(merged[0]), reference.merge(outs, lses)[0]) < 1e-5
            return

        try:
            expected = reference.attention(*self.tensors(), **self.options())
        except qgen.QgenError as error:
            expected = error
        try:
            out = fetch(self.attend(backend, place))
        except qgen.QgenError as error:
            assert str(error) == str(expected)
        else:
            assert not isinstance(expected, Exception), f"accepted, but the reference says: {expected}"
            assert relative_error(out, expected) < 8e-3  # A scale of 1 makes hard data.

    def tensors(self):
        return self._stored()[0]

    def options(self):
        return self._stored()[1] | {name: CHOICES[name][choice](self.keys) for name, choice in self.choices.items()}

    def _stored(self):
        """q, k and v, and the options that say where the keys lie."""
        format, dtypes, tensor_scale = STORAGE[self.storage]
        keys, options = self.keys + -self.keys % (self.page_size or 1), {}
        q, *kv = make_qkv(k=format, batch=BATCH, heads=(HEADS, 1), lengths=(1, keys), seed=self.seed)
        if self.page_size:
            *kv, table = to_pages(*kv, self.page_size, self.seed)
            options = {"page_table": table, "seq_lens": [self.keys] * BATCH}

        def viewed(tensor):
            parts = zip((tensor.codes, tensor.scales, tensor.biases), dtypes, strict=False)
            arrays = (laid_out(part.view(NUMPY[dtype]), self.layout) for part, dtype in parts)
            return qgen.QTensor(format, *arrays, tensor_scale=tensor_scale)

        return (laid_out(q, self.layout), *map(viewed, kv)), options

    def attend(self, backend, place):
        """Every argument is a temporary."""
        if self.way == "prepare":
            call = qgen.prepare(*place(self.tensors()), **self.options(), backend=backend)
            churn(backend)
            return call()
        out = place(laid_out(np.empty((BATCH, HEADS, 1, 64), "f2"), self.layout)) if self.way == "out" else None
        return qgen.attention(*place(self.tensors()), **self.options(), out=out, backend=backend)


def churn(backend):
    """Writes over whatever has been freed."""
    litter = [np.full(size, 0xFF, np.uint8) for size in (1, 2, 8, 16, 32, 64, 256, 1024, 2048) for _ in range(8)]
    if backend == "cuda":
        litter += [upload(array) for array in litter[::4]]


@dataclass
class Sequence:
    calls: list

    def check(self, backend, move=lambda array: array):
        for call in self.calls:
            call.check(backend, move)
            churn(backend)


@st.composite
def sequences(draw, most_calls=10):
    """Each call is the one before it with new data and one thing changed."""
    flagged = draw(st.sampled_from(VARIANTS))
    choices = {
        name: next(iter(CHOICES[name])) for name in (*flagged, *draw(st.sets(st.sampled_from(FREE)).map(sorted)))
    }
    call = {"keys": 33, "choices": choices, "way": "attention"}
    call |= {"layout": draw(st.sampled_from(["dense", "strided"])), "storage": draw(st.sampled_from(list(STORAGE)))}
    changes = {
        "keys": st.sampled_from([33, 34, 64, 65, 7]),
        "layout": st.sampled_from(["dense", "strided", "transposed", "reversed", "padded"]),
        "storage": st.sampled_from(list(STORAGE)),
        "way": st.sampled_from(["attention", "out", "prepare", "quantize", "merge"]),
    }
    if not flagged:
        call["page_size"] = draw(st.sampled_from([None, 16]))
        changes["page_size"] = st.sampled_from([None, 16, 5])
    calls = []
    for seed in range(draw(st.integers(3, most_calls))):
        calls.append(Call(seed, **call))
        name = draw(st.sampled_from([*call["choices"], *changes, *FREE, None]))
        if name in changes:
            call = call | {name: draw(changes[name])}
        elif name:
            call = call | {"choices": call["choices"] | {name: draw(st.sampled_from(list(CHOICES[name])))}}
    return Sequence(calls)
