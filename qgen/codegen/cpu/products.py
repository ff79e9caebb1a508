"""What decode and prefill share about their two matrix products."""

from qgen.codegen.variant import Variant
from qgen.ir.target import Target

UNITS = ("KERNEL_UNIT", "PRODUCTS_UNIT")  # These are the macros of cpu/units.h.


def may_round(variant: Variant, target: Target) -> tuple[bool, bool]:
    """Whether q times K, and the weights times V, may be computed in 16-bit integers.

    Those are too few for float32 queries, and a score_mod may magnify any error in a score.
    """
    is_allowed = variant.spec.dtype != "float32" and target.arch != "neon"
    return is_allowed and variant.spec.score_program is None, is_allowed
