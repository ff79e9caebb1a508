from functools import partial

import numpy as np
import onnxruntime
from onnx import helper

from qgen.runtime import host

onnxruntime.disable_telemetry_events()


def session_of(work, inputs, bits):
    names = ["q", "k", "v", "past_k", "past_v", "last", "total"] + ([""] * 5 + ["k_scale", "v_scale"]) * (bits < 32)
    quantized = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": bits}
    node = helper.make_node(
        "GroupQueryAttention", names, ["out", "all_k", "all_v"], domain="com.microsoft", num_heads=work.heads,
        kv_num_heads=work.kv_heads, **(quantized if bits < 32 else {}),
    )  # fmt: skip

    def declare(name, like):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)

    outputs = [declare(name, inputs[like]) for name, like in (("out", "q"), ("all_k", "past_k"), ("all_v", "past_v"))]
    graph = helper.make_graph([node], "attention", [declare(*each) for each in inputs.items()], outputs)
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host.thread_count()
    model = helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def stored(values, bits, step):
    if bits == 32:
        return values.copy()
    codes = np.clip(np.rint(values / step), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1).astype(np.int8)
    return codes if bits == 8 else (codes[..., ::2] + 8).view("u1") | (codes[..., 1::2] + 8).view("u1") << 4


def attention(race, work):
    def by_token(values):
        return np.ascontiguousarray(values[:, :, -work.queries :].swapaxes(1, 2)).reshape(1, work.queries, -1)

    def by_head(out):
        return out.reshape(work.queries, work.heads, -1).swapaxes(0, 1)

    def make(bits, sessions):
        step = np.float32({32: 1, 8: 4 / 127, 4: 0.34}[bits])
        v = work.k if work.latent_dim else work.v  # It needs a V as wide as K.
        inputs = {"q": by_token(work.q), "k": by_token(work.k), "v": by_token(v)}
        inputs |= {"past_k": stored(work.k, bits, step), "past_v": stored(v, bits, step)}
        inputs |= {"last": np.int32([work.tokens - 1]), "total": np.int32([work.tokens])}
        inputs |= dict.fromkeys(("k_scale", "v_scale") if bits < 32 else (), step[None])
        sessions += [] if sessions else [session_of(work, inputs, bits)]
        binding, out = sessions[0].io_binding(), np.empty_like(inputs["q"])
        values = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (inputs | {"out": out}).items()
        }
        for name in inputs:
            binding.bind_ortvalue_input(name, values[name])
        for name, value in (("out", "out"), ("all_k", "past_k"), ("all_v", "past_v")):  # the cache grows in place
            binding.bind_ortvalue_output(name, values[value])
        return lambda: (sessions[0].run_with_iobinding(binding), values, out)[-1]

    for bits, tolerance in [(32, 1e-2), *([] if work.causal else [(8, 0.05), (4, 0.3)])]:
        name = f"ONNX Runtime {'float32' if bits == 32 else f'int{bits}'}"
        work.enter_peer(race, name, partial(make, bits, []), bits, tolerance, by_head, always_masks=True)
