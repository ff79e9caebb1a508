"""`qgen upgrade`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from qgen.cli.old_pickles import upgraded
from qgen.errors import ArgumentError, BackendUnavailableError
from qgen.files import write_atomically

_EXTRAS = {"torch": "transformers", "transformers": "transformers", "cupy": "cuda13"}


def upgrade(
    old: Annotated[Path, typer.Argument(help="Unpickling runs code, so give only a file that you trust.")],
    new: Annotated[Path, typer.Argument(help="It must not exist yet.")],
) -> None:
    """Rewrite a pickle from qgen 0.1 that holds a Kernel or a KVCache, so that this version loads it."""
    if os.path.lexists(new):
        raise ArgumentError(f"{new} exists")
    with old.open("rb") as file:
        try:
            content = upgraded(file)
        except ModuleNotFoundError as error:
            extra = _EXTRAS.get(str(error.name).partition(".")[0])
            advice = f'run: pip install ".[{extra}]" in qgen\'s folder' if extra else "install it, or set PYTHONPATH"
            raise BackendUnavailableError(f"{old} needs {error.name}; {advice}") from None
        except Exception as error:  # Unpickling a damaged file can raise anything.
            raise ArgumentError(f"{old} cannot be upgraded: {type(error).__name__}: {error}") from None
    try:
        write_atomically(new, content)
    except OSError as error:  # It may name a temporary file.
        raise OSError(error.errno, error.strerror, str(new)) from None
