import json

import pytest

import qgen
from qgen import KVPolicy
from qgen.kvcache.policy import layer_policies, policy_for

CODEBOOK = qgen.formats.codebook([-1, -0.3, 0.3, 1], block=32)


def resolved(policy, layers):
    return [policy_for(each, 64, 64) for each in layer_policies(policy, layers)]


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_lone_cache_of_a_rotated_preset(bits):
    assert policy_for(f"{bits}bit-rot", 80, 80) == KVPolicy(f"rot{bits}_m64", f"rot{bits}", 4, 128)


@pytest.mark.parametrize(("layers", "narrow"), [(2, 1), (5, 2), (12, 5), (15, 6), (30, 12)])
def test_three_bits_narrow_v_in_the_first_two_fifths(layers, narrow):
    expected = [KVPolicy("rot3_m64", v, 4, 128) for v in ["rot2"] * narrow + ["rot3"] * (layers - narrow)]
    for policy in ("3bit-rot", ["3bit-rot"] * layers, lambda layer, layers: "3bit-rot", expected):
        assert resolved(policy, layers) == expected
    assert resolved("4bit-rot", layers) == [KVPolicy("rot4_m64", "rot4", 4, 128)] * layers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("k", ["rot6", CODEBOOK, qgen.formats.get("rot3_m64")])
def test_json_round_trips(k, encoding):
    policy = KVPolicy(k, "q4_0", 3, 70)
    assert KVPolicy.from_json(policy.to_json().encode(encoding)) == policy
    text = KVPolicy.layers_to_json([policy, "4bit", "rot4", CODEBOOK])
    assert KVPolicy.layers_from_json(text.encode(encoding)) == [policy, "4bit", "rot4", KVPolicy(CODEBOOK)]


def test_fields_may_be_left_out():
    assert KVPolicy.from_json('{"k": "rot4"}') == KVPolicy("rot4", "rot4", 0, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"k": "rot4", "keep_recnt": 1}, "unknown key 'keep_recnt'; the nearest are keep_recent"),
        ({"version": 2, "novelty": 1}, "version 2; this qgen reads version 1, so upgrade"),
        ({"version": "1", "k": "rot4"}, "version '1'; this qgen reads version 1$"),
        ({"v": "rot4"}, "has no 'k'"),
        ({"k": "rot9"}, "'rot9' is unknown"),
        ({"k": "4bit"}, "a preset"),
        ({"k": "rot4", "keep_first": 1.5}, "keep_first is 1.5"),
        ({"k": "rot4", "v": {"element": "uint4"}}, "policy's v is not a format that qgen wrote"),
        (["rot4"], "must be an object"),
        ({"layers": []}, "an entry for each layer"),
        ({"layers": "4bit"}, "an entry for each layer"),
        ({"layers": ["4bit"], "keep_first": 4}, "'keep_first' beside 'layers'"),
        ({"layers": ["4bit", "5bit"]}, "layer 1: policy '5bit' is unknown"),
        ({"layers": ["4bit", None]}, "layer 1: .* must be an object"),
        ({"layers": [{"k": "rot4", "layers": []}]}, "layer 0: .* unknown key 'layers'"),
    ],
)
def test_bad_json_is_named(data, message):
    read = KVPolicy.layers_from_json if "layers" in data else KVPolicy.from_json
    with pytest.raises(qgen.QgenError, match=message):
        read(json.dumps(data))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (KVPolicy.from_json, '{"k": "rot4"', "not valid JSON"),
        (KVPolicy.from_json, '{"k": "rot4", "k": "rot3"}', "given twice"),
        (KVPolicy.from_json, '{"layers": ["4bit"]}', "read it with KVPolicy.layers_from_json"),
        (KVPolicy.layers_from_json, '{"k": "rot4"}', "read it with KVPolicy.from_json"),
        (KVPolicy.layers_to_json, "4bit", "must be a list"),
        (KVPolicy.layers_to_json, ["4bit", 4], "layer 1: policy is 4"),
    ],
)
def test_the_wrong_kind_of_input_is_named(function, argument, message):
    with pytest.raises(qgen.QgenError, match=message):
        function(argument)


def test_damage_to_any_part_of_a_format_is_a_qgen_error():
    def damaged(data):
        yield from (None, -1, 10**400, "x", [], {})
        if isinstance(data, dict):
            yield from (data | {key: each} for key in data for each in damaged(data[key]))
        elif isinstance(data, list):
            yield from ([*data[:i], each, *data[i + 1 :]] for i in range(len(data)) for each in damaged(data[i]))

    refused, cases = 0, list(damaged(json.loads(KVPolicy(CODEBOOK, "rot4").to_json())))
    for data in cases:
        try:
            KVPolicy.from_json(json.dumps(data))
        except qgen.QgenError:
            refused += 1
    assert refused > len(cases) / 2
