"""Live comparisons, on fresh data, with the libraries whose bytes qgen matches: `pytest -m peers`."""

import numpy as np
import pytest
import torch

import qgen
from qgen import compat
from qgen.ir.dtypes import FLOATS, NUMPY
from qgen.reference.accuracy import relative_error
from tests.golden_cases import assert_same_bytes

pytestmark = pytest.mark.peers


@pytest.fixture(params=FLOATS)
def x(request):
    seed = np.random.SeedSequence().entropy
    print("seed", seed)
    random = np.random.default_rng(seed)
    return (random.standard_normal((64, 256)) * 2 ** random.uniform(-4, 6, (64, 1))).astype(NUMPY[request.param])


MLX_FORMATS = {f"affine{b}_g{g}": {"bits": b, "group_size": g} for b in (2, 3, 4, 5, 6, 8) for g in (32, 64, 128)}
MLX_FORMATS |= {mode: {"mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")}


@pytest.mark.parametrize("format", MLX_FORMATS)
def test_mlx(x, format):
    import mlx.core as mx

    theirs = mx.quantize(
        mx.array(x.astype("f4")).astype(getattr(mx, x.dtype.name)), **MLX_FORMATS[format], stream=mx.cpu
    )
    ours = qgen.quantize(x, format)
    for our, their in zip((ours.codes, ours.scales, ours.biases), theirs, strict=False):
        assert_same_bytes(our.view("u1"), np.array(their.view(mx.uint8)))


def test_mlxs_arrays_as_they_are():
    import mlx.core as mx

    q, k, v = (mx.random.normal((1, heads, 9, 64)).astype(mx.bfloat16) for heads in (4, 2, 2))
    k, v = mx.quantize(k), mx.quantize(v)
    out = compat.quantized_scaled_dot_product_attention(q, *k, *v, scale=0.125, mask="causal")
    dense = (mx.dequantize(codes, *(side.astype(mx.float32) for side in sides)) for codes, *sides in (k, v))
    theirs = mx.fast.scaled_dot_product_attention(q.astype(mx.float32), *dense, scale=0.125, mask="causal")
    assert relative_error(out, np.array(theirs)) < 1e-2


def test_jax(x):
    import jax.numpy as jnp
    from jax.experimental.pallas.ops.tpu.paged_attention import quantization_utils

    theirs, ours = quantization_utils.quantize_to_int8(jnp.asarray(x)), qgen.quantize(jnp.asarray(x), "int8")
    assert_same_bytes(ours.codes, np.asarray(theirs.weight))
    assert_same_bytes(ours.scales, np.asarray(theirs.scales))


@pytest.mark.parametrize(("format", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_torch(x, format, dtype):
    tensor = torch.from_numpy(x.astype("f4") * 8).to(getattr(torch, x.dtype.name))
    assert torch.equal(qgen.quantize(tensor, format).codes, tensor.to(dtype).view(torch.uint8))


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_1"])
def test_gguf(x, format):
    import gguf

    kind = gguf.GGMLQuantizationType[format.upper()]
    theirs, ours = gguf.quantize(x.astype("f4"), kind), qgen.quantize(x, format)
    assert_same_bytes(ours.codes, theirs)
    assert_same_bytes(qgen.dequantize(ours, "float32"), gguf.dequantize(theirs, kind))
