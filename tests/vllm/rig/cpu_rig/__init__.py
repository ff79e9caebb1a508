"""Runs vLLM's CUDA wheel on a CPU. It leans on the internals of one version, so it is for tests alone."""


def platform():
    return "cpu_rig.host.HostPlatform"
