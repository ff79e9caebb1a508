"""The wheel has the CPU platform's Python, but neither its C++ nor Triton."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class HostPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        import cpu_rig.operators  # noqa: F401

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Honours and checks `--attention-backend`, as the CUDA platform does."""
        if selected_backend is None:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        asked = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**asked):
            raise ValueError(f"Selected backend {selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.compilation_config.custom_ops = ["none"]
