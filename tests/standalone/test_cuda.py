"""The CUDA files, built by nvcc. A mock of the runtime records their launches, which the simulator then runs."""

import ctypes
import itertools
import re
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from qgen import AttentionSpec, sim
from qgen.arrays.shapes import bound
from qgen.codegen.attention import typical_problem
from qgen.codegen.cuda import scheduler
from qgen.codegen.cuda.attention import default_kernel
from qgen.codegen.variant import variant_of
from qgen.ir.target import WGMMA_REGISTERS, Target
from tests.standalone.caller import Function, Rows, assert_right, build_command, emit, ints, members_of, run
from tests.support import make_qkv, normal, to_pages

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
MOCK = Path(__file__).with_name("cuda_mock.cpp")
STREAM = ctypes.c_void_p(0x5EA)


class Mock(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("processors", "registers", "args_bytes", "failure", "launches")),
        ("grid", ctypes.c_int * 3),
        *((name, ctypes.c_int) for name in ("block", "shared_bytes", "allowed_bytes")),
        ("stream", ctypes.c_void_p),
        ("args", ctypes.c_ubyte * 2048),
    )


class File:
    def __init__(self, folder, name, target, phase, **spec):
        self.variant, self.target = variant_of(AttentionSpec(**spec)), Target(target)
        self.problem = typical_problem(self.variant, phase)
        self.kernel = default_kernel(self.variant, self.problem, self.target)[1]
        flags = f"--target {target} --phase {phase}"
        for option, value in spec.items():
            flag = option.removesuffix("_format").replace("_", "-")
            flags += f" --{flag} {'' if value is True and option not in ('window', 'softcap') else 1 * value}"
        self.path = emit(folder, name, flags)
        assert run([*build_command(self.path), "--keep"], folder) == ""
        self.ptx = next(folder.glob(f"{name}.*ptx")).read_text()

    def workspace_bytes(self, members, processors):
        self.mock.processors, size = processors, ctypes.c_size_t()
        assert self.function(members, None, ctypes.byref(size), None) == "QGEN_OK"
        return size.value

    def launch(self, members, address, size):
        self.mock.args_bytes, self.mock.allowed_bytes = self.kernel.module.signature.size, 0
        return self.function(members, ctypes.c_void_p(address), ctypes.byref(ctypes.c_size_t(size)), STREAM)

    def recorded_args(self):
        return bytes(self.mock.args)[: self.mock.args_bytes]

    def check(self, q, k, v, **options):
        members, out, lse = members_of(q, k, v, self.variant.spec.v_in_k, **options)
        workspace = np.full(self.workspace_bytes(members, 3), 0xFF, np.uint8)
        assert self.launch(members, workspace.ctypes.data, workspace.size) == "QGEN_OK"
        memory = [workspace, *(value for value in members.values() if isinstance(value, np.ndarray))]
        (entry,), mock = re.findall(r"\.entry (\w+)", self.ptx), self.mock
        sim.launch(
            self.ptx, entry, list(mock.grid), mock.block, [self.recorded_args()], mock.shared_bytes, memory=memory
        )
        assert_right(out, lse, q, k, v, **options)


def link(folder, *files):
    wraps = ",".join(f"--wrap={name}" for name in re.findall(r"__wrap_(\w+)", MOCK.read_text()))
    objects = [f"{file.path.stem}.o" for file in files]
    run(["nvcc", "-shared", "-Xcompiler=-fPIC", f"-Xlinker={wraps}", str(MOCK), *objects, "-o", "program.so"], folder)
    library = ctypes.CDLL(str(folder / "program.so"))
    for file in files:
        file.function, file.mock = Function(library, file.path), Mock.in_dll(library, "mock")
        file.mock.registers = WGMMA_REGISTERS
    return files


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, common = tmp_path_factory.mktemp("standalone"), {"head_dim": 64, "gqa": 4, "causal": True}
    paged = {"k_format": "affine4_g64", "v_format": "affine4_g64", "paged": True, "window": True, "softcap": True}
    return link(
        folder,
        File(folder, "step", "sm_80", "decode", **common, **paged),
        File(folder, "prompt", "sm_80", "prefill", **common, k_format="q8_0", v_format="q8_0"),
    )


def paged_call(queries):
    q, k, v = make_qkv(batch=2, heads=(8, 2), lengths=(queries, 640))
    k, v, table = to_pages(k, v, 16)
    return q, k, v, {"page_table": table, "seq_lens": ints(640, 37), "causal": True, "window": 600, "softcap": 3.0}


def test_launches_give_the_reference(files):
    step, prompt = files
    q, k, v, options = paged_call(1)
    step.check(q, k, v, **options, sinks=normal(1, 8))
    assert step.mock.grid[0] > 1 and step.mock.stream == STREAM.value
    options |= {"window": 50, "cu_seqlens_q": ints(0, 16, 17), "max_query_len": 16}
    step.check(normal(2, (19, 8, 64), "float16"), k, v, **options)
    prompt.check(*make_qkv(k="q8_0", lengths=(20, 300)), causal=True)
    assert prompt.mock.grid[1] > 1
    prompt.check(*make_qkv(k="q8_0", lengths=(1, 20)), causal=True)


