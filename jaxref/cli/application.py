"""The commands as one program, and the exit status for each error."""

import atexit
import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer

from jaxref import __version__
from jaxref.api.process import join_processes, raise_gc_thresholds
from jaxref.cli.outputs import remove_earlier_reports
from jaxref.errors import JaxrefError, UnpredictableError, escape_unprintable

_COMMANDS = ("demo", "info", "run", "check", "compare", "suite", "vectors")

app = typer.Typer(
    help="A reference for neural-network operators. It checks outputs and diagnoses errors."
    "\n\nExit status: 0 pass, 1 fail, 2 the job could not be done, 3 no verdict is possible.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _wrap_pipe_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Convert end-of-file and pipe errors, which Typer would treat as an abort and exit with 1."""

    @functools.wraps(command)
    def call_command(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (EOFError, BrokenPipeError) as error:
            raise JaxrefError(f"a file or a pipe ended early ({error})") from error

    return call_command


for _name in _COMMANDS:
    app.command(_name)(_wrap_pipe_errors(import_module(f"jaxref.cli.{_name}").command))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"jaxref {__version__}")
        raise typer.Exit


@app.callback()
def _apply_global_options(
    context: typer.Context,
    _version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The address at which processes share the batch."),
    ] = None,
    processes: Annotated[int, typer.Option(min=1, help="The number of processes.")] = 1,
    process: Annotated[int, typer.Option(min=0, help="This process's index, from 0.")] = 0,
) -> None:
    """Apply the options that precede a command."""
    if process >= processes or (processes > 1 and coordinator is None):
        raise JaxrefError("--processes N needs --coordinator, and a --process below N")
    if coordinator is not None and context.invoked_subcommand not in ("run", "check"):
        raise JaxrefError(
            f"--coordinator has no effect on {context.invoked_subcommand}: only run and check share"
            " a batch between processes"
        )
    if coordinator is not None:
        join_processes(coordinator, processes, process)


def run_command() -> None:
    """Run a command. No exception leads to exit status 1, which is reserved for a failed check."""
    raise_gc_thresholds()
    # Skip the final garbage collection: the process's memory is released anyway.
    atexit.register(gc.freeze)
    try:
        remove_earlier_reports(sys.argv[1:])
        app(prog_name="jaxref")
    except JaxrefError as error:
        _exit_with_error(str(error), 3 if isinstance(error, UnpredictableError) else 2)
    except MemoryError:
        _exit_with_error("out of memory", 2)
    except OSError as error:
        _exit_with_error(
            f"{error.filename}: " * bool(error.filename) + str(error.strerror or error), 2
        )
    except Exception as error:
        if os.environ.get("JAXREF_DEBUG"):
            traceback.print_exc()
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        _exit_with_error(f"internal error ({cause}). Set JAXREF_DEBUG=1 for a traceback", 2)


def _exit_with_error(message: str, status: int) -> None:
    # One report may have been written before another failed.
    remove_earlier_reports(sys.argv[1:])
    # Standard error may be a file on a full disk.
    with suppress(OSError):
        print(f"jaxref: {escape_unprintable(message)}", file=sys.stderr)
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        # JAX's exit handler would wait for the other processes, and abort if one has exited.
        os._exit(status)
    sys.exit(status)
