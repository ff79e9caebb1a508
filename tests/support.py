"""What most kernel tests need: data, the back ends to try, and the error bounds."""

import importlib.util
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.arrays.libraries import view_of
from qgen.arrays.qtensor import packed_of
from qgen.arrays.view import wrap_memory
from qgen.ir.dtypes import NAMES, NUMPY
from qgen.reference.accuracy import BOUNDS, relative_error
from qgen.runtime.executable import LoadedPlan
from tests import standin

HAS_NVRTC = importlib.util.find_spec("cuda") is not None
needs_nvrtc = pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC, which exists only for Linux")
SIM = pytest.param("sim", marks=needs_nvrtc)
HOST_BACKENDS = ["cpu", SIM]
BACKENDS = [*HOST_BACKENDS, pytest.param("cuda", marks=pytest.mark.gpu)]
# For a test that takes long in the simulator, and whose features quicker ones cover there.
BACKENDS_SLOW_SIM = ["cpu", pytest.param("sim", marks=[needs_nvrtc, pytest.mark.slow]), BACKENDS[-1]]


@cache
def has_gpu():
    """Whether there is a real one. It does not import CuPy itself, so the stand-in can still be installed."""
    try:
        from cupy_backends.cuda.api import runtime

        return not standin.is_installed() and runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def normal(seed, shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(NUMPY[dtype])


def make_qkv(
    dtype="float16", k="affine4_g64", v=None, *, batch=1, heads=(4, 1), lengths=(1, 70), dims=(64, 64), seed=0
):
    """Unit-normal q, and k and v packed by the reference. A format of None means the same as k's."""
    q = normal(seed, (batch, heads[0], lengths[0], dims[0]), dtype)
    tensors = []
    for offset, (format, width) in enumerate(zip((k, v or k), dims, strict=True), 1):
        packed = reference.quantize(normal(seed + 1000 * offset, (batch, heads[1], lengths[1], width), dtype), format)
        tensors.append(packed.codes if packed.format.is_plain else packed)
    return q, *tensors


def map_parts(value, move):
    """`value` with `move` applied to each array in it, those of QTensors included."""
    if isinstance(value, qgen.QTensor):
        parts = (map_parts(part, move) for part in (value.codes, value.scales, value.biases))
        return qgen.QTensor(value.format, *parts, tensor_scale=map_parts(value.tensor_scale, move), dtype=value.dtype)
    if isinstance(value, dict):
        return {name: map_parts(item, move) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map_parts(item, move) for item in value)
    return move(value) if getattr(value, "ndim", 0) else value


def upload(array):
    """A CuPy array with `array`'s values, and its strides and alignment too."""
    import cupy

    if not array.size:
        return cupy.empty(array.shape, array.dtype)
    view = view_of("array", array)
    low, high = view.extent
    memory = cupy.empty(low % 16 + high - low, np.uint8)[low % 16 :]  # with no room after it to hide an overrun
    memory.set(wrap_memory(low, (high - low,), None, "uint8", array))
    return type(memory)(array.shape, array.dtype, memory.data + (view.address - low), array.strides)


def download(array):
    return array.view(f"u{array.itemsize}").get().view(array.dtype)


def captured(call):
    """A function that replays `call`, and what `call` returned."""
    import cupy

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            result = call()
        finally:
            graph = stream.end_capture()

    def replay():
        cupy.cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()

    return replay, result, stream


def run_on(backend, function, *args, **options):
    """`function(*args, backend=backend, **options)` from NumPy arrays to NumPy arrays, by way of the GPU for "cuda"."""
    if backend == "reference":
        return getattr(reference, function.__name__)(*args, **options)
    if not backend.startswith("cuda"):
        return function(*args, backend=backend, **options)
    return map_parts(function(*map_parts(args, upload), backend=backend, **map_parts(options, upload)), download)


@contextmanager
def wgmma_used():
    """Collects the names of the wgmma kernels that calls within the block take."""
    used, bind = set(), LoadedPlan.bind

    def noting(loaded, *arguments):
        used.update(each.module.name for each in loaded.plan.launches if "wgmma.mma_async" in each.module.source)
        return bind(loaded, *arguments)

    with mock.patch.object(LoadedPlan, "bind", noting):
        yield used


def assert_matches_reference(backend, q, k, v, **options):
    """Holds the output, the LSE and any weights to the reference. Returns the output."""
    options["return_lse"] = True
    out, lse, *weights = run_on(backend, qgen.attention, q, k, v, **options)
    true_out, true_lse, *true_weights = reference.attention(q, k, v, **options)
    bound = BOUNDS[NAMES[q.dtype]]
    assert relative_error(out, true_out) <= max(bound, BOUNDS[NAMES[out.dtype]])
    np.testing.assert_allclose(lse, true_lse, rtol=bound, atol=2 * bound)
    for ours, theirs in zip(weights, true_weights, strict=True):
        assert relative_error(ours, theirs) <= bound
    return out


def to_pages(k, v, page_size, seed=0):
    """Pools that hold k's and v's tokens in shuffled pages, among pages of 0xFF bytes, and their page table."""
    batch, heads, length, _ = k.shape
    pages = length // page_size
    table = np.random.default_rng(seed).permutation(batch * pages + 2)[2:].reshape(batch, pages).astype(np.int32)

    def paged(tensor):
        layout = packed_of("tensor", tensor).layout
        blocks = {id(getattr(tensor, name, None)): layout.part_tokens(name) for name in ("scales", "biases")}

        def pool(part):
            if part is getattr(tensor, "tensor_scale", None):
                return part
            rows = page_size // blocks.get(id(part), 1)
            pool = np.full((table.size + 2, heads, rows, part.shape[-1] * part.itemsize), 0xFF, "u1").view(part.dtype)
            pool[table] = part.reshape(batch, heads, pages, rows, part.shape[-1]).swapaxes(1, 2)
            return pool

        return map_parts(tensor, pool)

    return paged(k), paged(v), table