def test_launches_are_the_planners(files):
    sizes = list(itertools.product((1, 3, 200), (1, 8), (1, 16, 300, 4096, 100_000), (2, 108, 132)))
    step, prompt = files
    calls = [(step, 1, 0, 1), (step, 5, 0, 700), (step, 900, 3, 2**62), (prompt, 17, 0, 0), (prompt, 3000, 0, 0)]
    for (batch, heads, pages, processors), (file, queries, most, window) in itertools.product(sizes, calls):
        # The mock reads no array, so any addresses that lie apart will do.
        arrays = [name for name, type in file.function.struct._fields_ if type is Rows]
        arrays += ["page_table", "seq_lens"] * (file is step) + ["cu_seqlens_q"] * bool(most)
        members = {name: place << 44 for place, name in enumerate(arrays, 2)}
        members |= {"batch": batch, "kv_heads": heads, "q_len": queries, "scale": 1}
        if file is step:
            members |= {"pages": 9, "page_size": 16, "max_pages": pages, "softcap": 1}
            members |= {"window": window, "max_query_len": most}
        else:
            members["kv_len"] = 16 * pages
        size = file.workspace_bytes(members, processors)
        assert file.launch(members, 1 << 44, size) == "QGEN_OK"

        problem = replace(
            file.problem, batch=batch, kv_heads=heads, q_len=queries, kv_len=bound(16 * pages), processors=processors,
            window=bound(window), ragged=bool(most), max_query_len=most or None,
        )  # fmt: skip
        plan = scheduler.plan(file.variant, problem, default_kernel(file.variant, problem, file.target)[0], file.kernel)
        launch, mock, offsets = plan.main, file.mock, file.kernel.module.signature.offsets
        scalars = {name: struct.unpack_from("i", file.recorded_args(), offsets[name])[0] for name in launch.scalars}
        assert (tuple(mock.grid), mock.block, mock.shared_bytes) == (launch.grid, launch.block, launch.shared_bytes)
        assert (scalars, size) == (launch.scalars, max(plan.workspace_bytes, 16))


def test_bad_arguments_are_named_and_nothing_is_launched(files):
    step = files[0]
    q, k, v, options = paged_call(1)
    members, out, _ = members_of(q, k, v, **options)
    workspace = np.empty(step.workspace_bytes(members, 3) + 16, np.uint8)
    address, size, launches = workspace.ctypes.data, workspace.size - 16, step.mock.launches
    faults = {
        "MISALIGNED": [
            {"k_codes": Rows(k.codes.ctypes.data + 8)}, {"v_scales": Rows(v.scales.ctypes.data, (64, 32, 1))},
            {"out": Rows(out.ctypes.data, (2048, 130, 0))}, {"seq_lens": options["seq_lens"].ctypes.data + 2},
        ],
        "BAD_OPTION": [{"window": 0}, {"softcap": 0}, {"softcap": np.inf}],
        "TOO_MANY_QUERIES": [{"q_len": 17}],
        "OK": [{"batch": 0}],
    }  # fmt: skip
    for status, changes in faults.items():
        assert [step.launch(members | each, address, size) for each in changes] == [f"QGEN_{status}"] * len(changes)
    assert step.launch(members, address, size - 1) == "QGEN_SMALL_WORKSPACE"
    assert step.launch(members, address + 8, size) == "QGEN_MISALIGNED"
    assert step.launch(members, out.ctypes.data, size) == "QGEN_OVERLAP"
    step.mock.failure = 1
    status, step.mock.failure = step.launch(members, address, size), 0
    assert status == "QGEN_CUDA_ERROR" and step.mock.launches == launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "phase", "dtype", "k", "v", "dims", "kernel"),
    [
        ("sm_90a", "prefill", "bfloat16", "rot4", "affine4_g64", (64, 64), "wgmma_prefill"),
        ("sm_90a", "decode", "bfloat16", "fp8_e4m3", "fp8_e4m3", (576, 512), "wgmma_mla"),
        ("sm_90a", "prefill", "float16", "float16", "int8", (64, 64), "wgmma_prefill"),
        ("sm_80", "prefill", "float32", "rot4_m64", "rot2", (64, 64), "general"),
        ("sm_75", "decode", "float32", "affine3_t32", "nvfp4", (64, 32), "general"),
        ("sm_120", "decode", "float16", "rot4_m64", "mxfp4", (64, 64), "decode"),
        ("sm_90", "prefill", "float16", "rot3_m64", "rot4", (64, 64), "prefill"),
    ],
)
def test_every_kernel(target, phase, dtype, k, v, dims, kernel, tmp_path):
    spec = {"head_dim": dims[0], "v_head_dim": dims[1], "gqa": 4, "dtype": dtype, "k_format": k, "v_format": v}
    spec |= {"v_in_k": True} if kernel == "wgmma_mla" else {}
    (file,) = link(tmp_path, File(tmp_path, "attend", target, phase, softcap=True, **spec))
    assert file.kernel.module.name == kernel
    q, k, v = make_qkv(dtype, k, v, lengths=(3, 150), dims=dims)
    file.check(q, k, k[..., : dims[1]] if "v_in_k" in spec else v, softcap=5.0)
    if kernel == "general":
        run(["nvcc", "-std=c++17", f"-arch={target}", "--use_fast_math", "-ptx", "attend.cu", "-o", "fast"], tmp_path)
        assert "tanh.approx" not in (tmp_path / "fast").read_text()
    if file.kernel.module.has_wgmma:
        file.mock.registers -= 8
        members = members_of(q, k, v, "v_in_k" in spec, softcap=5.0)[0]
        assert file.launch(members, 16, file.workspace_bytes(members, 3)) == "QGEN_CANNOT_RUN"
