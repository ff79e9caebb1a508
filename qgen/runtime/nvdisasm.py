"""nvdisasm, which prints the machine code in a cubin. It needs no GPU."""

import importlib.metadata
import shutil
import subprocess
import tempfile
from pathlib import Path

from qgen.errors import BackendUnavailableError, QgenError

_TIMEOUT_SECONDS = 120


def find_nvdisasm() -> Path:
    """The one that pip installed, which matches NVRTC, or else the CUDA toolkit's."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    found = next((str(file.locate()) for file in files if file.name == "nvdisasm"), shutil.which("nvdisasm"))
    if found is None:
        raise BackendUnavailableError("reading SASS needs nvdisasm; run: pip install nvidia-cuda-nvdisasm")
    return Path(found)


def listing_of(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [str(find_nvdisasm()), "--print-code", "--no-dataflow", str(path)]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise QgenError(f"nvdisasm did not run: {error}") from error
    if result.returncode:
        raise QgenError(f"nvdisasm cannot read the cubin: {result.stderr.strip()}")
    return result.stdout
