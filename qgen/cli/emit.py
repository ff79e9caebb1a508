"""`qgen emit`."""

from pathlib import Path
from typing import Annotated

import typer

from qgen.cli.variant import Phase, VariantFlags
from qgen.codegen.attention import attention_source


def emit(
    variant: VariantFlags,
    phase: Phase = "decode",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.", metavar="FILE")] = None,
) -> None:
    """Print a kernel's source, as self-contained C++ or CUDA. This needs no compiler."""
    source = attention_source(variant.spec(), variant.machine(), phase)
    if output is None:
        print(source, end="")
    else:
        output.write_bytes(source.encode())
