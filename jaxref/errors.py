"""The exceptions that jaxref raises deliberately. Any other uncaught exception is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class JaxrefError(ValueError):
    """The job cannot be done: invalid input, an illegal graph or an unsupported operator."""


class UnpredictableError(JaxrefError):
    """The format's specification defines no result for these inputs."""


class UnsupportedError(JaxrefError):
    """The job is legal, but jaxref or the chosen target cannot run it."""


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Prefix the message of any ``JaxrefError`` raised in the block with ``context``."""
    try:
        yield
    except JaxrefError as error:
        error.args = (f"{context}: {error}",)
        raise


def escape_unprintable(text: str) -> str:
    """Escape control characters, which a terminal would interpret and which XML forbids."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
