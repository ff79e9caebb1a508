"""The built-in formats, and the helpers for writing new ones."""

from qgen.formats.builtin import codebook
from qgen.formats.catalogue import get, names, nbytes
from qgen.ir.encoder import amax, first_largest, norm, rms, round_to

__all__ = ["amax", "codebook", "first_largest", "get", "names", "nbytes", "norm", "rms", "round_to"]
