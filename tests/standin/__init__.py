"""The real CuPy over a stand-in for the CUDA runtime, with launches and graphs in qgen's simulator.

    standin.install()                            before CuPy is imported
    with standin.gpu() as gpu: ...               or the fixture `standin`
    pytest -m gpu --standin                      the GPU tests
    python -m tests.standin -m qgen run          a module, or a script, with its arguments

A process has either the stand-in or real GPUs, since CuPy keeps handles for good. docs/simulator.md says more.
"""

import contextlib
import os
import sys
from functools import cache
from pathlib import Path
from unittest import mock

from qgen.runtime import select
from qgen.tuning import isolated
from tests.standin import hooks

CACHE_DIR = Path(__file__).parents[2] / ".kernel_cache"
_MOST_DEVICES = 8
_no_driver = None


def is_installed():
    return _no_driver is not None


def install():
    """From here on CuPy finds no driver, except in a `gpu` block. Real GPUs are hidden, from child processes too."""
    global _no_driver
    if is_installed():
        return
    if "cupy" in sys.modules:
        raise RuntimeError("the stand-in must be installed before CuPy is imported")
    from tests.standin.device import NoDriver

    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        CUPY_COMPILE_WITH_PTX="1",
        CUPY_ACCELERATORS="",  # CUB is linked to a CUDA runtime of its own
        CUPY_CACHE_DIR=str(Path(os.environ.get("QGEN_CACHE_DIR") or CACHE_DIR).expanduser() / "cupy"),
    )
    hooks.set_handler(_no_driver := NoDriver())
    hooks.replace_bindings()


@cache
def _import_cupy():
    """CuPy sizes a thread's lists of streams once, so the first block shows it as many GPUs as any block can have."""
    hooks.variable("devices").value = _MOST_DEVICES
    import cupy

    hooks.uncache_compute_capability(cupy.cuda.Device)
    cupy.cuda.Stream.null.use()
    return cupy


def _forget(cupy):
    cupy.clear_memo()
    select.forget()


@contextlib.contextmanager
def gpu(arch="sm_90", devices=1, sms=None, simulates=True, pool=True):
    """Within the block CuPy sees that many GPUs, with `sms` SMs each or as many as the architecture's common card.

    Without `pool`, each array is an allocation of its own, so the simulator checks its bounds exactly. An error in a
    kernel is raised by each later call that waits, and at the end of the block.
    """
    if not is_installed():
        raise RuntimeError("call standin.install() first")
    if hooks.handler() is not _no_driver:
        raise RuntimeError("a stand-in GPU is already in use")
    if not 1 <= devices <= _MOST_DEVICES:
        raise ValueError(f"devices is {devices}; it must be from 1 to {_MOST_DEVICES}")
    from tests.standin.device import Gpu

    state = Gpu(arch, devices, sms, simulates)
    with contextlib.ExitStack() as stack:
        stack.callback(_switch_off)
        hooks.set_handler(state)
        cupy = _import_cupy()
        hooks.variable("devices").value = devices
        stack.callback(_forget, cupy)
        _forget(cupy)
        for number in reversed(range(devices)):
            cupy.cuda.runtime.setDevice(number)
            cupy.cuda.Stream.null.use()
        stack.enter_context(mock.patch.object(isolated, "PYTHON", (sys.executable, "-m", "tests.standin")))
        # A pool of its own keeps what earlier blocks allocated out of this one's figures.
        own_pool = stack.enter_context(mock.patch.object(cupy, "_default_memory_pool", cupy.cuda.MemoryPool()))
        stack.callback(cupy.cuda.set_allocator, None)
        cupy.cuda.set_allocator(own_pool.malloc if pool else None)
        state.simulates, state.selected = simulates, ()
        state.take()
        yield state
    state.raise_any_error()


def _switch_off():
    for name in ("devices", "is_quick", "captures"):
        hooks.variable(name).value = 0
    hooks.set_handler(_no_driver)
