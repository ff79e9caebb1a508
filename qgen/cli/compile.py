"""`qgen compile`."""

from pathlib import Path
from typing import Annotated

import typer

import qgen
from qgen import store
from qgen.cli.output import AsJson, print_json
from qgen.cli.variant import VariantFlags
from qgen.errors import ArgumentError, QgenError


def compile(
    variant: VariantFlags,
    files: Annotated[list[Path] | None, typer.Argument(help="Specs as JSON, in place of a variant's flags.")] = None,
    as_json: AsJson = False,
) -> None:
    """Put every attention kernel of a spec in the cache, for a machine that has no compiler."""
    if files and variant != VariantFlags(target=variant.target):
        raise ArgumentError("give a spec's file or a variant's flags, not both")
    specs = [_read(file) for file in files] if files else [variant.spec()]
    backend = variant.backend_name(prefers_gpu=True)
    folder = "CuPy's kernel cache" if backend.startswith("cuda") else store.cache_dir()
    count = sum(qgen.compile(spec, backend).build_all() for spec in specs)
    if as_json:
        print_json({"folder": str(folder), "backend": backend, "kernels": count})
    else:
        print(f"{folder}: {count} kernels are ready for {backend}")


def _read(file: Path) -> qgen.AttentionSpec:
    content = file.read_bytes()
    try:
        return qgen.AttentionSpec.from_json(content)
    except QgenError as error:
        raise ArgumentError(f"{file}: {error}") from None
