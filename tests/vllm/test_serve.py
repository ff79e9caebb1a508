"""A real `vllm serve`, on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a patient teacher of geography. You answer in several whole sentences, and give your reasons."
COUNTRIES = (
    "France", "Japan", "Peru", "Kenya", "Canada", "India", "Norway", "Egypt",
    "Chile", "Italy", "Nepal", "Spain", "Ghana", "Cuba", "Iran", "Poland",
)  # fmt: skip
# Batches round differently, which can move a value to the next code.
NEAR_TIE = 0.25


@pytest.fixture
def server(tmp_path):
    """Its 24 pages take all 16 prompts, but not all their answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = (
        f"serve {MODEL} --host 127.0.0.1 --port {port} --attention-backend CUSTOM --kv-cache-dtype qgen_k6v4 "
        "--dtype float32 --enforce-eager --kv-cache-memory-bytes 33554432 --num-gpu-blocks-override 24 "
        "--block-size 16 --max-model-len 128 --max-num-seqs 16 --max-num-batched-tokens 64 --generation-config vllm"
    )
    url, log = f"http://127.0.0.1:{port}", tmp_path / "server.log"
    with log.open("w") as output:
        command = [Path(sys.executable).with_name("vllm"), *arguments.split()]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while not is_up(url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_up(url):
    try:
        return requests.get(f"{url}/health", timeout=60).ok
    except requests.ConnectionError:
        return False


def chat(url, country):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"{country}: what is its capital?"}]
    options = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "logprobs": True, "top_logprobs": 5}
    reply = requests.post(f"{url}/v1/chat/completions", json={"model": MODEL, "messages": messages, **options})
    assert reply.ok, reply.text
    return reply.json()["choices"][0]["logprobs"]["content"]


def counter(url, name):
    return float(re.search(rf"^vllm:{name}_total\S* (\S+)$", requests.get(f"{url}/metrics").text, re.MULTILINE)[1])


def test_concurrent_chats_are_answered_as_they_are_alone(server):
    with ThreadPoolExecutor(len(COUNTRIES)) as pool:
        together = list(pool.map(lambda country: chat(server, country), COUNTRIES))
    hits, preemptions = counter(server, "prefix_cache_hits"), counter(server, "num_preemptions")
    assert hits > 0 and preemptions > 0
    assert "Paris" in "".join(token["token"] for token in together[0])

    gaps = []
    for country, answer in zip(COUNTRIES, together, strict=True):
        for ours, alone in zip(answer, chat(server, country), strict=True):
            if ours["token"] != alone["token"]:
                logprobs = {each["token"]: each["logprob"] for each in alone["top_logprobs"]}
                gaps.append(alone["logprob"] - logprobs[ours["token"]])
                break
    print(f"{hits:.0f} tokens hit, {preemptions:.0f} preemptions, and chats parted at gaps of {gaps}")
    assert max(gaps, default=0) < NEAR_TIE and len(gaps) <= len(COUNTRIES) // 2
