"""Every kind of element in every structure. Drawn tests meet each pair seldom, and their contexts are short."""

import random

import pytest

from qgen.ir.layout import misfit
from tests.realistic import assert_each_head_keeps_the_promise
from tests.strategies import new_format
from tests.support import BACKENDS, make_qkv

KEYS = 4096  # The output of this many is small, so errors that do not average out show.
ELEMENTS = {
    **{name: name for name in (*(f"uint{bits}" for bits in range(1, 9)), "int2", "int4", "int6", "int8")},
    **{name: name for name in ("e2m1", "e4m3", "e5m2")},
    "4 levels": [-0.9, -0.31, 0.33, 0.91],
    "16 levels": [(n / 7.5 - 1) ** 3 + 0.0007 for n in range(16)],
}
RECORDS = {"block": 32, "layout": "records", "scale": "float16"}
STRUCTURES = {
    "records": RECORDS | {"bias": False},
    "records with a bias": RECORDS | {"bias": True},
    **{f"blocks of {block}": {"block": block} for block in (16, 32, 64, 128, "row")},
    **{f"{block} tokens": {"block": block, "axis": "token"} for block in (16, 64)},
    "rotated": {"block": "row", "rotate": True},
    "centred": {"block": "row", "rotate": True, "center": 64, "scale": "relative", "bias": False},
}
IN_RECORDS = ("uint4", "uint8", "int4", "int8", "e2m1", "e4m3", "e5m2", "16 levels")
PAIRS = [(name, each) for name in ELEMENTS for each in STRUCTURES if name in IN_RECORDS or "records" not in each]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("element", "structure"), PAIRS)
def test_decode_over_a_long_context(element, structure, backend):
    pick = random.Random(element + structure).choice
    scale = pick(["float16", "bfloat16", "float32", "input", "e4m3", "e8m0"])
    bias = scale not in ("e4m3", "e8m0") and pick([False, True])
    arguments = {"scale": scale, "bias": bias, "gain": pick([1.0, 1.0, 1 / 3])} | STRUCTURES[structure]
    if element.startswith("uint") and not arguments["bias"]:
        arguments["zero"] = 2 ** (int(element[4:]) - 1)
    format = new_format(element=ELEMENTS[element], **arguments)
    dim = pick([dim for dim in (64, 96, 128, 128, 160, 192) if not misfit(format, dim)])
    sizes = {"heads": (pick([1, 1, 2, 3, 4, 5, 7, 8]), 1), "lengths": (pick([1, 1, 1, 2, 3]), KEYS), "dims": (dim, dim)}
    tensors = make_qkv(pick(["float16", "bfloat16"]), format, **sizes)
    assert_each_head_keeps_the_promise(backend, *tensors, seq_lens=[KEYS - pick([0, 7, 100])])
