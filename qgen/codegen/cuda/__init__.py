"""Schedules, sources and plans of the CUDA kernels."""
