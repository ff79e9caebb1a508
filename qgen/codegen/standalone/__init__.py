"""One file with a kernel and a C function that launches it, for programs without Python."""
