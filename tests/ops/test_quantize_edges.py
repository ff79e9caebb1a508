"""The CPU's encoders on the values at which their shortcuts could part from the reference."""

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.formats import amax, first_largest, round_to
from qgen.ir.dtypes import NUMPY
from tests.golden_cases import assert_same_bytes


def every_kind_of_value(dtype):
    """Each 16-bit pattern. For float32 these are the high halves, with the neighbours on both sides."""
    patterns = np.arange(2**16, dtype=np.uint32)
    if dtype != "float32":
        return patterns.astype(np.uint16).view(NUMPY[dtype])
    return np.concatenate([(patterns << 16) + np.uint32(low) for low in (0, 1, 0x8000, 0xFFFF)]).view(np.float32)


def hard_rows(dtype, width):
    """Rows of close values of one sign, of any values, of few values that tie, and of one outlier each."""
    random, values = np.random.default_rng(0), every_kind_of_value(dtype)
    few = np.array([0, -0.0, 1, -1, 3, -3, np.inf, -np.inf, np.nan, -np.nan], NUMPY[dtype])
    usual = random.standard_normal((131, width)) * 2.0 ** random.integers(-24, 12, (131, 1))
    outliers = usual.astype(NUMPY[dtype])
    outliers[np.arange(131), random.integers(width, size=131)] = random.choice(few, 131)
    ties = [random.choice(few[:count], (32, width)) for count in (2, 4, 6, 8)]
    swept = [np.resize(each, (-(-len(each) // width), width)) for each in (values, random.permutation(values))]
    return np.concatenate([*swept, *ties, outliers, -np.abs(outliers)])


def without_headers(packed):
    """The codes alone, where records have scales between them."""
    if packed.format.layout != "records":
        return packed.codes
    header = 2 + 2 * packed.format.bias
    return packed.codes.reshape(-1, header + 4 * packed.format.element.bits)[:, header:]


@np.errstate(all="ignore")
def assert_same_encoding(x, format, tensor_scale=None):
    """Scales are compared by the values that they give, since the bits of one that is NaN are open."""
    both = qgen.quantize(x, format, tensor_scale, backend="cpu"), reference.quantize(x, format, tensor_scale)
    assert_same_bytes(*map(without_headers, both))
    values = (reference.dequantize(each, "float32") for each in both)
    assert_same_bytes(*(np.where(np.isnan(each), np.float32("nan"), each) for each in values))


def unscaled(element, rounded=None, **options):
    """A format whose elements are the values themselves, so that each of them meets the rounding to a code."""

    def encode(x):
        return round_to(x, rounded) if rounded else x, 1

    return qgen.Format(element=element, block=32, scale="float32", encode=encode, **options)


def extremes(**options):
    """A format that stores two of a block's extremes as they are, and whose codes depend on the other two."""

    def encode(x):
        low, high = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
        return 100 * x / amax(x) + np.copysign(20, np.where(np.isnan(low), 1, low)), high, first_largest(x)

    return qgen.Format(element="int8", scale="float32", bias=True, encode=encode, **options)


FAMILIES = ["fp8_e5m2", "fp8_block128", "mxfp8", "int8", "q8_0", "q4_0", "q4_1", "kvfp4", "nvfp4", "affine5_g16"]
FAMILIES += ["affine4_t64", "rot3_m64"]
CASES = {
    "fp8": ("fp8_e4m3", "float32", 100),
    "e2m1": (unscaled("e2m1"), "float32", 64),
    "bfloat16 to int8": (unscaled("int8", "bfloat16"), "float32", 64),
    "ragged extremes": (extremes(block=32, ragged=True), "bfloat16", 75),
}
SLOW_CASES = {
    "rotated": ("rot4", "bfloat16", 192),
    "token extremes": (extremes(block=16, axis="token"), "bfloat16", 75),
    "e2m1 away": (unscaled("e2m1", rounding="away"), "float32", 64),
    "bfloat16 to uint8": (unscaled("uint8", "bfloat16", rounding="away"), "float32", 64),
    "row extremes": (extremes(block="row"), "float16", 203),
    **{
        f"{kind}{bits}": (unscaled(f"{kind}{bits}"), "float32", 64) for kind in ("int", "uint") for bits in (2, 3, 6, 8)
    },
    **{f"{name} of {dtype}": (name, dtype, 128) for name in FAMILIES for dtype in ("bfloat16", "float16", "float32")},
}


@pytest.mark.parametrize(
    ("format", "dtype", "width"),
    [*CASES.values(), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES.values())],
    ids=[*CASES, *SLOW_CASES],
)
def test_every_kind_of_value_gets_the_references_code(format, dtype, width):
    x = hard_rows(dtype, width)
    for tensor_scale in (None, 3.7):
        assert_same_encoding(x, format, tensor_scale)
