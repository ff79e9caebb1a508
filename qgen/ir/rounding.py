"""The thread's floating-point mode, which NumPy's casts follow and other libraries may change."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

_libm = ctypes.CDLL({"linux": "libm.so.6", "win32": "ucrtbase"}.get(sys.platform))
_FE_TONEAREST, _FENV_BYTES = 0, 64


@contextlib.contextmanager
def to_nearest() -> Iterator[None]:
    """Rounds to nearest within the block, and then puts the whole mode back as it was."""
    _libm.fegetenv(before := ctypes.create_string_buffer(_FENV_BYTES))
    try:
        _libm.fesetround(_FE_TONEAREST)
        yield
    finally:
        _libm.fesetenv(before)
