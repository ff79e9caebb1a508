"""`qgen cache`."""

from typing import Annotated

import typer

from qgen import store
from qgen.cli.output import AsJson, print_json, show_bytes


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the compiled kernels. Tunings stay.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show or clear the cache of compiled kernels."""
    folder, limit = store.cache_dir(), store.size_limit()
    deleted = store.clear() if clear else 0
    sizes = [status.st_size for _, status in store.entries()]
    if as_json:
        print_json(
            {
                "folder": str(folder),
                "entries": len(sizes),
                "bytes": sum(sizes),
                "limit_bytes": limit,
                "deleted": deleted,
            }
        )
    elif clear:
        print(f"{folder}: deleted {deleted} entries")
    else:
        print(f"{folder}: {len(sizes)} entries, {show_bytes(sum(sizes))} of at most {show_bytes(limit)}")
