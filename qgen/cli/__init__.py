"""The `qgen` command: one module for each subcommand."""

from qgen.cli.app import main

__all__ = ["main"]
