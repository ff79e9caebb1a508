"""Instructions against values worked out by hand, or by exact arithmetic in Python."""

import math
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from qgen.sim import launch
from tests.sim.kernels import ptx

WIDTHS = {"b": 8, "h": 16, "r": 32, "l": 64}
ONE, NAN, INF, MINUS = 0x3F80_0000, 0x7FFF_FFFF, 0x7F80_0000, 0x8000_0000


def evaluate(code, *sources):
    """Run code on a thread for each element. Register 0 is the result and 1 to 3 the sources; see WIDTHS."""
    kinds = {int(index): kind for kind, index in re.findall(r"\b([bhrl])([0-3])\b", code)}
    table = np.zeros((np.size(sources[0]), 4), np.uint64)
    body = ".reg .b8 b<4>; .reg .b16 h<4>; .reg .b32 r<4>, t, u; .reg .b64 l<4>, a; .reg .pred p, q;"
    body += "ld.param.u64 a, [out]; mov.u32 t, %ctaid.x; mad.wide.u32 a, t, 32, a;"
    for index, values in enumerate(sources, 1):
        values = np.atleast_1d(values if isinstance(values, np.ndarray | np.generic) else np.uint64(values % 2**64))
        table[:, index] = values.view(f"u{values.itemsize}")
        body += f"ld.global.b{WIDTHS[kinds[index]]} {kinds[index]}{index}, [a+{8 * index}];"
    launch(ptx(f"{body} {code}; st.global.b{WIDTHS[kinds[0]]} [a], {kinds[0]}0;"), "k", len(table), 1, [table])
    return table[:, 0].astype(f"u{WIDTHS[kinds[0]] // 8}")


def f(value):
    return int(np.float32(value).view(np.uint32))


def d(value):
    return int(np.float64(value).view(np.uint64))


