"""From the `backend` argument to a back end."""

from functools import cache
from typing import Any

from qgen.arrays.shapes import forget_shapes
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.target import CUDA_ARCHS, Target
from qgen.runtime import cuda
from qgen.runtime.backend import Backend
from qgen.runtime.cpu import CpuBackend


def select_backend(name: Any, like: View) -> Backend:
    """The back end called `name`, or for None the one that `like`'s place implies. It must be able to reach `like`."""
    if name is None:
        return _host_backend("cpu") if like.device is None else cuda.backend_of(like.device)
    backend = backend_named(name, like.device)
    if backend.device != like.device:
        wanted = "host arrays" if backend.device is None else "CuPy arrays or CUDA tensors"
        raise ArgumentError(f"backend {name!r} takes {wanted}, but the arrays are on {like.place}")
    return backend


def backend_named(name: Any, device: int | None = None) -> Backend:
    """`device` matters only on a GPU, where None is the current one."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"backend is {name!r}; it must be a string, such as 'cpu', 'cuda' or 'sim'")
    if name in ("cuda", cuda.WGMMA_BACKEND):
        return cuda.cuda_backend(device, name)
    return _host_backend(name)


def forget() -> None:
    """Drops every back end and what was planned for it, as when a test has changed the machine."""
    cuda.backend_of.cache_clear()
    _host_backend.cache_clear()
    forget_shapes()


@cache
def _host_backend(name: str) -> Backend:
    kind, _, arch = name.partition(":")
    if kind == "cpu":
        return CpuBackend(name, Target.parse(arch) if arch else None)
    if kind == "sim" and (not arch or arch in CUDA_ARCHS):
        from qgen.runtime.simulated import SimulatedBackend

        return SimulatedBackend(name, Target(arch or "sm_90"))
    raise ArgumentError(
        f"backend is {name!r}; it must be 'cpu', 'cuda', 'sim', {cuda.WGMMA_BACKEND!r}, or 'sim:' and one of "
        f"{', '.join(CUDA_ARCHS)}"
    )
