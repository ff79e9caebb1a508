"""Write the PTX in tests/sim/triton/, which checks the simulator against a compiler that shares nothing with qgen.

It needs `pip install triton`, and no GPU.
"""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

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


@triton.jit
def matmul_transposed(a, b, c, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    """c = a @ b.T, pipelined by Triton: cp.async feeds wgmma, with one group still in flight."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, STEP):
        inner = start + tl.arange(0, STEP)
        total = tl.dot(tl.load(a + row * depth + inner[None, :]), tl.load(b + column * depth + inner[:, None]), total)
    tl.store(c + row * COLUMNS + column, total)


@gluon.jit
def offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, pitch, LAYOUT: gl.constexpr):
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None] * pitch + column[None, :]


@gluon.jit
def one_layout(left, right, c, SWIZZLE: gl.constexpr, MN_MAJOR: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    a = gl.allocate_shared_memory(left.dtype, [64, 64], gl.NVMMASharedLayout(SWIZZLE, 16, transposed=MN_MAJOR), left)
    b = gl.allocate_shared_memory(
        right.dtype, [64, 128], gl.NVMMASharedLayout(SWIZZLE, 16, transposed=not MN_MAJOR), right
    )
    hopper.fence_async_shared()
    gl.store(c + offsets(64, 128, 128, MMA), hopper.warpgroup_mma(a, b, gl.zeros([64, 128], gl.float32, MMA)))


@gluon.jit
def layouts(a, b, c):
    """One product six times: swizzles of 32, 64 and 128 bytes, each K-major and then MN-major."""
    BLOCKED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    left, right = gl.load(a + offsets(64, 64, 64, BLOCKED)), gl.load(b + offsets(64, 128, 128, BLOCKED))
    for i in gl.static_range(6):
        one_layout(left, right, c + i * 64 * 128, 32 << i // 2, i % 2 == 1)


@gluon.jit
def produce(a, codes, depth, lefts, rights, full, empty):
    BLOCKED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    for step in range(depth // 64):
        slot = step % 2
        mbarrier.wait(empty.index(slot), step // 2 & 1 ^ 1)
        async_copy.async_load(lefts.index(slot), a + step * 64 + offsets(64, 64, depth, BLOCKED))
        async_copy.mbarrier_arrive(full.index(slot))
        place = offsets(64, 64, 64, BLOCKED)
        nibbles = gl.load(codes + step * 64 * 32 + place // 2).to(gl.int32) >> place % 2 * 4 & 15
        rights.index(slot).store((nibbles - 8).to(gl.float16))
        hopper.fence_async_shared()
        mbarrier.arrive(full.index(slot))


@gluon.jit
def consume(c, depth, lefts, rights, full, empty):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros([64, 64], gl.float32, MMA)
    for step in range(depth // 64):
        slot = step % 2
        mbarrier.wait(full.index(slot), step // 2 & 1)
        hopper.fence_async_shared()
        pending = hopper.warpgroup_mma(lefts.index(slot), rights.index(slot), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(empty.index(slot))
    gl.store(c + offsets(64, 64, 64, MMA), total)


@gluon.jit
def specialised(a, codes, c, depth):
    """A producer warpgroup decodes 4-bit weights into a ring of two stages, and a consumer multiplies them."""
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    lefts = gl.allocate_shared_memory(gl.float16, [2, 64, 64], SHARED)
    rights = gl.allocate_shared_memory(gl.float16, [2, 64, 64], SHARED)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(2):
        mbarrier.init(full.index(i), 1)
        mbarrier.init(empty.index(i), 1)
    first = gl.program_id(0) * 64
    gl.warp_specialize(
        [
            (consume, (c + first * 64, depth, lefts, rights, full, empty)),
            (produce, (a + first * depth, codes, depth, lefts, rights, full, empty)),
        ],
        [4],
        [88],
    )


def write(name, kernel, types, constants, multiples_of_16, capability=80, **options):
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    hints = {(kernel.arg_names.index(arg),): [["tt.divisibility", 16]] for arg in multiples_of_16.split()}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)
    options = {"num_warps": 4, "num_stages": 3} | options
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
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
    write("attention_sm90a", attention, types, {"DIM": 64, "TILE": 64, "STEP": 32}, "q k v out", 90)
    write("layouts_bf16", layouts, "*bf16 *bf16 *fp32", {}, "a b c", 90)
    types, tile = "*fp8e4nv *fp8e4nv *fp32 i32", {"ROWS": 64, "COLUMNS": 32, "STEP": 64}
    write("matmul_e4m3", matmul_transposed, types, tile, "a b c depth", 90)
    write("specialised_int4", specialised, "*fp16 *u8 *fp32 i32", {}, "a codes c depth", 90, maxnreg=128)