# (code, sources..., result)
KNOWN = [
    ("add.sat.s32 r0, r1, r2", 2**31 - 1, 5, 2**31 - 1),
    ("sub.s16 h0, h1, h2", 3, 5, 0xFFFE),
    ("add.cc.u32 t, r1, r2; addc.u32 r0, r1, 0", 0xFFFF_FFF0, 0x10, 0xFFFF_FFF1),
    ("sub.cc.u32 t, r1, r2; subc.u32 r0, r1, 0", 4, 5, 3),
    ("mad.lo.cc.u32 t, r1, r1, r2; madc.hi.u32 r0, r1, r1, 0", 0xFFFF_FFFF, 0xFFFF_FFFF, 0xFFFF_FFFF),
    ("mul.wide.s16 r0, h1, h2", -300, 300, -90000),
    ("mad.wide.u32 l0, r1, r2, l3", 2**31, 4, 1, 2**33 + 1),
    ("mul24.lo.s32 r0, r1, r2", 0x01FF_FFFF, 3, -3),
    ("div.s32 r0, r1, r2", -7, 2, -3),
    ("rem.s64 l0, l1, l2", -7, 2, -1),
    ("div.u32 r0, r1, r2", -7, 2, 0x7FFF_FFFC),
    ("min.u32 r0, r1, r2", -1, 2, 2),
    ("min.s32 r0, r1, r2", -1, 2, -1),
    ("add.u16x2 r0, r1, r2", 0x0001_FFFF, 0x0002_0002, 0x0003_0001),
    ("max.s16x2 r0, r1, r2", 0x8000_0005, 0x0001_FFFF, 0x0001_0005),
    ("min.relu.s16x2 r0, r1, r2", 0x8000_0005, 0x0001_0007, 5),
    ("sad.u32 r0, r1, r2, r3", 3, 10, 100, 107),
    ("dp4a.s32.u32 r0, r1, r2, r3", 0xFF02_0380, 0xFF01_0102, 1000, 1000 - 255 + 2 + 3 - 256),
    ("dp2a.hi.s32.s32 r0, r1, r2, r3", 0xFFFF_0100, 0x0302_7F7F, 1, 512 - 3 + 1),
    ("shr.s32 r0, r1, r2", -8, 40, -1),
    ("shr.u32 r0, r1, r2", -8, 32, 0),
    ("shl.b16 h0, h1, r2", 1, 65536, 0),
    ("shl.b64 l0, l1, r2", 3, 63, 2**63),
    ("shf.l.wrap.b32 r0, r1, r2, r3", 0xAB00_0000, 0x0012_3456, 40, 0x1234_56AB),
    ("shf.r.clamp.b32 r0, r1, r2, r3", 1, 2, 40, 2),
    ("shf.r.wrap.b32 r0, r1, r2, r3", 1, 2, 32, 1),
    ("bfe.u32 r0, r1, r2, r3", 0xABCD_1234, 12, 8, 0xD1),
    ("bfe.s32 r0, r1, r2, r3", 0xABCD_1234, 12, 8, 0xFFFF_FFD1),
    ("bfe.s32 r0, r1, r2, r3", 0xABCD_1234, 28, 8, 0xFFFF_FFFA),
    ("bfe.s32 r0, r1, r2, r3", -1, 4, 0, 0),
    ("bfe.u64 l0, l1, r2, r3", 0xABCD << 40, 44, 8, 0xBC),
    ("bfi.b32 r0, r1, r2, 8, r3", 0xFAB, 0x1111_1111, 8, 0x1111_AB11),
    ("bmsk.clamp.b32 r0, r1, r2", 28, 8, 0xF000_0000),
    ("szext.wrap.s32 r0, r1, r2", 0x1F8, 4, -8),
    ("popc.b64 r0, l1", 2**63 + 7, 4),
    ("clz.b32 r0, r1", 0, 32),
    ("clz.b64 r0, l1", 2**53 - 1, 11),
    ("bfind.s32 r0, r1", -5, 2),
    ("bfind.u32 r0, r1", 0, -1),
    ("bfind.shiftamt.u32 r0, r1", 0x100, 23),
    ("brev.b32 r0, r1", 0x1234_0001, 0x8000_2C48),
    ("prmt.b32 r0, r1, r2, 0x7140", 0x3322_1100, 0x7766_5544, 0x7711_4400),
    ("prmt.b32 r0, r1, r2, r3", 0x3322_8100, 0x7766_5544, 0xFFFF_9A15, 0xFF00_8155),
    ("prmt.b32.f4e r0, r1, r2, r3", 0x3322_1100, 0x7766_5544, 3, 0x6655_4433),
    ("prmt.b32.b4e r0, r1, r2, r3", 0x3322_1100, 0x7766_5544, 1, 0x6677_0011),
    ("mov.b32 r0, {h1, h2}", 0x1111, 0x2222, 0x2222_1111),
    ("mov.b64 {_, r0}, l1", 0x1111_2222_3333_4444, 0x1111_2222),
    ("{ .reg .b32 r1; mov.b32 r1, 5; mov.b32 t, r1; } add.s32 r0, r1, t", 1, 6),
    ("setp.lt.and.s32 p|q, r1, r2, 1; selp.b32 r0, 7, 8, q", -1, 0, 8),
    ("setp.ne.f32 p, r1, r2; selp.b32 r0, 1, 0, p", NAN, ONE, 0),
    ("setp.geu.f32 p, r1, r2; selp.b32 r0, 1, 0, p", NAN, ONE, 1),
    ("setp.gt.ftz.f32 p, r1, r2; selp.b32 r0, 1, 0, p", 1, 0, 0),
    ("setp.gt.f32 p, r1, r2; selp.b32 r0, 1, 0, p", 1, 0, 1),
    ("setp.lt.f16x2 p|q, r1, r2; selp.b32 r0, 1, 0, q", 0xBC00_3C00, 0, 1),
    ("set.lt.u32.s32 r0, r1, r2", -1, 0, -1),
    ("set.eq.f16x2.f16x2 r0, r1, r2", 0x8000_3C00, 0, 0x3C00_0000),
    ("slct.b32.s32 r0, r1, r2, r3", 1, 2, -1, 2),
    ("mul.f32 r0, r1, r2", f(2.0**-126), f(0.5), 0x0040_0000),
    ("mul.ftz.f32 r0, r1, r2", f(-(2.0**-126)), f(0.5), MINUS),
    ("mul.ftz.f32 r0, r1, r2", 0x0040_0000, f(2.0**100), 0),
    ("mul.f32 t, r1, r2; mul.ftz.f32 r0, t, 0f7F000000", f(2.0**-126), f(0.5), 0),
    ("sub.f32 r0, r1, r2", INF, INF, NAN),
    ("sub.rm.f32 r0, r1, r2", ONE, ONE, MINUS),
    ("add.rp.f32 r0, r1, r2", ONE, 1, ONE + 1),
    ("mul.rz.f32 r0, r1, r2", f(3e38), f(2), INF - 1),
    ("add.sat.f32 r0, r1, r2", NAN, ONE, 0),
    # Rounding to f64 first would land on a tie, and then go to even.
    ("fma.rn.ftz.f32 r0, r1, r2, r3", f(1 + 2.0**-12), f(1 + 2.0**-12), f(2.0**-100), ONE + 0x1001),
    ("fma.rn.bf16 h0, h1, h2, h3", 0x3F88, 0x3F88, 0x0080, 0x3F91),
    ("fma.rn.f32.f16 r0, h1, h2, r3", 0x3C01, 0x3C01, f(-1), f(2.0**-9 + 2.0**-20)),
    ("sub.f32.bf16 r0, h1, r2", 0x4040, f(0.25), f(2.75)),
    ("fma.rn.ftz.f32x2 l0, l1, l1, l2", f(3) << 32 | f(2), f(1) << 32 | f(-1), f(10) << 32 | f(3)),
    ("add.ftz.f32x2 l0, l1, l2", f(3) << 32 | 1, f(1) << 32 | 1, f(4) << 32),
    ("mul.rz.f32x2 l0, l1, l2", f(3e38) << 32 | 1, f(2) << 32 | f(2), INF - 1 << 32 | 2),
    ("fma.rn.relu.f16x2 r0, r1, r2, r3", 0xC000_4000, 0x4200_4200, 0x3C00_3C00, 0x0000_4700),
    ("sub.f16x2 r0, r1, r2", 0x6407_6401, 0x6400_6400, 0x4700_3C00),
    ("mul.f16 h0, h1, h2", 0x0001, 0x6400, 0x0400),
    ("mul.ftz.f16 h0, h1, h2", 0x0001, 0x6400, 0),
    ("neg.bf16x2 r0, r1", 0x3F80_8001, 0xBF80_0001),
    ("max.f32 r0, r1, r2", NAN, ONE, ONE),
    ("max.f32 r0, r1, r2", ONE, INF + 1, ONE),
    ("max.NaN.f32 r0, r1, r2", NAN, ONE, NAN),
    ("min.f32 r0, r1, r2", 0, MINUS, MINUS),
    ("max.ftz.f32 r0, r1, r2", MINUS, 0, 0),
    ("max.f32 r0, r1, r2, r3", f(1), f(2), f(3), f(3)),
    ("max.f16x2 r0, r1, r2", 0x7FFF_3C00, 0xBC00_4000, 0xBC00_4000),
    ("copysign.f32 r0, r1, r2", MINUS, f(2), f(-2)),
    ("testp.subnormal.f32 p, r1; selp.b32 r0, 1, 0, p", 1, 1),
    ("ex2.approx.ftz.f32 r0, r1", f(-130), 0),
    ("ex2.approx.f32 r0, r1", f(-130), 1 << 19),
    ("ex2.approx.f16x2 r0, r1", 0xFC00_4200, 0x0000_4800),
    ("lg2.approx.f32 r0, r1", f(8), f(3)),
    ("rsqrt.approx.f32 r0, r1", f(0.25), f(2)),
    ("div.approx.f32 r0, r1, r2", f(2.0**127), f(2.0**127), 0),
    ("div.full.f32 r0, r1, r2", f(2.0**127), f(2.0**127), ONE),
    ("div.rz.f32 r0, r1, r2", f(1), f(3), 0x3EAA_AAAA),
    ("div.rn.f64 l0, l1, l2", d(1), d(3), 0x3FD5_5555_5555_5555),
    ("cvt.s32.s8 r0, h1", 0x180, -128),
    ("cvt.u64.u32 l0, r1", -1, 2**32 - 1),
    ("cvt.s8.s32 r0, r1", 0x1FF, -1),
    ("cvt.sat.u8.s32 h0, r1", -4, 0),
    ("cvt.rni.s32.f32 r0, r1", f(2.5), 2),
    ("cvt.rmi.s32.f32 r0, r1", MINUS + 1, -1),
    ("cvt.rmi.ftz.s32.f32 r0, r1", MINUS + 1, 0),
    ("cvt.rzi.s32.f32 r0, r1", f(3e9), 2**31 - 1),
    ("cvt.rzi.u32.f32 r0, r1", f(-3), 0),
    ("cvt.rzi.s32.f32 r0, r1", NAN, 0),
    ("cvt.rzi.u64.f64 l0, l1", d(1e30), -1),
    ("cvt.rpi.f32.f32 r0, r1", f(-0.5), MINUS),
    ("cvt.rn.f32.s64 r0, l1", 2**60 + 2**36 + 1, f(2.0**60) + 1),
    ("cvt.rz.f32.u32 r0, r1", -1, f(2.0**32) - 1),
    ("cvt.rn.f64.u64 l0, l1", 2**63 + 1, d(2.0**63)),
    ("cvt.rn.f16.s32 h0, r1", 2049, 0x6800),
    ("cvt.rn.f16.f32 h0, r1", f(65520), 0x7C00),
    ("cvt.rn.satfinite.f16.f32 h0, r1", INF, 0x7BFF),
    ("cvt.rn.bf16.f64 h0, l1", d(1 + 2.0**-8 + 2.0**-40), 0x3F81),
    ("cvt.rz.bf16.f32 h0, r1", 0x3F80_FFFF, 0x3F80),
    ("cvt.f32.bf16 r0, h1", 0x0001, 0x0001_0000),
    ("cvt.ftz.f32.f16 r0, h1", 0x0001, f(2.0**-24)),
    ("cvt.rn.f16x2.f32 r0, r1, r2", f(1), f(-2), 0x3C00_C000),
    ("cvt.rn.relu.bf16x2.f32 r0, r1, r2", NAN, f(-2), 0x7FFF_0000),
    ("cvt.rna.tf32.f32 r0, r1", ONE + 0x1000, ONE + 0x2000),
    ("cvt.rn.satfinite.e4m3x2.f32 h0, r1, r2", f(1000), f(-(2.0**-9)), 0x7E81),
    ("cvt.rn.satfinite.e5m2x2.f32 h0, r1, r2", INF, NAN, 0x7B7F),
    ("cvt.rn.satfinite.e4m3x2.f16x2 h0, r1", 0x3C40_3CC0, 0x383A),
    ("cvt.rn.f16x2.e4m3x2 r0, h1", 0x7E01, 0x5F00_1800),
    ("cvt.rn.f16x2.e5m2x2 r0, h1", 0xFC3D, 0xFC00_3D00),
    ("cvt.rn.satfinite.e2m1x2.f32 b0, r1, r2", f(-100), f(2.5), 0xF4),
    ("cvt.rn.f16x2.e2m1x2 r0, b1", 0x1F, 0x3800_C600),
    ("cvt.rp.satfinite.ue8m0x2.f32 h0, r1, r2", f(1.01), f(0.5), 0x807E),
    ("cvt.rn.bf16x2.ue8m0x2 r0, h1", 0x0080, 0x0040_4000),
    ("cvt.pack.sat.s8.s32.b32 r0, r1, r2, r3", 300, -300, 0xABCD, 0xABCD_7F80),
    ("cvt.pack.sat.u4.s32.b32 r0, r1, r2, r3", 300, 2, 0xAB, 0xABF2),
    ("ld.global.s8 r0, [a+8]; // r1\n", 0x80, -128),
    ("mov.b32 r0, t; { .reg .b32 never; mov.b32 r0, never; } // r1\n", 0, 0x7FF7_7FF7),
]


