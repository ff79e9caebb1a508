"""A quantized cache for Hugging Face transformers: `model.generate(**inputs, cache=attach(model, "4bit"))`."""

from qgen.errors import UnsupportedModelError
from qgen.integrations.transformers import version  # noqa: F401  (It must come before the others.)
from qgen.integrations.transformers.attach import attach, detach
from qgen.integrations.transformers.cache import ModelCache
from qgen.integrations.transformers.quality import Quality, evaluate

__all__ = ["ModelCache", "Quality", "UnsupportedModelError", "attach", "detach", "evaluate"]
