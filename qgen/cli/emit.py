"""`qgen emit`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from qgen.cli.variant import Phase, VariantFlags
from qgen.codegen.attention import attention_source
from qgen.codegen.standalone.source import DEFAULT_NAME, standalone_source
from qgen.errors import ArgumentError
from qgen.files import replacing
from qgen.runtime import cxx


def emit(
    variant: VariantFlags,
    phase: Phase = "decode",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.", metavar="FILE")] = None,
    standalone: Annotated[bool, typer.Option("--standalone", help="Add a C function that runs the kernel.")] = False,
    name: Annotated[
        str | None, typer.Option("--name", help=f"Of that function; by default {DEFAULT_NAME}.", metavar="NAME")
    ] = None,
) -> None:
    """Print a kernel's source, as self-contained C++ or CUDA. This needs no compiler."""
    if name is not None and not standalone:
        raise ArgumentError("--name names the function that --standalone adds; give both")
    spec, target = variant.spec(), variant.machine()
    if standalone:
        flags = () if target.is_cuda else cxx.compile_flags(target, exact=False)
        source = standalone_source(spec, target, phase, DEFAULT_NAME if name is None else name, flags)
    else:
        source = attention_source(spec, target, phase)
    if output is None:
        print(source, end="")
        return
    try:
        _write_whole(output, source.encode())
    except OSError as error:  # It may name a temporary file.
        raise OSError(error.errno, error.strerror, str(output)) from None


def _write_whole(path: Path, content: bytes) -> None:
    """A build never sees half a file. Links and permissions are as after an ordinary write."""
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        path.write_bytes(content)  # A pipe or a device cannot be replaced, and anything else raises.
        return
    umask = os.umask(0o077)
    os.umask(umask)
    mode = path.stat().st_mode if path.exists() else 0o666 & ~umask
    with replacing(Path(os.path.realpath(path))) as temporary:
        temporary.write_bytes(content)
        temporary.chmod(mode)
