"""Runs `script.py` or `-m module`, with its arguments, over one small stand-in GPU.

With `--torch` first, a CPU-only PyTorch has CUDA tensors on it too.
"""

import contextlib
import runpy
import sys
from pathlib import Path

from tests import standin

has_tensors = sys.argv[1:2] == ["--torch"]
del sys.argv[1 : 1 + has_tensors]
is_module = sys.argv[1:2] == ["-m"]
del sys.argv[: 1 + is_module]
if not sys.argv:
    sys.exit("usage: python -m tests.standin [--torch] (script.py | -m module) [arguments]")
standin.install()
with standin.gpu(sms=4) as gpu, contextlib.ExitStack() as stack:
    if has_tensors:
        import torch

        from tests.standin.torch_tensors import cuda_tensors

        if not torch.backends.cuda.is_built():
            stack.enter_context(cuda_tensors(gpu))
    gpu.name += " for a rehearsal"  # tunings are stored by this name, and the tests must not find them
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(sys.argv[0]).parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:  # otherwise the block ends as usual, and raises any kernel's error
            raise
