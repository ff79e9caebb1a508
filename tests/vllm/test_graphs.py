"""The classes that vLLM calls, over the stand-in for CUDA."""

from types import SimpleNamespace

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata

from qgen.integrations.vllm import backend
from tests.integrations.test_vllm import HEADS, OPTIONS, SIZES, Runner, check_replays


def test_a_padded_decode_is_captured_and_replayed(standin, standin_torch, monkeypatch):
    load_general_plugins()
    runner = Runner("cuda", 4)
    layer = SimpleNamespace(
        num_heads=HEADS, num_kv_heads=1, head_size=SIZES[0], head_size_v=SIZES[1], dtype=torch.float16,
        kv_cache_torch_dtype=torch.uint8,
    )  # fmt: skip
    layers = SimpleNamespace(static_forward_context={"0": layer})
    config = SimpleNamespace(additional_config={}, model_config=layer, compilation_config=layers)
    monkeypatch.setattr(backend, "get_current_vllm_config", lambda: config)
    with set_current_vllm_config(VllmConfig()):
        layer.impl = backend.QgenImpl(
            HEADS, SIZES[0], OPTIONS["scale"], 1, OPTIONS["alibi_slopes"], OPTIONS["window"], "qgen_k6v4",
            OPTIONS["softcap"], sinks=runner.sinks,
        )  # fmt: skip
    builder = backend.QgenBuilder(None, ["0"], config, torch.device("cuda:0"))
    common = CommonAttentionMetadata(
        runner.offsets, runner.offsets.cpu(), runner.seq_lens, 4, 4, 1, 48, runner.table, runner.slots
    )
    batch = builder.build_for_cudagraph_capture(common)

    def step():
        layer.impl.do_kv_cache_update(layer, runner.k, runner.v, runner.cache, runner.slots)
        layer.impl.forward(layer, runner.q, runner.k, runner.v, runner.cache, batch, runner.out)

    check_replays(standin, runner, step)
