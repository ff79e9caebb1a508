"""Measuring kernels, and choosing between schedules."""
