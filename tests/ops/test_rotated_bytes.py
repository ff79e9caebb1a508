"""Rotation, centring and sums in the conversion kernels, which must give the reference's bits."""

import numpy as np
import pytest

import qgen
from qgen import Format, KVCache, KVPolicy, reference
from qgen.codegen.append import plan_append
from qgen.codegen.quantize import plan_conversion
from qgen.codegen.variant import Problem, over_cache, variant_of
from qgen.codegen.write_kv import plan_write_kv
from qgen.errors import ArgumentError
from qgen.formats import amax, norm
from qgen.formats.catalogue import get, row_layout
from qgen.ir.dtypes import LARGEST, NUMPY
from qgen.ir.target import PORTABLE_ARCHS, Target
from qgen.tuning import static
from tests.golden_cases import assert_same_bytes
from tests.strategies import LAYOUTS, laid_out
from tests.support import BACKENDS, HOST_BACKENDS, download, map_parts, needs_nvrtc, normal, run_on, upload


def by_norm(x):
    scale = norm(x) / 9
    return x / scale, scale


def about_the_mean(x):
    mean = x.mean(axis=-1, keepdims=True)
    scale = np.abs(x - mean).sum(axis=-1, keepdims=True) / 64
    return (x - mean) / scale, scale, mean


def with_signed_scales(x):
    scale = np.copysign(amax(x), x.sum(axis=-1, keepdims=True)) * 4
    return x / scale * 400, scale


def summing(**blocks):
    """Its scales and biases are float32, so they show every bit of a sum."""
    return Format(element="int8", scale="float32", bias=True, encode=about_the_mean, **blocks)


LEVELS = [-2.152, -1.344, -0.756, -0.245, 0.245, 0.756, 1.344, 2.152]
FORMATS = {
    "table": Format(element=LEVELS, block="row", scale="float16", rotate=True, encode=by_norm),
    "groups": summing(block=32, rotate=True),
    "wide groups": summing(block=256, rotate=True),
    "signed scales": Format(
        element="e4m3", block="row", scale="relative", gain=0.5, rotate=True, center=256, encode=with_signed_scales
    ),
    "half zero": Format(element="uint7", zero=63.5, block=16, scale="input", encode=lambda x: (x + 63.5, amax(x))),
    "row sums": summing(block="row"),
    "ragged sums": summing(block=64, ragged=True),
    "token sums": summing(block=32, axis="token"),
    "long token sums": summing(block=256, axis="token"),
}


def format_of(name):
    return FORMATS.get(name) or get(name)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def bits_of(array):
    """Which NaN an operation gives depends on the machine."""
    if array.dtype.kind in "iu":
        return array
    return np.where(np.isnan(array.astype("f4")), np.array(np.nan, array.dtype), array)


def parts_of(tensor):
    parts = [tensor.codes, tensor.scales, tensor.biases]
    if tensor.format.element.name == "e4m3":
        parts[0] = tensor.codes.view(NUMPY["float8_e4m3fn"])
    if tensor.format.center:
        parts[2:] = tensor.biases[..., :-2], np.ascontiguousarray(tensor.biases[..., -2:]).view("f4")
    return [bits_of(part) for part in parts if part is not None]


def assert_same_parts(ours, theirs):
    for part, expected in zip(parts_of(ours), parts_of(theirs), strict=True):
        assert_same_bytes(part, expected)


def assert_converts(backend, x, format, tensor_scale=None, layout="dense"):
    theirs = reference.quantize(x, format, tensor_scale)
    assert_same_parts(run_on(backend, qgen.quantize, laid_out(x, layout), format, tensor_scale), theirs)
    scattered = map_parts(theirs, lambda part: laid_out(part, layout) if part.ndim > 1 else part)
    assert_same_bytes(bits_of(run_on(backend, qgen.dequantize, scattered)), bits_of(reference.dequantize(theirs)))


