import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

import qgen
from qgen import AttentionSpec, Format, reference
from tests import strategies
from tests.golden_cases import assert_same_bytes
from tests.support import normal

STORED = Path(__file__).parents[1] / "stored"


@given(format=strategies.any_formats())
def test_a_spec_round_trips_with_any_format(format):
    spec = AttentionSpec(head_dim=256, gqa=3, k_format=format, v_format="q4_0", causal=True)
    copy = AttentionSpec.from_json(spec.to_json())
    assert copy == spec and hash(copy) == hash(spec)
    x = normal(0, (20, 256), "float16")
    assert_same_bytes(reference.quantize(x, copy.k_format).codes, reference.quantize(x, format).codes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_however_it_was_saved(encoding):
    text = (STORED / "spec_v1.json").read_text().replace("\n", "\r\n")
    assert AttentionSpec.from_json(text.encode(encoding)) == AttentionSpec(
        head_dim=128, gqa=4, k_format="affine4_g64", v_format=qgen.formats.codebook([-1, -0.25, 0.25, 1]), causal=True
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"head_dim": 64, "casual": True}, "unknown key 'casual'; the nearest are causal"),
        ({"head_dim": 64, "version": 2}, "version 2"),
        ({"head_dim": "64"}, "head_dim is '64'"),
        ({"head_dim": 64, "softcap": 50}, "whether the option is present"),
        ({"head_dim": 64, "k_format": {"element": "uint4"}}, "not a format that qgen wrote"),
        ([], "must be an object"),
    ],
)
def test_bad_json_is_named(data, message):
    with pytest.raises(qgen.QgenError, match=message):
        AttentionSpec.from_json(json.dumps(data))


def test_a_spec_is_frozen_and_tells_constants_apart():
    specs = [
        AttentionSpec(head_dim=8, score_mod=lambda s, b, h, q, k, c=c: np.copysign(s, c)) for c in (0.0, -0.0, 0.0)
    ]
    assert specs[0] == specs[2] != specs[1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        specs[0].gqa = 2
    with pytest.raises(qgen.QgenError, match="cannot be written"):
        specs[0].to_json()


def test_formats_compare_by_structure():
    assert Format(element="e4m3", name="mine") == qgen.formats.get("fp8_e4m3") != Format(element="e5m2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"element": "uint9"}, "uint1 to uint8"),
        ({"element": [0, 1, 2]}, "2, 4, 8 or 16"),
        ({"element": "int4", "block": 32}, "go together"),
        ({"element": "int4", "block": 32, "scale": "float16", "encode": lambda x: (x, x)}, "varies within a block"),
        ({"element": "int4", "encode": lambda x: np.exp(x)}, "same bytes on every machine"),
    ],
)
def test_a_bad_format_is_named(arguments, message):
    with pytest.raises(qgen.QgenError, match=message):
        Format(**arguments)
