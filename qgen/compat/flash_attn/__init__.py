"""The calls of flash-attn 2.8. Lengths that lie on a GPU stay there, so nothing waits for the device."""
