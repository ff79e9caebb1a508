import subprocess
import sys

import pytest
import torch

import qgen
from qgen.integrations.torch import attention, sharded_attention

RANK = """
import sys, torch, qgen
from qgen.integrations.torch import sharded_attention
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
q, k, v, sinks = torch.load(f"{folder}/inputs")
first, end = [(0, 97), (97, 100)][rank]
k, v = (qgen.quantize(tensor[:, :, first:end], "affine4_g64") for tensor in (k, v))
result = sharded_attention(q, k, v, causal=True, sinks=sinks, kv_offset=first, q_offset=96, return_lse=True)
torch.save(result, f"{folder}/{rank}")
torch.distributed.destroy_process_group()
"""
NEW_ROWS = """
import torch
from qgen.ir.options import OPTIONS, Option
OPTIONS |= {"heat": Option(c_type="float"), "reach": Option(c_type="int64")}
from qgen.integrations.torch import custom_op
custom_op.eager_attention = lambda q, k, v, heat=1, reach=0, **others: (q * heat + reach, q.sum(-1))
for options in ({}, {"heat": 0.5}, {"heat": 2.0, "reach": 3}):
    print(custom_op.attention(*torch.ones(3, 1, 1, 1, 1), **options).item())
"""


def inputs(keys=100):
    torch.manual_seed(0)
    return torch.randn(2, 4, 4, 64).half(), torch.randn(2, 1, keys, 64).half(), torch.randn(2, 1, keys, 64).half()


def test_the_operator_compiles_into_one_graph():
    def step(attend, q, k, v, seq_lens):
        out, lse, weights = attend(q * 2, k, v, causal=True, seq_lens=seq_lens, return_lse=True, return_weights="last")
        return out + 1, lse, weights

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    # Two tables of one shape: nothing but the format tells these calls apart.
    formats = ["affine4_g64", qgen.formats.codebook([-1, -0.3, 0.3, 1]), qgen.formats.codebook([-1, 0, 0.5, 1])]
    for format, keys in [*((format, 100) for format in formats), (formats[0], 120)]:
        q, k, v = inputs(keys)
        arguments = q, qgen.quantize(k, format), v, torch.tensor([keys, 31])
        torch.testing.assert_close(compiled(attention, *arguments), step(qgen.attention, *arguments), rtol=0, atol=0)


def test_the_operator_takes_key_blocks_when_compiled():
    q, k, v = inputs(100)
    options = {"causal": True, "key_blocks": torch.tensor([[[[5, -1, 2]]]]), "block_size": (1, 16)}
    out = torch.compile(attention, fullgraph=True, backend="aot_eager")(q, k, v, **options)
    torch.testing.assert_close(out, qgen.attention(q, k, v, **options), rtol=0, atol=0)


def test_the_operator_passes_pytorchs_own_checks():
    q, k, v = inputs()
    arguments = q, [k], "", None, [v], "", None, 64, [None] * 10, None, True, 9, None, None, 0, "all", False
    results = torch.library.opcheck(torch.ops.qgen.attention, (*arguments, torch.float32, None))
    assert set(results.values()) == {"SUCCESS"}


def test_a_new_scalar_option_reaches_the_operator_by_its_row_alone():
    result = subprocess.run([sys.executable, "-c", NEW_ROWS], capture_output=True, text=True)
    assert result.stdout.split() == ["1.0", "0.5", "5.0"], result.stderr


def test_what_the_operator_cannot_take_is_refused():
    with pytest.raises(qgen.QgenError, match="score_mod"):
        attention(*inputs(), score_mod=lambda score, b, h, q_pos, kv_pos: score)
    with pytest.raises(qgen.QgenError, match="causal needs q_offset"):
        sharded_attention(*inputs(), causal=True)


def test_two_processes_give_the_result_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (q, k, v), sinks = inputs(), torch.tensor([0.0, 1, 2, 3])
    packed = (qgen.quantize(tensor, "affine4_g64") for tensor in (k, v))
    expected = qgen.attention(q, *packed, causal=True, sinks=sinks, return_lse=True)
    torch.save((q, k, v, sinks), tmp_path / "inputs")
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / str(rank)), expected, atol=5e-4, rtol=1e-3)
