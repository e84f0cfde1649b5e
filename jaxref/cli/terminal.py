"""Writing to the terminal."""

import os
import sys

import typer

from jaxref.errors import escape_unprintable


def print_text(text: object) -> None:
    """Print to standard output."""
    try:
        typer.echo(escape_unprintable(str(text)))
    except BrokenPipeError:
        # A reader such as head closed the pipe. Continue, to write the files and the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
