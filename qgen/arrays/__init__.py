"""QTensor, one view of NumPy, CuPy and PyTorch arrays, and the checks of a call's arguments."""
