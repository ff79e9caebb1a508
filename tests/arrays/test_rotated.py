"""Rotated formats on the host: their stored bytes, what they keep of any data, and their arrays."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.formats import amax, norm, rms
from tests.support import normal, run_on

SAMPLES = np.load(Path(__file__).parents[1] / "stored/rotated_v1.npz")
ROTATED = [f"rot{bits}{mean}" for bits in range(2, 7) for mean in ("", "_m64")]
ERRORS = {2: 0.38, 3: 0.21, 4: 0.115, 5: 0.063, 6: 0.036}  # These are just above the best of evenly spaced levels.


def bytes_of(tensor):
    parts = (tensor.codes, tensor.scales, tensor.biases)
    return np.concatenate([part.view("u1").ravel() for part in parts if part is not None])


def decoded_by_the_docs(data, bits, has_mean, tokens, width):
    codes, rest = np.split(data, [tokens * width * bits // 8])
    levels = np.unpackbits(codes, bitorder="little").reshape(tokens, width, bits) @ 2 ** np.arange(bits)
    levels = levels - (2**bits - 1) / 2
    if has_mean:
        j = rest[:tokens].view("i1")[:, None].astype("f8")
        blocks = np.frombuffer(rest[tokens:], [("m", "i1", width), ("step", "<f4", 1), ("unit", "<f4", 1)])
        blocks = blocks[np.arange(tokens) // 64]
        y = levels * j * abs(j) * blocks["unit"] + blocks["m"] * blocks["step"]
    else:
        y = levels * rest.view(ml_dtypes.bfloat16).astype("f8")[:, None]
    i, n = np.arange(width), width & -width
    reflection = np.eye(width // n) - 2 * n / width * (n < width)
    hadamard = np.kron(reflection, (-1.0) ** np.bitwise_count(i[:n, None] & i[:n])) / n**0.5
    return y @ hadamard * (-1.0) ** np.bitwise_count(i & i >> 1)


@pytest.mark.parametrize("width", [64, 80])
@pytest.mark.parametrize("format", ROTATED)
def test_the_stored_bytes_are_written_and_read_as_the_docs_say(format, width):
    x, stored = SAMPLES[f"x{width}"], SAMPLES[f"{format}/{width}"]
    packed = reference.quantize(x, format)
    np.testing.assert_array_equal(bytes_of(packed), stored)
    expected = decoded_by_the_docs(stored, int(format[3]), "_m" in format, *x.shape)
    np.testing.assert_allclose(reference.dequantize(packed, "float32"), expected, atol=2e-5)


@pytest.mark.parametrize("format", ROTATED)
def test_the_error_is_the_same_at_any_magnitude_and_head_size(format):
    for width in (64, 80, 96, 128, 256):
        for size in (1e-20, 1, 1e20):
            x = (normal(width, (128, width)) * size).astype(ml_dtypes.bfloat16)
            error = reference.dequantize(reference.quantize(x, format), "float64") - x.astype("f8")
            assert error.std() / size < ERRORS[int(format[3])]


@pytest.mark.parametrize("width", [64, 80, 96])
def test_loud_channels_spread_over_the_whole_row(width):
    x = normal(0, (256, width)) * np.where(np.arange(width) < 4, 20, 1).astype("f4")
    assert (reference.dequantize(reference.quantize(x, "rot4")) - x).std() < ERRORS[4] * x.std()


@pytest.mark.parametrize("bits", ERRORS)
def test_a_mean_takes_a_key_bias_of_500_away(bits):
    x = normal(0, (128, 64)) + 500 * (np.arange(64) == 7).astype("f4")
    assert (reference.dequantize(reference.quantize(x, f"rot{bits}_m64")) - x).std() < 1.15 * ERRORS[bits]


def test_sizes():
    assert [qgen.formats.nbytes(name, (64, 64)) / 512 for name in ("rot3", "rot3_m64")] == [3.25, 3.265625]


def test_whole_blocks_of_tokens_move_with_their_means(place):
    packed = reference.quantize(normal(0, (3, 150, 64)), "rot3_m64")
    values, there = reference.dequantize(packed), place.put(packed)
    np.testing.assert_array_equal(place.values(there[1:, 64:100, :64]), values[1:, 64:100])
    pool = qgen.QTensor.zeros("rot3_m64", (4, 128, 64), "float32", like=there)
    pool[[3, 0, 3], 64:] = there[:, :64]
    np.testing.assert_array_equal(place.values(pool)[[0, 3], 64:], values[1:, :64])
    assert not place.values(pool)[:, :64].any()


def test_what_would_cut_a_rotation_or_a_mean_is_refused():
    x = normal(0, (1, 1, 128, 64), "float16")
    plain, centred = (reference.quantize(x, name) for name in ("rot4", "rot4_m64"))
    for call, message in [
        (lambda: plain[..., :32], "rotates whole rows"),
        (lambda: centred[:, :, 32:], "multiple of 64"),
        (lambda: centred.__setitem__(np.s_[:, :, :5], centred[:, :, :5]), "whole blocks of 64 tokens"),
        (lambda: centred.transpose(1, 2), "leave the last 2"),
        (lambda: qgen.quantize(x[..., :40], "rot4"), "multiple of 16"),
        (lambda: qgen.quantize(x[0, 0, 0], "rot4_m64"), "too few axes"),
        (lambda: qgen.QTensor("rot4_m64", centred.codes, centred.scales), "needs biases"),
        (lambda: qgen.write_kv(x[0, :, :1], x[0, :, :1], centred, plain, [0]), "share their mean"),
        (lambda: qgen.attention(x, centred[:, :, :16], plain[:, :, :16], page_table=[[0]], seq_lens=[1]), "of 64"),
    ]:
        with pytest.raises(qgen.QgenError, match=message):
            call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"zero": 2.5}, "zero"),
        ({"zero": 7.5, "bias": True}, "between two codes"),
        ({"rotate": True, "block": 32, "axis": "token"}, "whole channel blocks"),
        ({"rotate": True, "center": 64}, "go together"),
        ({"center": 64, "scale": "relative"}, "needs rotate"),
        ({"rotate": True, "center": 32, "scale": "relative"}, "center"),
        ({"encode": lambda x: (x, np.linalg.norm(x))}, "qgen.formats.norm"),
        ({"encode": lambda x: (x, x.sum())}, "keepdims=True"),
        ({"encode": lambda x: (x, amax(x).sum(axis=-1, keepdims=True))}, "same throughout"),
    ],
)
def test_a_format_that_cannot_be_built_says_why(arguments, message):
    usual = {"element": "uint4", "block": "row", "scale": "float16", "encode": lambda x: (x, amax(x))}
    with pytest.raises(qgen.QgenError, match=message):
        qgen.Format(**usual | arguments)


def test_norms_do_not_overflow():
    for function, expected in [(norm, 8), (rms, 1)]:
        format = qgen.Format(element="int8", block="row", scale="float32", encode=lambda x, f=function: (x * 0, f(x)))
        x = np.array([[1e-30], [1e30], [0]], "f4").repeat(64, 1)
        np.testing.assert_allclose(run_on("reference", qgen.quantize, x, format).scales, x[:, :1] * expected, rtol=1e-6)


def test_only_a_rotated_format_is_stored_with_the_new_fields():
    spec = qgen.AttentionSpec(head_dim=64, k_format=qgen.formats.get("rot3_m64"), v_format=qgen.formats.get("q8_0"))
    assert qgen.AttentionSpec.from_json(spec.to_json()) == spec == pickle.loads(pickle.dumps(spec))
    k, v = (json.loads(spec.to_json())[name] for name in ("k_format", "v_format"))
    assert k.keys() - v.keys() == {"rotate", "center"}
