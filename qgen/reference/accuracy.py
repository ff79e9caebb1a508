"""How near to the reference an attention kernel must come."""

from typing import Any

import numpy as np

# Relative L2 error of each head's output, by q's dtype. docs/attention.md says when more is allowed.
BOUNDS = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1e-2}


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-300)
