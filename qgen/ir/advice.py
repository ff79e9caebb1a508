"""How the tracer tells the user of trouble in their function."""

import sys
import warnings
from collections.abc import Callable
from typing import NoReturn

from qgen.errors import QgenError, TraceError
from qgen.ir.expr import Program

USE_PARAMS = "`table[h]`, with `table` passed in `params`,"
# Each array library has its own way to fail on a traced index, so the advice covers that whatever the error.
_USE_NUMPY = (
    "write it with operators, NumPy ufuncs, np.where and np.clip, and pass any array or tensor that it indexes in "
    "`params`"
)


def refuse(what: str, instead: str) -> NoReturn:
    raise TraceError(f"{what} cannot be traced; write {instead} instead")


def warn(message: str) -> None:
    """Warns at the line of the user's function that is being traced."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("qgen.", "numpy.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, level)


def explain_failures(role: str, run: Callable[[], Program], advice: str = _USE_NUMPY) -> Program:
    """`run()`, with whatever goes wrong in the user's function reported as a TraceError about `role`."""
    try:
        return run()
    except TraceError as error:
        raise TraceError(f"{role}: {error}") from error
    except QgenError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, RuntimeError) as error:
        raise TraceError(f"{role} failed while being traced ({type(error).__name__}: {error}); {advice}") from error
