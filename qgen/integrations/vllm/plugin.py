"""The entry point, which every vLLM process loads, whether or not it will use qgen."""

import logging
import sys
from typing import Any

import qgen
from qgen.integrations.vllm.storage import NAMES

BACKEND = "qgen.integrations.vllm.backend.QgenBackend"
_SERIES = "0.35"  # vLLM's interface for back ends changes with most releases.


def register() -> None:
    """Offers the back end and the names for `--kv-cache-dtype`. Whatever is wrong is raised only once one is chosen."""
    try:
        _register_backend()
        _register_dtypes()
    except Exception as error:
        # vLLM will refuse the name without knowing why.
        is_chosen = any(argument.rpartition("=")[2] in NAMES for argument in sys.argv)
        logging.getLogger(__name__).log(
            logging.ERROR if is_chosen else logging.DEBUG,
            "qgen's back end needs vLLM %s, and cannot register with this one: %r", _SERIES, error,
        )  # fmt: skip


def check_version() -> None:
    import vllm

    if not vllm.__version__.startswith(f"{_SERIES}."):
        raise qgen.QgenError(
            f'qgen\'s back end needs vLLM {_SERIES}, and this is {vllm.__version__}; run: pip install ".[vllm]"'
        )


def _register_backend() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # A name of our own would not do: a spawned engine unpickles its configuration before it loads plugins.
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, BACKEND)


def _register_dtypes() -> None:
    from vllm.config.cache import register_kv_cache_dtype

    for name in NAMES:
        register_kv_cache_dtype(name)(type(name, (_PackedDtype,), {"name": name}))


class _PackedDtype:
    name: str

    def torch_dtype(self) -> Any:
        import torch

        return torch.uint8

    def quant_mode(self) -> Any:
        """vLLM asks only about the chosen dtype, also while it seeks a GPU back end, so the choice is checked here."""
        check_version()
        from vllm.config import get_current_vllm_config_or_none
        from vllm.v1.attention.backends.registry import AttentionBackendEnum
        from vllm.v1.kv_cache_interface import KVQuantMode

        custom, config = AttentionBackendEnum.CUSTOM, get_current_vllm_config_or_none()
        if custom.get_path() != BACKEND:
            raise qgen.QgenError(
                f"--kv-cache-dtype {self.name} needs qgen's back end, but another plugin has made CUSTOM "
                f"{custom.get_path()}; leave that plugin out of VLLM_PLUGINS"
            )
        if config and config.cache_config.cache_dtype == self.name:
            chosen = config.attention_config
            if custom not in (chosen.backend, *chosen.backend_per_kind.values()):
                raise qgen.QgenError(f"--kv-cache-dtype {self.name} needs --attention-backend CUSTOM")
        return KVQuantMode.CUSTOM
