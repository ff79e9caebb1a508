"""The parts of the vLLM back end that need no vLLM. scripts/test_vllm tests the rest."""

import ast
import importlib
import itertools
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.integrations.vllm import plugin, register
from qgen.integrations.vllm.storage import NAMES, Packing
from qgen.reference.accuracy import relative_error

torch = pytest.importorskip("torch")
from qgen.integrations.vllm.layer import Batch, PagedLayer  # noqa: E402

HEADS, SIZES, PAGE = 2, (64, 32), 16
OPTIONS = {"scale": 0.2, "window": 21, "softcap": 3.0, "alibi_slopes": [0.1, 0.02]}
K6V4 = Packing.named("qgen_k6v4", {}, torch.float16)


class Runner:
    """Keeps a step in fixed arrays, padded as vLLM pads it, for three requests that have three pages each."""

    def __init__(self, device, rows, packing=K6V4):
        self.packing, self.random = packing, torch.manual_seed(0)
        width = sum(packing.token_bytes(SIZES)) if packing else 2 * sum(SIZES)
        junk = torch.full((10, 1, PAGE, width), 255, dtype=torch.uint8)  # Every float in it is NaN.
        self.cache = (junk if packing else junk.view(torch.float16)).to(device)
        self.pages = (1 + torch.randperm(9, generator=self.random)).int().view(3, 3)
        self.history = [torch.randn((3, 3 * PAGE, 1, size), generator=self.random).half() for size in SIZES]
        self.lengths = [0, 0, 0]

        def zeros(shape, dtype):
            return torch.zeros(shape, dtype=dtype).to(device)

        self.q, self.out = (zeros((rows, HEADS, size), torch.float16) for size in SIZES)
        self.k, self.v = (zeros((rows, 1, size), torch.float16) for size in SIZES)
        self.slots, self.sinks = zeros(rows, torch.int64) - 1, zeros(HEADS, torch.float32)
        self.table, self.seq_lens, self.offsets = (zeros(shape, torch.int32) for shape in ((4, 3), 4, 5))

    def schedule(self, counts):
        """`counts` are the new tokens by request."""
        self.counts, spare = counts, len(self.q) - sum(counts.values())
        tokens = [(request, self.lengths[request] + i) for request, count in counts.items() for i in range(count)]
        slots = [int(self.pages[request, at // PAGE]) * PAGE + at % PAGE for request, at in tokens]
        self.slots.copy_(torch.tensor(slots + [-1] * spare))
        for rows, history in zip((self.k, self.v), self.history, strict=True):
            rows.copy_(torch.stack([history[token] for token in tokens] + [history[0, 0] * torch.nan] * spare))
        table, seq_lens = torch.zeros((4, 3), dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
        for row, (request, count) in enumerate(counts.items()):
            table[row] = self.pages[request]
            table[row, : max(self.lengths[request] + 1 - OPTIONS["window"], 0) // PAGE] = 0  # vLLM has freed these.
            seq_lens[row] = self.lengths[request] = self.lengths[request] + count
        self.table.copy_(table)
        self.seq_lens.copy_(seq_lens)
        offsets = list(itertools.accumulate([0, *counts.values(), *[0] * (4 - len(counts))]))
        self.offsets.copy_(torch.tensor(offsets, dtype=torch.int32))
        self.q.copy_(torch.randn(self.q.shape, generator=self.random).half())
        self.sinks.copy_(3 * torch.rand(HEADS, generator=self.random))
        self.out.fill_(torch.nan)

    def check(self):
        q, out, begin = self.q.cpu().numpy(), self.out.cpu().numpy(), 0
        formats = self.packing.formats_for(SIZES) if self.packing else ["float16"] * 2
        for request, count in self.counts.items():
            k, v = (
                reference.quantize(history[request, : self.lengths[request]].numpy().swapaxes(0, 1)[None], format)
                for history, format in zip(self.history, formats, strict=True)
            )
            queries, ours = (x[begin : begin + count].swapaxes(0, 1)[None] for x in (q, out))
            expected = reference.attention(queries, k, v, causal=True, sinks=self.sinks.cpu().numpy(), **OPTIONS)
            assert relative_error(ours, expected) < 2e-3
            begin += count
        assert not out[begin:].any() and (self.cache[0].cpu().view(torch.uint8) == 255).all()


def step_of(runner, max_query_len):
    layer = PagedLayer(runner.packing, SIZES, sinks=runner.sinks, **OPTIONS)
    batch = Batch(runner.table, runner.seq_lens, runner.offsets, max_query_len)

    def step():
        layer.write(runner.k, runner.v, runner.cache, runner.slots)
        layer.attend(runner.q, runner.cache, batch, runner.out)

    return step


def check_replays(gpu, runner, step):
    """Warms up and captures on a batch of padding, as vLLM does, and replays on real ones."""
    import cupy

    step()
    gpu.take()
    side = torch.cuda.Stream()
    stream = cupy.cuda.Stream.from_external(side)
    with torch.cuda.stream(side):
        step()  # This leaves scratch memory in the stream's pool, which stands for the graph's.
        assert set(gpu.take()) <= {"launches", "mallocs"}
        stream.begin_capture()
        step()
        graph = stream.end_capture()
    assert len({launch.stream for launch in gpu.launches[-4:]}) == 1

    host = Runner("cpu", 64)
    host.schedule({0: 15, 1: 38, 2: 3})
    step_of(host, 38)()
    runner.cache.copy_(host.cache)
    runner.lengths = host.lengths
    # By default vLLM now binds a new view of the cache. Whatever a step then frees is soon overwritten.
    runner.cache = runner.cache[:]
    step()
    _junk = [torch.full((HEADS,), torch.nan).to("cuda") for _ in range(8)]
    for requests in ((0, 1, 2), (1, 0), (2,)):
        runner.schedule(dict.fromkeys(requests, 1))
        graph.launch(stream)
        stream.synchronize()
        runner.check()


def test_a_padded_decode_is_captured_and_replayed(standin, standin_torch):
    runner = Runner("cuda", 4)
    check_replays(standin, runner, step_of(runner, 1))


@pytest.mark.parametrize("packing", [K6V4, pytest.param(None, marks=pytest.mark.slow)])
def test_chunks_and_decodes_share_a_step(packing):
    runner = Runner("cpu", 64, packing)
    step = step_of(runner, 38)
    for counts in ({0: 20, 1: 37}, {1: 1, 0: 19, 2: 5}, {2: 38, 1: 1}):
        runner.schedule(counts)
        step()
        runner.check()


@pytest.mark.parametrize(
    ("name", "size", "formats", "token_bytes"),
    [
        ("qgen_8bit", 128, ["affine8_g64", "affine8_g64"], [136, 136]),
        ("qgen_k8v4", 96, ["affine8_g32", "affine4_g32"], [108, 60]),
        ("qgen_k8v4", 80, ["affine8_g16", "affine4_g16"], [100, 60]),
        ("qgen_k6v4", 64, ["rot6", "rot4"], [50, 34]),
        ("qgen", 64, ["q8_0", "nvfp4"], [68, 36]),
    ],
)
def test_names_give_formats_and_sizes(name, size, formats, token_bytes):
    packing = Packing.named(name, {"qgen": "q8_0/nvfp4"}, torch.bfloat16)
    assert (packing.formats_for((size, size)), packing.token_bytes((size, size))) == (formats, token_bytes)


def test_every_per_token_format_fills_a_page_exactly():
    for name in qgen.formats.names():
        if qgen.formats.get(name).spans_tokens:
            with pytest.raises(qgen.QgenError, match="span tokens"):
                Packing.named("qgen", {"qgen": f"rot4/{name}"}, torch.float16)
            continue
        packing = Packing.named("qgen", {"qgen": f"{name}/{name}"}, torch.float16)
        cache = torch.zeros((3, 2, 2, 48, sum(packing.token_bytes((128, 128)))), dtype=torch.uint8)[:, 1]
        k, v = packing.pools(cache, (128, 128))
        assert k.shape == v.shape == (3, 2, 48, 128) and k.nbytes + v.nbytes == cache.numel()


@pytest.mark.parametrize(
    ("config", "message"),
    [({}, "additional-config"), ({"qgen": "rot4"}, "K and V"), ({"qgen": "rot4/rot9"}, "'rot9' is unknown")],
)
def test_a_bad_pair_is_explained(config, message):
    with pytest.raises(qgen.QgenError, match=message):
        Packing.named("qgen", config, torch.float16)


def test_pages_of_another_size_are_refused():
    with pytest.raises(qgen.QgenError, match=r"100 bytes .* rot6/rot4 takes 84"):
        K6V4.pools(np.zeros((1, 1, PAGE, 100), np.uint8), (64, 64))


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_vllm_without_the_hooks_is_mentioned_only_to_those_who_choose_qgen(is_chosen, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.9.0"))
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", *["--kv-cache-dtype=qgen_k6v4"] * is_chosen])
    with caplog.at_level(logging.INFO):
        register()
    assert ("needs vLLM 0.35" in caplog.text) == is_chosen
    monkeypatch.delitem(sys.modules, "qgen.integrations.vllm.backend", raising=False)
    with pytest.raises(qgen.QgenError, match=r"needs vLLM 0\.35, and this is 0\.9\.0"):
        importlib.import_module("qgen.integrations.vllm.backend")


@pytest.mark.parametrize("is_taken", [False, True])
def test_another_plugin_keeps_its_back_end(is_taken, monkeypatch):
    paths, handlers = [], {}
    registry = SimpleNamespace(
        AttentionBackendEnum=SimpleNamespace(CUSTOM=SimpleNamespace(is_overridden=lambda: is_taken)),
        register_backend=lambda name, path: paths.append(path),
    )
    cache = SimpleNamespace(register_kv_cache_dtype=lambda name: lambda handler: handlers.update({name: handler()}))
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.36.0"))
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", registry)
    monkeypatch.setitem(sys.modules, "vllm.config.cache", cache)
    register()
    assert paths == [plugin.BACKEND] * (not is_taken) and tuple(handlers) == NAMES
    with pytest.raises(qgen.QgenError, match=r"this is 0\.36\.0"):
        handlers["qgen_k6v4"].quant_mode()


def test_only_the_public_interface_is_used():
    public = {"qgen": qgen.__all__, "qgen.formats": qgen.formats.__all__}
    for path in Path(plugin.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and (module := ast.unparse(node.value)) in public:
                assert node.attr in public[module]
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("qgen"):
                assert node.module.startswith("qgen.integrations.vllm.")