def hard_heads(tokens, width, dtype):
    """Each head is hard in its own way. The last two are broken in their first rows."""
    x, largest = normal(0, (10, tokens, width)), LARGEST[dtype]
    x[0] += 500 * normal(1, width)
    x[1] *= 1e-20
    x[2] *= 1e20
    x[3] *= 2.0 ** np.random.default_rng(2).integers(-149, 120, (tokens, 1))
    x[4] = np.copysign(0, x[4])
    x[5] = x[5, 0]
    x[6] = np.copysign(largest, x[6] + 1)
    x[7] *= 1e-43
    x = np.clip(x, -largest, largest)
    x[8, 0, 1], x[9, 1, -1] = np.nan, -np.inf
    return x.astype(NUMPY[dtype])


COMMON = [("rot3_m64", 96, "bfloat16"), ("groups", 96, "float32"), ("token sums", 24, "float32")]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        *COMMON,
        *(slow("rot4", width, "bfloat16") for width in (16, 80, 1024)),
        *(slow("rot2_m64", width, "float32") for width in (16, 256, 1008)),
        slow("rot5", 128, "float16"),
        slow("rot6_m64", 64, "float16"),
        slow("table", 80, "float16"),
        slow("wide groups", 768, "float32"),
        slow("signed scales", 48, "float32"),
        slow("half zero", 32, "bfloat16"),
        *(slow("row sums", width, "float32") for width in (3, 100, 2503)),
        slow("ragged sums", 150, "float32"),
        slow("long token sums", 5, "float32"),
    ],
)
def test_hard_data_gives_the_references_bits(backend, name, width, dtype):
    format = format_of(name)
    tokens = row_layout(format, width, dtype).token_unit + 11
    assert_converts(backend, hard_heads(tokens, width, dtype), format)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "width", "dtype"), COMMON)
def test_any_strides_lengths_and_tensor_scales(backend, name, width, dtype):
    tensor_scales = [None, 0.37, np.array([3, 1e-36], "f4")] * 2
    for layout, tokens, tensor_scale in zip(LAYOUTS, (0, 1, 65, 64, 7, 130), tensor_scales, strict=True):
        assert_converts(backend, normal(tokens, (2, 2, tokens, width), dtype), format_of(name), tensor_scale, layout)


@pytest.mark.parametrize(("name", "width", "dtype"), COMMON)
def test_threads_share_a_long_tensor(name, width, dtype):
    assert_converts("cpu", normal(0, (3, 1000, width), dtype), format_of(name))


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize(("name", "width", "dtype"), COMMON[:2])
def test_out_is_filled_and_nothing_beside_it(backend, name, width, dtype):
    format, x = format_of(name), normal(0, (3, 140, width), dtype)
    pool = reference.quantize(x, format)
    x[1, 64:] = normal(1, (76, width), dtype)
    qgen.quantize(x[1, 64:], format, out=pool[1, 64:], backend=backend)
    assert_same_parts(pool, reference.quantize(x, format))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "width", "dtype"), COMMON[:2])