@pytest.mark.parametrize("case", KNOWN, ids=lambda case: case[0])
@pytest.mark.parametrize("threads", [1, 2])
def test_known_values(case, threads):
    code, *sources, expected = case
    results = evaluate(code, *(np.full(threads, source % 2**64, np.uint64) for source in sources))
    assert [hex(result) for result in results] == [hex(expected % 256**results.itemsize)] * threads


def test_every_lop3_table():
    # By its definition, the table is the function's value on these three words.
    for table in range(256):
        assert (
            evaluate(f"lop3.b32 r0, r1, r2, r3, {table}", 0xF0F0_F0F0, 0xCCCC_CCCC, 0xAAAA_AAAA) == table * 0x01010101
        )


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_high_products(kind):
    bits = int(kind[1:])
    dtype, register = np.dtype(kind[0].replace("s", "i") + str(bits // 8)), {16: "h", 32: "r", 64: "l"}[bits]
    a, b = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 200), dtype)
    result = evaluate(f"mul.hi.{kind} {register}0, {register}1, {register}2", a, b).view(dtype)
    assert result.tolist() == [int(x) * int(y) >> bits for x, y in zip(a, b, strict=True)]


def rounded(exact, dtype, mode):
    info = ml_dtypes.finfo(dtype)
    step = Fraction(2) ** (max(math.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    return float({"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step) * step)


@pytest.mark.parametrize(
    ("name", "dtype", "register", "mode", "exponents"),
    [
        *(("f32", np.float32, "r", mode, (-75, 40)) for mode in ("rn", "rz", "rm", "rp")),
        ("ftz.f32", np.float32, "r", "rn", (-30, 30)),
        ("f64", np.float64, "l", "rn", (-40, 40)),
        ("f16", np.float16, "h", "rn", (-20, 6)),
        ("bf16", ml_dtypes.bfloat16, "h", "rn", (-70, 30)),
    ],
)
def test_fma_rounds_once(name, dtype, register, mode, exponents):
    rng = np.random.default_rng(1)
    values = rng.uniform(-2, 2, (3, 1000))
    # Factors of half the precision often have a product that is a tie.
    grid = 2.0 ** (ml_dtypes.finfo(dtype).nmant // 2 + 1)
    values[:2, ::2] = np.round(values[:2, ::2] * grid) / grid
    a, b, c = (values * 2.0 ** rng.integers(*exponents, values.shape)).astype(dtype)
    c[::5] = -a[::5] * b[::5]
    result = evaluate(f"fma.{mode}.{name} " + ", ".join(f"{register}{i}" for i in range(4)), a, b, c).view(dtype)
    exact = (Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True))
    assert result.astype(np.float64).tolist() == [rounded(value, dtype, mode) for value in exact]


def test_f16_conversions_agree_with_numpy_around_every_value():
    halves = np.arange(0, 0x7C00, 7, dtype=np.uint16)
    low, high = halves.view(np.float16).astype(np.float32), (halves + 1).view(np.float16).astype(np.float32)
    middle = (low + np.minimum(high, 65536)) / 2
    values = np.concatenate([low, -middle, np.nextafter(middle, low), np.nextafter(middle, high)])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            evaluate("cvt.rn.f16.f32 h0, r1", values), values.astype(np.float16).view(np.uint16)
        )


def test_tanh_is_as_rough_as_the_hardware_may_be():
    x = np.linspace(-6, 6, 500, dtype=np.float32)
    error = np.abs(evaluate("tanh.approx.f32 r0, r1", x).view(np.float32) / np.tanh(x) - 1)
    assert 2.0**-12 < error.max() <= 2.0**-11
