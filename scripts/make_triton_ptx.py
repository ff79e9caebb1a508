"""Write the PTX in tests/sim/triton/, which checks the simulator against a compiler that shares nothing with qgen.

It needs `pip install triton`, and no GPU.
"""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

FOLDER = Path(__file__).parent.parent / "tests" / "sim" / "triton"


@triton.jit
def matmul(a, b, c, rows, columns, depth, TILE: tl.constexpr, STEP: tl.constexpr):
    """c = a @ b. Tiles divide the columns and the depth; the last tile of rows may be ragged."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for start in range(0, depth, STEP):
        inner = start + tl.arange(0, STEP)
        left = tl.load(a + row * depth + inner[None, :], mask=row < rows, other=0)
        right = tl.load(b + inner[:, None] * columns + column)
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + row * columns + column, total, mask=row < rows)


@triton.jit
def attention(q, k, v, out, length, scale, DIM: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    """Causal attention with an online softmax, on [heads, length, DIM]."""
    head = tl.program_id(1) * length * DIM
    query = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    channel = tl.arange(0, DIM)[None, :]
    queries = tl.load(q + head + query * DIM + channel, mask=query < length, other=0)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, DIM), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, STEP):
        key = start + tl.arange(0, STEP)
        place, present = head + key[:, None] * DIM + channel, key[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + place, mask=present, other=0))) * scale
        scores = tl.where(key[None, :] <= query, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + place, mask=present, other=0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(out + head + query * DIM + channel, total / mass[:, None], mask=query < length)


def write(name, kernel, types, constants, multiples_of_16):
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    hints = {(kernel.arg_names.index(arg),): [["tt.divisibility", 16]] for arg in multiples_of_16.split()}
    source = ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32), options={"num_warps": 4, "num_stages": 3})
    code = re.sub(r"//.*|\.(loc|file)\s.*|\$L__(tmp|func_\w+?)\d+:", "", compiled.asm["ptx"].split(".section")[0])
    lines = [" ".join(line.split()) for line in code.splitlines() if line.strip()]
    header = f"// Triton {triton.__version__}, by scripts/make_triton_ptx.py. shared_mem={compiled.metadata.shared}"
    (FOLDER / f"{name}.ptx").write_text("\n".join([header, *lines, ""]))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, source, result in (("f16", "fp16", "fp16"), ("bf16", "bf16", "fp32"), ("s8", "i8", "i32")):
        types = f"*{source} *{source} *{result} i32 i32 i32"
        write(f"matmul_{name}", matmul, types, {"TILE": 64, "STEP": 32}, "a b c columns depth")
    types = "*fp16 *fp16 *fp16 *fp32 i32 fp32"
    write("attention", attention, types, {"DIM": 64, "TILE": 64, "STEP": 32}, "q k v out")
