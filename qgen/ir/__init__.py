"""What a kernel means, how it is tiled and where it runs: frozen data, no I/O."""
