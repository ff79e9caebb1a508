"""The public operations. Each checks its arguments, picks a kernel and launches it."""
