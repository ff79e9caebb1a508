import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ggml
import numpy as np

import qgen
from qgen.runtime import host

if host.host_target().arch != "neon":
    assert getattr(ggml, f"ggml_cpu_has_{host.host_target().arch}")(), "this build of ggml lacks the CPU's vectors"

TYPES = {"float32": ggml.GGML_TYPE_F32, "float16": ggml.GGML_TYPE_F16, "bfloat16": ggml.GGML_TYPE_BF16}
TYPES |= {"q8_0": ggml.GGML_TYPE_Q8_0, "q4_0": ggml.GGML_TYPE_Q4_0}
BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "q8_0": 8.5, "q4_0": 4.5}


class Graph:
    """Built and planned once. Calling it computes it."""

    def __init__(self, build, threads):
        self.context = ggml.ggml_init(ggml.ggml_init_params(mem_size=3 << 30, mem_buffer=None))  # mapped lazily
        weakref.finalize(self, ggml.ggml_free, self.context)
        result, graph = build(self), ggml.ggml_new_graph(self.context)
        ggml.ggml_build_forward_expand(graph, result)
        plan = ggml.ggml_graph_plan(
            graph, threads, ggml.ggml_threadpool_new(ggml.ggml_threadpool_params_default(threads))
        )
        self.scratch = np.empty(plan.work_size + 1, np.uint8)
        plan.work_data = self.scratch.ctypes.data_as(type(plan.work_data))
        self.compute = partial(ggml.ggml_graph_compute, graph, ctypes.pointer(plan))
        data = ctypes.cast(ggml.ggml_get_data(result), ctypes.POINTER(ctypes.c_float))
        self.out = np.ctypeslib.as_array(data, tuple(result.contents.ne)[::-1])

    def tensor(self, values, format="float32"):
        tensor = ggml.ggml_new_tensor_4d(self.context, TYPES[format], *values.shape[::-1])
        codes = (
            values.astype("f2")
            if np.isinf(values).any() and format == "float16"
            else qgen.quantize(values, format).codes
        )
        ctypes.memmove(ggml.ggml_get_data(tensor), np.ascontiguousarray(codes).ctypes.data, codes.nbytes)
        return tensor

    def __call__(self):
        self.compute()
        return self.out


def attention(race, work):
    hidden = np.triu(np.full((1, 1, work.queries, work.tokens), -np.inf, np.float32), 1)

    def flash(format, graph):
        q, k, v = graph.tensor(work.q), graph.tensor(work.k, format), graph.tensor(work.v, format)
        mask = graph.tensor(hidden, "float16") if work.causal else None
        return ggml.ggml_flash_attn_ext(graph.context, q, k, v, mask, work.scale, 0, 0)

    def matmul(format, graph):
        q = graph.tensor(work.q.reshape(1, work.kv_heads, -1, work.dim))
        scores = ggml.ggml_mul_mat(graph.context, graph.tensor(work.k, format), q)
        mask = graph.tensor(np.tile(hidden, (1, 1, work.gqa, 1)), "float16") if work.causal else None
        weights = ggml.ggml_soft_max_ext(graph.context, scores, mask, work.scale, 0)
        return ggml.ggml_mul_mat(graph.context, graph.tensor(work.v.swapaxes(2, 3), format), weights)

    plain = "float32" if work.dtypes == ("float32",) else "float16"
    forms = [(matmul, plain), (flash, plain), *([] if work.causal else [(flash, "q8_0"), (flash, "q4_0")])]
    for threads in {host.thread_count(), 1 if work.flops < 1e7 else host.thread_count()}:
        for build, format in forms:
            name = f"ggml {format} {build.__name__}" + ", 1 thread" * (threads < host.thread_count())
            output = (lambda out: out.swapaxes(1, 2)) if build is flash else None
            tolerance = {"q4_0": 0.2, "float16": 0.1}.get(format, 0.03)  # its flash kernel sums float16 in float16
            work.enter_peer(
                race, name, partial(Graph, partial(build, format), threads), BITS[format], tolerance, output
            )


def quantize(race, work):
    """From and to float32, which is all that ggml converts."""
    if work.race == "fp8":
        return
    threads, x, format = host.thread_count(), work.x.astype("f4"), f"q{work.bits}_0"
    x, codes = x.reshape(threads, -1), qgen.quantize(x, format).codes.reshape(threads, -1)
    pointer = ctypes.c_void_p
    function = getattr(ggml.lib, f"quantize_row_{format}" if work.encodes else f"dequantize_row_{format}")
    function.argtypes, function.restype = (pointer, pointer, ctypes.c_int64), None
    source, to = (x, codes) if work.encodes else (codes, x)
    to[...], pool = 0, ThreadPoolExecutor(threads)

    def call():
        share = pool.map if x.size > 1 << 20 else map
        list(share(lambda part: function(source[part].ctypes.data, to[part].ctypes.data, x.shape[1]), range(threads)))
        return to

    work.enter_peer(
        race, f"ggml {format}", call, lambda out: qgen.dequantize(qgen.QTensor(format, out)) if work.encodes else out
    )
