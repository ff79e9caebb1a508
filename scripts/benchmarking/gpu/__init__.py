"""The races of bench_gpu.py. Each module but `method` and `peers` makes one kind."""
