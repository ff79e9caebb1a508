"""Registers the commands, and turns a user's mistake into one line."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

import qgen
from qgen.cli import cache, compile, doctor, emit, evaluate, explain, formats, run, tune, upgrade
from qgen.cli.variant import with_variant_flags
from qgen.errors import CompileError, QgenError, SimulationError

# A command's docstring is its help. It imports what is slow or optional only when it runs.
COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "emit": emit.emit,
    "compile": compile.compile,
    "explain": explain.explain,
    "tune": tune.tune,
    "formats": formats.formats,
    "eval": evaluate.evaluate,
    "doctor": doctor.doctor,
    "cache": cache.cache,
    "upgrade": upgrade.upgrade,
}


def _top_level(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """A compiler for attention kernels over quantized KV caches."""
    if version:
        print(f"qgen {qgen.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), end="")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a user's mistake or a missing tool, 1 for a failed check or compile."""
    app = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback(invoke_without_command=True)(_top_level)
    for name, command in COMMANDS.items():
        app.command(name)(with_variant_flags(command))
    try:
        return int(app(arguments, prog_name="qgen", standalone_mode=False) or 0)
    except (CompileError, SimulationError) as error:
        print(f"qgen: {error}", file=sys.stderr)
        return 1
    except typer.TyperException as error:
        mistake = error.format_message()
    except QgenError as error:
        mistake = str(error)
    except OSError as error:
        mistake = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError as error:
        mistake = f"out of memory: {error}"
    print("qgen:", *mistake.split(), file=sys.stderr)
    return 2
