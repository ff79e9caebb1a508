"""A growing, paged, quantized cache of keys and values."""
