"""Refuses an old transformers by its version, before an import fails on a name that it lacks."""

import transformers

from qgen.errors import BackendUnavailableError

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 16):
    raise BackendUnavailableError(
        f"qgen needs transformers 5.16 or later, and this is {transformers.__version__}; run: "
        "pip install --upgrade transformers"
    )
