"""C++ as NVRTC lowers it, against NumPy. From sm_100 on NVRTC uses a newer LLVM, which picks other instructions."""

import math

import numpy as np
import pytest

from qgen.sim import launch
from tests.sim.kernels import cuda

_rng = np.random.default_rng(0)
X, Y = _rng.uniform(-20, 20, (2, 64)).astype(np.float32)
A, B = _rng.integers(-(2**31), 2**31, (2, 64))
x, y, T = X.astype(np.float64), Y.astype(np.float64), np.arange(64)
U, V = A % 2**32, B % 2**32


def bytewise(function, dtype):
    return function(*(each.astype(np.int32).view(dtype) for each in (A, B))).astype(dtype).view(np.uint32)


# Thread t has floats x and y, ints a and b, and those as unsigned u and v.
EXACT = {
    "a / (b >> 20 | 1)": np.trunc(A / (B >> 20 | 1)),
    "a % 7 + (int)(u / 96)": np.fmod(A, 7) + U // 96,
    "(long long)a * 100003 / (b >> 9 | 1)": np.trunc(A * 100003 / (B >> 9 | 1)),
    "(unsigned long long)u * v % 1000": [int(u) * int(v) % 1000 for u, v in zip(U, V, strict=True)],
    "(signed char)(a >> 8) * (short)b": (A >> 8).astype(np.int8).astype(int) * B.astype(np.int16),
    "a << 7 >> 27": (A << 7).astype(np.int32) >> 27,
    "u << t % 32 | u >> (32 - t) % 32": (U << T % 32 | U >> (32 - T) % 32) % 2**32,
    "u >> 24 | u >> 8 & 0xff00 | u << 8 & 0xff0000 | u << 24": U.astype(np.uint32).byteswap(),
    "u & (1u << t % 32) - 1": U % 2 ** (T % 32),
    "max(0, min(a >> 22, 255))": (A >> 22).clip(0, 255),
    "abs(a) + (a < b) - (u < v)": np.abs(A) + (A < B) - (U < V),
    "__ffs(a) + __clz(b)": np.frexp(A & -A)[1] + 32 - np.frexp(V)[1],
    "__vadd4(u, v)": bytewise(np.add, np.uint8),
    "__vmaxs2(u, v)": bytewise(np.maximum, np.int16),
    "__vsub2(u, v)": bytewise(np.subtract, np.int16),
    "__vadd2(u, v)": bytewise(np.add, np.int16),
    "roundf(x) + floorf(y) + (int)x": np.trunc(x + np.copysign(0.5, x)) + np.floor(y) + np.trunc(x),
    "x / y": X / Y,
    "sqrtf(fabsf(x))": np.sqrt(np.abs(X)),
    "fmodf(x, y)": np.fmod(X, Y),
    "ldexpf(x, t - 30)": np.ldexp(X, T - 30),
    "fmaxf(fmaxf(x, y), 3.5f)": np.maximum(X, Y).clip(3.5),
    "copysignf(x, y)": np.copysign(X, Y),
    "(float)((long long)a * b)": (A * B).astype(np.float32),
}
CLOSE = {
    "expf(x)": np.exp(x),
    "exp2f(x)": np.exp2(x),
    "expm1f(x)": np.expm1(x),
    "logf(fabsf(x))": np.log(np.abs(x)),
    "log2f(fabsf(x))": np.log2(np.abs(x)),
    "log1pf(fabsf(x))": np.log1p(np.abs(x)),
    "tanhf(x / 8)": np.tanh(x / 8),
    "erff(x / 8)": [math.erf(each / 8) for each in x],
    "powf(fabsf(x), y / 4)": np.abs(x) ** (y / 4),
    "rsqrtf(fabsf(x))": np.abs(x) ** -0.5,
    "atan2f(x, y)": np.arctan2(x, y),
    "sinf(x)": np.sin(x),
    "cosf(x * 65536)": np.cos(x * 65536),  # Reduced through a table and local memory
    "exp((double)x) / y": np.exp(x) / y,
    "log(fabs((double)x))": np.log(np.abs(x)),
}
EXPRESSIONS = [*EXACT, *CLOSE]


@pytest.fixture(scope="module", params=["sm_75", "sm_90", "sm_120"])
def results(request):
    stores = "".join(f"out[{64 * row} + t] = {expression};\n" for row, expression in enumerate(EXPRESSIONS))
    source = f"""extern "C" __global__ void k(const float* floats, const int* ints, double* out) {{
        const int t = threadIdx.x, a = ints[t], b = ints[64 + t];
        const unsigned u = a, v = b;
        const float x = floats[t], y = floats[64 + t];
        {stores}
    }}"""
    out = np.zeros((len(EXPRESSIONS), 64))
    launch(cuda(source, request.param), "k", 1, 64, [np.stack([X, Y]), np.stack([A, B]).astype(np.int32), out])
    return dict(zip(EXPRESSIONS, out, strict=True))


@pytest.mark.parametrize("expression", EXACT)
def test_exact(results, expression):
    np.testing.assert_array_equal(results[expression], EXACT[expression])


@pytest.mark.parametrize("expression", CLOSE)
def test_within_a_few_ulps(results, expression):
    np.testing.assert_allclose(results[expression], CLOSE[expression], rtol=5e-7)


VECTORS = """
struct alignas(32) Eight { float x[8]; };
extern "C" __global__ void eights(const Eight* __restrict__ in, Eight* __restrict__ out) {
    Eight e = in[threadIdx.x];
    for (float& x : e.x) x = fmaf(x, 3, 1);
    out[threadIdx.x] = e;
}
extern "C" __global__ void triples(const float* __restrict__ in, float* __restrict__ out) {
    __shared__ __align__(16) float s[32][4];
    const float* row = (const float*)__builtin_assume_aligned(in + 4 * threadIdx.x, 16);
    for (int i = 0; i < 3; i++) s[threadIdx.x][i] = row[i];
    __syncthreads();
    const float* other = s[threadIdx.x ^ 1];
    out[threadIdx.x] = other[0] + other[1] + other[2];
}
"""


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_wide_and_widened_accesses(arch):
    room = np.arange(520, dtype=np.float32)
    source, out = room[-room.ctypes.data % 32 // 4 :][:512].reshape(2, 256)
    launch(cuda(VECTORS, arch), "eights", 1, 32, [source, out])
    np.testing.assert_array_equal(out, 3 * source + 1)
    # The compiler may load a fourth float that the source never names: past the array's end, or never written.
    launch(cuda(VECTORS, arch), "triples", 1, 32, [source[:127], out])
    np.testing.assert_array_equal(out[:32], source[:128].reshape(32, 4)[T[:32] ^ 1, :3].sum(axis=1))
