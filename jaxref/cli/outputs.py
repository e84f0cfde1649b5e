"""The options and checks that prevent a command from overwriting the user's files."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxref.errors import JaxrefError

if TYPE_CHECKING:
    from jaxref.tensors.io.outputs import OverwritePolicy

Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Overwrite files that jaxref did not write, but never a model or an input."
    ),
]

_REPORT_OPTIONS = ("--json", "--html", "--junit", "--csv")
_REPORT_COMMANDS = ("check", "compare", "suite", "demo")


def validate_outputs(
    paths: Iterable[Path | None], force: bool, protected: Iterable[Path]
) -> "OverwritePolicy":
    """Raise unless every path may be written, and return the policy to write them with."""
    from jaxref.tensors.io.outputs import OverwritePolicy

    policy = OverwritePolicy(force, protected)
    policy.validate_paths([path for path in paths if path is not None])
    return policy


def reject_unused_force(force: bool, *paths: Path | None) -> None:
    """Raise if ``--force`` is given without any of the output options ``paths``."""
    if force and not any(paths):
        raise JaxrefError("--force has no effect: this command was given no file to write")


def reserve_stdout(*paths: Path | None) -> AbstractContextManager[Any]:
    """Print to standard error if a path names standard output, so that its content parses."""
    from jaxref.tensors.io.staging import get_file_descriptor

    is_reserved = any(path and get_file_descriptor(path) == 1 for path in paths)
    return redirect_stdout(sys.stderr) if is_reserved else nullcontext()


def remove_earlier_reports(arguments: Sequence[str]) -> None:
    """Delete the reports that a command line would replace, so that none is stale after an error.

    This reads the raw ``arguments``, since a usage error exits before any command starts.
    """
    if "--help" in arguments or not set(arguments) & set(_REPORT_COMMANDS):
        return
    pairs = list(itertools.pairwise(["", *_split_report_options(arguments)]))
    reports = [Path(value) for option, value in pairs if option in _REPORT_OPTIONS]
    if not reports:
        return
    from jaxref.tensors.io.outputs import OverwritePolicy, remove_report

    others = [value for option, value in pairs if option not in _REPORT_OPTIONS]
    inputs = [Path(text) for value in others for text in (value, value.rpartition("=")[2])]
    for path in reports:
        remove_report(path, OverwritePolicy(protected=inputs))


def _split_report_options(arguments: Sequence[str]) -> Iterator[str]:
    for argument in arguments:
        option, separator, value = argument.partition("=")
        yield from (option, value) if separator and option in _REPORT_OPTIONS else (argument,)
