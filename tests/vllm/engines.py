"""Engines in this process, which saves importing vLLM for each."""

import contextlib
import os
from unittest import mock

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULTS = {
    "attention_backend": "CUSTOM", "dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**27,
    "block_size": 16, "max_model_len": 512, "max_num_seqs": 16, "max_num_batched_tokens": 48,
    "disable_log_stats": True,
}  # fmt: skip


@contextlib.contextmanager
def engine(model=MODEL, **options):
    with (
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        mock.patch.object(registry, "_run_in_subprocess", lambda function: function()),
    ):
        llm = None
        try:
            yield (llm := LLM(str(model), **DEFAULTS | options))
        finally:
            if llm:  # Left to its finalizer, it would take the next engine's process groups with it.
                llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def generate(llm, prompts, tokens):
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]
