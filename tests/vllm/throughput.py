"""Prints the tokens a second that 16 requests decode from each pool. Run it as `scripts/test_vllm --throughput`."""

import argparse
import os
import time

import torch

from tests.vllm.engines import engine, generate

REQUESTS, TOKENS = 16, 16


def tokens_a_second(name, context):
    """Each request's pages are filled once, so the timed runs compute little but their new tokens."""
    prompts = torch.randint(100, 40000, (REQUESTS, context + 1), generator=torch.manual_seed(0)).tolist()
    sizes = {"kv_cache_memory_bytes": 2**31, "max_model_len": context + 64, "max_num_batched_tokens": 512}
    with engine(kv_cache_dtype=name, **sizes) as llm:
        generate(llm, prompts, 1)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            generate(llm, prompts, TOKENS)
            seconds.append(time.perf_counter() - start)
    return REQUESTS * TOKENS / min(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=256, help="a request's cached tokens; a multiple of 16")
    context = parser.parse_args().context
    rates = {name: tokens_a_second(name, context) for name in ("auto", "qgen_k6v4")}
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} tokens a second (float32, {REQUESTS} requests of {context} tokens)")
    print(f"load average: {os.getloadavg()[0]:.1f}")