def test_a_nan_or_an_infinity_harms_only_its_row_or_block(backend, name, width, dtype):
    format, x = format_of(name), normal(0, (2, 70, width), dtype)
    expected, harmed = reference.dequantize(reference.quantize(x, format)), format.center or 1
    x[:, 0, 5] = np.nan, np.inf
    values = run_on(backend, qgen.dequantize, run_on(backend, qgen.quantize, x, format))
    assert not np.isfinite(values[:, :harmed, 5].astype("f4")).any()
    assert_same_bytes(values[:, harmed:], expected[:, harmed:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("names", "widths"), [(("table", "ragged sums"), (80, 100)), slow(("rot4", "groups"), (128, 64))]
)
def test_write_kv(backend, names, widths):
    slots = np.random.default_rng(0).permutation(np.arange(-2, 24))[:20]
    pages, offsets = np.divmod(slots[slots >= 0], 8)
    values, pools, expected = [], [], []
    for name, width, tensor_scale in zip(names, widths, (np.array([0.5, 3], "f4"), None), strict=True):
        values.append(normal(1, (20, 2, width), "float16"))
        held = normal(2, (3, 2, 8, width), "float16")
        pools.append(reference.quantize(held, format_of(name), tensor_scale))
        held[pages, :, offsets] = values[-1][slots >= 0]
        expected.append(reference.quantize(held, format_of(name), tensor_scale))
    arguments = map_parts((*values, *pools, slots), upload if backend == "cuda" else np.asarray)
    qgen.write_kv(*arguments, backend=backend)
    for ours, theirs in zip(arguments[2:4], expected, strict=True):
        assert_same_parts(map_parts(ours, download) if backend == "cuda" else ours, theirs)


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize(
    ("names", "widths", "block", "page_size"),
    [
        (("rot3_m64", "rot3"), (64, 80), 64, 128),
        slow(("groups", "affine4_g32"), (96, 32), 1, None),
        slow(("long token sums", "rot2_m64"), (24, 128), 256, None),
        slow(("rot4_m64", "signed scales"), (16, 32), 256, None),
    ],
)
def test_a_caches_blocks_come_from_its_ring_and_from_new_tokens(backend, names, widths, block, page_size):
    formats = [format_of(name) for name in names]
    cache = KVCache(
        KVPolicy(*formats, 4, 9),
        2,
        2,
        widths[0],
        "bfloat16",
        v_head_dim=widths[1],
        page_size=page_size,
        backend=backend,
    )
    tokens = [normal(seed, (2, 2, 500, width), "bfloat16") for seed, width in enumerate(widths)]
    lengths = np.zeros(2, int)
    for counts in [(76, 2), (1, 40), (0, 240), (210, 1)]:
        new = [np.stack([x[b, :, at : at + max(counts)] for b, at in enumerate(lengths)]) for x in tokens]
        cache.append(*new, lengths=counts)
        lengths += counts
    cache.crop(3)
    for ours, x, format in zip(cache.dequantize(), tokens, formats, strict=True):
        for b, length in enumerate(lengths):
            expected, aged = x[b].astype(np.float32), slice(4, 4 + (length - 13) // block * block)
            expected[:, aged] = reference.dequantize(reference.quantize(x[b, :, aged], format), "float32")
            assert_same_bytes(ours[b, :, : length - 3], expected[:, : length - 3])


def test_what_has_no_mean_is_refused():
    with pytest.raises(ArgumentError, match="nothing to take a mean of"):
        qgen.quantize(np.zeros((3, 0), "f4"), "rot3_m64")
    pool, rows = reference.quantize(normal(0, (1, 1, 64, 16)), "rot3_m64"), normal(1, (1, 1, 16))
    with pytest.raises(ArgumentError, match="64 tokens share their mean"):
        qgen.write_kv(rows, rows, pool, np.zeros(pool.shape, "f4"), np.array([0]))


def launches(name, width, target):
    layout = row_layout(name, width, "bfloat16")
    plans = [plan_conversion(layout, "bfloat16", target, encodes, (1, 1, 64, width)) for encodes in (True, False)]
    if not layout.mean_block:
        plans.append(plan_write_kv([layout] * 2, ["bfloat16"] * 2, target, 1, 1))
    return [plan.launches[0] for plan in plans]


@pytest.mark.parametrize("arch", ["avx2", "sm_90"])
def test_other_formats_sources_have_no_rotation(arch):
    for name, rotates in (("affine4_g64", False), ("rot4", True)):
        assert all(("hadamard" in each.module.source) == rotates for each in launches(name, 64, Target(arch)))


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("arch", PORTABLE_ARCHS)
def test_every_gpu_builds_them_without_spills(arch):
    target = Target(arch)
    layout = KVCache(KVPolicy("rot3_m64", "rot3"), 0, 1, 192)._keeper.state.geometry.layout
    variant = over_cache(variant_of(qgen.AttentionSpec(head_dim=192, k_format="rot3_m64", v_format="rot3")), layout)
    append = plan_append(variant, Problem(1, 1, 1, 64, 100, new_len=1), target)
    for launch in (*launches("rot3_m64", 192, target), *launches("rot3", 256, target), append):
        assert static.resources(launch, target).spill_bytes == 0
