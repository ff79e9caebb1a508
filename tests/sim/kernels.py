"""Small kernels for the simulator's tests."""

from qgen.ir.target import Target
from qgen.runtime.nvrtc import compile_ptx


def cuda(source, arch="sm_90"):
    return compile_ptx(source, Target(arch))


def ptx(body, params=".param .u64 out", directives="", arch="sm_90", before=""):
    """A kernel `k` around hand-written PTX."""
    return f".version 8.7\n.target {arch}\n.address_size 64\n{before}\n.entry k({params}) {directives} {{\n{body}\n}}"
