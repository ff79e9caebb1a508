"""Schedules, sources and plans of the C++ kernels."""
