from functools import partial

import numpy as np
import openvino
from openvino import opset13 as ops

from qgen.ir.dtypes import NUMPY
from qgen.runtime import host

TYPES = {"float32": openvino.Type.f32, "bfloat16": openvino.Type.bf16}


def attention(race, work):
    core = openvino.Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    # Its attention has no groups: decoding folds them into the queries, and prefill repeats K and V beforehand.
    q = work.q if work.causal else work.q.reshape(1, work.kv_heads, -1, work.dim)
    arrays = [q, *(values.repeat(work.gqa if work.causal else 1, 1) for values in (work.k, work.v))]

    def make(compiled, dtype):
        request = compiled.create_infer_request()
        for index, values in enumerate(arrays):
            request.get_input_tensor(index).data.view("u1")[...] = values.astype(NUMPY[dtype]).view("u1")
        out = request.get_output_tensor().data.view(NUMPY[dtype])
        return lambda: (request.infer(share_outputs=True), out)[1]

    for dtype in dict.fromkeys(name if name == "bfloat16" and has_bfloat16 else "float32" for name in work.dtypes):
        inputs = [ops.parameter(values.shape, TYPES[dtype]) for values in arrays]
        model = openvino.Model([ops.scaled_dot_product_attention(*inputs, causal=work.causal)], inputs)
        settings = {"INFERENCE_PRECISION_HINT": TYPES[dtype], "INFERENCE_NUM_THREADS": host.thread_count()}
        compiled = core.compile_model(model, "CPU", settings)
        work.enter_peer(race, f"OpenVINO {dtype}", partial(make, compiled, dtype), 8 * np.dtype(NUMPY[dtype]).itemsize)
