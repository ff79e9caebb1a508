"""Builds and calls a standalone file from what its own text says, as a C programmer would."""

import ctypes
import re
import shlex
import subprocess

import numpy as np

import qgen
from qgen import reference
from qgen.cli import main
from qgen.ir.dtypes import NAMES
from qgen.reference.accuracy import BOUNDS, relative_error


class Rows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


_TYPES = {"int": ctypes.c_int, "int64_t": ctypes.c_int64, "float": ctypes.c_float}


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def emit(folder, name, flags):
    path = folder / f"{name}.{'cu' if 'sm_' in flags else 'cpp'}"
    assert main(["emit", "--standalone", "--name", name, *flags.split(), "-o", str(path)]) == 0
    return path


def build_command(path):
    lines = re.search(r"^ \*   ((?:c\+\+|nvcc) (?:.*\\\n)*.*)", path.read_text(), re.MULTILINE)[1]
    return shlex.split(lines.replace("\\\n *", ""))


class Function:
    def __init__(self, library, path):
        text = path.read_text()
        self.call = getattr(library, path.stem)
        self.statuses = re.findall(r"^  (QGEN_\w+),", text, re.MULTILINE)
        body = re.search(rf"struct {path.stem}_args {{(.*?)}}", text, re.DOTALL)[1]
        fields = [
            (name, ctypes.c_void_p if type.endswith("*") else _TYPES.get(type, Rows))
            for type, names in re.findall(r"^  (?:const )?(\S+) (.*?);", body, re.MULTILINE)
            for name in names.split(", ")
        ]
        self.struct = type("Args", (ctypes.Structure,), {"_fields_": fields})

    def __call__(self, members, *others):
        """Returns the status's name."""
        args, types = self.struct(), dict(self.struct._fields_)
        for name, value in members.items():
            if isinstance(value, np.ndarray):
                value = Rows(value.ctypes.data, value.strides[:3]) if types[name] is Rows else value.ctypes.data
            setattr(args, name, Rows(value) if types[name] is Rows and not isinstance(value, Rows) else value)
        return self.statuses[self.call(ctypes.byref(args), *others)]


def members_of(q, k, v, v_in_k=False, **options):
    """The struct's members for `qgen.attention`'s arguments, with new arrays for out and lse."""
    out, lse = np.full((*q.shape[:-1], v.shape[3]), np.nan, q.dtype), np.full(q.shape[:-1], np.nan, np.float32)
    members = {"q": q, "out": out, "lse": lse}
    if "cu_seqlens_q" in options:
        members = {name: array.swapaxes(0, 1)[None] for name, array in members.items()}
    batch = len(options["cu_seqlens_q"]) - 1 if "cu_seqlens_q" in options else len(q)
    members |= {"batch": batch, "kv_heads": k.shape[1], "q_len": members["q"].shape[2], "scale": q.shape[-1] ** -0.5}
    if "page_table" in options:
        members |= {"pages": k.shape[0], "page_size": k.shape[2], "max_pages": options["page_table"].shape[1]}
    else:
        members["kv_len"] = k.shape[2]
    for name, tensor in {"k": k}.items() if v_in_k else {"k": k, "v": v}.items():
        if not isinstance(tensor, qgen.QTensor):
            members[f"{name}_codes"] = tensor
            continue
        factor = "head_scales" if np.ndim(tensor.tensor_scale) else "tensor_scale"
        parts = {"codes": tensor.codes, "scales": tensor.scales, "biases": tensor.biases, factor: tensor.tensor_scale}
        members |= {f"{name}_{part}": value for part, value in parts.items() if value is not None}
    for name, value in options.items():
        members[f"{name}s" if name.endswith("_offset") and np.ndim(value) else name] = value
    members["has_q_offset"] = "q_offset" in members
    members.pop("causal", None)
    return members, out, lse


def assert_right(out, lse, q, k, v, **options):
    true_out, true_lse = reference.attention(q, k, v, return_lse=True, **options)
    bound = BOUNDS[NAMES[q.dtype]]
    assert relative_error(out, true_out) <= bound
    if lse is not None:
        np.testing.assert_allclose(lse, true_lse, rtol=bound, atol=2 * bound)


def ints(*values):
    return np.array(values, np.int32)
