"""Exits with 0 if the wgmma kernels can run here. If not it says why, and exits with 77, which means a skipped step."""

import sys

from qgen.errors import BackendUnavailableError
from qgen.runtime.cuda import WGMMA_BACKEND, cuda_backend

if __name__ == "__main__":
    try:
        cuda_backend(None, WGMMA_BACKEND)
    except BackendUnavailableError as reason:
        print(reason)
        sys.exit(77)
