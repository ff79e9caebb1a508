"""qgen as an attention back end of vLLM; see docs/serving.md. Of these modules, only `backend` needs vLLM to import."""

from qgen.integrations.vllm.plugin import register

__all__ = ["register"]
