"""A checking interpreter of PTX, which runs CUDA kernels on NumPy arrays with no GPU."""

from qgen.sim.counters import Counters
from qgen.sim.launcher import launch

__all__ = ["Counters", "launch"]
